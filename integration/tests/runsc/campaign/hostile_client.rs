//! The real gofer process, with a stand-in for the sentry that sends what it must not.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use runsnap_integration::{Tool, files_in, succeed};
use serde_json::{Value, json};

use super::Trial;
use crate::support::*;

pub fn flood(trial: &mut Trial) -> &'static str {
    let (reads, directory) = (trial.dice.bool(), trial.testbed.path("hostile"));
    succeed(trial.testbed.command(Tool::Runsnap, "prepare").arg(&directory)).unwrap();
    for file in files_in(&trial.subject.reference).into_iter().filter(|_| reads) {
        fs::hard_link(&file, directory.join(file.file_name().unwrap())).unwrap();
    }
    let (before, (mut client, server)) = (files_in(&directory), UnixStream::pair().unwrap());
    let mut command = Command::new(&trial.testbed.runsnap);
    command.arg0("runsc-checkpointgofer").args(["checkpointgofer", "-sock-fd=0", "-gcs-opts-fd=1"]);
    command.arg(if reads { "-allow-checkpoint-reads" } else { "-allow-checkpoint-writes" });
    let mut gofer = command
        .stdin(OwnedFd::from(server))
        .stdout(File::open(directory.join("gcs_opts.json")).unwrap())
        .spawn()
        .unwrap();
    drop(command);

    let (right, wrong) = if reads { (1, 2) } else { (2, 1) };
    let calls = [
        ("Open", json!({"path": "../../etc/passwd", "mode": right})),
        ("Open", json!({"path": "manifest.json", "mode": right})),
        ("Open", json!({"path": "\u{1b}[2J\n", "mode": right})),
        ("Open", json!({"path": "pages.img", "mode": wrong})),
        ("RegisterClientFile", json!({"handle": 0, "size": u64::MAX})),
        ("Close", json!({"handle": -1})),
        ("Remove", json!({})),
    ];
    let mut replies = serde_json::Deserializer::from_reader(client.try_clone().unwrap()).into_iter::<Value>();
    let refused = std::iter::from_fn(|| {
        let (method, argument) = trial.dice.choice(&calls)?;
        client
            .write_all(json!({"method": format!("AsyncFileServer.{method}"), "arg": argument}).to_string().as_bytes())
            .ok()?;
        replies.next()?.ok()
    });
    let refused = refused.take(1000).inspect(|reply| assert_eq!(reply["success"], false)).count();
    assert!((1..=32).contains(&refused));
    assert_eq!((exit_code(&mut gofer), files_in(&directory)), (Some(0), before));
    fs::remove_dir_all(directory).unwrap();
    "cut off"
}
