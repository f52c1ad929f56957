//! runsnap in runsc's place.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runsnap_integration::{Spec, Tool, succeed};

use crate::support::*;

const NO_FLAGS: &[&str] = &[];

#[test]
fn other_verbs_give_what_runsc_gives() {
    let testbed = testbed();
    let sandbox = start(&testbed, "");
    for words in [
        &["state", &sandbox.id][..],
        &["list", "-quiet"],
        &["state", "nobody"],
        &["exec", &sandbox.id, "/bin/sh", "-c", "echo a; echo b >&2; exit 7"],
    ] {
        let [stock, ours] = [Tool::Runsc, Tool::Runsnap]
            .map(|tool| testbed.command(tool, words[0]).args(&words[1..]).output().unwrap());
        assert_eq!(ours, stock);
    }
}

#[test]
fn every_boolean_that_runsc_lists_is_known_as_one() {
    let testbed = testbed();
    let listing = testbed.command(Tool::Runsc, "flags").output().unwrap();
    let listing = String::from_utf8([listing.stdout, listing.stderr].concat()).unwrap();
    let booleans: Vec<_> =
        listing.lines().filter_map(|line| line.strip_prefix("  -")).filter(|flag| !flag.contains(' ')).collect();
    assert!(booleans.len() > 30, "{listing}");
    for flag in booleans.into_iter().filter(|flag| *flag != "version") {
        fails(
            testbed.command(Tool::Runsnap, &format!("-{flag}")).args(["inspect", "/nowhere"]),
            128,
            &["there is no directory"],
        );
    }
}

#[test]
fn an_attached_container_ends_with_status_0_and_does_no_work_past_its_snapshot() {
    let testbed = testbed();
    let bundle = testbed.bundle(&Spec::workload("--dense 8")).unwrap();
    let (mut original, snapshot) =
        (testbed.launch(Tool::Runsnap, "run", &bundle, NO_FLAGS).unwrap(), testbed.path("snapshot"));
    original.expect_ready().unwrap();
    eventually("the container runs", || status(&original) == "running");
    let mut checkpoint = original.checkpoint_command(Tool::Runsnap, &snapshot, &[]).spawn().unwrap();
    eventually("the snapshot is published", || snapshot.join("manifest.json").exists());
    let _ = original.tell("check");
    assert!(checkpoint.wait().unwrap().success());
    assert_eq!(original.launcher.wait().unwrap().code(), Some(0));
    assert_eq!(original.read_or_end().unwrap(), None, "it answered after its snapshot");

    let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &bundle, &[]).unwrap();
    clone.confirm("check").unwrap();
    clone.tell("exit 42").unwrap();
    assert_eq!(clone.launcher.wait().unwrap().code(), Some(42));
}

#[test]
fn a_signal_ends_an_attached_restore_as_it_ends_runsc() {
    let testbed = testbed();
    let original = start_bare(&testbed, "");
    succeed(&mut original.checkpoint_command(Tool::Runsc, &testbed.path("stock"), &["--leave-running"])).unwrap();
    original.snapshot(&testbed.path("ours"), &[]).unwrap();
    let [stock, ours] = [(Tool::Runsc, "stock"), (Tool::Runsnap, "ours")].map(|(tool, image)| {
        let mut clone = testbed.launch_restore(tool, &testbed.path(image), &original.bundle, &[]).unwrap();
        clone.confirm("check").unwrap();
        kill(Pid::from_raw(clone.launcher.id() as i32), Signal::SIGTERM).unwrap();
        clone.launcher.wait().unwrap()
    });
    assert_eq!((ours.signal(), ours.code()), (stock.signal(), stock.code()));
}

