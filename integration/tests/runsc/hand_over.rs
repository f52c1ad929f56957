//! GPU memory that is handed to the host, with the fake driver on both sides.

use std::fs;

use nix::sys::signal::Signal;
use runsc_hooks::control::Header;
use runsc_hooks::hand_over::Request;
use runsnap_integration::{Sandbox, Testbed, Tool, succeed};

use crate::fake_gpu::*;
use crate::support::*;

/// In MiB: `--allocations 32` is a little longer than that, and comes with three more of 16.
const ALL: u64 = 34 + 3 * 16;

fn fake_host() -> Testbed {
    with_fake_on_host(testbed())
}

fn start_pieces<'a>(testbed: &'a Testbed, flags: &str) -> (Sandbox<'a>, String) {
    start_spec(testbed, &spec_with_pieces(testbed, &format!("--allocations 32 {flags}")))
}

fn start_holding(testbed: &Testbed) -> (Sandbox<'_>, String) {
    start_spec(testbed, &spec_with_pieces(testbed, "--allocations 32").variable("FAKE_CUDA_HOLD", "/log/hold"))
}

#[test]
fn allocations_and_own_handles_come_back_in_the_original_and_in_its_clones() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_spec(&testbed, &spec_with_pieces(&testbed, "--allocations 300"));
    for (name, flag) in [("first", "--leave-running"), ("second", "--compression=zstd")] {
        let (snapshot, mut restore) = (testbed.path(name), testbed.command(Tool::Runsnap, "restore"));
        let report = sandbox.snapshot(&snapshot, &[TOGGLE, flag]).unwrap();
        assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![302 + 48], vec![]), "{report}");
        assert!(number(&report, "zero_bytes") > 70 * MIB && number(&report, "stored_bytes") < 330 * MIB, "{report}");
        assert!(name == "second" || sandbox.confirm("check").unwrap() == expected);
        assert_eq!(testbed.report("inspect", &snapshot).unwrap()["format_version"], 2);
        succeed(testbed.command(Tool::Runsnap, "verify").env_remove("LD_LIBRARY_PATH").arg(&snapshot)).unwrap();
        let report;
        (sandbox, report) = restored_with_report(&testbed, &mut restore, &snapshot, &sandbox.bundle);
        assert_eq!((handed_over(&report), &sandbox.confirm("check").unwrap()), (vec![302 + 48], &expected), "{report}");
        eventually("the keeper has ended", || keepers(&testbed).is_empty());
    }
}

#[test]
fn threads_that_never_rest_notice_nothing_in_three_processes_on_several_gpus() {
    let testbed = fake_host();
    let child = "--child=--fake-gpu,16,--allocations,32";
    let (mut sandbox, expected) =
        start_pieces(&testbed, &format!("--gpus 3 --busy 3 --churn 8 {child} {child},--busy,1"));
    for cycle in 0..3 {
        let snapshot = testbed.path(&cycle.to_string());
        let report = sandbox.snapshot(&snapshot, &[TOGGLE, "--leave-running"]).unwrap();
        let handed = handed_over(&report);
        assert!(handed[0] >= 3 * ALL + 16 && handed[1..] == [ALL, ALL + 16], "{report}");
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        if cycle == 1 {
            sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        }
        fs::remove_dir_all(snapshot).unwrap();
    }
}

#[test]
fn a_running_workload_is_stored_before_the_pause_and_a_child_stores_what_has_changed() {
    let testbed = fake_host();
    let ((mut sandbox, _), parent, child) = (start_pieces(&testbed, ""), testbed.path("parent"), testbed.path("child"));
    let report = sandbox.snapshot(&parent, &[TOGGLE, "--leave-running"]).unwrap();
    assert!(number(&report, "precopied_bytes") > 64 * MIB && number(&report, "reused_bytes") > 64 * MIB, "{report}");
    let flags = [TOGGLE, "--leave-running", &format!("--parent={}", parent.display())];
    let report = sandbox.snapshot(&testbed.path("same"), &flags).unwrap();
    assert!(number(&report, "shared_bytes") > 64 * MIB, "{report}");
    // The fake needs a hook, after which no pack with bytes that have since changed is shared.
    let expected = sandbox.confirm("mutate 10").unwrap();
    let report = sandbox.snapshot(&child, &flags).unwrap();
    assert!(number(&report, "reused_bytes") > 64 * MIB, "{report}");
    fs::remove_dir_all(parent).unwrap();
    restored(&testbed, &child, &sandbox.bundle, &expected);
}

