//! `import` and `export`.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use runsnap_integration::{Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::support::*;

#[test]
fn an_import_restores_and_its_export_is_the_same_image() {
    let testbed = testbed();
    let mut original = start_bare(&testbed, "--dense 32 --zero-tail 8 --file /copy");
    let expected = original.confirm("check").unwrap();
    for flag in ["--compression=none", "--state-engine=wire", "--compression=flate-best-speed"] {
        let [stock, snapshot, again] =
            ["stock", "snapshot", "again"].map(|name| testbed.path(&format!("{name}{flag}")));
        succeed(&mut original.checkpoint_command(Tool::Runsc, &stock, &["--leave-running", flag])).unwrap();
        assert!(
            number(&json(testbed.command(Tool::Runsnap, "import").args([&stock, &snapshot])), "stored_bytes")
                > 30 * MIB
        );
        testbed.report("verify", &snapshot).unwrap();
        restored(&testbed, &snapshot, &original.bundle, &expected);
        succeed(testbed.command(Tool::Runsnap, "export").args([&snapshot, &again])).unwrap();
        let contents = |directory| files_in(directory).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
        assert!(contents(&stock) == contents(&again));
        fails(testbed.command(Tool::Runsnap, "export").args([&snapshot, &stock]), 128, &["in use"]);
    }
}

#[test]
fn incomplete_images_and_damaged_snapshots_are_refused_and_leave_nothing() {
    let testbed = testbed();
    let (original, [stock, snapshot, target]) =
        (start(&testbed, "--dense 8"), ["stock", "snapshot", "target"].map(|name| testbed.path(name)));
    succeed(&mut original.checkpoint_command(Tool::Runsc, &stock, &["--leave-running"])).unwrap();
    for file in files_in(&stock) {
        let whole = fs::read(&file).unwrap();
        for len in [0, whole.len() - 1] {
            fs::write(&file, &whole[..len]).unwrap();
            fails(testbed.command(Tool::Runsnap, "import").args([&stock, &target]), 128, &["not a whole image"]);
        }
        fs::write(&file, whole).unwrap();
    }
    original.snapshot(&snapshot, &[]).unwrap();
    let (pack, len) = largest_pack(&snapshot);
    flip_bit(&pack, len / 2);
    fails(testbed.command(Tool::Runsnap, "export").args([&snapshot, &target]), 120, &[pack.to_str().unwrap()]);
    assert!(!target.exists());
}

#[test]
fn stock_runsc_restores_an_export_with_the_gpu_hooks_that_it_lists() {
    let testbed = testbed();
    let spec = gpu_spec(&testbed, "--fake-gpu 16", KNOWN_DRIVER);
    let mut original = testbed.start(Tool::Runsnap, &spec).unwrap();
    let (expected, [on_host, inside, stock, back]) =
        (original.confirm("check").unwrap(), ["a", "b", "c", "d"].map(|name| testbed.path(name)));
    original.snapshot(&on_host, &[TOGGLE, "--leave-running"]).unwrap();
    fails(testbed.command(Tool::Runsnap, "export").args([&on_host, &stock]), 121, &["--gpu-buffer=sandbox"]);
    original.snapshot(&inside, &[TOGGLE, "--gpu-buffer=sandbox"]).unwrap();
    succeed(testbed.command(Tool::Runsnap, "export").args([&inside, &stock])).unwrap();

    let mut clone = testbed.restore(Tool::Runsc, &stock, &with_additions(&testbed, &spec, &stock), &[]).unwrap();
    assert_eq!(clone.confirm("check").unwrap(), expected);
    succeed(testbed.command(Tool::Runsnap, "import").args([&stock, &back])).unwrap();
    restored(&testbed, &back, &original.bundle, &expected);
}

/// By the command in the manual.
fn with_additions(testbed: &Testbed, spec: &Spec, export: &Path) -> PathBuf {
    let (page, bundle) = (crate::manual::read("docs/integrations.md"), testbed.bundle(spec).unwrap());
    let command =
        page.lines().find(|line| line.starts_with("jq ")).unwrap().replace("/images/warm", export.to_str().unwrap());
    succeed(Command::new("sh").args(["-ec", &command]).current_dir(&bundle)).unwrap();
    bundle
}

#[test]
fn an_image_with_the_library_restores_under_runsnap_and_with_its_additions_under_stock_runsc() {
    let (testbed, spec) = (testbed(), Spec::python("import ssl; ssl.RAND_bytes(1)"));
    let (original, [stock, snapshot, export]) =
        (testbed.start(Tool::Runsnap, &spec).unwrap(), ["a", "b", "c"].map(|name| testbed.path(name)));
    succeed(&mut original.checkpoint_command(Tool::Runsc, &stock, &["--leave-running"])).unwrap();
    original.snapshot(&snapshot, &[]).unwrap();
    succeed(testbed.command(Tool::Runsnap, "export").args([&snapshot, &export])).unwrap();
    let added = with_additions(&testbed, &spec, &export);
    let draw =
        |tool, image, bundle| testbed.restore(tool, image, bundle, &[]).unwrap().confirm("ssl.RAND_bytes(16)").unwrap();
    let of_stock = [&stock; 2].map(|image| draw(Tool::Runsnap, image, &original.bundle));
    let of_export = [Tool::Runsc, Tool::Runsnap, Tool::Runsnap].map(|tool| draw(tool, &export, &added));
    assert_eq!(HashSet::<String>::from_iter(of_stock.into_iter().chain(of_export)).len(), 5);
}
