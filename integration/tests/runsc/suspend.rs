//! `suspend` and `resume`, with the fake driver on both sides.

use std::fs;
use std::process::{Child, Command};
use std::time::Duration;

use nix::sys::signal::Signal;
use runsnap_integration::{Sandbox, Testbed, Tool, files_in, succeed};
use serde_json::Value;

use crate::fake_gpu::*;
use crate::support::*;

const FLAGS: &str = "--allocations 32 --busy 2 --ticker";

fn fake_host() -> Testbed {
    with_fake_on_host(testbed())
}

fn start_pieces<'a>(testbed: &'a Testbed, flags: &str) -> (Sandbox<'a>, String) {
    start_spec(testbed, &spec_with_pieces(testbed, flags).variable("FAKE_CUDA_HOLD", "/log/hold"))
}

pub fn command(testbed: &Testbed, verb: &str, sandbox: &Sandbox, flags: &[&str]) -> Command {
    let mut command = testbed.command(Tool::Runsnap, verb);
    command.args(flags).arg(&sandbox.id);
    command
}

pub fn on_storage(testbed: &Testbed) -> String {
    format!("--image-path={}", testbed.path("storage").display())
}

fn listed(testbed: &Testbed) -> Vec<Value> {
    json(&mut testbed.command(Tool::Runsnap, "suspended"))["suspended"].as_array().unwrap().clone()
}

fn statuses(testbed: &Testbed) -> Vec<String> {
    listed(testbed).iter().map(|entry| entry["status"].as_str().unwrap().into()).collect()
}

fn mounts(testbed: &Testbed) -> usize {
    fs::read_to_string("/proc/mounts").unwrap().matches(testbed.path("state").to_str().unwrap()).count()
}

/// Starts a suspend, and returns once the pieces are away and the driver waits for /log/hold to go.
fn hold_suspend(testbed: &Testbed, sandbox: &Sandbox) -> Child {
    ["log/hold", "log/calls"].iter().for_each(|name| fs::write(testbed.path(name), "").unwrap());
    let suspend = command(testbed, "suspend", sandbox, &[]).spawn().unwrap();
    eventually("the buffer is mapped", || lines(&testbed.path("log/calls")).contains(&"mapped".into()));
    suspend
}

#[test]
fn the_gpu_is_freed_while_threads_run_on_and_a_request_waits_for_the_resume() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, FLAGS);
    let report = json(&mut command(&testbed, "suspend", &sandbox, &[]));
    assert!(number(&report, "gpu_bytes") > 110 * MIB && own_fallbacks(&report).is_empty(), "{report}");
    assert_eq!((driver_calls(&testbed).last().unwrap().as_str(), keepers(&testbed)), ("checkpoint", vec![]));
    let open = run_in(&testbed, &sandbox, "readlink /proc/1/fd/*");
    assert!(open.contains("host:") && !open.contains("/gpu-memory"), "{open}");
    let ticks = sandbox.ask("count").unwrap();
    eventually("it has ticked", || sandbox.ask("count").unwrap() != ticks);

    let [entry] = &listed(&testbed)[..] else { panic!("it is not listed") };
    assert_eq!(
        (&entry["container"], &entry["status"], &entry["storage_bytes"]),
        (&sandbox.id.clone().into(), &"suspended".into(), &0.into())
    );
    assert!(number(entry, "host_memory_bytes") > 70 * MIB, "{entry}");
    assert!(succeed(&mut testbed.command(Tool::Runsnap, "suspended")).unwrap().contains(&sandbox.id));
    assert_eq!(json(&mut command(&testbed, "suspend", &sandbox, &[]))["written_bytes"], 0);

    sandbox.tell("check").unwrap();
    std::thread::sleep(Duration::from_millis(200));
    assert!(own_fallbacks(&json(&mut command(&testbed, "resume", &sandbox, &[]))).is_empty());
    assert_eq!(
        (sandbox.read_ok().unwrap(), listed(&testbed), mounts(&testbed), buffer_bytes(&sandbox)),
        (expected, vec![], 1, 0)
    );
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
}

#[test]
fn with_a_kept_copy_the_next_suspend_moves_only_what_has_changed() {
    let testbed = fake_host();
    let (mut sandbox, _) = start_pieces(&testbed, "--allocations 64");
    for flag in ["--keep-gpu-buffer", &on_storage(&testbed)] {
        let cycle = |_| {
            let expected = sandbox.confirm("mutate 10").unwrap();
            let report = json(&mut command(&testbed, "suspend", &sandbox, &[flag]));
            assert_eq!(buffer_bytes(&sandbox) == 0, number(&report, "storage_bytes") > 0, "{report}");
            sandbox.verb(Tool::Runsnap, "resume").unwrap();
            assert_eq!(sandbox.confirm("check").unwrap(), expected);
            number(&report, "written_bytes") / MIB
        };
        let written = [0, 1, 2].map(cycle);
        assert!(written[0] > 90 && (6..45).contains(&written[1]) && (6..45).contains(&written[2]), "{written:?}");
    }
    assert_eq!((files_in(&files_in(&testbed.path("storage"))[0]).len(), mounts(&testbed)), (1, 1));
}

