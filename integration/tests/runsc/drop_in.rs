//! The drop-in and the library outside a sandbox, on the fake driver.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use runsnap_integration::{Conversation, Testbed, Tool, build_directory, succeed};

use crate::fake_gpu::DRIVER_595;
use crate::support::*;

struct Target {
    child: Child,
    workload: Conversation,
    expected: String,
    hooks: PathBuf,
    driver: PathBuf,
    log: PathBuf,
}

impl Target {
    fn start(testbed: &Testbed, flags: &str, fault: &str) -> Self {
        Self::on_driver(testbed, flags, KNOWN_DRIVER, ("FAKE_CUDA_FAULT", fault))
    }

    fn on_driver(testbed: &Testbed, flags: &str, version: &str, (name, value): (&str, &str)) -> Self {
        let (hooks, driver, log) = (testbed.path("hooks"), fake_driver(testbed, version), testbed.path("calls"));
        succeed(testbed.command(Tool::Runsnap, "hooks").arg(&hooks)).unwrap();
        let mut command = Command::new(build_directory().join("workload"));
        command
            .args(flags.split(' '))
            .env("LD_PRELOAD", hooks.join("librunsnap-preload.so"))
            .env("LD_LIBRARY_PATH", &driver);
        let mut child = command.env(name, value).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut workload = Conversation::with(&mut child).unwrap();
        workload.expect_ready().unwrap();
        Self { expected: workload.confirm("check").unwrap(), child, workload, hooks, driver, log }
    }

    fn tool(&self, flags: &str) -> Command {
        let mut command = Command::new(self.hooks.join("cuda-checkpoint"));
        command.env("LD_LIBRARY_PATH", &self.driver).env("FAKE_CUDA_LOG", &self.log);
        command.args(["--pid", &self.child.id().to_string()]).args(flags.split(' '));
        command
    }

    fn run(&self, flags: &str) -> String {
        succeed(&mut self.tool(flags)).unwrap()
    }

    fn assert_intact(&mut self) {
        assert_eq!(self.workload.confirm("check").unwrap(), self.expected);
    }

