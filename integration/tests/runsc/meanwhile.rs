//! Other commands and signals that arrive during a checkpoint.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::gpu_spec;
use crate::loop_disk::LoopDisk;
use crate::support::*;

/// A checkpoint that stays in its pause until it is continued.
fn in_its_pause(testbed: &Testbed, sandbox: &Sandbox, name: &str, flag: &str) -> Child {
    let checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path(name), &[flag]).spawn().unwrap();
    spin_until("it saves", || children(checkpoint.id()).into_iter().any(|pid| has_word(pid, "--leave-running=true")));
    signal(checkpoint.id(), Signal::SIGSTOP);
    checkpoint
}

#[test]
fn other_commands_wait_for_the_pause_to_end() {
    let testbed = testbed();
    for (words, flag, expected) in [
        (&["kill", "KILL"][..], "--leave-running", "stopped"),
        (&["kill", "KILL"], "--direct=false", "stopped"),
        (&["pause"], "--leave-running", "paused"),
        (&["resume"], "--leave-running", "running"),
        (&["exec", "/bin/true"], "--leave-running", "running"),
    ] {
        let sandbox = start(&testbed, "--dense 64");
        (words == ["resume"]).then(|| sandbox.verb(Tool::Runsc, "pause").unwrap());
        let mut checkpoint = in_its_pause(&testbed, &sandbox, &sandbox.id, flag);
        let mut command = testbed.command(Tool::Runsnap, words[0]).arg(&sandbox.id).args(&words[1..]).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(300));
        signal(checkpoint.id(), Signal::SIGCONT);
        assert_eq!([exit_code(&mut command), exit_code(&mut checkpoint)], [Some(0); 2], "{words:?}");
        eventually("it takes effect", || status(&sandbox) == expected);
        testbed.report("verify", &testbed.path(&sandbox.id)).unwrap();
    }
}

#[test]
fn a_pause_during_the_precopy_holds_and_the_checkpoint_succeeds() {
    let testbed = testbed();
    let (mut sandbox, disk) = (start(&testbed, "--dense 256"), LoopDisk::new(&testbed, 1024));
    let expected = sandbox.confirm("check").unwrap();
    for tool in [Tool::Runsc, Tool::Runsnap] {
        let snapshot = disk.path.join(format!("{tool:?}"));
        let mut command = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running", "--json"]);
        let checkpoint = command.stdout(Stdio::piped()).spawn().unwrap();
        spin_until("it writes", || !packs(&snapshot).is_empty());
        disk.freeze();
        let paused = sandbox.verb(tool, "pause");
        disk.thaw();
        let output = checkpoint.wait_with_output().unwrap();
        assert!(
            paused.is_ok() && String::from_utf8_lossy(&output.stdout).contains(r#""status":"paused""#),
            "{output:?}"
        );
        assert_eq!(status(&sandbox), "paused");
        sandbox.verb(tool, "resume").unwrap();
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn a_killed_checkpoint_undoes_no_later_pause_and_refuses_no_signal() {
    let testbed = testbed();
    let sandbox = start(&testbed, "--dense 64");
    let kill_one = |name| {
        let mut checkpoint = in_its_pause(&testbed, &sandbox, name, "--leave-running");
        checkpoint.kill().and_then(|()| checkpoint.wait()).unwrap();
        eventually("its runsc ends", || processes(&testbed).into_iter().all(|pid| !has_word(pid, "checkpoint")));
    };
    kill_one("first");
    sandbox.verb(Tool::Runsc, "resume").and_then(|_| sandbox.verb(Tool::Runsc, "pause")).unwrap();
    assert_eq!(sandbox.snapshot(&testbed.path("second"), &["--leave-running"]).unwrap()["status"], "paused");
    sandbox.verb(Tool::Runsnap, "resume").unwrap();
    kill_one("third");
    succeed(testbed.command(Tool::Runsnap, "kill").args([&sandbox.id, "KILL"])).unwrap();
    eventually("it ends", || status(&sandbox) == "stopped");
}

#[test]
fn a_storm_of_interrupts_never_leaves_the_container_paused() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 16");
    for round in 0..40 {
        let mut command =
            sandbox.checkpoint_command(Tool::Runsnap, &testbed.path(&round.to_string()), &["--leave-running"]);
        let mut checkpoint = command.process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        while checkpoint.try_wait().unwrap().is_none()
            && !children(checkpoint.id()).into_iter().any(|pid| has_word(pid, "pause"))
        {}
        while checkpoint.try_wait().unwrap().is_none() {
            let _ = killpg(nix::unistd::Pid::from_raw(checkpoint.id() as i32), Signal::SIGINT);
            std::thread::sleep(Duration::from_micros(100));
        }
        let output = checkpoint.wait_with_output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 128)) && status(&sandbox) == "running", "{output:?}");
    }
    sandbox.confirm("check").unwrap();
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let testbed = testbed();
    let sandbox = start(&testbed, "--dense 64");
    let ours = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &[]);
    let mut command = Command::new("nohup");
    command
        .arg(ours.get_program())
        .args(ours.get_args())
        .envs(ours.get_envs().map(|(name, value)| (name, value.unwrap())));
    let mut checkpoint = command.stdout(Stdio::null()).spawn().unwrap();
    spin_until("it has begun", || !children(checkpoint.id()).is_empty());
    while checkpoint.try_wait().unwrap().is_none() {
        signal(checkpoint.id(), Signal::SIGHUP);
        std::thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(exit_code(&mut checkpoint), Some(0));
}

