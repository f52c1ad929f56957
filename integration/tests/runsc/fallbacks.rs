//! No fast path is given up in silence.

use std::process::Command;

use runsnap_integration::{Sandbox, Testbed, Tool};
use serde_json::Value;

use crate::fake_gpu::*;
use crate::support::*;

/// Checkpoints and restores, each through `adapt`. Returns both reports, and whether each warned.
fn cycle(testbed: &Testbed, sandbox: &mut Sandbox, flags: &[&str], adapt: impl Fn(&mut Command)) -> [(Value, bool); 2] {
    let (expected, snapshot) = (sandbox.confirm("check").unwrap(), testbed.path("snapshot"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, flags);
    let mut restore = testbed.command(Tool::Runsnap, "restore");
    adapt(&mut checkpoint);
    adapt(&mut restore);
    let output = checkpoint.arg("--json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    // Or the restore would rightly prefer the page cache.
    for pack in packs(&snapshot) {
        let advice = nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
        nix::fcntl::posix_fadvise(std::fs::File::open(pack).unwrap(), 0, 0, advice).unwrap();
    }
    let (mut clone, report) = restored_with_report(testbed, &mut restore, &snapshot, &sandbox.bundle);
    assert_eq!(clone.confirm("check").unwrap(), expected);
    let warns = |errors: &str| errors.lines().any(|line| line.contains("runsnap: warning") && !line.contains("huge"));
    [
        (serde_json::from_slice(&output.stdout).unwrap(), warns(&String::from_utf8_lossy(&output.stderr))),
        (report, warns(&clone.errors())),
    ]
}

#[test]
fn a_slow_gpu_path_is_listed_both_ways_and_warned_of_unless_it_was_chosen() {
    for (global, (name, value), flag, kinds, warns) in [
        ("--overlay2=root:self", ("A", ""), "--gpu-buffer=host", &[][..], false),
        (
            "--overlay2=root:self",
            ("FAKE_CUDA_HABIT", "mprotect"),
            "--gpu-buffer=host",
            &["buffer_not_recognised"],
            true,
        ),
        ("--overlay2=root:self", ("RUNSNAP_PRELOAD", "off"), "--gpu-buffer=host", &["library_not_loaded"], true),
        ("--overlay2=root:self", ("A", ""), "--gpu-buffer=sandbox", &["no_host_buffer"], false),
        ("--overlay2=all:memory", ("A", ""), "--gpu-buffer=host", &["no_host_buffer"], true),
    ] {
        let mut testbed = testbed();
        testbed.globals.push(global.into());
        let mut spec = gpu_spec(&testbed, "", KNOWN_DRIVER).variable(name, value).variable(SHARED_MEMORY, "none");
        spec.0["process"]["args"] =
            serde_json::json!(["/usr/bin/env", "-u", "LD_PRELOAD", "/workload", "--fake-gpu", "16"]);
        for (report, warned) in cycle(&testbed, &mut start_spec(&testbed, &spec).0, &[TOGGLE, flag], |_| ()) {
            assert_eq!((&*own_fallbacks(&report), warned), (kinds, warns), "{report}");
            assert!(value.is_empty() || places(&report) == ["driver"], "{report}");
        }
    }
}

#[test]
fn what_the_host_refuses_is_listed_without_a_warning() {
    use nix::libc::{
        EINVAL, MADV_COLLAPSE, O_DIRECT, SYS_fcntl, SYS_io_uring_setup, SYS_landlock_create_ruleset, SYS_madvise,
    };
    for (call, argument, kind, in_both) in [
        (SYS_io_uring_setup, None, "no_io_uring", true),
        (SYS_fcntl, Some((2, O_DIRECT as u64)), "no_direct_io", true),
        (SYS_landlock_create_ruleset, None, "no_landlock", true),
        (SYS_madvise, Some((2, MADV_COLLAPSE as u64)), "no_huge_pages", false),
    ] {
        let testbed = testbed();
        let [saved, loaded] = cycle(&testbed, &mut start(&testbed, "--dense 64"), &[], |command| {
            refuse_calls(command, &[call], argument, EINVAL)
        });
        assert_eq!((fallbacks(&saved.0), saved.1), (Vec::from_iter(in_both.then_some(kind)), false));
        assert!(fallbacks(&loaded.0).contains(&kind) && !loaded.1, "{}", loaded.0);
    }
}

#[test]
fn a_setting_that_rules_out_a_fast_path_is_named_as_the_cause() {
    let testbed = testbed();
    let set = |command: &mut Command| _ = command.env("RUNSNAP_IO", "threads,buffered");
    for (report, _) in cycle(&testbed, &mut start(&testbed, "--dense 16"), &[], set) {
        assert_eq!(own_fallbacks(&report), ["no_io_uring", "no_direct_io"]);
        assert!(report["fallbacks"][0]["cause"].as_str().unwrap().contains("the setting io"));
    }
}

#[test]
fn a_gofer_that_cannot_be_confined_says_so() {
    let testbed = testbed();
    let (sandbox, snapshot) = (start(&testbed, ""), testbed.path("snapshot"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]);
    refuse_calls(&mut checkpoint, &[nix::libc::SYS_seccomp], None, nix::libc::EPERM);
    fails(&mut checkpoint, 0, &["warning", "system calls could not be limited"]);
}
