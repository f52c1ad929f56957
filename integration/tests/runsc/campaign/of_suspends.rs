//! Whatever meets a suspend or a resume, one more resume brings the GPU back.

use std::fs::{self, File};
use std::process::Command;

use runsnap_integration::{Tool, files_in, succeed};

use super::Trial;
use crate::loop_disk::LoopDisk;
use crate::support::*;
use crate::suspend::{command, on_storage};

fn suspend(trial: &mut Trial) -> Command {
    let mut suspend = command(trial.testbed, "suspend", &trial.subject.sandbox, &[]);
    suspend.args(trial.dice.bool().then(|| on_storage(trial.testbed)));
    suspend
}

fn bring_back(trial: &mut Trial) -> &'static str {
    let is_listed = json(&mut trial.testbed.command(Tool::Runsnap, "suspended"))["suspended"][0].is_object();
    is_listed.then(|| trial.subject.sandbox.verb(Tool::Runsnap, "resume").unwrap());
    // One that was killed at its very end has left only its lock.
    trial.resume(&trial.subject.sandbox.id);
    assert_eq!(trial.subject.sandbox.confirm("check").unwrap(), trial.subject.expected);
    // A copy on storage is kept until the container goes.
    trial.continue_from(&trial.subject.reference.clone(), false);
    assert!(files_in(&trial.testbed.path("storage")).is_empty());
    if is_listed { "resumed" } else { "running" }
}

pub fn signal_to_suspend(trial: &mut Trial) -> &'static str {
    let mut suspend = suspend(trial);
    trial.interrupt(&mut suspend, 1.0);
    bring_back(trial)
}

pub fn signal_to_resume(trial: &mut Trial) -> &'static str {
    succeed(&mut suspend(trial)).unwrap();
    trial.interrupt(&mut command(trial.testbed, "resume", &trial.subject.sandbox, &[]), 0.7);
    bring_back(trial)
}

pub fn full_disk(trial: &mut Trial) -> &'static str {
    let (disk, errors) = (LoopDisk::new(trial.testbed, trial.dice.u64(16..160)), trial.testbed.path("errors"));
    let mut suspend = command(trial.testbed, "suspend", &trial.subject.sandbox, &[]);
    suspend.arg("--image-path").arg(&disk.path).stderr(File::create(&errors).unwrap());
    let (mut suspend, ballast) = (suspend.spawn().unwrap(), File::create(disk.path.join("ballast")));
    trial.wait_for_any_moment();
    let _ = ballast.map(|file| nix::fcntl::fallocate(file, nix::fcntl::FallocateFlags::empty(), 0, 1 << 30));
    let (code, complaint) = (exit_code(&mut suspend), fs::read_to_string(errors).unwrap());
    assert!(code == Some(0) || (code == Some(128) && complaint.contains("No space left")), "{code:?}: {complaint}");
    bring_back(trial)
}