#[test]
fn what_cannot_be_handed_over_goes_through_the_driver_and_the_report_says_why() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, "");
    let obstacles = [
        ("FAKE_CUDA_FAULT", "init:100", "CUDA_ERROR_NO_DEVICE"),
        ("FAKE_CUDA_FAULT", "context:46", "cannot open a context"),
        ("FAKE_CUDA_FAULT", "hash:0", "wrong hashes for a known sample"),
        ("FAKE_CUDA_FREE", "500", "more of free GPU memory"),
    ];
    for (variable, value, words) in obstacles {
        let snapshot = testbed.path(value);
        let report = json(
            sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[TOGGLE, "--leave-running"]).env(variable, value),
        );
        assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![0], vec!["no_hand_over"]), "{report}");
        assert!(report["fallbacks"][0]["cause"].as_str().unwrap().contains(words), "{report}");
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
    assert_eq!(handed_over(&sandbox.snapshot(&testbed.path("last"), &[TOGGLE]).unwrap()), [ALL]);
}

#[test]
fn the_annotation_turns_it_off_and_gpus_that_are_no_peers_keep_the_drivers_allocations() {
    let testbed = fake_host();
    let spec = spec_with_pieces(&testbed, "--allocations 32 --gpus 2");
    let off = spec.clone().annotate("dev.runsnap.gpu-hand-over", "off");
    for (name, spec, handed) in [("off", off, 0), ("apart", spec.clone().variable("FAKE_CUDA_FAULT", "peer:1"), 6 * 16)]
    {
        let (sandbox, expected) = start_spec(&testbed, &spec);
        let report = sandbox.snapshot(&testbed.path(name), &[TOGGLE]).unwrap();
        assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![handed], vec![]), "{report}");
        restored(&testbed, &testbed.path(name), &sandbox.bundle, &expected);
    }
    did_not_start(testbed.start(Tool::Runsnap, &spec.annotate("dev.runsnap.gpu-hand-over", "no")), "use on or off");
}

#[test]
fn the_driver_is_never_locked_around_a_thread_that_synchronizes() {
    let testbed = fake_host();
    let spec = spec_with_pieces(&testbed, "--allocations 32 --busy 1").variable("FAKE_CUDA_FAULT", "synchronize:719");
    let (mut sandbox, expected) = start_spec(&testbed, &spec);
    for buffer in ["sandbox", "host"] {
        let flags = [TOGGLE, "--leave-running", &format!("--gpu-buffer={buffer}")];
        sandbox.snapshot(&testbed.path(buffer), &flags).unwrap();
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        restored(&testbed, &testbed.path(buffer), &sandbox.bundle, &expected);
    }
}

#[test]
fn plain_runsc_and_a_sandbox_buffer_save_everything_and_an_export_of_pieces_is_refused() {
    let testbed = fake_host();
    let (sandbox, expected) = start_pieces(&testbed, "");
    let [handed, kept, stock, exported] = ["handed", "kept", "stock", "exported"].map(|name| testbed.path(name));
    sandbox.snapshot(&handed, &[TOGGLE, "--leave-running"]).unwrap();
    fails(testbed.command(Tool::Runsnap, "export").args([&handed, &exported]), 121, &["--gpu-buffer=sandbox"]);
    let report = sandbox.snapshot(&kept, &[TOGGLE, "--leave-running", "--gpu-buffer=sandbox"]).unwrap();
    assert_eq!(handed_over(&report), [0]);
    restored(&testbed, &kept, &sandbox.bundle, &expected);
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &stock, &[TOGGLE])).unwrap();
    restored(&testbed, &stock, &sandbox.bundle, &expected);
}

#[test]
fn a_killed_command_leaves_the_pieces_with_a_keeper_that_outlasts_signals() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_holding(&testbed);
    let mut checkpoint = hold_checkpoint(&testbed, &sandbox, "snapshot");
    checkpoint.kill().and_then(|()| checkpoint.wait()).unwrap();
    let [keeper] = keepers(&testbed)[..] else { panic!("no keeper") };
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().for_each(|kind| signal(keeper, kind));
    fs::remove_file(testbed.path("log/hold")).unwrap();
    let _ = sandbox.verb(Tool::Runsnap, "resume");
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
}