#[test]
fn a_suspended_sandbox_is_saved_and_its_clone_has_the_gpu() {
    let testbed = fake_host();
    let off = spec_with_pieces(&testbed, FLAGS).annotate("dev.runsnap.gpu-hand-over", "off");
    let storage = on_storage(&testbed);
    for (number, (spec, flag)) in [
        (spec_with_pieces(&testbed, SHARING), "--json"),
        (spec_with_pieces(&testbed, FLAGS), &storage),
        (off, &storage),
    ]
    .into_iter()
    .enumerate()
    {
        let ((mut sandbox, expected), [first, last]) =
            (start_spec(&testbed, &spec), ["a", "b"].map(|name| testbed.path(&format!("{name}{number}"))));
        succeed(&mut command(&testbed, "suspend", &sandbox, &[flag])).unwrap();
        sandbox.snapshot(&first, &["--leave-running"]).unwrap();
        assert_eq!(statuses(&testbed), ["suspended"]);
        sandbox.verb(Tool::Runsnap, "pause").and_then(|_| sandbox.verb(Tool::Runsnap, "resume")).unwrap();
        assert_eq!(sandbox.confirm("check").unwrap(), expected);

        let clone = restored(&testbed, &first, &sandbox.bundle, &expected);
        eventually("the clone is suspended", || succeed(&mut command(&testbed, "suspend", &clone, &[flag])).is_ok());
        clone.snapshot(&last, &[]).unwrap();
        assert_eq!(listed(&testbed), Vec::<Value>::new());
        restored(&testbed, &last, &sandbox.bundle, &expected);
    }
}

#[test]
fn a_suspended_sandbox_that_is_killed_and_deleted_leaves_nothing() {
    let testbed = fake_host();
    for flag in ["--keep-gpu-buffer", &on_storage(&testbed)] {
        let (sandbox, _) = start_pieces(&testbed, FLAGS);
        succeed(&mut command(&testbed, "suspend", &sandbox, &[flag])).unwrap();
        succeed(command(&testbed, "kill", &sandbox, &[]).arg("KILL")).unwrap();
        eventually("it is listed as stopped", || statuses(&testbed) == ["stopped"]);
        fails(&mut command(&testbed, "resume", &sandbox, &[]), 128, &["is stopped"]);
        sandbox.verb(Tool::Runsc, "delete").unwrap();
        let left = ["storage", "state/bundles"].map(|name| files_in(&testbed.path(name)).len());
        assert_eq!((left, mounts(&testbed), processes(&testbed)), ([0, 0], 0, vec![]));
    }
}

#[test]
fn a_resume_without_room_never_calls_the_driver_and_can_wait_or_be_repeated() {
    let mut testbed = fake_host();
    testbed.variables.push(("FAKE_NVML_FREE".into(), testbed.path("free")));
    let (mut sandbox, expected) = start_pieces(&testbed, FLAGS);
    sandbox.verb(Tool::Runsnap, "suspend").unwrap();
    fs::write(testbed.path("free"), "800").unwrap();
    fails(
        &mut command(&testbed, "resume", &sandbox, &["--wait-for-room=50ms"]),
        121,
        &["800 MiB is free", "try again"],
    );
    assert_eq!(
        (driver_calls(&testbed).last().unwrap().as_str(), statuses(&testbed)),
        ("checkpoint", vec!["suspended".into()])
    );
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
    let mut resume = command(&testbed, "resume", &sandbox, &["--wait-for-room", "1m"]).spawn().unwrap();
    eventually("it waits", || keepers(&testbed).len() == 1);
    fs::remove_file(testbed.path("free")).unwrap();
    assert_eq!((exit_code(&mut resume), sandbox.confirm("check").unwrap()), (Some(0), expected));
}

#[test]
fn no_save_that_would_lack_the_gpus_state_ends_a_suspended_container() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, "--allocations 32");
    succeed(&mut command(&testbed, "suspend", &sandbox, &[])).unwrap();
    let mut stock = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("a"), &["--compression=flate-best-speed"]);
    fails(&mut stock, 128, &["is suspended", "runsnap resume"]);
    succeed(&mut command(&testbed, "resume", &sandbox, &[])).unwrap();
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
}

