//! runsnap as a library, in this process.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use runsnap::{CheckpointOptions, Context, ErrorKind, RestoreOptions, Settings, Snapshot, Status};
use runsnap_integration::{Spec, Testbed, Tool, build_directory, files_in, succeed};

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::loop_disk::LoopDisk;
use crate::support::*;

fn settings(testbed: &Testbed) -> Settings {
    let settings = Settings::load(&testbed.runsnap).unwrap().with_runsc_flags(&testbed.globals);
    settings.with("runsc", &testbed.runsc).unwrap().with("state_dir", testbed.path("state")).unwrap()
}

fn context(testbed: &Testbed) -> Context {
    Context::new(settings(testbed))
}

fn leaving_running(id: &str, snapshot: &Path) -> CheckpointOptions {
    let mut options = CheckpointOptions::new(id, snapshot);
    options.leave_running = true;
    options
}

/// Deletes a container that the library has made.
struct Deleted<'a>(&'a Testbed, &'static str);

impl Drop for Deleted<'_> {
    fn drop(&mut self) {
        let _ = self.0.command(Tool::Runsc, "delete").args(["--force", self.1]).output();
    }
}

#[test]
fn the_example_checkpoints_two_containers_at_once_and_cancels_one() {
    let testbed = testbed();
    let mut sandboxes = ["--dense 64", "--dense 512"].map(|flags| start(&testbed, flags));
    let expected = sandboxes.each_mut().map(|sandbox| sandbox.confirm("check").unwrap());
    let [first, second] = sandboxes.each_ref().map(|sandbox| sandbox.id.clone());
    let mut example = Command::new(build_directory().join("examples/two_checkpoints"));
    example.args([&testbed.runsnap, &testbed.path("")]).args([&first, &second]).args(&testbed.globals);
    let output = succeed(example.env("RUNSNAP_STATE_DIR", testbed.path("state"))).unwrap();
    let snapshot = testbed.path(&first);
    assert_eq!(output, format!("{first}: saved to {}, and is running\n{second}: cancelled\n", snapshot.display()));
    assert!(!testbed.path(&second).exists());
    assert_eq!(sandboxes.each_mut().map(|sandbox| sandbox.confirm("check").unwrap()), expected);
    restored(&testbed, &snapshot, &sandboxes[0].bundle, &expected[0]);
}

#[test]
fn a_gpu_container_goes_through_every_call_and_no_signal_handler_is_installed() {
    let testbed = testbed();
    let spec = gpu_spec(&testbed, "--dense 32 --fake-gpu 16", KNOWN_DRIVER);
    let (mut sandbox, path) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("snapshot"));
    let (expected, context) = (sandbox.confirm("check").unwrap(), context(&testbed));
    let mut options = CheckpointOptions::new(&sandbox.id, &path);
    options.runsc_flags = vec![TOGGLE.into()];
    let report = runsnap::checkpoint(&context, options).unwrap();
    assert_eq!((report.status, status(&sandbox).as_str()), (Status::Stopped, "stopped"));

    let snapshot = Snapshot::open(&context, &path).unwrap();
    let inspection = snapshot.inspect().unwrap();
    assert_eq!((inspection.container(), inspection.sizes.stored_bytes), (&*sandbox.id, report.sizes.stored_bytes));
    assert_eq!(serde_json::to_value(&inspection).unwrap(), testbed.report("inspect", &path).unwrap());
    assert!(snapshot.verify().unwrap().damage.is_empty());

    let ((input, mut commands), (answers, output)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let (mut options, _clone) = (RestoreOptions::new("clone", &path, &sandbox.bundle), Deleted(&testbed, "clone"));
    (options.stdin, options.stdout) = (Some(OwnedFd::from(input).into()), Some(OwnedFd::from(output).into()));
    options.stderr = Some(File::create(testbed.path("errors")).unwrap());
    runsnap::restore(&context, options).unwrap();
    commands.write_all(b"check\n").unwrap();
    assert_eq!(BufReader::new(answers).lines().next().unwrap().unwrap(), expected);
    // The gofer has had the settings too.
    assert!(files_in(&testbed.path("state/bundles")).len() == 2 && testbed.path("state/seats").exists());

    let status = lines(Path::new("/proc/self/status"));
    let caught = status.iter().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    let caught: Vec<_> = Signal::iterator().filter(|signal| caught.unwrap() >> (*signal as i32 - 1) & 1 == 1).collect();
    assert_eq!(caught, [Signal::SIGBUS, Signal::SIGSEGV], "Rust's own, for a stack overflow");
}