#[test]
fn a_host_fifo_with_an_idle_writer_does_not_freeze_the_workload() {
    let mut testbed = testbed();
    testbed.globals.push("--host-fifo=open".into());
    let script = "exec 3</log/calls; echo ready; read go; while read line <&3; do echo $line; done";
    let (spec, fifo) = with_log(&testbed, Spec::new(&["/bin/sh", "-c", script]));
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _writer = fs::File::options().read(true).write(true).open(&fifo).unwrap();
    let echoes = |sandbox: &mut Sandbox| fs::write(&fifo, "one\n").is_ok() && sandbox.read().unwrap() == "one";
    for is_reading in [false, true] {
        let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
        let snapshot = testbed.path(&sandbox.id);
        assert!(!is_reading || (sandbox.tell("go").is_ok() && echoes(&mut sandbox)));
        succeed(
            sandbox
                .checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running"])
                .env("RUNSNAP_STALL_SECONDS", "5"),
        )
        .unwrap();
        assert!((is_reading || sandbox.tell("go").is_ok()) && echoes(&mut sandbox));
        let bundle = sandbox.bundle.clone();
        drop(sandbox);
        let mut clone = testbed.restore(Tool::Runsnap, &snapshot, &bundle, &[]).unwrap();
        assert!((is_reading || clone.tell("go").is_ok()) && echoes(&mut clone));
    }
}

#[test]
fn what_a_killed_run_or_restore_has_left_is_swept() {
    let testbed = testbed();
    let (spec, snapshot) = (gpu_spec(&testbed, "", KNOWN_DRIVER), testbed.path("snapshot"));
    let original = testbed.start(Tool::Runsnap, &spec).unwrap();
    original.snapshot(&snapshot, &["--leave-running"]).unwrap();
    // It hangs where it would create the container.
    let slow = runsc_with_detour(&testbed, "--detach", "exec sleep 99");
    let count = || ["state/bundles", "tmp"].map(|name| files_in(&testbed.path(name)).len());
    let sweep = || drop(testbed.command(Tool::Runsnap, "delete").arg("none").output());
    for (verb, flag, scratch) in
        [("run", "--detach".into(), 0), ("restore", format!("--image-path={}", snapshot.display()), 1)]
    {
        let mut command = testbed.command(Tool::Runsnap, verb);
        command.env("RUNSNAP_RUNSC", &slow);
        let mut clone = testbed.launch_command(command.args(["--detach", &flag]), &original.bundle).unwrap();
        eventually("it has started runsc", || {
            children(clone.launcher.id()).into_iter().any(|pid| has_word(pid, "sleep"))
        });
        sweep();
        assert_eq!(count(), [2, scratch]);
        clone.launcher.kill().and_then(|()| clone.launcher.wait()).unwrap();
        sweep();
        assert_eq!((count(), files_in(&testbed.path("state/pending")).len()), ([1, 0], 0));
    }
    original.snapshot(&testbed.path("again"), &[]).unwrap();
}
