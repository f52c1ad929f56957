//! After any checkpoint there is a whole snapshot, or the workload is still running.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use nix::sys::signal::Signal;
use runsnap_integration::{Tool, files_in};

use super::Trial;
use crate::fake_gpu::keepers;
use crate::loop_disk::LoopDisk;
use crate::support::*;

struct Attempt {
    command: Child,
    snapshot: PathBuf,
    leave_running: bool,
    errors: PathBuf,
}

impl Attempt {
    fn begin(trial: &mut Trial, directory: &Path, stall_seconds: &str) -> Self {
        let (snapshot, leave_running, errors) =
            (directory.join("snapshot"), trial.dice.bool(), trial.testbed.path("errors"));
        let mut command = trial.subject.sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &trial.subject.flags);
        command.arg(format!("--leave-running={leave_running}")).stderr(File::create(&errors).unwrap());
        command.args((trial.dice.u8(..4) == 0).then(|| format!("--parent={}", trial.subject.reference.display())));
        Self {
            command: command.env("RUNSNAP_STALL_SECONDS", stall_seconds).spawn().unwrap(),
            snapshot,
            leave_running,
            errors,
        }
    }

    fn plain(trial: &mut Trial) -> Self {
        Self::begin(trial, &trial.testbed.path(""), "120")
    }

    /// One that succeeds may warn, as of a parent on another file system.
    fn complaints(&self) -> Vec<String> {
        lines(&self.errors).into_iter().filter(|line| !line.starts_with("runsnap: warning:")).collect()
    }

    fn is_running(&mut self) -> bool {
        self.command.try_wait().unwrap().is_none()
    }

    /// The next `runsc checkpoint` that it runs, or that one's gofer.
    fn catch(&mut self, gofer: bool) -> Option<u32> {
        while self.is_running() {
            let is_runsc =
                |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "runsc\n");
            let calls: Vec<_> = children(self.command.id())
                .into_iter()
                .filter(|pid| is_runsc(pid) && has_word(*pid, "checkpoint"))
                .collect();
            let found = if gofer {
                calls.into_iter().flat_map(children).find(|pid| has_word(*pid, "runsc-checkpointgofer"))
            } else {
                calls.first().copied()
            };
            if found.is_some() {
                return found;
            }
        }
        None
    }

    /// `may_leave_data` is for storage on which nothing could be removed.
    fn judge(mut self, trial: &mut Trial, may_leave_data: bool) -> &'static str {
        let (code, errors) = (exit_code(&mut self.command), fs::read_to_string(&self.errors).unwrap());
        let (is_whole, state) = (self.snapshot.join("manifest.json").exists(), status(&trial.subject.sandbox));
        match code {
            Some(0) => assert!(is_whole && state == if self.leave_running { "running" } else { "stopped" }, "{state}"),
            Some(128) => assert!(
                state == "running" && !errors.is_empty() && (may_leave_data || !self.snapshot.exists()),
                "{state}: {errors}"
            ),
            None => assert!(is_whole || (state == "running" && files_in(&self.snapshot).is_empty()), "{state}"),
            _ => panic!("{code:?}: {errors}"),
        }
        if state == "running" {
            assert_eq!(trial.subject.sandbox.confirm("check").unwrap(), trial.subject.expected, "{errors}");
        }
        if !is_whole && (may_leave_data || trial.dice.u8(..4) == 0) && !errors.contains("No space left") {
            trial.subject.sandbox.snapshot(&self.snapshot, &trial.subject.flags).unwrap();
        }
        if self.snapshot.join("manifest.json").exists() {
            // A killed one may have been resumed after its snapshot, or on its way to the end.
            trial.continue_from(&self.snapshot, !is_whole || (code == Some(0) && !self.leave_running));
        }
        let _ = fs::remove_dir_all(&self.snapshot);
        if is_whole { "whole snapshot" } else { "still running" }
    }
}

