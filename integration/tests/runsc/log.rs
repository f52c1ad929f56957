//! What an operator can read afterwards.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use runsnap_integration::{Testbed, Tool, files_in, succeed};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn has_in_order(log: &str, phrases: &[&str]) {
    phrases.iter().fold(log, |rest, phrase| rest.split_once(phrase).unwrap_or_else(|| panic!("{phrase:?}: {log}")).1);
}

/// The command, in a mount namespace whose `/dev/log` is the testbed's socket.
fn with_system_log(testbed: &Testbed, command: &Command) -> Command {
    let script = r#"mount -t tmpfs dev /dev && mknod /dev/null c 1 3 && ln -s "$0/syslog" /dev/log && exec "$@""#;
    let mut wrapped = Command::new("unshare");
    wrapped.args(["--mount", "sh", "-c", script]).arg(testbed.path(""));
    wrapped.arg(command.get_program()).args(command.get_args());
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped
}

#[test]
fn the_system_log_has_each_operation_and_its_failure_without_being_asked() {
    let testbed = testbed();
    let daemon = UnixDatagram::bind(testbed.path("syslog")).unwrap();
    daemon.set_nonblocking(true).unwrap();
    let received = || {
        let mut bytes = [0; 4096];
        let next =
            || daemon.recv(&mut bytes).ok().map(|count| String::from_utf8_lossy(&bytes[..count]).into_owned() + "\n");
        std::iter::from_fn(next).collect::<String>()
    };
    let (sandbox, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    let checkpoint =
        || with_system_log(&testbed, &sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--leave-running"]));
    let output = checkpoint().output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let said =
        ["<30>runsnap[", "checkpoint", &sandbox.id, "began", "saved to", "pause_seconds=", "finished", "pre-copy 0."];
    has_in_order(&received(), &said);

    fails(&mut checkpoint(), 128, &["already holds"]);
    has_in_order(&received(), &["began", "<27>runsnap[", "failed: ", "already holds"]);
    fails(checkpoint().env("RUNSNAP_SYSTEM_LOG", "off"), 128, &["already holds"]);
    assert_eq!(received(), "");
}

#[test]
fn runsnap_log_shows_the_steps_and_the_gofer_on_standard_error() {
    let testbed = testbed();
    let (sandbox, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]);
    fails(checkpoint.env("RUNSNAP_LOG", "loud"), 128, &["RUNSNAP_LOG is \"loud\"", "debug"]);
    let steps = ["step: Pause", " pause -- ", "step: Save", "step: AwaitPublishing", "step: KillTasks", "finished"];
    has_in_order(&fails(checkpoint.env("RUNSNAP_LOG", "DEBUG\r"), 0, &[]), &steps);

    let mut restore = testbed.command(Tool::Runsnap, "restore");
    let (clone, _) = restored_with_report(&testbed, restore.env("RUNSNAP_LOG", "info"), &snapshot, &sandbox.bundle);
    has_in_order(&clone.errors(), &["\"restore\"", "\"load\"", "loaded bytes=", "finished", "GPU and last pages"]);

    let mut inspect = testbed.command(Tool::Runsnap, "inspect");
    let log = fails(inspect.env("RUNSNAP_LOG", "trace").arg("s3://key:hidden@bucket/a"), 128, &["a malformed URL"]);
    assert!(!log.contains("hidden"), "{log}");
}

#[test]
fn runscs_debug_log_gets_our_lines_in_its_format() {
    let mut testbed = testbed();
    let (log, snapshot) = (testbed.path("logs/debug.json"), testbed.path("snapshot"));
    testbed.globals.extend([
        "--debug".into(),
        "--debug-log-format=json".into(),
        format!("--debug-log={}", log.display()),
    ]);
    let sandbox = start(&testbed, "--dense 8");
    sandbox.snapshot(&snapshot, &[]).unwrap();
    restored_with_report(&testbed, &mut testbed.command(Tool::Runsnap, "restore"), &snapshot, &sandbox.bundle);
    // Not by lines, since runsc ends each of its own in a second write.
    let all = serde_json::Deserializer::from_reader(std::io::BufReader::new(fs::File::open(&log).unwrap()))
        .into_iter::<Value>();
    let ours: String = all
        .map_while(Result::ok)
        .map(|line| line["msg"].to_string())
        .filter(|text| text.contains("runsnap["))
        .collect();
    has_in_order(&ours, &["step: Pause", "saved to", "loaded bytes="]);
    assert_eq!(files_in(&testbed.path("logs")), [log]);
}

#[test]
fn what_a_sandbox_triggers_is_rationed_and_cannot_forge_a_line() {
    let testbed = testbed();
    let (directory, log) = (testbed.path("prepared"), testbed.path("debug.txt"));
    succeed(testbed.command(Tool::Runsnap, "prepare").arg(&directory)).unwrap();
    let (mut client, server) = UnixStream::pair().unwrap();
    let mut command = Command::new(&testbed.runsnap);
    command.arg0("runsc-checkpointgofer").args(["--debug=true", "--debug-log-fd=2", "checkpointgofer"]);
    command.args(["-sock-fd=0", "-gcs-opts-fd=1", "-allow-checkpoint-writes"]).stdin(OwnedFd::from(server));
    command.stdout(fs::File::open(directory.join("gcs_opts.json")).unwrap()).stderr(fs::File::create(&log).unwrap());
    let mut gofer = command.spawn().unwrap();
    drop(command);
    let call = json!({"method": "AsyncFileServer.Open", "arg": {"path": "a\nforged", "mode": 2}}).to_string();
    let mut replies = serde_json::Deserializer::from_reader(client.try_clone().unwrap()).into_iter::<Value>();
    let refused = std::iter::from_fn(|| client.write_all(call.as_bytes()).ok().and_then(|()| replies.next()?.ok()));
    assert!(refused.count() > 30 && exit_code(&mut gofer) == Some(0));
    let lines = lines(&log);
    assert_eq!(lines.iter().filter(|line| line.contains("refused a call")).count(), 10);
    assert!(lines.len() < 20 && lines.iter().all(|line| line.contains(" runsnap[")), "{lines:?}");
}