#[test]
fn a_killed_keeper_leaves_a_whole_snapshot_and_a_workload_that_never_runs_without_its_memory() {
    let testbed = fake_host();
    let (sandbox, expected) = start_holding(&testbed);
    let mut checkpoint = hold_checkpoint(&testbed, &sandbox, "snapshot");
    keepers(&testbed).into_iter().for_each(|keeper| signal(keeper, Signal::SIGKILL));
    fs::remove_file(testbed.path("log/hold")).unwrap();
    exit_code(&mut checkpoint);
    assert!(lines(&testbed.path("log/calls")).iter().any(|line| line.contains("has not given it back")));
    assert_eq!(driver_calls(&testbed).last().unwrap(), "restore");
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

#[test]
fn a_full_disk_a_failed_copy_and_a_failed_driver_give_the_pieces_back() {
    let testbed = fake_host();
    let ((mut sandbox, expected), disk) = (start_pieces(&testbed, ""), mount(&testbed, "tmpfs", "size=48m"));
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &disk, &[TOGGLE]), 128, &["No space left"]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &[TOGGLE]);
    fails(checkpoint.env("FAKE_CUDA_FAULT", "read:719"), 128, &["cannot read GPU memory"]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    fails(checkpoint.env("FAKE_CUDA_FAULT", "hash:1"), 128, &["has given a wrong hash"]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);

    let spec = spec_with_pieces(&testbed, "--allocations 32").variable("FAKE_CUDA_FAULT", "checkpoint:2");
    let (mut sandbox, expected) = start_spec(&testbed, &spec);
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &[TOGGLE]), 128, &[]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    eventually("the keepers have ended", || keepers(&testbed).is_empty());
}

#[test]
fn pieces_that_are_still_away_stop_the_next_checkpoint_and_end_with_the_sandbox() {
    let testbed = fake_host();
    let (sandbox, _) = start_pieces(&testbed, "");
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", &format!("{TOGGLE} --skip resume")]).unwrap();
    fails(
        &mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("second"), &[TOGGLE]),
        128,
        &["resume the container"],
    );
    assert_eq!(keepers(&testbed).len(), 1);
    drop(sandbox);
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
}

#[test]
fn wrong_bytes_on_the_disk_or_on_the_gpu_never_reach_the_application() {
    let testbed = fake_host();
    let (sandbox, snapshot) =
        (start_spec(&testbed, &spec_with_pieces(&testbed, "--allocations 300")).0, testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[TOGGLE, "--compression=none"]).unwrap();
    let attempt = |fault: &str, status, words: &str| {
        let mut restore = testbed.command(Tool::Runsnap, "restore");
        restore.env("FAKE_CUDA_FAULT", fault).arg("--image-path").arg(&snapshot);
        let mut clone = testbed.launch_command(&mut restore, &sandbox.bundle).unwrap();
        assert_eq!(
            (clone.ask_or_end("check").unwrap(), exit_code(&mut clone.launcher)),
            (None, Some(status)),
            "{}",
            clone.errors()
        );
        assert!(clone.errors().contains(words), "{}", clone.errors());
    };
    attempt("lose-a-byte:1", 128, "does not hold what was copied");
    attempt("create:2", 121, "end what uses the GPU");
    attempt("init:100", 121, "loaded by the host");
    let (pack, len) = largest_pack(&snapshot);
    flip_bit(&pack, len / 2);
    attempt("", 120, pack.to_str().unwrap());
    let loading_first = || testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &["--background=false"]);
    did_not_start(loading_first(), pack.to_str().unwrap());
    flip_bit(&pack, len / 2);
    loading_first().unwrap().confirm("check").unwrap();
    eventually("the keepers have ended", || keepers(&testbed).is_empty());
}