    fn resident_bytes(&self) -> u64 {
        4096 * std::fs::read_to_string(format!("/proc/{}/statm", self.child.id()))
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn actions_states_and_errors_look_like_nvidias() {
    let testbed = testbed();
    let mut target = Target::start(&testbed, "--fake-gpu 16", "");
    assert!(target.run("--get-restore-tid").trim().parse::<u32>().unwrap() > 0);
    assert!(target.run("-h").contains("--action"));
    for (action, state) in
        [("lock -t 250", "locked"), ("checkpoint", "checkpointed"), ("restore", "locked"), ("unlock", "running")]
    {
        assert_eq!(target.run(&format!("--action {action}")), "");
        assert_eq!(target.run("--get-state"), format!("{state}\n"));
    }
    assert_eq!(lines(&target.log), ["timeout 250"], "cuInit was not needed");
    target.assert_intact();
    let unlock = format!("Could not unlock on process ID {}: \"fake error\"", target.child.id());
    assert_eq!(fails(&mut target.tool("--action unlock"), 1, &[&unlock, "code 401"]).lines().count(), 1);
    fails(&mut target.tool("--get-state -p 1"), 1, &["process ID 1", "no CUDA state"]);
    fails(&mut target.tool("--toggle --frob"), 1, &["--frob", "--help"]);
}

#[test]
fn the_applications_own_mappings_and_copies_are_left_alone_through_many_cycles() {
    let testbed = testbed();
    let mut target = Target::start(&testbed, "--fake-gpu 64 --churn 32", "");
    for cycle in 0..24 {
        let flags = if cycle % 6 < 4 { "--toggle --keep-buffer" } else { "--toggle" };
        succeed(target.tool(flags).env("RUNSNAP_COPY_WORKERS", (cycle % 5).to_string())).unwrap();
    }
    target.assert_intact();
}

#[test]
fn zeros_take_no_memory_and_the_buffer_is_freed_unless_it_is_kept() {
    for driver in [KNOWN_DRIVER, DRIVER_595] {
        let testbed = testbed();
        let mut target = Target::on_driver(&testbed, "--fake-gpu 1024", driver, ("FAKE_CUDA_HABIT", ""));
        let running = target.resident_bytes();
        target.run("--toggle");
        assert!(target.resident_bytes() < running - 128 * MIB, "the quarter of zeros was faulted");
        target.run("--toggle --keep-buffer");
        assert!(target.resident_bytes() > running + 700 * MIB);
        target.run("--toggle");
        target.run("--toggle");
        eventually("the buffer is freed", || target.resident_bytes() < running + 32 * MIB);
        target.assert_intact();
    }
}

#[test]
fn a_partial_device_map_reaches_the_driver_complete() {
    let testbed = testbed();
    let mut target = Target::start(&testbed, "--fake-gpu 16", "");
    target.run("--toggle");
    target.run(&format!("--toggle --device-map GPU-{}=GPU-{}", "a".repeat(32), "c".repeat(32)));
    assert_eq!(lines(&target.log), ["timeout 30000", "init", "map aa cc", "map bb bb", "map cc aa"]);
    target.assert_intact();
}

#[test]
fn driver_failures_are_explained() {
    let testbed = testbed();
    let mut refusing = Target::start(&testbed, "--fake-gpu 16", "checkpoint:801");
    fails(&mut refusing.tool("--toggle"), 1, &["Could not checkpoint", "managed memory"]);
    assert_eq!(refusing.run("--get-state"), "running\n");
    refusing.assert_intact();

    let full = Target::start(&testbed, "--fake-gpu 16", "restore:2");
    full.run("--toggle");
    fails(&mut full.tool("--toggle"), 1, &["Could not restore", "too little free memory"]);
}

#[test]
fn a_kept_buffer_is_as_empty_as_a_new_one() {
    for (driver, habit) in [(KNOWN_DRIVER, "skips-zeros"), (DRIVER_595, "skips-zeros"), (DRIVER_595, "poisons")] {
        let testbed = testbed();
        let mut target = Target::on_driver(&testbed, "--fake-gpu 256", driver, ("FAKE_CUDA_HABIT", habit));
        for _ in 0..2 {
            target.run("--toggle");
            target.run("--toggle --keep-buffer");
            target.assert_intact();
            target.expected = target.workload.confirm("clear").unwrap();
        }
    }
}

#[test]
fn driver_570_is_not_asked_to_restore_onto_another_gpu() {
    let testbed = testbed();
    let mut target = Target::on_driver(&testbed, "--fake-gpu 16", "570.172.08", ("FAKE_CUDA_FAULT", ""));
    let onto = |new: &str| format!("--toggle --device-map GPU-{}=GPU-{}", "a".repeat(32), new.repeat(32));
    target.run("--toggle");
    fails(&mut target.tool(&onto("c")), 1, &["another GPU", "580"]);
    assert_eq!(target.run("--get-state"), "checkpointed\n");
    target.run(&onto("a"));
    target.assert_intact();
}

#[test]
fn a_job_is_launched_by_nvidias_tool_or_else_without_it() {
    let (testbed, script) = (testbed(), r#"echo "$0 $1 ${CUDA_CHECKPOINT_JOB_FILE-none}"; exit 7"#);
    let (hooks, nvidia) = (testbed.path("hooks"), testbed.path("nvidia"));
    succeed(testbed.command(Tool::Runsnap, "hooks").arg(&hooks)).unwrap();
    let launch = |words: &[&str]| {
        let mut command = Command::new(hooks.join("cuda-checkpoint"));
        command.env("PATH", format!("{}:{}:/usr/bin:/bin", hooks.display(), nvidia.display())).args(words);
        command
    };
    let output = |flag| {
        let output = launch(&[flag, "sh", "-c", script, "--help", "a b"]).output().unwrap();
        assert_eq!(output.status.code(), Some(7));
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [said, warning] = output("--launch-job");
    assert!(said == "--help a b none\n" && warning.contains("without a CUDA job"), "{said} {warning}");
    fails(&mut launch(&["-j", "/no/such"]), 1, &["/no/such", "No such file"]);

    let stand_in =
        r#"mkdir $0; printf '#!/bin/sh\nshift; CUDA_CHECKPOINT_JOB_FILE=job exec "$@"' >$0/$1; chmod +x $0/$1"#;
    succeed(Command::new("sh").args(["-c", stand_in]).arg(&nvidia).arg("cuda-checkpoint")).unwrap();
    assert_eq!(output("-j"), ["--help a b job\n", ""]);
}
