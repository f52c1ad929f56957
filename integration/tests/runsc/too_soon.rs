//! Checkpoints that come while runsc is still finishing a restore or an earlier save, as it does
//! after those commands have returned.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, succeed};

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::support::*;

const HOOK: &str = "--save-restore-exec-argv=/workload hook --log /log/calls";

fn held(hook: &str) -> String {
    format!("{hook} --hold /log/hold")
}

fn hold(testbed: &Testbed) {
    fs::write(testbed.path("log/hold"), "").unwrap();
}

fn release(testbed: &Testbed) {
    fs::remove_file(testbed.path("log/hold")).unwrap();
}

fn plain_spec(testbed: &Testbed) -> Spec {
    with_log(testbed, Spec::workload("--dense 16")).0
}

/// A clone whose hook goes on until it is released, and the answer that it should give.
fn half_restored<'a>(testbed: &'a Testbed, spec: &Spec, hook: &str) -> (Sandbox<'a>, String) {
    let mut original = testbed.start(Tool::Runsnap, spec).unwrap();
    let expected = original.confirm("check").unwrap();
    original.snapshot(&testbed.path("first"), &[&held(hook)]).unwrap();
    hold(testbed);
    (testbed.restore(Tool::Runsnap, &testbed.path("first"), &original.bundle, &[]).unwrap(), expected)
}

fn waiting_checkpoint(testbed: &Testbed, sandbox: &Sandbox, flags: &[&str]) -> Child {
    let mut command = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("second"), flags);
    let mut checkpoint = command.stderr(Stdio::piped()).spawn().unwrap();
    // Gives one that does not wait the time to go wrong.
    std::thread::sleep(Duration::from_secs(2));
    if checkpoint.try_wait().unwrap().is_some() || status(sandbox) != "running" {
        // A held hook would also hold the sandbox's removal.
        release(testbed);
        panic!("it did not wait: {:?}", checkpoint.wait_with_output());
    }
    checkpoint
}

/// Not that of the restore's watcher, which there is if pages were still loading when the restore returned.
fn waiters(testbed: &Testbed) -> usize {
    let all = processes(testbed);
    let watchers = all.iter().filter(|pid| has_word(**pid, "runsnap-restore-watcher"));
    let theirs: Vec<_> = watchers.flat_map(|pid| children(*pid)).collect();
    all.iter().filter(|pid| has_word(**pid, "wait") && !theirs.contains(pid)).count()
}

fn waits_and_then_succeeds(testbed: &Testbed, spec: &Spec, hook: &str, flags: &[&str]) {
    let (clone, expected) = half_restored(testbed, spec, hook);
    let mut checkpoint = waiting_checkpoint(testbed, &clone, flags);
    release(testbed);
    assert_eq!(exit_code(&mut checkpoint), Some(0));
    restored(testbed, &testbed.path("second"), &clone.bundle, &expected);
}

#[test]
fn a_checkpoint_waits_for_the_restore_hook() {
    for flags in [&[][..], &["--compression=flate-best-speed"]] {
        let testbed = testbed();
        waits_and_then_succeeds(&testbed, &plain_spec(&testbed), HOOK, flags);
    }
}

#[test]
fn a_checkpoint_waits_for_the_gpu_to_come_back() {
    let testbed = testbed();
    waits_and_then_succeeds(&testbed, &gpu_spec(&testbed, "--fake-gpu 32", KNOWN_DRIVER), TOGGLE, &[TOGGLE]);
}

#[test]
fn that_wait_can_be_interrupted_and_is_skipped_for_a_paused_container() {
    let testbed = testbed();
    let (mut clone, expected) = half_restored(&testbed, &plain_spec(&testbed), HOOK);
    let mut checkpoint = waiting_checkpoint(&testbed, &clone, &[]);
    assert_eq!(waiters(&testbed), 1);
    signal(checkpoint.id(), Signal::SIGINT);
    assert_eq!(exit_code(&mut checkpoint), Some(128));
    eventually("nothing is left waiting", || waiters(&testbed) == 0);

    eventually("the hook starts", || lines(&testbed.path("log/calls")).contains(&"restore".into()));
    clone.verb(Tool::Runsc, "pause").unwrap();
    fails(&mut clone.checkpoint_command(Tool::Runsnap, &testbed.path("second"), &[]), 128, &["has not ended"]);
    assert!(!testbed.path("second").exists());
    eventually("nothing is left waiting", || waiters(&testbed) == 0);
    release(&testbed);
    clone.verb(Tool::Runsc, "resume").unwrap();
    assert_eq!(clone.confirm("check").unwrap(), expected);
}

#[test]
fn a_restore_that_fails_meanwhile_is_named() {
    let testbed = testbed();
    let (clone, _) = half_restored(&testbed, &plain_spec(&testbed), &format!("{HOOK} --fail restore"));
    let checkpoint = waiting_checkpoint(&testbed, &clone, &[]);
    release(&testbed);
    let output = checkpoint.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(128) && message.contains("non-zero status"), "{message}");
}

#[test]
fn the_resume_hook_of_plain_runsc_fails_a_checkpoint_but_not_the_workload() {
    let testbed = testbed();
    let (mut sandbox, log) = (testbed.start(Tool::Runsnap, &plain_spec(&testbed)).unwrap(), testbed.path("log/calls"));
    let (expected, snapshot) = (sandbox.confirm("check").unwrap(), testbed.path("snapshot"));
    hold(&testbed);
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &testbed.path("stock"), &["--leave-running", &held(HOOK)]))
        .unwrap();
    eventually("the hook starts", || lines(&log) == ["save", "resume"]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the failed checkpoint resumes", || lines(&log) == ["save", "resume", "resume"]);
            release(&testbed);
        });
        let words = ["has not ended", "try again"];
        let message = fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]), 128, &words);
        assert!(!message.contains("goroutine"), "{message}");
    });
    assert_eq!((sandbox.confirm("check").unwrap(), snapshot.exists()), (expected, false));
}
