//! A checkpoint that fails leaves the workload running and nothing behind.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runsnap_integration::{Spec, Tool, files_in, succeed};

use crate::support::*;

#[test]
fn unusable_directories_are_refused_before_the_workload_is_touched() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload("--dense 8"));
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let (taken, stock, locked) = (testbed.path("taken"), testbed.path("stock"), testbed.path("locked"));
    sandbox.snapshot(&taken, &["--leave-running"]).unwrap();
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &stock, &["--leave-running"])).unwrap();
    fs::create_dir(&locked).unwrap();
    let holder = fs::File::open(&locked).unwrap();
    holder.lock().unwrap();
    let before = files_in(&taken);
    for (directory, words) in [
        (taken.clone(), "already holds a snapshot"),
        (stock, "already holds an image"),
        (locked, "another checkpoint is writing"),
        (taken.join("manifest.json/below"), "cannot write to"),
        ("/proc/sys".into(), "cannot write to"),
    ] {
        let hook = "--save-restore-exec-argv=/workload hook --log /log/calls";
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &directory, &[hook]), 128, &[words, "directory"]);
    }
    assert!(lines(&log).is_empty());
    assert_eq!(files_in(&taken), before);
    testbed.report("verify", &taken).unwrap();
    sandbox.confirm("check").unwrap();
}

#[test]
fn a_gpu_sandbox_without_cuda_checkpoint_is_refused() {
    let testbed = testbed();
    let mut sandbox = start_bare(&testbed, "");
    // No sandbox with GPUs starts on a host without one, so the spec gains its device afterwards.
    let mut spec = Spec::workload("");
    spec.0["linux"]["devices"] = serde_json::json!([{"path": "/dev/nvidiactl"}]);
    fs::write(sandbox.bundle.join("config.json"), spec.0.to_string()).unwrap();
    let snapshot = testbed.path("snapshot");
    fails(
        &mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]),
        128,
        &["no cuda-checkpoint", "runsnap run", "--cuda-checkpoint-path"],
    );
    assert!(!snapshot.exists());
    sandbox.confirm("check").unwrap();
    sandbox.snapshot(&snapshot, &["--cuda-checkpoint-path=/their/own"]).unwrap();
}

#[test]
fn a_full_disk_costs_nothing_and_the_directory_can_be_used_again() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 64");
    let (expected, disk) = (sandbox.confirm("check").unwrap(), mount(&testbed, "tmpfs", "size=100m"));
    fs::write(disk.join("ballast"), vec![1; 70 << 20]).unwrap();
    for flags in [&[][..], &["--leave-running"]] {
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &disk, flags), 128, &["No space left", "free some space"]);
        assert_eq!(status(&sandbox), "running");
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        assert_eq!(files_in(&disk), [disk.join("ballast")]);
    }
    fs::remove_file(disk.join("ballast")).unwrap();
    sandbox.snapshot(&disk, &[]).unwrap();
    restored(&testbed, &disk, &sandbox.bundle, &expected);
}

#[test]
fn a_failing_hook_or_a_flag_that_runsc_rejects_leaves_the_workload_running() {
    let testbed = testbed();
    let (mut sandbox, snapshot) = (start(&testbed, "--dense 32"), testbed.path("snapshot"));
    for (flag, words) in [
        ("--tcp-established=true", "tcp-established"),
        ("--save-restore-exec-argv=/workload hook --fail save", "hook failed"),
    ] {
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[flag]), 128, &[words]);
        assert_eq!(status(&sandbox), "running");
        sandbox.confirm("check").unwrap();
        assert!(!snapshot.exists());
    }
}

#[test]
fn a_container_that_does_not_resume_fails_the_command_but_keeps_its_snapshot() {
    let testbed = testbed();
    let (mut sandbox, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    let expected = sandbox.confirm("check").unwrap();
    let flags = ["--leave-running", "--save-restore-exec-argv=/workload hook --fail resume"];
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &flags), 122, &["is whole", "did not resume"]);
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}

#[test]
fn an_interrupted_checkpoint_resumes_the_workload_and_its_hook() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload("--dense 32"));
    let (mut sandbox, snapshot) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("snapshot"));
    let hook = "--save-restore-exec-argv=/workload hook --sleep 2 --log /log/calls";
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[hook]).spawn().unwrap();
    eventually("the hook starts", || !lines(&log).is_empty());
    kill(Pid::from_raw(checkpoint.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(checkpoint.wait().unwrap().code(), Some(128));
    assert_eq!(lines(&log), ["save", "resume"]);
    assert!(!snapshot.exists());
    sandbox.confirm("check").unwrap();
}
