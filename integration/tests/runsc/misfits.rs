//! Restores that could not work, and checkpoints that meet somebody else's files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use runsnap_integration::{Spec, Testbed, Tool, files_in, succeed};

use crate::support::*;

#[track_caller]
pub fn refused(testbed: &Testbed, snapshot: &Path, bundle: &Path, words: &[&str]) {
    let mut command = testbed.command(Tool::Runsnap, "restore");
    command.arg("--image-path").arg(snapshot).arg("--bundle").arg(bundle).arg("clone");
    assert_eq!(fails(&mut command, 121, words).lines().count(), 1);
}

#[test]
fn a_setting_of_runsc_is_refused_exactly_where_it_would_not_work() {
    let mut testbed = testbed();
    // Without directfs the sandbox runs as nobody, who must reach runsc.
    testbed.use_own_runsc().unwrap();
    let usual = testbed.globals.clone();
    for (number, (saved, tries)) in [
        (
            "--debug=false",
            &[
                ("--overlay2=none", false),
                ("--overlay2=root:memory", false),
                ("--overlay2=all:self", false),
                ("--overlay2=root:self,size=1g", true),
                ("--network=host", false),
                ("--network=sandbox", true),
                ("--platform=systrap", true),
                ("--directfs=false", false),
                ("--platform=ptrace", false),
                ("--systrap-disable-syscall-patching", false),
            ][..],
        ),
        ("--overlay2=root:memory", &[("--overlay2=none", true), ("--overlay2=root:self", false)]),
        ("--overlay2=none", &[("--overlay2=root:memory", false)]),
        ("--systrap-disable-syscall-patching", &[("--debug=false", true)]),
    ]
    .into_iter()
    .enumerate()
    {
        testbed.globals = [&usual[..], &[saved.into()]].concat();
        let (mut original, snapshot) = (start(&testbed, ""), testbed.path(&number.to_string()));
        let (expected, bundle) = (original.confirm("check").unwrap(), original.bundle.clone());
        original.snapshot(&snapshot, &[]).unwrap();
        drop(original);
        for (flag, works) in tries {
            testbed.globals = [&usual[..], &[flag.to_string()]].concat();
            if *works {
                drop(restored(&testbed, &snapshot, &bundle, &expected))
            } else {
                refused(&testbed, &snapshot, &bundle, &["saved with", flag])
            }
        }
    }
}

#[test]
fn a_file_that_has_gone_or_a_mapped_one_that_is_shorter_is_named() {
    let testbed = testbed();
    let script = "cat /log/closed; exec 3</log/open 4>/log/deleted; rm /log/deleted; exec /app";
    let bundle = testbed.bundle(&with_log(&testbed, Spec::new(&["/bin/sh", "-c", script])).0).unwrap();
    let (app, open) = (bundle.join("rootfs/app"), testbed.path("log/open"));
    let install = || succeed(Command::new("cp").arg(runsnap_integration::build_directory().join("workload")).arg(&app));
    install().unwrap();
    fs::write(&open, "long").and(fs::write(testbed.path("log/closed"), "")).unwrap();
    let mut original = testbed.launch(Tool::Runsnap, "run", &bundle, &["--detach"]).unwrap().launched().unwrap();
    let (expected, snapshot) =
        (original.expect_ready().and_then(|()| original.confirm("check")).unwrap(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    drop(original);

    fs::remove_file(testbed.path("log/closed")).and(fs::remove_file(&open)).unwrap();
    refused(&testbed, &snapshot, &bundle, &["had /log/open open", "is gone"]);
    fs::write(&open, "longer").and(fs::write(&app, "short")).unwrap();
    refused(&testbed, &snapshot, &bundle, &["of /app mapped", "has only 5"]);
    install().unwrap();
    restored(&testbed, &snapshot, &bundle, &expected);
}

#[test]
fn a_mapped_file_of_a_volume_counts_but_not_what_runsc_makes_in_a_new_image() {
    let testbed = testbed();
    let (spec, app) = (with_log(&testbed, Spec::new(&["/log/app"])).0, testbed.path("log/app"));
    succeed(Command::new("cp").arg(runsnap_integration::build_directory().join("workload")).arg(&app)).unwrap();
    let image = || {
        let bundle = testbed.bundle(&spec.clone().bind("/etc", "/link/made/point", "ro")).unwrap();
        fs::create_dir(bundle.join("rootfs/real"))
            .and(std::os::unix::fs::symlink("real", bundle.join("rootfs/link")))
            .unwrap();
        bundle
    };
    let mut original = testbed.launch(Tool::Runsnap, "run", &image(), &["--detach"]).unwrap().launched().unwrap();
    let (expected, snapshot) =
        (original.expect_ready().and_then(|()| original.confirm("check")).unwrap(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    drop((original, restored(&testbed, &snapshot, &image(), &expected)));
    fs::remove_file(&app).and_then(|()| fs::write(&app, "short")).unwrap();
    refused(&testbed, &snapshot, &image(), &["of /log/app mapped"]);
}

#[test]
fn a_memory_limit_below_the_snapshot_is_refused_but_files_on_a_disk_do_not_count() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    let (spec, snapshot) = (Spec::workload("--dense 192 --file /copy"), testbed.path("snapshot"));
    testbed.start(Tool::Runsnap, &spec).unwrap().snapshot(&snapshot, &[]).unwrap();
    let limited = |mib: u64| {
        let mut spec = spec.clone().memory_limit(mib * MIB);
        spec.0["linux"]["resources"]["memory"]["swap"] = (mib * MIB).into();
        testbed.bundle(&spec).unwrap()
    };
    refused(&testbed, &snapshot, &limited(128), &["needs 19", "limit is 128 MiB"]);
    testbed.restore(Tool::Runsnap, &snapshot, &limited(370), &[]).unwrap().confirm("peek").unwrap();
}

#[test]
fn a_detached_restore_whose_gofer_is_killed_says_so() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, "--dense 1024"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let clone = testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &[]).unwrap();
    signal(gofers(&testbed)[0], Signal::SIGKILL);
    eventually("it is told", || clone.errors().contains(&format!("{:?}", clone.id)));
}

#[test]
fn a_pack_that_is_removed_meanwhile_fails_the_checkpoint() {
    let testbed = testbed();
    let (mut sandbox, snapshot) = (start(&testbed, "--dense 256"), testbed.path("snapshot"));
    let checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]).stderr(Stdio::piped()).spawn().unwrap();
    spin_until("it writes", || !packs(&snapshot).is_empty());
    fs::remove_file(&packs(&snapshot)[0]).unwrap();
    let output = checkpoint.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(128) && String::from_utf8_lossy(&output.stderr).contains("was removed"),
        "{output:?}"
    );
    assert!(sandbox.confirm("check").is_ok() && !snapshot.exists());
}

