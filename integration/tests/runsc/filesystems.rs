//! `fscheckpoint` and `--fs-restore-image-path`.

use std::path::Path;

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, succeed};

use crate::support::*;

fn digest(testbed: &Testbed, sandbox: &Sandbox) -> Option<String> {
    succeed(testbed.command(Tool::Runsc, "exec").args([&sandbox.id, "/usr/bin/sha256sum", "/data"])).ok()
}

fn started_from<'a>(testbed: &'a Testbed, tool: Tool, files: &Path) -> anyhow::Result<Sandbox<'a>> {
    let flags = ["--detach", "--fs-restore-image-path", files.to_str().unwrap()];
    testbed.launch(tool, "run", &testbed.bundle(&Spec::workload(""))?, &flags)?.launched()
}

#[test]
fn files_go_through_the_store_and_come_back_verified() {
    let testbed = testbed();
    let original = start(&testbed, "--dense 48 --file /data");
    let (expected, [first, second, stock]) =
        (digest(&testbed, &original), ["first", "second", "stock"].map(|name| testbed.path(name)));
    let save = |directory: &Path| {
        let mut command = testbed.command(Tool::Runsnap, "fscheckpoint");
        command.arg("--image-path").arg(directory).arg(&original.id);
        command
    };
    fails(&mut save(&mount(&testbed, "tmpfs", "size=16m")), 128, &["No space left"]);
    assert_eq!(json(save(&first).arg("--leave-running"))["status"], "running");
    fails(save(&testbed.path("prefixed")).args(["--leave-running", "--path=a=/"]), 0, &["stock image"]);
    assert!(number(&json(save(&second).arg("--parent").arg(&first)), "new_bytes") < MIB);
    assert_eq!(status(&original), "stopped");

    assert!(
        expected.is_some() && digest(&testbed, &started_from(&testbed, Tool::Runsnap, &second).unwrap()) == expected
    );
    succeed(testbed.command(Tool::Runsnap, "export").args([&second, &stock])).unwrap();
    assert_eq!(digest(&testbed, &started_from(&testbed, Tool::Runsc, &stock).unwrap()), expected);
    fails(
        testbed.command(Tool::Runsnap, "restore").arg("--image-path").arg(&first).arg("clone"),
        121,
        &["--fs-restore-image-path"],
    );

    let (pack, len) = largest_pack(&first);
    flip_bit(&pack, len / 2);
    // Files load in the background, so the damage turns up either before the command returns or after.
    match started_from(&testbed, Tool::Runsnap, &first) {
        Ok(clone) => {
            assert_eq!(digest(&testbed, &clone), None);
            eventually("the cause is told", || clone.errors().contains(pack.to_str().unwrap()));
        }
        refused => did_not_start(refused, &format!("{} is damaged", pack.display())),
    }
}

#[test]
fn the_application_saves_its_own_files() {
    let (testbed, prefix) = (testbed(), "dev.gvisor.internal.fscheckpoint");
    let files = testbed.path("files");
    succeed(testbed.command(Tool::Runsnap, "prepare").arg(&files)).unwrap();
    let spec = Spec::workload("--dense 8 --file /data").annotate(&format!("{prefix}.path"), files.to_str().unwrap());
    let mut original = testbed.start(Tool::Runsnap, &spec.annotate(&format!("{prefix}.enable"), "true")).unwrap();
    original.ask("save fscheckpoint").unwrap();
    assert_eq!(testbed.report("inspect", &files).unwrap()["facts"]["kind"], "filesystem");
    assert_eq!(
        digest(&testbed, &started_from(&testbed, Tool::Runsnap, &files).unwrap()).unwrap(),
        digest(&testbed, &original).unwrap()
    );
}
