//! Killed checkpoints, stalls, and the gofer's confinement. The campaign tries these at any moment.

use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};

use nix::sys::signal::Signal;
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, files_in};

use crate::loop_disk::LoopDisk;
use crate::support::*;

const SLOW_HOOK: &str = "--save-restore-exec-argv=/workload hook --sleep 2 --log /log/calls";

fn in_its_hook<'a>(testbed: &'a Testbed, snapshot: &Path, stall_seconds: &str) -> (Sandbox<'a>, Child) {
    let (spec, log) = with_log(testbed, Spec::workload("--dense 32"));
    let sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let mut command = sandbox.checkpoint_command(Tool::Runsnap, snapshot, &[SLOW_HOOK]);
    let checkpoint = command.env("RUNSNAP_STALL_SECONDS", stall_seconds).stderr(Stdio::piped()).spawn().unwrap();
    eventually("the hook starts", || !lines(&log).is_empty());
    (sandbox, checkpoint)
}

#[test]
fn after_sigkill_resume_runs_the_rest_of_the_hook_and_removes_the_data() {
    let (testbed, other) = (testbed(), "/nowhere/near".as_ref());
    let snapshot = testbed.path("snapshot");
    let (mut sandbox, mut checkpoint) = in_its_hook(&testbed, &snapshot, "120");
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, other, &[]), 128, &["under way"]);
    fails(testbed.command(Tool::Runsnap, "resume").arg(&sandbox.id), 128, &["under way"]);
    eventually("the pre-copy writes", || !packs(&snapshot).is_empty());
    checkpoint.kill().and_then(|()| checkpoint.wait()).unwrap();

    assert_eq!(json(testbed.command(Tool::Runsnap, "resume").arg(&sandbox.id))["recovered"], true);
    assert_eq!(lines(&testbed.path("log/calls")), ["save", "resume"]);
    assert!(files_in(&snapshot).is_empty() && files_in(&testbed.path("root/runsnap")).is_empty());
    sandbox.confirm("check").unwrap();
}

#[test]
fn a_hook_that_is_slower_than_the_stall_limit_is_no_stall() {
    let testbed = testbed();
    let (_sandbox, mut checkpoint) = in_its_hook(&testbed, &testbed.path("snapshot"), "0.8");
    assert_eq!(exit_code(&mut checkpoint), Some(0));
}

#[test]
fn dead_storage_gives_the_workload_back() {
    let testbed = testbed();
    let disk = LoopDisk::new(&testbed, 256);
    let (mut sandbox, mut checkpoint) = in_its_hook(&testbed, &disk.path.join("snapshot"), "1");
    disk.freeze();
    let mut message = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(checkpoint.stderr.take().unwrap()), &mut message).unwrap();
    assert!(message.contains("has not answered") && message.contains(disk.path.to_str().unwrap()), "{message}");
    assert_eq!(status(&sandbox), "running");
    sandbox.confirm("check").unwrap();
    disk.thaw();
    assert_eq!(exit_code(&mut checkpoint), Some(128));
    sandbox.snapshot(&testbed.path("elsewhere"), &[]).unwrap();
    assert!(files_in(&disk.path.join("snapshot")).is_empty());
}

#[test]
fn a_sandbox_that_does_not_answer_ends_the_command_and_is_recovered_later() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload(""));
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let sentry = number(&sandbox.state().unwrap(), "pid") as u32;
    let flags =
        ["--save-restore-exec-argv=/workload hook --sleep 1 --log /log/calls", "--save-restore-exec-timeout=2s"];
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &flags);
    let checkpoint = checkpoint.env("RUNSNAP_STALL_SECONDS", "0.5").stderr(Stdio::piped()).spawn().unwrap();
    eventually("the hook starts", || !lines(&log).is_empty());
    signal(sentry, Signal::SIGSTOP);
    let output = checkpoint.wait_with_output().unwrap();
    signal(sentry, Signal::SIGCONT);
    assert_eq!(output.status.code(), Some(122), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("runsnap resume"), "{output:?}");
    sandbox.verb(Tool::Runsnap, "resume").unwrap();
    sandbox.confirm("check").unwrap();
}

#[test]
fn the_loader_has_no_capabilities_and_cannot_gain_any() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, "--dense 512"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &original.bundle, &["--detach"]).unwrap();
    let mut threads = Vec::new();
    eventually("the loader works", || {
        let all = gofers(&testbed).into_iter().flat_map(|pid| files_in(Path::new(&format!("/proc/{pid}/task"))));
        threads = all.flat_map(|thread| fs::read_to_string(thread.join("status"))).collect();
        threads.iter().any(|status| status.contains("pages.img"))
    });
    for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(threads.iter().all(|status| status.contains(line)), "{line} {threads:?}");
    }
    clone.confirm("check").unwrap();
}
