//! What is refused before the workload is touched, or before any page is read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use runsnap_integration::{Spec, Testbed, Tool, files_in, succeed};

use crate::support::*;

fn restore(testbed: &Testbed, snapshot: &Path, bundle: &Path) -> Command {
    let mut command = testbed.command(Tool::Runsnap, "restore");
    command.arg("--image-path").arg(snapshot).arg("--bundle").arg(bundle).arg("clone");
    command
}

#[test]
fn too_little_space_is_refused_without_a_pause_but_zeros_do_not_count() {
    let testbed = testbed();
    let (disk, large, sparse) = (
        mount(&testbed, "tmpfs", "size=48m"),
        start(&testbed, "--dense 64"),
        start(&testbed, "--dense 16 --zero-tail 128"),
    );
    let timeline = testbed.path("timeline.json");
    fails(
        large.checkpoint_command(Tool::Runsnap, &disk, &[]).arg("--timeline").arg(&timeline),
        128,
        &["room for 4", "too little"],
    );
    assert!(!fs::read_to_string(timeline).unwrap().contains("paused"));
    sparse.snapshot(&disk, &[]).unwrap();
    assert!(files_in(&disk).iter().all(|file| file.metadata().unwrap().mode() & 0o077 == 0));
}

#[test]
fn a_sandbox_at_its_memory_limit_is_refused() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    let mut sandbox = testbed.start(Tool::Runsnap, &Spec::workload("--dense 64").memory_limit(512 * MIB)).unwrap();
    // The second limit is on memory and swap together. A sandbox that may swap is rightly not refused.
    let set_limits = |memory: u64, with_swap: u64| {
        let limits = [format!("--memory={}", memory * MIB), format!("--memory-swap={}", with_swap * MIB)];
        succeed(testbed.command(Tool::Runsnap, "update").args(limits).arg(&sandbox.id))
    };
    let checkpoint = || sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &["--leave-running"]);
    // Lowers the limit in steps that are smaller than the margin, for as long as a checkpoint is accepted.
    let refusal = (9..19).rev().map(|step| step * 8).find_map(|mib| {
        set_limits(mib, mib).ok()?;
        let output = checkpoint().arg("--parent=/nowhere").output().unwrap();
        Some((mib, String::from_utf8(output.stderr).unwrap())).filter(|(_, message)| !message.contains("parent"))
    });
    let (mib, message) = refusal.expect("no limit was refused");
    assert!(message.contains("memory limit"), "{message}");
    // The first version of cgroups never lets the first limit exceed the second.
    set_limits(mib, 512).unwrap();
    set_limits(512, 512).unwrap();
    succeed(&mut checkpoint()).unwrap();
    sandbox.confirm("check").unwrap();
}

#[test]
fn another_runsc_or_processor_is_named() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    for (word, answer, words) in [
        ("--version", "runsc version release-20990101.0", &["saved by runsc", "release-20990101.0"][..]),
        ("cpu-features", "fpu,sse", &["processor lacks", "tsc"]),
    ] {
        let other = runsc_with_detour(&testbed, word, &format!("exec echo {answer}"));
        fails(restore(&testbed, &snapshot, &original.bundle).env("RUNSNAP_RUNSC", &other), 121, words);
    }
    // On another host of the same kind, runsc is asked, and agrees.
    edit_manifest(&snapshot, |manifest| manifest["facts"]["host_digest"] = "another".into());
    testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &[]).unwrap().confirm("check").unwrap();
}

#[test]
fn a_spec_is_refused_exactly_where_runsc_refuses_it() {
    let mut testbed = testbed();
    let (original, snapshot, stock) = (start_bare(&testbed, ""), testbed.path("snapshot"), testbed.path("stock"));
    succeed(&mut original.checkpoint_command(Tool::Runsc, &stock, &["--leave-running"])).unwrap();
    original.snapshot(&snapshot, &[]).unwrap();
    drop(original);
    let with = |edit: fn(&mut serde_json::Value)| {
        let mut spec = Spec::workload("");
        edit(&mut spec.0);
        spec
    };
    let specs = [
        (Spec::workload("").variable("A", "b").annotate("a", "b").memory_limit(1 << 30), None),
        (with(|spec| spec["hostname"] = "other".into()), None),
        (with(|spec| spec["mounts"].as_array_mut().unwrap().reverse()), None),
        (Spec::workload("--ticker"), Some("process.args[1] was not set and is now \"--ticker\"")),
        (Spec::workload("").bind("/usr", "/more", "ro"), Some("a new one at \"/more\"")),
        (with(|spec| spec["process"]["noNewPrivileges"] = true.into()), Some("process.noNewPrivileges")),
    ];
    for (spec, difference) in &specs {
        let bundle = testbed.bundle(spec).unwrap();
        let by_stock = testbed.restore(Tool::Runsc, &stock, &bundle, &[]);
        if let Some(words) = difference {
            did_not_start(by_stock, "does not match across checkpoint restore");
            assert!(fails(&mut restore(&testbed, &snapshot, &bundle), 121, &[words]).len() < 250);
        } else {
            drop(by_stock.unwrap());
            testbed.restore(Tool::Runsnap, &snapshot, &bundle, &[]).unwrap();
        }
    }
    testbed.globals.push("--restore-spec-validation=ignore".into());
    testbed
        .restore(Tool::Runsnap, &snapshot, &testbed.bundle(&specs[3].0).unwrap(), &[])
        .unwrap()
        .confirm("check")
        .unwrap();
}

#[test]
fn text_from_a_snapshot_stays_text() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, ""), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let text = "\u{1b}[2J\u{9b}\u{202e}\nStatus forged";
    edit_manifest(&snapshot, |manifest| manifest["facts"]["container_id"] = text.into());
    for flags in [&[][..], &["--json"]] {
        let output = succeed(testbed.command(Tool::Runsnap, "inspect").arg(&snapshot).args(flags)).unwrap();
        assert!(output.is_ascii() && !output.contains('\u{1b}') && !output.contains("\nStatus"), "{output:?}");
    }
    assert_eq!(testbed.report("inspect", &snapshot).unwrap()["facts"]["container_id"], text);
}
