//! After a checkpoint to a URL there is a whole snapshot, or the workload is still running.

use std::path::Path;
use std::process::{Command, Stdio};

use runsnap_integration::{Fault, Link, Tool, succeed};

use super::Trial;
use crate::support::*;

const PREFIX: &str = "bucket/campaign";

fn url(name: &str) -> String {
    format!("s3://{PREFIX}/{name}")
}

fn checkpoint(trial: &mut Trial, name: &str) -> Command {
    let mut command = trial.subject.sandbox.checkpoint_command(Tool::Runsnap, url(name).as_ref(), &trial.subject.flags);
    command.args(["--leave-running", &format!("--shared-packs={}", trial.dice.u8(..4) > 0)]);
    command
}

fn judge(trial: &mut Trial, code: Option<i32>, complaint: &str) -> &'static str {
    trial.proxy.set(Link::default());
    trial.resume(&trial.subject.sandbox.id);
    assert_eq!(trial.subject.sandbox.confirm("check").unwrap(), trial.subject.expected, "{complaint}");
    let snapshot = url("last");
    let verdict = trial.testbed.report("verify", Path::new(&snapshot));
    match &verdict {
        Ok(_) => trial.continue_from(Path::new(&snapshot), false),
        Err(error) => assert!(code != Some(0) && error.to_string().contains("not a snapshot"), "{error}: {complaint}"),
    }
    assert_eq!(trial.subject.sandbox.confirm("check").unwrap(), trial.subject.expected);
    eventually("the loader has ended", || gofers(trial.testbed).is_empty());
    succeed(trial.s3.rclone().arg("delete").arg(format!("s3:{PREFIX}"))).unwrap();
    if verdict.is_ok() { "whole snapshot" } else { "still running" }
}

pub fn failing_server(trial: &mut Trial) -> &'static str {
    let faults = [Fault::Status(403), Fault::Status(500), Fault::Dropped, Fault::CutAfter(0), Fault::Silence];
    let (fault, mut answers) = (trial.dice.choice(faults).unwrap(), 0..trial.dice.u8(..14));
    let choose = move |_: &str| answers.next().is_none().then_some(fault);
    trial.proxy.set(Link { fault: Some(Box::new(choose)), ..Link::default() });
    let output = checkpoint(trial, "last").env("RUNSNAP_STALL_SECONDS", "3").output().unwrap();
    let (code, complaint) = (output.status.code(), String::from_utf8_lossy(&output.stderr));
    assert!(matches!(code, Some(0 | 128)), "{fault:?}, {code:?}: {complaint}");
    judge(trial, code, &complaint)
}

pub fn signal_to_checkpoint(trial: &mut Trial) -> &'static str {
    let mut command = checkpoint(trial, "last");
    let (code, complaint) = trial.interrupt(&mut command, 4.0);
    judge(trial, code, &complaint)
}

/// Just before the index or the manifest is written.
pub fn removed_object(trial: &mut Trial) -> &'static str {
    let (last, mut remove) = (trial.dice.choice(["/index.bin", "/manifest.json"]).unwrap(), trial.s3.rclone());
    remove.args(["delete", "--include=*.pack", &format!("s3:{PREFIX}")]);
    let choose = move |line: &str| {
        (line.starts_with("PUT") && line.contains(last)).then(|| succeed(&mut remove).unwrap());
        None
    };
    trial.proxy.set(Link { fault: Some(Box::new(choose)), ..Link::default() });
    let complaint = fails(&mut checkpoint(trial, "last"), 128, &["was removed or changed"]);
    judge(trial, Some(128), &complaint)
}

/// The prune is after the parent.
pub fn pruned_meanwhile(trial: &mut Trial) -> &'static str {
    succeed(checkpoint(trial, "first").arg("--label=old=yes")).unwrap();
    let mut child = checkpoint(trial, "last");
    let child = child.args(["--parent", &url("first")]).stderr(Stdio::piped()).spawn().unwrap();
    trial.wait_for_any_moment();
    succeed(trial.testbed.command(Tool::Runsnap, "prune").args(["--label=old", &url("")])).unwrap();
    let output = child.wait_with_output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() || complaint.contains("parent") || complaint.contains("is being removed"),
        "{complaint}"
    );
    judge(trial, output.status.code(), &complaint)
}