pub fn full_disk(trial: &mut Trial) -> &'static str {
    let disk = LoopDisk::new(trial.testbed, trial.dice.u64(16..200));
    let (mut attempt, ballast) = (Attempt::begin(trial, &disk.path, "120"), File::create(disk.path.join("ballast")));
    trial.wait_for_any_moment();
    // Takes what is left, so that the check before the checkpoint is not all that is tested.
    let _ = ballast.map(|file| nix::fcntl::fallocate(file, nix::fcntl::FallocateFlags::empty(), 0, 1 << 30));
    if exit_code(&mut attempt.command) != Some(0) {
        assert!(attempt.complaints()[0].contains("No space left"), "{:?}", attempt.complaints());
    }
    attempt.judge(trial, false)
}

pub fn power_cut(trial: &mut Trial) -> &'static str {
    let disk = LoopDisk::new(trial.testbed, 512);
    let mut attempt = Attempt::begin(trial, &disk.path, "120");
    trial.wait_for_any_moment();
    trial.wait_for_any_moment();
    disk.cut_power();
    exit_code(&mut attempt.command);
    disk.reboot();
    attempt.judge(trial, true)
}

pub fn frozen_storage(trial: &mut Trial) -> &'static str {
    let disk = LoopDisk::new(trial.testbed, 512);
    let mut attempt = Attempt::begin(trial, &disk.path, "1");
    trial.wait_for_any_moment();
    disk.freeze();
    eventually("it gives up", || !attempt.is_running() || !attempt.complaints().is_empty());
    if !attempt.complaints().is_empty() {
        assert!(attempt.complaints()[0].contains("has not answered"), "{:?}", attempt.complaints());
        assert_eq!(trial.subject.sandbox.confirm("check").unwrap(), trial.subject.expected);
    }
    disk.thaw();
    if exit_code(&mut attempt.command) != Some(0) {
        let _ = trial.subject.sandbox.verb(Tool::Runsnap, "resume");
    }
    attempt.judge(trial, true)
}

fn hit_gofer(trial: &mut Trial, kind: Signal, stall_seconds: &str) -> &'static str {
    let mut attempt = Attempt::begin(trial, &trial.testbed.path(""), stall_seconds);
    if trial.dice.bool() {
        trial.wait_for_any_moment();
    }
    let gofer = attempt.catch(true).inspect(|pid| signal(*pid, kind));
    exit_code(&mut attempt.command);
    // One that was stopped just after it had done its work is nobody's to kill but ours.
    gofer.into_iter().filter(|pid| gofers(trial.testbed).contains(pid)).for_each(|pid| signal(pid, Signal::SIGKILL));
    attempt.judge(trial, false)
}

pub fn killed_gofer(trial: &mut Trial) -> &'static str {
    hit_gofer(trial, Signal::SIGKILL, "120")
}

pub fn stuck_gofer(trial: &mut Trial) -> &'static str {
    hit_gofer(trial, Signal::SIGSTOP, "2")
}

pub fn killed_runsc(trial: &mut Trial) -> &'static str {
    let mut attempt = Attempt::plain(trial);
    trial.wait_for_any_moment();
    attempt.catch(false).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    attempt.judge(trial, false)
}

fn interrupted(trial: &mut Trial, kind: Signal) -> Attempt {
    let mut attempt = Attempt::plain(trial);
    trial.wait_for_any_moment();
    signal(attempt.command.id(), kind);
    exit_code(&mut attempt.command);
    attempt
}

pub fn sigint(trial: &mut Trial) -> &'static str {
    interrupted(trial, Signal::SIGINT).judge(trial, false)
}

pub fn sigterm(trial: &mut Trial) -> &'static str {
    interrupted(trial, Signal::SIGTERM).judge(trial, false)
}

pub fn sigkill_and_resume(trial: &mut Trial) -> &'static str {
    let attempt = interrupted(trial, Signal::SIGKILL);
    resume_and_judge(trial, attempt)
}

