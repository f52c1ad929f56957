//! runsnap as the gofer of plain runsc, and of checkpoints that the application starts.

use std::fs;
use std::path::{Path, PathBuf};

use runsnap_integration::{Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::support::*;

fn with_hook() -> Testbed {
    let mut testbed = testbed();
    testbed.use_own_runsc().unwrap();
    succeed(&mut testbed.command(Tool::Runsnap, "setup")).unwrap();
    testbed
}

fn prepared(testbed: &Testbed, directory: &Path, flags: &[&str]) -> PathBuf {
    succeed(testbed.command(Tool::Runsnap, "prepare").arg(directory).args(flags)).unwrap();
    directory.into()
}

#[test]
fn unchanged_runsc_commands_get_overlap_a_parent_and_verification() {
    let testbed = with_hook();
    let mut original = testbed.start(Tool::Runsc, &Spec::workload("--dense 64 --churn 8 --file /copy")).unwrap();
    let (expected, first) = (original.confirm("check").unwrap(), prepared(&testbed, &testbed.path("first"), &[]));
    let flags = ["--leave-running", "--save-restore-exec-argv=/workload hook --sleep 3"];
    // runsc returns before the hook's second half ends, and a save fails until then.
    let mut resumed = testbed.command(Tool::Runsc, "wait").args(["--checkpoint", &original.id]).spawn().unwrap();
    let mut checkpoint = original.checkpoint_command(Tool::Runsc, &first, &flags).spawn().unwrap();
    eventually("the pre-copy writes", || packs(&first).len() > 1);
    original.confirm("peek").unwrap();
    assert!(!first.join("manifest.json").exists() && exit_code(&mut checkpoint) == Some(0));
    assert_eq!(exit_code(&mut resumed), Some(0));
    fails(&mut original.checkpoint_command(Tool::Runsc, &first, &[]), 128, &["already holds a snapshot"]);

    let second = prepared(&testbed, &testbed.path("second"), &["--parent", first.to_str().unwrap()]);
    succeed(&mut original.checkpoint_command(Tool::Runsc, &second, &[])).unwrap();
    let report = testbed.report("inspect", &second).unwrap();
    assert!(report["facts"]["unconfirmed"] == true && number(&report, "shared_bytes") > 30 * MIB, "{report}");
    assert_eq!(report["facts"]["container_id"], *original.id);
    for tool in [Tool::Runsc, Tool::Runsnap] {
        assert_eq!(testbed.restore(tool, &second, &original.bundle, &[]).unwrap().confirm("check").unwrap(), expected);
    }
    let (pack, len) = largest_pack(&first);
    flip_bit(&pack, len / 2);
    // The sentry closes the pages at the bad read, which may come before it has registered its second memory file.
    let refusal = testbed.restore(Tool::Runsc, &first, &original.bundle, &["--background=false"]).err().unwrap();
    assert!(
        ["I/O error", "closed after a failed read"].iter().any(|words| refusal.to_string().contains(words)),
        "{refusal}"
    );
    fs::remove_file(&pack).unwrap();
    did_not_start(testbed.restore(Tool::Runsc, &first, &original.bundle, &[]), "is missing");
}

#[test]
fn a_save_that_fails_or_cannot_fit_is_not_published() {
    let testbed = with_hook();
    let mut sandbox = testbed.start(Tool::Runsc, &Spec::workload("--dense 64")).unwrap();
    let small = prepared(&testbed, &mount(&testbed, "tmpfs", "size=32m"), &[]);
    fails(&mut sandbox.checkpoint_command(Tool::Runsc, &small, &[]), 128, &["No space left"]);
    let directory = prepared(&testbed, &testbed.path("snapshot"), &[]);
    fails(
        &mut sandbox.checkpoint_command(
            Tool::Runsc,
            &directory,
            &["--save-restore-exec-argv=/workload hook --fail save"],
        ),
        128,
        &["non-zero"],
    );
    eventually("the gofers have ended", || gofers(&testbed).is_empty());
    assert_eq!([files_in(&small).len(), files_in(&directory).len()], [1, 1]);
    sandbox.confirm("check").unwrap();

    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &directory, &["--compression=flate-best-speed"])).unwrap();
    testbed.restore(Tool::Runsc, &directory, &sandbox.bundle, &[]).unwrap().confirm("check").unwrap();
}