#[test]
fn a_suspend_to_storage_does_not_rely_on_a_damaged_copy() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, "--allocations 64");
    for round in 0..2 {
        let report = json(&mut command(&testbed, "suspend", &sandbox, &[&on_storage(&testbed), "--keep-gpu-buffer"]));
        assert_eq!(fallbacks(&report).contains(&"parent_damaged"), round == 1, "{report}");
        succeed(&mut command(&testbed, "resume", &sandbox, &[])).unwrap();
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        let found = succeed(Command::new("find").arg(testbed.path("storage")).args(["-name", "*.pack"])).unwrap();
        found.lines().for_each(|pack| rot(pack.as_ref(), fs::metadata(pack).unwrap().len() / 2));
    }
}

#[test]
fn a_resume_that_fails_halfway_can_be_repeated() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, &format!("--allocations 32 {SHARING}"));
    succeed(&mut command(&testbed, "suspend", &sandbox, &[&on_storage(&testbed), "--json"])).unwrap();
    let mut resume = command(&testbed, "resume", &sandbox, &[]);
    fails(resume.env("FAKE_CUDA_FAULT", "lose-a-byte:1"), 128, &["does not hold what was copied"]);
    fails(resume.env("FAKE_CUDA_FAULT", "copy:719"), 128, &["cannot copy on the GPU"]);
    fails(
        &mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &[]),
        128,
        &["run `runsnap resume` first"],
    );
    assert_eq!(statuses(&testbed), ["resuming"]);
    succeed(resume.env_remove("FAKE_CUDA_FAULT")).unwrap();
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
}

#[test]
fn a_suspend_that_fails_or_is_interrupted_leaves_the_workload_with_its_gpu() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, FLAGS);
    let small = format!("--image-path={}", mount(&testbed, "tmpfs", "size=40m").display());
    fails(&mut command(&testbed, "suspend", &sandbox, &[&small]), 128, &["No space left"]);
    fails(
        &mut command(&testbed, "suspend", &sandbox, &["--image-path=/proc/none"]),
        128,
        &["choose another directory"],
    );
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    let mut suspend = hold_suspend(&testbed, &sandbox);
    signal(suspend.id(), Signal::SIGINT);
    fs::remove_file(testbed.path("log/hold")).unwrap();
    assert_eq!(
        (exit_code(&mut suspend), sandbox.confirm("check").unwrap(), listed(&testbed)),
        (Some(128), expected, vec![])
    );

    sandbox.verb(Tool::Runsnap, "pause").unwrap();
    fails(&mut command(&testbed, "suspend", &sandbox, &[]), 128, &["is paused"]);
    fails(&mut command(&testbed, "suspend", &start(&testbed, ""), &[]), 128, &["no GPU hooks"]);
}

#[test]
fn nothing_is_lost_whenever_a_suspend_or_a_resume_is_killed() {
    let testbed = fake_host();
    let (mut sandbox, expected) = start_pieces(&testbed, &format!("--allocations 32 {SHARING}"));
    let mut suspend = hold_suspend(&testbed, &sandbox);
    suspend.kill().and_then(|()| suspend.wait()).unwrap();
    fs::remove_file(testbed.path("log/hold")).unwrap();
    assert_eq!(statuses(&testbed), ["suspending"]);
    sandbox.verb(Tool::Runsnap, "resume").unwrap();

    let storage = on_storage(&testbed);
    for round in 0..8 {
        for (verb, flags) in [("suspend", &[storage.as_str()][..round % 2]), ("resume", &[])] {
            let mut victim = command(&testbed, verb, &sandbox, flags).spawn().unwrap();
            std::thread::sleep(Duration::from_millis(if verb == "suspend" { 130 } else { 70 } * round as u64));
            victim.kill().and_then(|()| victim.wait()).unwrap();
        }
        if !listed(&testbed).is_empty() {
            sandbox.verb(Tool::Runsnap, "resume").unwrap();
        }
        assert_eq!(sandbox.confirm("check").unwrap(), expected, "round {round}");
    }
    eventually("the keepers have ended", || keepers(&testbed).is_empty());
}

#[test]
fn shared_memory_outlives_a_maker_that_dies_while_it_is_suspended() {
    let testbed = fake_host();
    let (mut sandbox, _) = start_pieces(&testbed, "--allocations 32 --child=--fake-gpu,16,--allocations,16");
    let open = sandbox.confirm("child allocations export").unwrap().replace("ok", "allocations open");
    let expected = sandbox.confirm(&open).and_then(|_| sandbox.confirm("allocations peek")).unwrap();
    sandbox.verb(Tool::Runsnap, "suspend").unwrap();
    run_in(&testbed, &sandbox, "kill -9 $(pgrep -P 1 workload)");
    for verb in ["resume", "suspend", "resume"] {
        sandbox.verb(Tool::Runsnap, verb).unwrap();
    }
    assert_eq!(sandbox.confirm("allocations peek").unwrap(), expected);
    eventually("the keepers have ended", || keepers(&testbed).is_empty());
}