#[test]
fn a_parent_that_cannot_be_linked_is_reported() {
    let testbed = testbed();
    let (sandbox, parent) = (start(&testbed, "--dense 8"), testbed.path("parent"));
    sandbox.snapshot(&parent, &["--leave-running"]).unwrap();
    let child =
        |path: &Path| sandbox.snapshot(path, &["--leave-running", &format!("--parent={}", parent.display())]).unwrap();
    assert_eq!(own_fallbacks(&child(&testbed.path("linked"))), [""; 0]);
    assert_eq!(own_fallbacks(&child(&mount(&testbed, "tmpfs", ""))), ["parent_not_linked"]);
    fs::set_permissions(&packs(&parent)[0], fs::Permissions::from_mode(0o640)).unwrap();
    assert_eq!(own_fallbacks(&child(&testbed.path("open"))), ["parent_not_linked"]);
}

#[test]
fn a_lost_report_a_late_flag_and_a_copy_of_links_are_told_for_what_they_are() {
    let testbed = testbed();
    let (sandbox, snapshot, links) = (start(&testbed, ""), testbed.path("snapshot"), testbed.path("links"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--json"]);
    fails(checkpoint.stdout(fs::File::create("/dev/full").unwrap()), 0, &["has succeeded", "No space left"]);
    let other = testbed.bundle(&Spec::workload("--ticker")).unwrap();
    testbed.restore(Tool::Runsnap, &snapshot, &other, &["--restore-spec-validation=ignore"]).unwrap();
    succeed(Command::new("cp").arg("-rs").args([&snapshot, &links])).unwrap();
    refused(&testbed, &links, &sandbox.bundle, &["symbolic links", "cp -a"]);
}

#[test]
fn a_users_file_is_never_replaced_or_removed() {
    let testbed = testbed();
    let (spec, log) = with_log(&testbed, Spec::workload(""));
    let (sandbox, directory, snapshot) =
        (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("own"), testbed.path("snapshot"));
    let index = directory.join("index.bin");
    fs::create_dir(&directory).unwrap();
    for contents in ["mine", ""] {
        fs::write(&index, contents).unwrap();
        fails(
            &mut sandbox.checkpoint_command(Tool::Runsnap, &directory, &[]),
            128,
            &["index.bin that is not runsnap's"],
        );
        assert_eq!(fs::read_to_string(&index).unwrap(), contents);
    }
    fs::remove_file(&index).unwrap();
    let hook = "--save-restore-exec-argv=/workload hook --sleep 1 --log /log/calls";
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &directory, &[hook]).spawn().unwrap();
    eventually("the hook starts", || !lines(&log).is_empty());
    fs::write(&index, "mine").unwrap();
    assert_eq!((exit_code(&mut checkpoint), files_in(&directory)), (Some(128), vec![index.clone()]));

    sandbox.snapshot(&snapshot, &[]).unwrap();
    fs::rename(index, directory.join("pages_meta.img")).unwrap();
    fails(testbed.command(Tool::Runsnap, "export").args([&snapshot, &directory]), 128, &["another directory"]);
    assert_eq!(lines(&directory.join("pages_meta.img")), ["mine"]);
}

#[test]
fn a_process_from_exec_earns_a_warning() {
    let testbed = testbed();
    let sandbox = start(&testbed, "--helper");
    assert_eq!(own_fallbacks(&sandbox.snapshot(&testbed.path("first"), &["--leave-running"]).unwrap()), [""; 0]);
    let mut exec = testbed.command(Tool::Runsnap, "exec");
    exec.args([&sandbox.id, "/bin/sh", "-c", "echo ready; exec sleep 99"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut exec = exec.spawn().unwrap();
    runsnap_integration::Conversation::with(&mut exec).unwrap().expect_ready().unwrap();
    fails(
        &mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("second"), &[]),
        0,
        &["warning", "`exec` has started"],
    );
    exec.wait().unwrap();
}