#[test]
fn plain_runsc_restores_a_prepared_snapshot_unless_it_has_gpu_buffers() {
    let testbed = with_hook();
    let (plain, gpu) = (
        start_bare(&testbed, "--dense 8"),
        testbed.start(Tool::Runsnap, &gpu_spec(&testbed, "--fake-gpu 16", KNOWN_DRIVER)).unwrap(),
    );
    plain.snapshot(&testbed.path("plain"), &[]).unwrap();
    gpu.snapshot(&testbed.path("gpu"), &[TOGGLE]).unwrap();
    let restore =
        |name, bundle| testbed.restore(Tool::Runsc, &prepared(&testbed, &testbed.path(name), &[]), bundle, &[]);
    restore("plain", &plain.bundle).unwrap().confirm("check").unwrap();
    did_not_start(restore("gpu", &gpu.bundle), "use `runsnap restore`");
}

#[test]
fn setup_keeps_the_stock_gofer_for_gcs_and_survives_repeats_upgrades_and_undo() {
    let mut testbed = testbed();
    let gofer = testbed.use_own_runsc().unwrap().join("checkpointgofer");
    // The real one would call Google. This one notes what it was given.
    let install_stock = |name: &str| {
        write_script(&gofer, &format!(r#"{{ echo {name} "$@"; cat <&4; }} >{}"#, testbed.path("called").display()));
    };
    let setup = |flags: &[&str]| json(testbed.command(Tool::Runsnap, "setup").args(flags))["changed"] == true;
    let (mut sandbox, cloud) = (start(&testbed, ""), testbed.path("cloud"));
    fs::create_dir(&cloud).unwrap();
    fs::write(cloud.join("gcs_opts.json"), r#"{"bucket": "b"}"#).unwrap();
    for name in ["old", "new"] {
        install_stock(name);
        if name == "new" {
            let output = testbed.command(Tool::Runsnap, "doctor").output().unwrap();
            assert!(
                output.status.code() == Some(128)
                    && String::from_utf8_lossy(&output.stdout).contains("has been replaced")
            );
        }
        assert_eq!([setup(&[]), setup(&[])], [true, false]);
        assert_eq!(json(&mut testbed.command(Tool::Runsnap, "doctor"))["ok"], true);
        assert!(succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &cloud, &[])).is_err());
        let called = lines(&testbed.path("called"));
        assert!(
            called[0].starts_with(name)
                && called[0].ends_with("-allow-checkpoint-writes")
                && called[1].contains("bucket"),
            "{called:?}"
        );
    }
    assert_eq!([setup(&["--undo"]), setup(&["--undo"])], [true, false]);
    assert!(fs::read_to_string(&gofer).unwrap().contains("echo new"));
    assert_eq!(
        files_in(gofer.parent().unwrap())
            .iter()
            .filter(|file| file.to_str().unwrap().contains("checkpointgofer"))
            .count(),
        1
    );
    fails(testbed.command(Tool::Runsnap, "prepare").arg(&cloud), 128, &["cloud storage"]);
    sandbox.confirm("check").unwrap();
}

#[test]
fn the_application_starts_a_checkpoint_with_or_without_setup() {
    for (testbed, tool) in [(with_hook(), Tool::Runsc), (testbed(), Tool::Runsnap)] {
        let snapshot = prepared(&testbed, &testbed.path("snapshot"), &[]);
        let settings = [("path", snapshot.to_str().unwrap()), ("enable", "true"), ("resume", "true")];
        let annotate =
            |spec: Spec, (name, value)| spec.annotate(&format!("dev.gvisor.internal.checkpoint.{name}"), value);
        let mut original =
            testbed.start(tool, &settings.into_iter().fold(Spec::workload("--dense 32"), annotate)).unwrap();
        let expected = original.confirm("check").unwrap();
        assert_eq!(files_in(&snapshot).len(), 1);
        assert_eq!(original.ask("save checkpoint").unwrap(), "resume");
        testbed.report("verify", &snapshot).unwrap();
        let mut clone = testbed.restore(tool, &snapshot, &original.bundle, &[]).unwrap();
        assert_eq!((clone.read().unwrap().as_str(), clone.confirm("check").unwrap()), ("restore", expected));
        drop((original, clone));
        eventually("the idle gofer ends with its sandbox", || gofers(&testbed).is_empty());
    }
}
