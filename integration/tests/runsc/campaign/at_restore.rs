//! Damage is found and named, and never reaches the workload.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use runsnap_integration::{Spec, Testbed, Tool, files_in};

use super::Trial;
use crate::fake_gpu::keepers;
use crate::support::*;

/// `harm` gets a file of a copy of the snapshot, and its length.
fn damaged(trial: &mut Trial, harm: impl FnOnce(&mut Trial, &Path, u64)) -> &'static str {
    let copy = trial.testbed.path("copy");
    fs::create_dir(&copy).unwrap();
    for file in files_in(&trial.subject.reference) {
        fs::copy(&file, copy.join(file.file_name().unwrap())).unwrap();
    }
    let file = trial.dice.choice(files_in(&copy)).unwrap();
    harm(trial, &file, file.metadata().unwrap().len());

    let status = if copy.join("manifest.json").symlink_metadata().is_ok() { 120 } else { 128 };
    let message = fails(trial.testbed.command(Tool::Runsnap, "verify").arg(&copy), status, &[]);
    let is_changed =
        |file: &&PathBuf| fs::read(file).ok() != fs::read(trial.subject.reference.join(file.file_name().unwrap())).ok();
    let names = |file: &PathBuf| message.contains(file.file_name().unwrap().to_str().unwrap());
    assert!(
        names(&file) || files_in(&copy).iter().filter(|file| names(file)).any(|file| is_changed(&file)),
        "{message}"
    );

    let flags = trial.dice.choice([&[][..], &["--detach"], &["--detach", "--background=false"]]).unwrap();
    let mut clone = trial.testbed.launch_restore(Tool::Runsnap, &copy, &trial.subject.sandbox.bundle, flags).unwrap();
    // It may answer rightly, if the damage is in a page that it does not need for that.
    let answer = clone.ask_or_end("check").unwrap();
    assert!(answer.as_ref().is_none_or(|answer| *answer == trial.subject.expected), "{answer:?}");
    eventually("the cause is told", || clone.errors().contains(copy.to_str().unwrap()));
    let code = exit_code(&mut clone.launcher);
    assert!(code == Some(status) || (code == Some(0) && flags == ["--detach"]), "{code:?}: {}", clone.errors());
    eventually("the sandbox ends", || clone.state().map_or(true, |state| state["status"] == "stopped"));
    fs::remove_dir_all(copy).unwrap();
    if code == Some(0) { "ended after --detach" } else { "refused" }
}

fn set_len(file: &Path, len: u64) {
    File::options().write(true).open(file).unwrap().set_len(len).unwrap();
}

pub fn cut(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, len| set_len(file, trial.dice.u64(..len)))
}

pub fn emptied(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, len| {
        [0, if trial.dice.bool() { len } else { 0 }].into_iter().for_each(|len| set_len(file, len))
    })
}

pub fn flipped(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, len| flip_bit(file, trial.dice.u64(..len)))
}

pub fn swapped(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, _| {
        let others: Vec<_> = files_in(file.parent().unwrap()).into_iter().filter(|other| other != file).collect();
        let (other, spare) = (trial.dice.choice(others).unwrap(), file.with_extension("spare"));
        [(file, &*spare), (&other, file), (&spare, &other)]
            .into_iter()
            .for_each(|(from, to)| fs::rename(from, to).unwrap());
    })
}

pub fn removed(trial: &mut Trial) -> &'static str {
    damaged(trial, |_, file, _| fs::remove_file(file).unwrap())
}

pub fn linked(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, _| {
        fs::remove_file(file).unwrap();
        std::os::unix::fs::symlink(trial.subject.reference.join(file.file_name().unwrap()), file).unwrap();
    })
}

pub fn oversized(trial: &mut Trial) -> &'static str {
    damaged(trial, |trial, file, len| set_len(file, len + (1 << trial.dice.u8(..42))))
}

pub fn killed_loader(trial: &mut Trial) -> &'static str {
    kill_during_restore(trial, gofers, 120)
}

pub fn killed_keeper(trial: &mut Trial) -> &'static str {
    kill_during_restore(trial, keepers, 600)
}

fn kill_during_restore(trial: &mut Trial, victims: fn(&Testbed) -> Vec<u32>, within_milliseconds: u64) -> &'static str {
    let subject = &trial.subject;
    let mut clone = trial
        .testbed
        .launch_restore(Tool::Runsnap, &subject.reference, &subject.sandbox.bundle, &["--detach"])
        .unwrap();
    while victims(trial.testbed).is_empty() && clone.launcher.try_wait().unwrap().is_none() {}
    std::thread::sleep(std::time::Duration::from_millis(trial.dice.u64(..within_milliseconds)));
    victims(trial.testbed).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    let answer = clone.ask_or_end("check").unwrap();
    assert!(answer.as_ref().is_none_or(|answer| *answer == subject.expected), "{answer:?}");
    exit_code(&mut clone.launcher);
    if answer.is_some() {
        return "loaded in time";
    }
    eventually("the sandbox ends", || clone.state().map_or(true, |state| state["status"] == "stopped"));
    "ended"
}

pub fn changed_spec(trial: &mut Trial) -> &'static str {
    let mut spec =
        Spec(serde_json::from_slice(&fs::read(trial.subject.sandbox.bundle.join("config.json")).unwrap()).unwrap());
    let (pointer, value, words) = trial
        .dice
        .choice([
            ("/process/cwd", "/usr".into(), "process.cwd"),
            ("/process/args/2", "1".into(), "process.args[2]"),
            ("/process/user/uid", serde_json::json!(7), "process.user.uid"),
            ("/mounts/2/options/1", "rw".into(), "mount at /usr"),
        ])
        .unwrap();
    *spec.0.pointer_mut(pointer).unwrap() = value;
    let mut restore = trial.testbed.command(Tool::Runsnap, "restore");
    restore.arg("--image-path").arg(&trial.subject.reference).arg("--bundle").arg(trial.testbed.bundle(&spec).unwrap());
    assert!(fails(restore.arg("clone"), 121, &[words]).len() < 300);
    "refused"
}
