//! A fork never harms its original, a rollback leaves a container that runs, and a prune leaves only whole snapshots.

use std::fs;
use std::process::Stdio;

use runsnap_integration::{Spec, Tool, files_in, succeed};

use super::{Subject, Trial};
use crate::agents::{rollback, with_pipes};
use crate::support::*;

/// runsc finishes what it has begun, after runsnap has died.
fn await_runsc(trial: &Trial) {
    let is_restoring = |pid| has_word(pid, "restore") || has_word(pid, "delete");
    eventually("runsc has ended", || !processes(trial.testbed).into_iter().any(is_restoring));
}

pub fn signal_to_fork(trial: &mut Trial) -> &'static str {
    let (id, copies) = (trial.subject.sandbox.id.clone(), ["copy-a", "copy-b"]);
    let (code, _) = trial.interrupt(trial.testbed.command(Tool::Runsnap, "fork").arg(&id).args(copies), 3.0);
    await_runsc(trial);
    trial.resume(&id);
    let exists = |copy: &&str| succeed(trial.testbed.command(Tool::Runsc, "state").arg(copy)).is_ok();
    let count = copies.into_iter().filter(exists).count();
    assert!(code.is_none_or(|code| count == if code == 0 { 2 } else { 0 }), "{code:?} with {count} copies");
    for copy in copies {
        succeed(trial.testbed.command(Tool::Runsnap, "delete").args(["--force", copy])).unwrap();
    }
    ["no copy", "one copy", "both copies"][count]
}

pub fn signal_to_rollback(trial: &mut Trial) -> &'static str {
    let rollback = |Trial { testbed, subject, .. }: &Trial| {
        let mut command = rollback(testbed, &subject.reference, &subject.sandbox.id);
        command.arg("--bundle").arg(&subject.sandbox.bundle);
        command
    };
    let pid = trial.subject.sandbox.state().unwrap()["pid"].clone();
    let (code, _) = trial.interrupt(&mut rollback(trial), 2.5);
    await_runsc(trial);
    trial.resume(&trial.subject.sandbox.id);
    assert_eq!(status(&trial.subject.sandbox), "running");
    let is_untouched = trial.subject.sandbox.state().unwrap()["pid"] == pid;
    assert!(code.is_none_or(|code| is_untouched == (code == 128)), "{code:?}");
    assert!(!is_untouched || trial.subject.sandbox.confirm("check").unwrap() == trial.subject.expected);
    *trial.subject.sandbox = with_pipes(&mut rollback(trial));
    if is_untouched { "untouched" } else { "replaced" }
}

pub fn failing_rollback(trial: &mut Trial) -> &'static str {
    let Subject { sandbox, reference, .. } = &trial.subject;
    let mut command = rollback(trial.testbed, reference, &sandbox.id);
    let outcome = if trial.dice.bool() {
        command.env("TMPDIR", "/missing");
        "no scratch directory"
    } else {
        let mut spec = Spec(serde_json::from_slice(&fs::read(sandbox.bundle.join("config.json")).unwrap()).unwrap());
        spec.0["hooks"] = serde_json::json!({"createRuntime": [{"path": "/bin/false"}]});
        command.arg("--bundle").arg(trial.testbed.bundle(&spec).unwrap());
        "failing hook"
    };
    fails(&mut command, 128, &["goes on as it was"]);
    outcome
}

pub fn damaged_survivor(trial: &mut Trial) -> &'static str {
    let line = trial.testbed.path("line");
    for name in ["0", "1", "2"] {
        trial.subject.sandbox.snapshot(&line.join(name), &["--leave-running"]).unwrap();
    }
    trial.harm(&line.join("2"), true);
    succeed(trial.testbed.command(Tool::Runsnap, "prune").arg("--keep-last=1").arg(&line)).unwrap();
    assert_eq!(files_in(&line), [line.join("1"), line.join("2")]);
    trial.continue_from(&line.join("1"), false);
    fs::remove_dir_all(line).unwrap();
    "whole one kept"
}

/// While the oldest snapshot is being restored, and the newest is a checkpoint's parent.
pub fn signal_to_prune(trial: &mut Trial) -> &'static str {
    let (line, testbed) = (trial.testbed.path("line"), trial.testbed);
    let step = |trial: &Trial, number: usize| {
        let parent = if number == 0 { trial.subject.reference.clone() } else { line.join((number - 1).to_string()) };
        let mut command = trial.subject.sandbox.checkpoint_command(Tool::Runsnap, &line.join(number.to_string()), &[]);
        command.arg("--leave-running").arg("--parent").arg(parent);
        command
    };
    (0..4).for_each(|number| drop(succeed(&mut step(trial, number)).unwrap()));
    let prune = || {
        let mut command = testbed.command(Tool::Runsnap, "prune");
        command.arg("--keep-last=0").arg(&line).stdout(Stdio::null());
        command
    };
    let mut clone =
        testbed.launch_restore(Tool::Runsnap, &line.join("0"), &trial.subject.sandbox.bundle, &["--detach"]).unwrap();
    let checkpoint = step(trial, 4).stderr(Stdio::piped()).spawn().unwrap();
    trial.wait_for_any_moment();
    trial.interrupt(&mut prune(), 0.2);
    let has_gone = |complaint: &str| {
        ["is being removed", "no directory", "not a snapshot"].iter().any(|words| complaint.contains(words))
    };
    let output = checkpoint.wait_with_output().unwrap();
    assert!(output.status.success() || has_gone(&String::from_utf8_lossy(&output.stderr)), "{output:?}");
    match exit_code(&mut clone.launcher) {
        Some(0) => assert_eq!(clone.confirm("check").unwrap(), trial.subject.expected),
        _ => assert!(has_gone(&clone.errors()), "{}", clone.errors()),
    }
    drop(clone);
    let left: Vec<_> = files_in(&line).into_iter().filter(|path| path.join("manifest.json").exists()).collect();
    left.iter().for_each(|snapshot| drop(testbed.report("verify", snapshot).unwrap()));
    eventually("the loader has ended", || gofers(testbed).is_empty());
    succeed(&mut prune()).unwrap();
    assert!(files_in(&line).iter().all(|directory| files_in(directory).is_empty()), "{:?}", files_in(&line));
    fs::remove_dir_all(&line).unwrap();
    if left.len() == 5 { "nothing removed" } else { "some removed" }
}
