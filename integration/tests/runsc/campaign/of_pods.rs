//! A pod outlives its checkpoint, and one whose restore was cut short can be deleted and started again.

use std::fs;
use std::time::Instant;

use runsnap_integration::{Conversation, Spec, Tool, files_in};

use super::Trial;
use crate::shim::{Pod, pause};

const SNAPSHOT: &str = "state/snapshots/team/warm";

fn start<'a>(trial: &Trial<'a, '_>) -> (Pod<'a>, Conversation, String) {
    let mut pod = Pod::new(trial.testbed, "original");
    let mut workload = pod.start(pause(), &Spec::workload("--dense 32"));
    let expected = workload.expect_ready().and_then(|()| workload.confirm("check")).unwrap();
    (pod, workload, expected)
}

fn start_clone(pod: &mut Pod) -> Conversation {
    pod.start(pause().annotate("dev.runsnap.restore-from", "warm"), &Spec::workload("--dense 32"))
}

fn finish(trial: &Trial, expected: &str) {
    assert_eq!(start_clone(&mut Pod::new(trial.testbed, "last")).confirm("check").unwrap(), expected);
    fs::remove_dir_all(trial.testbed.path(SNAPSHOT)).unwrap();
    assert_eq!(files_in(&trial.testbed.path("root/runsnap-pods")), [] as [String; 0]);
}

pub fn signal_to_checkpoint(trial: &mut Trial) -> &'static str {
    let ((pod, mut workload, expected), snapshot) = (start(trial), trial.testbed.path(SNAPSHOT));
    let mut command = trial.testbed.command(Tool::Runsnap, "checkpoint");
    trial.interrupt(command.args(["--leave-running", "--image-path"]).arg(&snapshot).arg("team/original"), 2.0);
    trial.resume("original");
    assert_eq!(workload.confirm("check").unwrap(), expected);
    let is_whole = snapshot.join("manifest.json").exists();
    (!is_whole).then(|| pod.snapshot("team/original", SNAPSHOT, &[]));
    drop(pod);
    finish(trial, &expected);
    if is_whole { "whole snapshot" } else { "still running" }
}

pub fn killed_call(trial: &mut Trial) -> &'static str {
    let (original, _workload, expected) = start(trial);
    original.snapshot("original", SNAPSHOT, &[]);
    drop(original);
    let mut clone = Pod::new(trial.testbed, "clone");
    clone.kill_at = Some(Instant::now() + trial.subject.usual_time.mul_f64(4.0 * trial.dice.f64()));
    let (mut workload, has_failed) = (start_clone(&mut clone), clone.has_failed);
    assert!(has_failed || workload.confirm("check").unwrap() == expected);
    drop(clone);
    finish(trial, &expected);
    if has_failed { "deleted" } else { "restored in time" }
}