#[test]
fn dockers_spelling_works_and_a_paused_container_stays_paused() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 8");
    let (expected, snapshot) = (original.confirm("check").unwrap(), testbed.path("snapshot"));
    fs::create_dir(&snapshot).unwrap();
    original.verb(Tool::Runsnap, "pause").unwrap();
    let mut checkpoint = testbed.command(Tool::Runsnap, "--log");
    checkpoint
        .arg(testbed.path("log.json"))
        .args(["-log-format", "json", "checkpoint", &original.id, "-image-path"])
        .arg(&snapshot);
    let flags =
        "--work-path /tmp -leave-running=t -direct --compression none --state-engine=wire --cuda-checkpoint-sequential";
    let output = checkpoint.args(flags.split(' ')).output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(), "{output:?}");
    assert_eq!(status(&original), "paused");
    original.verb(Tool::Runsnap, "resume").unwrap();
    assert_eq!(original.confirm("check").unwrap(), expected);

    let pid_file = testbed.path("pid");
    let flags = ["--work-path", "/tmp", "--pid-file", pid_file.to_str().unwrap(), "-no-subreaper", "--direct-io", "on"];
    let mut clone = testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &flags).unwrap();
    assert_eq!(clone.confirm("check").unwrap(), expected);
    assert_eq!(fs::read_to_string(pid_file).unwrap(), clone.state().unwrap()["pid"].to_string());

    clone.verb(Tool::Runsnap, "pause").unwrap();
    clone.snapshot(&testbed.path("last"), &[]).unwrap();
    assert_eq!(status(&clone), "paused");
    clone.verb(Tool::Runsnap, "resume").unwrap();
    eventually("the container stops", || status(&clone) == "stopped");
}

#[test]
fn stock_images_are_restored_and_flate_gives_one_with_a_warning() {
    let testbed = testbed();
    let mut original = start_bare(&testbed, "--dense 8");
    let (expected, plain, flate) = (original.confirm("check").unwrap(), testbed.path("plain"), testbed.path("flate"));
    succeed(&mut original.checkpoint_command(Tool::Runsc, &plain, &["--leave-running"])).unwrap();
    fails(
        &mut original.checkpoint_command(Tool::Runsnap, &flate, &["--compression=flate-best-speed"]),
        0,
        &["warning", "stock image"],
    );
    assert_eq!(status(&original), "stopped");
    restored(&testbed, &plain, &original.bundle, &expected);
    restored(&testbed, &flate, &original.bundle, &expected);
    testbed.restore(Tool::Runsc, &flate, &original.bundle, &[]).unwrap().confirm("check").unwrap();
}

#[test]
fn a_missing_or_old_runsc_is_named_with_the_remedy() {
    let testbed = testbed();
    let (snapshot, old, log) = (testbed.path("snapshot"), testbed.path("old-runsc"), testbed.path("log.json"));
    write_script(&old, "echo runsc version release-20240729.0");
    let checkpoint = || {
        let mut command = testbed.command(Tool::Runsnap, "--log");
        command.arg(&log).args(["checkpoint", "nobody", "--image-path"]).arg(&snapshot);
        command
    };
    fails(
        checkpoint().env_remove("RUNSNAP_RUNSC").env("PATH", "/nowhere"),
        128,
        &["no runsc on PATH", "RUNSNAP_RUNSC"],
    );
    fails(checkpoint().env("RUNSNAP_RUNSC", &testbed.runsnap), 128, &["does not name a runsc"]);
    fails(checkpoint().env("RUNSNAP_RUNSC", &old), 128, &["release-20240729.0", "older than", "install"]);
    fails(&mut checkpoint(), 128, &["no container \"nobody\"", "--root"]);
    fails(checkpoint().arg("--leave-running=maybe"), 2, &["true or false"]);
    assert!(!snapshot.exists());
    for (line, words) in lines(&log).iter().rev().zip(["true or false", "no container"]) {
        let entry: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(entry["level"] == "error" && entry["msg"].as_str().unwrap().contains(words), "{entry}");
    }
    assert!(succeed(testbed.command(Tool::Runsnap, "checkpoint").arg("--help")).unwrap().contains("--leave-running"));
}