/// For a millisecond or two, the sentry crashes if a call of its fails.
pub fn signal_while_opening(trial: &mut Trial) -> &'static str {
    let mut attempt = Attempt::plain(trial);
    let (gofer, id) = (attempt.catch(true), attempt.command.id());
    let is_served = || {
        files_in(Path::new(&format!("/proc/{id}/task"))).iter().any(|thread| lines(&thread.join("comm")) == ["gofer"])
    };
    while !is_served() && attempt.is_running() {}
    std::thread::sleep(Duration::from_micros(trial.dice.u64(..2000)));
    let victims = [
        (Some(id), Signal::SIGKILL),
        (Some(id), Signal::SIGKILL),
        (Some(id), Signal::SIGTERM),
        (gofer, Signal::SIGKILL),
    ];
    if let Some((Some(pid), kind)) = trial.dice.choice(victims).filter(|_| attempt.is_running()) {
        signal(pid, kind);
    }
    exit_code(&mut attempt.command);
    resume_and_judge(trial, attempt)
}

fn resume_and_judge(trial: &mut Trial, attempt: Attempt) -> &'static str {
    trial.resume(&trial.subject.sandbox.id);
    attempt.judge(trial, false)
}

pub fn sigkill_and_checkpoint(trial: &mut Trial) -> &'static str {
    let (attempt, next) = (interrupted(trial, Signal::SIGKILL), trial.testbed.path("next"));
    match trial.subject.sandbox.snapshot(&next, &[&trial.subject.flags[..], &["--leave-running"]].concat()) {
        Ok(_) => fs::remove_dir_all(next).unwrap(),
        Err(error) => assert!(
            error.to_string().contains("is stopped") && attempt.snapshot.join("manifest.json").exists(),
            "{error}"
        ),
    }
    attempt.judge(trial, false)
}

/// The one fault that may cost the running workload, and then the snapshot is whole.
pub fn killed_keeper(trial: &mut Trial) -> &'static str {
    let mut attempt = Attempt::plain(trial);
    trial.wait_for_any_moment();
    keepers(trial.testbed).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    if exit_code(&mut attempt.command) != Some(122) {
        return attempt.judge(trial, false);
    }
    assert!(attempt.complaints().concat().contains("is whole"), "{:?}", attempt.complaints());
    trial.continue_from(&attempt.snapshot, false);
    fs::remove_dir_all(&attempt.snapshot).unwrap();
    "whole snapshot, stuck workload"
}

/// The client never stops, and every byte must arrive once.
pub fn signal_amid_traffic(trial: &mut Trial) -> &'static str {
    let (snapshot, (veth, mut client)) = (trial.testbed.path("snapshot"), trial.subject.network.take().unwrap());
    let mut command = trial.subject.sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running"]);
    let (has_ended, ended) = std::sync::mpsc::channel::<()>();
    let code = std::thread::scope(|scope| {
        let client = &mut client;
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                assert!(client.is_intact(), "the connection is lost");
            }
        });
        let (code, _) = trial.interrupt(&mut command, 2.0);
        trial.resume(&trial.subject.sandbox.id);
        drop(has_ended);
        code
    });
    trial.subject.network = Some((veth, client));
    let is_whole = trial.testbed.report("verify", &snapshot).is_ok();
    assert!(if is_whole { code != Some(128) } else { code != Some(0) && files_in(&snapshot).is_empty() }, "{code:?}");
    let _ = fs::remove_dir_all(&snapshot);
    if is_whole { "whole snapshot" } else { "still running" }
}

/// The container ends with the child.
pub fn damaged_parent(trial: &mut Trial) -> &'static str {
    let [parent, child] = ["parent", "child"].map(|name| trial.testbed.path(name));
    let with = |trial: &Trial, snapshot, flag| {
        trial.subject.sandbox.snapshot(snapshot, &[&trial.subject.flags[..], &[flag]].concat()).unwrap()
    };
    with(trial, &parent, "--leave-running");
    trial.harm(&parent, false);
    let flag = format!("--parent={}", parent.display());
    assert!(fallbacks(&with(trial, &child, &flag)).contains(&"parent_damaged"));
    trial.continue_from(&child, true);
    [parent, child].iter().for_each(|snapshot| std::fs::remove_dir_all(snapshot).unwrap());
    "written afresh"
}
