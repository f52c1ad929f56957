//! What goes into a snapshot comes back.

use std::os::unix::fs::PermissionsExt;

use runsnap_integration::{Spec, Tool, bytes_in, files_in, succeed};

use crate::support::*;

const SLOW_HOOK: &str = "--save-restore-exec-argv=/workload hook --sleep 3";

#[test]
fn a_snapshot_is_private_verifies_and_restores_any_number_of_times() {
    let testbed = testbed();
    let (mut original, snapshot) = (start(&testbed, "--dense 96"), testbed.path("new/nested"));
    let expected = original.confirm("check").unwrap();
    let report = original.snapshot(&snapshot, &[]).unwrap();
    assert_eq!(report["io"], serde_json::json!({"engine": "io_uring", "direct": true}));
    assert_eq!(status(&original), "stopped");
    for path in files_in(&snapshot).iter().chain([&snapshot]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    assert_eq!(testbed.report("verify", &snapshot).unwrap()["ok"], true);
    assert_eq!(testbed.report("inspect", &snapshot).unwrap()["facts"]["container_id"], original.id);
    assert!(number(&testbed.report("replay", &snapshot).unwrap(), "bytes") > 96 * MIB);

    let _first = restored(&testbed, &snapshot, &original.bundle, &expected);
    let mut second = testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &["--background=false"]).unwrap();
    assert_eq!(second.confirm("check").unwrap(), expected);
    assert_eq!(files_in(&testbed.path("tmp")), [] as [&std::path::Path; 0]);
}

#[test]
fn restored_sandboxes_are_snapshotted_again_while_they_still_load() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 128 --mappings 300");
    for generation in 0..3 {
        let expected = sandbox.confirm("mutate 20").unwrap();
        let [first, second] = ["a", "b"].map(|name| testbed.path(&format!("{name}{generation}")));
        sandbox.snapshot(&first, &[]).unwrap();
        let loading = testbed.restore(Tool::Runsnap, &first, &sandbox.bundle, &[]).unwrap();
        // As Docker does, the moment that the restore returns.
        std::fs::remove_dir_all(&first).unwrap();
        loading.snapshot(&second, &[]).unwrap();
        sandbox = restored(&testbed, &second, &sandbox.bundle, &expected);
    }
}

#[test]
fn memory_that_is_rewritten_freed_and_remapped_throughout_comes_back_right() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 32 --churn 96 --child=--churn,32");
    let expected = original.confirm("check").unwrap();
    // The disk cuts unused chunks out of a pack, and a tmpfs has to move the others down.
    for snapshot in [testbed.path("snapshot"), mount(&testbed, "tmpfs", "").join("snapshot")] {
        let report = original.snapshot(&snapshot, &["--leave-running", SLOW_HOOK]).unwrap();
        let stored = number(&report, "stored_bytes");
        assert!(number(&report, "written_bytes") > stored + 16 * MIB, "nothing was pre-copied in vain: {report}");
        assert!(stored < number(&report, "image_bytes") + 8 * MIB, "unused chunks stayed: {report}");
        assert!(bytes_in(&snapshot) < stored + MIB);
        assert_eq!(original.confirm("check").unwrap(), expected);
        restored(&testbed, &snapshot, &original.bundle, &expected);
    }
}

#[test]
fn several_processes_and_files_in_the_overlay_come_back() {
    let testbed = testbed();
    let mut original =
        start(&testbed, "--dense 24 --zero-tail 8 --file /data --helper --child=--dense,16 --child=--mappings,50");
    let (expected, snapshot) = (original.confirm("check").unwrap(), testbed.path("snapshot"));
    let report = original.snapshot(&snapshot, &[]).unwrap();
    assert!(
        number(&report, "stored_bytes") + 20 * MIB < number(&report, "image_bytes"),
        "the file repeats the memory: {report}"
    );
    restored(&testbed, &snapshot, &original.bundle, &expected);
}

