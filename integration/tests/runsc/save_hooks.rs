//! `--save-restore-exec-argv`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use runsnap_integration::{Spec, Tool, files_in};

use crate::support::*;

const HOOK: &str = "--save-restore-exec-argv=/workload hook";

#[test]
fn a_hook_that_has_failed_does_not_stick() {
    let testbed = testbed();
    let mut sandbox = testbed.start(Tool::Runsnap, &with_log(&testbed, Spec::workload("")).0).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    for (name, script, mode, words) in [
        ("typo", None, 0, "its path"),
        ("crlf", Some("#!/bin/sh\r\n"), 0o755, "carriage return"),
        ("plain", Some("#!/bin/sh\n"), 0o644, "execute bit"),
        ("three", Some("#!/bin/sh\nexit 3\n"), 0o755, "non-zero status"),
    ] {
        if let (Some(script), path) = (script, testbed.path("log").join(name)) {
            fs::write(&path, script)
                .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
                .unwrap();
        }
        let (snapshot, flag) = (testbed.path(name), format!("--save-restore-exec-argv=/log/{name}"));
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[&flag]), 128, &["hook failed", words]);
        sandbox.verb(Tool::Runsc, "pause").and_then(|_| sandbox.verb(Tool::Runsc, "resume")).unwrap();
        sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
        let mut restore = testbed.command(Tool::Runsnap, "restore");
        let (mut clone, _) = restored_with_report(&testbed, &mut restore, &snapshot, &sandbox.bundle);
        assert_eq!([clone.confirm("check").unwrap(), sandbox.confirm("check").unwrap()], [&*expected; 2]);
    }
}

#[test]
fn a_hook_that_fails_at_the_resume_leaves_a_container_that_works() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "");
    let flags = ["--leave-running", &format!("{HOOK} --fail resume")];
    let said = fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("a"), &flags), 122, &["is whole"]);
    assert!(!said.contains("delete") && status(&sandbox) == "running", "{said}");
    sandbox.snapshot(&testbed.path("b"), &["--leave-running"]).unwrap();
    sandbox.confirm("check").unwrap();
}

#[test]
fn with_no_program_to_replace_it_the_next_checkpoint_must_bring_one() {
    let testbed = testbed();
    // It is its own hook, and the only program there is.
    let source = "int main(int n, char **w) { if (n == 1) { puts(\"ready\"); fflush(0); pause(); } }";
    let mut spec = Spec::new(&["/alone"]);
    spec.0["mounts"].as_array_mut().unwrap().truncate(2);
    let program = compile(&testbed, "alone", source, &["-static", "-include", "stdio.h", "-include", "unistd.h"]);
    let sandbox = testbed.start(Tool::Runsnap, &spec.bind(program, "/alone", "ro")).unwrap();
    let checkpoint = |flags: &[&str]| sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), flags);
    fails(&mut checkpoint(&["--save-restore-exec-argv=/typo"]), 128, &["hook failed"]);
    fails(&mut checkpoint(&[]), 128, &["is stuck"]);
    fails(testbed.command(Tool::Runsnap, "pause").arg(&sandbox.id), 128, &["is stuck"]);
    fails(&mut checkpoint(&["--save-restore-exec-argv=/alone x", "--leave-running"]), 0, &[]);
    sandbox.snapshot(&testbed.path("next"), &[]).unwrap();
}

#[test]
fn hooks_leak_no_descriptor_in_the_sentry() {
    let testbed = testbed();
    let sandbox = start(&testbed, "");
    let descriptors = format!("/proc/{}/fd", sandbox.state().unwrap()["pid"]);
    let after_checkpoint = |number: u32| {
        sandbox.snapshot(&testbed.path(&number.to_string()), &["--leave-running", HOOK]).unwrap();
        files_in(Path::new(&descriptors)).len()
    };
    let counts: Vec<_> = (0..12).map(after_checkpoint).collect();
    assert!(counts[11] < counts[1] + 8, "{counts:?}");
}

#[test]
fn a_reader_of_the_checkpoint_file_hears_only_of_the_restore() {
    let testbed = testbed();
    let spec = Spec::new(&["/bin/sh", "-c", "exec 3</proc/gvisor/checkpoint; echo ready; cat <&3; sleep 999"]);
    for (name, flag, original_hears) in [("a", "--leave-running", Some("resume")), ("b", "--direct=false", None)] {
        let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
        sandbox.snapshot(&testbed.path(name), &[flag, "--save-restore-exec-argv=/bin/true"]).unwrap();
        assert_eq!(sandbox.read_or_end().unwrap().as_deref(), original_hears);
        let mut clone = testbed.restore(Tool::Runsnap, &testbed.path(name), &sandbox.bundle, &[]).unwrap();
        assert_eq!(clone.read().unwrap(), "restore");
    }
}