#[test]
fn failures_have_kinds_and_runscs_complaint_is_in_the_message() {
    let testbed = testbed();
    let (sandbox, path, context) = (start(&testbed, "--dense 16"), testbed.path("snapshot"), context(&testbed));
    runsnap::checkpoint(&context, leaving_running(&sandbox.id, &path)).unwrap();
    let restore = |id, bundle: &Path| runsnap::restore(&context, RestoreOptions::new(id, &path, bundle)).unwrap_err();
    let _clone = Deleted(&testbed, "clone");

    let error = restore("clone", &testbed.bundle(&Spec::workload("--dense 17")).unwrap());
    assert_eq!(error.kind(), ErrorKind::Incompatible, "{error}");
    let error = restore("no good", &sandbox.bundle);
    assert!(error.kind() == ErrorKind::Other && error.to_string().contains("invalid container id"), "{error}");

    let (pack, len) = largest_pack(&path);
    flip_bit(&pack, len / 2);
    assert_eq!(Snapshot::open(&context, &path).unwrap().verify().unwrap().damage[0].file, pack);
    let error = restore("clone", &sandbox.bundle);
    assert_eq!((error.kind(), &error.damage().unwrap().file), (ErrorKind::Damaged, &pack));

    assert!(settings(&testbed).with("stat_dir", "/").unwrap_err().to_string().contains("\"state_dir\""));
    assert!(Settings::load("/no/runsnap").unwrap_err().to_string().contains("no program /no/runsnap"));
}

#[test]
fn a_cancelled_restore_leaves_no_container_and_a_context_serves_one_call() {
    let testbed = testbed();
    let (sandbox, path, context) = (start(&testbed, "--dense 512"), testbed.path("snapshot"), context(&testbed));
    sandbox.snapshot(&path, &[]).unwrap();
    let _clone = Deleted(&testbed, "clone");
    let error = std::thread::scope(|scope| {
        let restore = scope.spawn(|| runsnap::restore(&context, RestoreOptions::new("clone", &path, &sandbox.bundle)));
        spin_until("pages are loading", || context.progress().is_some_and(|progress| progress.done_bytes > 0));
        assert!(Snapshot::open(&context, &path).unwrap_err().to_string().contains("in use by another call"));
        context.cancel();
        restore.join().unwrap().unwrap_err()
    });
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
    assert!(!succeed(&mut testbed.command(Tool::Runsc, "list")).unwrap().contains("clone"));
    eventually("the loader has ended", || gofers(&testbed).is_empty());
    assert_eq!(Snapshot::open(&context, &path).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn after_a_stall_the_container_runs_and_this_process_can_checkpoint_it_elsewhere() {
    let testbed = testbed();
    let (disk, mut sandbox) = (LoopDisk::new(&testbed, 600), start(&testbed, "--dense 384"));
    let (expected, stalled) = (sandbox.confirm("check").unwrap(), disk.path.join("snapshot"));
    let impatient = Context::new(settings(&testbed).with("stall_seconds", "2").unwrap());
    let error = std::thread::scope(|scope| {
        let checkpoint = scope.spawn(|| runsnap::checkpoint(&impatient, CheckpointOptions::new(&sandbox.id, &stalled)));
        spin_until("it is paused", || impatient.progress().is_some_and(|progress| progress.phase == "save"));
        disk.freeze();
        checkpoint.join().unwrap().unwrap_err()
    });
    assert_eq!((error.kind(), status(&sandbox).as_str()), (ErrorKind::Stalled, "running"), "{error}");

    runsnap::checkpoint(&context(&testbed), leaving_running(&sandbox.id, &testbed.path("second"))).unwrap();
    disk.thaw();
    eventually("the stalled one has cleaned up", || fs::metadata(&stalled).is_err());
    assert_eq!((status(&sandbox), sandbox.confirm("check").unwrap()), ("running".into(), expected));
}