#[test]
fn zeros_are_not_stored_even_when_runsc_submits_them() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 64 --zero-tail 128 --stripes 256");
    let (expected, snapshot) = (original.confirm("check").unwrap(), testbed.path("snapshot"));
    succeed(testbed.command(Tool::Runsc, "usage").args(["--full", &original.id])).unwrap();
    let report = original.snapshot(&snapshot, &["--exclude-committed-zero-pages=false"]).unwrap();
    assert!(number(&report, "zero_bytes") >= 256 * MIB, "{report}");
    assert!(bytes_in(&snapshot) < 192 * MIB * 101 / 100, "{report}");
    restored(&testbed, &snapshot, &original.bundle, &expected);
}

#[test]
fn a_slow_hook_runs_once_in_each_mode_and_hides_the_writing() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload("--dense 64"));
    let (mut original, snapshot) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("snapshot"));
    let expected = original.confirm("check").unwrap();
    let report = original.snapshot(&snapshot, &["--leave-running", &format!("{SLOW_HOOK} --log /log/calls")]).unwrap();
    assert_eq!(lines(&log), ["save", "resume"]);
    assert!(number(&report, "precopied_bytes") * 10 > number(&report, "stored_bytes") * 9, "{report}");
    let mut clone = testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &["--json"]).unwrap();
    assert!(clone.read().unwrap().contains(&clone.id));
    assert_eq!(lines(&log), ["save", "resume", "restore"]);
    assert_eq!(clone.confirm("check").unwrap(), expected);
}

#[test]
fn every_engine_writes_a_snapshot_that_every_other_reads() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 40");
    let expected = original.confirm("check").unwrap();
    // ramfs really refuses O_DIRECT.
    let refusing = mount(&testbed, "ramfs", "").join("snapshot");
    for (snapshot, setting, engine, direct) in [
        (testbed.path("a"), "threads", "threads", true),
        (testbed.path("b"), "buffered", "io_uring", false),
        (testbed.path("c"), "threads,buffered", "threads", false),
        (refusing, "", "io_uring", false),
    ] {
        let mut checkpoint = original.checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running", "--json"]);
        let report: serde_json::Value =
            serde_json::from_str(&succeed(checkpoint.env("RUNSNAP_IO", setting)).unwrap()).unwrap();
        assert_eq!(report["io"], serde_json::json!({"engine": engine, "direct": direct}));
        succeed(testbed.command(Tool::Runsnap, "replay").arg(&snapshot).env("RUNSNAP_IO", "threads")).unwrap();
        restored(&testbed, &snapshot, &original.bundle, &expected);
    }
}

#[test]
fn threads_take_over_where_the_kernel_refuses_io_uring() {
    let testbed = testbed();
    let (mut original, snapshot) = (start(&testbed, "--dense 16"), testbed.path("snapshot"));
    let expected = original.confirm("check").unwrap();
    let mut checkpoint = original.checkpoint_command(Tool::Runsnap, &snapshot, &["--json"]);
    refuse_calls(&mut checkpoint, &[nix::libc::SYS_io_uring_setup], None, nix::libc::EPERM);
    let report = succeed(&mut checkpoint).unwrap();
    assert!(report.contains(r#""engine":"threads""#), "{report}");
    restored(&testbed, &snapshot, &original.bundle, &expected);
}

#[test]
fn restored_pages_are_charged_to_the_sandboxes_cgroup_and_fit_its_limit() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    let mut original = testbed.start(Tool::Runsnap, &Spec::workload("--dense 256").memory_limit(448 * MIB)).unwrap();
    let (expected, snapshot) = (original.confirm("check").unwrap(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let clone = restored(&testbed, &snapshot, &original.bundle, &expected);
    let groups = std::fs::read_to_string(format!("/proc/{}/cgroup", clone.state().unwrap()["pid"])).unwrap();
    let usage = match groups.lines().find_map(|line| line.split_once(":memory:")) {
        Some((_, group)) => format!("/sys/fs/cgroup/memory{group}/memory.usage_in_bytes"),
        None => format!("/sys/fs/cgroup{}/memory.current", groups.trim().trim_start_matches("0::")),
    };
    assert!(usage.contains(&clone.id), "{usage}");
    assert!(std::fs::read_to_string(usage).unwrap().trim().parse::<u64>().unwrap() > 256 * MIB);
}
