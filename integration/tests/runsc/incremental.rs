//! Parents, compression, the short pause and clones.

use runsnap_integration::{Spec, Tool};

use crate::support::*;

#[test]
fn children_write_little_also_after_a_restore_and_need_no_parent() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 256");
    let [first, second, third] = ["first", "second", "third"].map(|name| testbed.path(name));
    sandbox.snapshot(&first, &["--leave-running"]).unwrap();
    for (parent, child, flag) in [(&first, &second, "--leave-running"), (&second, &third, "--verify-parent")] {
        let expected = sandbox.confirm("mutate 1").unwrap();
        let report = sandbox.snapshot(child, &["--parent", parent.to_str().unwrap(), flag]).unwrap();
        assert!(number(&report, "new_bytes") < 13 * MIB, "{report}");
        assert_eq!(number(&report, "unread_bytes") == 0, flag == "--verify-parent");
        std::fs::remove_dir_all(parent).unwrap();
        assert!(number(&testbed.report("inspect", child).unwrap(), "shared_bytes") > 240 * MIB);
        testbed.report("verify", child).unwrap();
        sandbox = restored(&testbed, child, &sandbox.bundle, &expected);
    }
}

#[test]
fn a_missing_unfinished_or_cut_parent_is_refused_before_the_workload_is_touched() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload("--dense 8"));
    let (sandbox, parent, child) =
        (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("parent"), testbed.path("child"));
    let flags = ["--parent", parent.to_str().unwrap(), "--save-restore-exec-argv=/workload hook --log /log/calls"];
    let refused = |status, words| {
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &child, &flags), status, &["parent", words])
    };
    refused(128, "no directory");
    sandbox.snapshot(&parent, &["--leave-running"]).unwrap();
    std::fs::write(largest_pack(&parent).0, "cut").unwrap();
    refused(120, "3 bytes instead of");
    std::fs::remove_file(parent.join("manifest.json")).unwrap();
    refused(128, "not a snapshot");
    assert!(lines(&log).is_empty() && !child.exists());
}

#[test]
fn compressed_snapshots_restore_and_auto_leaves_a_tmpfs_alone() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--weights 128");
    let (expected, in_memory) = (sandbox.confirm("check").unwrap(), mount(&testbed, "tmpfs", "").join("snapshot"));
    for (snapshot, choice, compressed) in
        [(testbed.path("zstd"), "zstd", true), (testbed.path("none"), "none", false), (in_memory, "auto", false)]
    {
        let report = sandbox.snapshot(&snapshot, &["--leave-running", "--compression", choice]).unwrap();
        assert_eq!(number(&report, "compression_saved_bytes") > 0, compressed);
        assert_eq!(number(&report, "stored_bytes") < 100 * MIB, compressed, "{report}");
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn a_workload_that_goes_on_is_stored_before_its_pause_even_if_it_never_rests() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 256 --churn 48");
    let (expected, snapshot) = (sandbox.confirm("check").unwrap(), testbed.path("snapshot"));
    let report = sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    assert!(number(&report, "precopied_bytes") > 200 * MIB && number(&report, "written_bytes") < 800 * MIB, "{report}");
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}

#[test]
fn clones_restore_at_once_from_a_cold_and_from_a_warm_snapshot() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 96");
    let (expected, snapshot) = (original.confirm("check").unwrap(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    for (cache, engine) in [("cold", "io_uring"), ("warm", "memory")] {
        let replay = |clones: &str| {
            let mut command = testbed.command(Tool::Runsnap, "replay");
            let report = runsnap_integration::succeed(
                command.arg(&snapshot).args(["--json", "--cache", cache, "--clones", clones]),
            );
            serde_json::from_str::<serde_json::Value>(&report.unwrap()).unwrap()
        };
        assert!(number(&replay("3"), "bytes") > 3 * 96 * MIB);
        assert_eq!(replay("1")["io"]["engine"], engine);
        let launch = |_| testbed.launch_restore(Tool::Runsnap, &snapshot, &original.bundle, &["--detach"]).unwrap();
        for mut clone in [(); 4].map(launch) {
            assert_eq!(clone.confirm("check").unwrap(), expected);
        }
    }
}

#[test]
fn memory_that_never_holds_still_is_not_stored_again_and_again() {
    let testbed = testbed();
    let report = start(&testbed, "--sweep 384").snapshot(&testbed.path("snapshot"), &["--leave-running"]).unwrap();
    assert!(number(&report, "written_bytes") < number(&report, "stored_bytes") * 3 / 2, "{report}");
}

#[test]
fn a_vast_empty_segment_is_not_read() {
    let testbed = testbed();
    let (mut sandbox, snapshot) = (start(&testbed, "--segment 16384"), testbed.path("snapshot"));
    let expected = sandbox.confirm("check").unwrap();
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running"]);
    let report = json(checkpoint.env("RUNSNAP_STALL_SECONDS", "3"));
    assert!(number(&report, "scanned_bytes") < 256 * MIB, "{report}");
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}