#[test]
fn an_ipc_handle_of_pieces_opens_in_another_process_and_outlasts_a_restore() {
    let testbed = fake_host();
    let (mut sandbox, _) = start_pieces(&testbed, "--child=--fake-gpu,16,--allocations,16");
    let open = sandbox.confirm("allocations export").unwrap().replace("ok", "child allocations open");
    for round in ["first", "second"] {
        let snapshot = testbed.path(round);
        sandbox.confirm(&open).unwrap();
        let expected = sandbox.confirm("mutate 50").unwrap();
        assert_eq!(sandbox.confirm("child allocations peek").unwrap(), sandbox.confirm("allocations peek").unwrap());
        sandbox.confirm("child allocations close").unwrap();
        assert_eq!(handed_over(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()), [ALL, 18 + 48]);
        sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn requests_that_make_no_sense_are_refused_and_lose_nothing() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_holding(&testbed);
    let mut checkpoint = hold_checkpoint(&testbed, &sandbox, "snapshot");
    let control = Control::of(&sandbox);
    let requests =
        [(99, 0), (Request::Offer as u64, u64::MAX), (Request::Return as u64, u64::MAX), (Request::Accept as u64, 0)];
    for (serial, (request, argument)) in (1000..).zip(requests) {
        [(Header::Request, request), (Header::Argument, argument), (Header::Asked, serial)]
            .into_iter()
            .for_each(|(word, value)| control.set(word.word(), value));
        eventually("the keeper answers", || control.get(Header::Replied.word()) == serial);
        assert_ne!(control.get(Header::Reply.word()), runsc_hooks::hand_over::Reply::Done as u64);
    }
    fs::remove_file(testbed.path("log/hold")).unwrap();
    assert_eq!((exit_code(&mut checkpoint), &sandbox.confirm("check").unwrap()), (Some(0), &expected));
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

#[test]
fn a_driver_that_cannot_be_locked_again_gets_the_pieces_back_and_copies_them() {
    let testbed = fake_host();
    let spec = spec_with_pieces(&testbed, "--allocations 32 --child=--fake-gpu,16,--allocations,32");
    let (sandbox, expected) = start_spec(&testbed, &spec.variable("FAKE_CUDA_FAULT", "second-lock:600"));
    let report = sandbox.snapshot(&testbed.path("snapshot"), &[TOGGLE]).unwrap();
    assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![0, 0], vec!["no_hand_over"]), "{report}");
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

#[test]
fn a_call_that_begins_while_the_pieces_are_away_waits_for_them() {
    let testbed = fake_host();
    let (mut sandbox, _) = start_holding(&testbed);
    let expected = sandbox.confirm("allocations touch").unwrap();
    let mut checkpoint = hold_checkpoint(&testbed, &sandbox, "snapshot");
    sandbox.tell("allocations touch").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(300));
    fs::remove_file(testbed.path("log/hold")).unwrap();
    assert_eq!((sandbox.read_ok().unwrap(), exit_code(&mut checkpoint)), (expected, Some(0)));
}

#[test]
fn a_thread_that_waits_at_the_drivers_lock_does_not_keep_it_from_closing_again() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, "--busy 3");
    let report = sandbox.snapshot(&testbed.path("snapshot"), &[TOGGLE, "--leave-running"]).unwrap();
    assert_eq!((own_fallbacks(&report), sandbox.confirm("check").unwrap()), (vec![], expected), "{report}");
}

#[test]
fn the_keeper_and_the_gofer_do_not_take_each_other_for_clones_and_fill_the_page_cache() {
    let testbed = fake_host();
    let (sandbox, expected) = start_spec(&testbed, &spec_with_pieces(&testbed, "--dense 256 --allocations 256"));
    let snapshot = testbed.path("snapshot");
    sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    let cached = succeed(std::process::Command::new("fincore").args(["-bno", "RES"]).args(packs(&snapshot))).unwrap();
    let cached: u64 = cached.split_whitespace().map(|bytes| bytes.parse::<u64>().unwrap()).sum();
    assert!(cached < 32 * MIB, "{cached}");
}

#[test]
fn a_keeper_that_ends_late_leaves_the_next_checkpoints_control_file_alone() {
    let testbed = fake_host();
    let (sandbox, _) = start_pieces(&testbed, "");
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", &format!("{TOGGLE} --skip resume")]).unwrap();
    // As the next checkpoint replaces it, but with the old file emptied last, which is what ends the keeper.
    let (old, path) = (Control::of(&sandbox), Control::path(&sandbox));
    fs::remove_file(&path).and_then(|()| fs::write(&path, "")).unwrap();
    let new = Control::of(&sandbox);
    new.set(Header::Keeper.word(), 1);
    old.set(Header::Version.word(), 0);
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
    assert_eq!(new.get(Header::Keeper.word()), 1);
}

#[test]
fn large_allocations_from_a_pool_are_handed_over_and_counted_as_the_pools() {
    let testbed = fake_host();
    let (mut sandbox, _) = start_pieces(&testbed, "");
    assert_eq!(
        [24, 2, 16].map(|mib| sandbox.confirm(&format!("allocations pool {mib}")).unwrap()),
        ["ok 24", "ok 24", "ok 40"]
    );
    let (expected, snapshot) = (sandbox.confirm("check").unwrap(), testbed.path("snapshot"));
    assert_eq!(handed_over(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()), [ALL + 40]);
    let mut clone = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    // So many frees that the driver's pool takes over. Ours are finished by then, or soon.
    clone.confirm("allocations time-pool 16").unwrap();
    let report = clone.snapshot(&testbed.path("later"), &[TOGGLE]).unwrap();
    assert_eq!(handed_over(&report), [ALL + 40], "{report}");
}
