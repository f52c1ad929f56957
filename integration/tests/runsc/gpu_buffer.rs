//! The GPU buffer on the host, under real runsc with the fake driver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runsnap_integration::{Sandbox, Tool, files_in, succeed};

use crate::fake_gpu::*;
use crate::support::*;

#[test]
fn three_generations_come_back_and_give_their_memory_back() {
    let testbed = testbed();
    let spec = gpu_spec(&testbed, "--dense 16 --churn 16 --fake-gpu 640", KNOWN_DRIVER);
    let (mut sandbox, expected) = start_spec(&testbed, &spec);
    for generation in 0..3 {
        let snapshot = testbed.path(&format!("snapshot{generation}"));
        let report = sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
        assert_eq!(places(&report), ["host"]);
        assert!(number(&report["gpu"][0], "zero_bytes") > 150 * MIB, "{report}");
        assert!(number(&report, "stored_bytes") < 540 * MIB, "{report}");
        let steps: Vec<_> =
            report["gpu"][0]["steps"].as_array().unwrap().iter().map(|step| step["name"].as_str().unwrap()).collect();
        assert_eq!(steps, ["lock", "allocate", "copy", "checkpoint"]);
        assert_eq!(buffer_bytes(&sandbox), 0);
        sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &sandbox.id])).unwrap();
        assert_eq!(buffer_bytes(&sandbox), 0);
        did_not_start(testbed.restore(Tool::Runsc, &snapshot, &sandbox.bundle, &[]), "opening state file");
        fs::remove_dir_all(snapshot).unwrap();
    }
    assert_eq!(fs::read_to_string(sandbox.bundle.join("config.json")).unwrap(), spec.0.to_string());
}

#[test]
fn the_mount_is_private_limited_and_removed_with_the_container() {
    let testbed = testbed();
    let (sandbox, _) = start_gpu(&testbed, "--fake-gpu 16");
    let bundle = own_bundle(&sandbox);
    let mount =
        || lines(Path::new("/proc/self/mounts")).into_iter().find(|line| line.contains(bundle.to_str().unwrap()));
    assert!(
        ["nosuid", "nodev", "noexec", "size=8192k", "huge=always"]
            .iter()
            .all(|option| mount().unwrap().contains(option)),
        "{:?}",
        mount()
    );
    assert_eq!(bundle.metadata().unwrap().mode() & 0o777, 0o700);
    // The second start fails before runsc would run any hook.
    let mut again = testbed.command(Tool::Runsnap, "run");
    fails(again.arg("--bundle").arg(&sandbox.bundle).args(["--detach", &sandbox.id]), 128, &["exists"]);
    assert_eq!(files_in(&testbed.path("state/bundles")), std::slice::from_ref(&bundle));
    drop(sandbox);
    assert_eq!((mount(), bundle.exists()), (None, false));
}

#[test]
fn several_processes_move_in_step_whether_runsc_toggles_at_once_or_in_turn() {
    let testbed = testbed();
    let mut spec = gpu_spec(&testbed, "--fake-gpu 32 --helper --child=--fake-gpu,48 --child=--dense,4", KNOWN_DRIVER);
    spec.0["process"]["user"] = serde_json::json!({"uid": 1000, "gid": 1000});
    let (mut sandbox, expected) = start_spec(&testbed, &spec);
    for (name, extra) in [("at-once", ""), ("in-turn", " --sequential")] {
        let (log, snapshot) = (testbed.path("log/calls"), testbed.path(name));
        fs::write(&log, "").unwrap();
        fs::set_permissions(&log, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
        let report = sandbox.snapshot(&snapshot, &["--leave-running", &format!("{TOGGLE}{extra}")]).unwrap();
        assert_eq!(places(&report), ["host", "host"]);
        assert_eq!(
            driver_calls(&testbed),
            ["lock", "lock", "checkpoint", "checkpoint", "restore", "restore", "unlock", "unlock"]
        );
        assert_eq!((sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox)), (expected.clone(), 0));
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn the_buffer_stays_in_the_sandbox_when_asked_or_under_an_overlay() {
    for (global, flag, reported) in [
        ("--overlay2=root:self", "--gpu-buffer=sandbox", &["sandbox"][..]),
        ("--overlay2=all:memory", "--gpu-buffer=host", &[]),
    ] {
        let mut testbed = testbed();
        testbed.globals.push(global.into());
        let ((sandbox, expected), snapshot) = (start_gpu(&testbed, "--fake-gpu 32"), testbed.path("snapshot"));
        assert_eq!(places(&sandbox.snapshot(&snapshot, &[TOGGLE, flag]).unwrap()), reported);
        assert!(testbed.report("inspect", &snapshot).unwrap()["streams"]["gpu-buffer-0"].is_null());
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn plain_runsc_saves_everything_even_after_an_announcer_was_killed() {
    let testbed = testbed();
    let (sandbox, expected) = start_gpu(&testbed, "--fake-gpu 32");
    sandbox.snapshot(&testbed.path("ours"), &["--leave-running", TOGGLE]).unwrap();
    let slow = "--save-restore-exec-argv=/workload hook --sleep 1 --fail resume";
    let mut killed = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("never"), &[slow]).spawn().unwrap();
    eventually("the announcement is made", || own_bundle(&sandbox).join("exchange/token").exists());
    std::thread::sleep(std::time::Duration::from_millis(300));
    killed.kill().and_then(|()| killed.wait()).unwrap();

    let image = testbed.path("stock");
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &image, &[TOGGLE])).unwrap();
    let bundle = sandbox.bundle.clone();
    drop(sandbox);
    restored(&testbed, &image, &bundle, &expected);
}

#[test]
fn a_snapshot_brings_its_own_programs_also_into_a_created_container() {
    let testbed = testbed();
    let ((sandbox, expected), snapshot) = (start_gpu(&testbed, "--fake-gpu 16"), testbed.path("snapshot"));
    // As if another build had made the container: trailing bytes do not disturb a loader.
    let library = |sandbox: &Sandbox| own_bundle(sandbox).join("programs/librunsnap-preload.so");
    std::io::Write::write_all(&mut fs::File::options().append(true).open(library(&sandbox)).unwrap(), b"older")
        .unwrap();
    sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
    assert!(fs::read(library(&restored(&testbed, &snapshot, &sandbox.bundle, &expected))).unwrap().ends_with(b"older"));

    let mut created =
        testbed.launch(Tool::Runsnap, "create", &sandbox.bundle, &[] as &[&str]).unwrap().launched().unwrap();
    succeed(
        testbed.command(Tool::Runsnap, "restore").arg("--image-path").arg(&snapshot).args(["--detach", &created.id]),
    )
    .unwrap();
    assert_eq!(created.confirm("check").unwrap(), expected);
    assert!(fs::read(library(&created)).unwrap().ends_with(b"older"));
}

#[test]
fn a_kept_buffer_serves_the_next_cycle_and_is_then_freed() {
    let testbed = testbed();
    let (mut sandbox, expected) = start_gpu(&testbed, "--fake-gpu 64");
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", "--keep-gpu-buffer", TOGGLE]).unwrap();
    assert!(buffer_bytes(&sandbox) >= 48 * MIB);
    let maps = succeed(testbed.command(Tool::Runsc, "exec").args([&sandbox.id, "/bin/cat", "/proc/1/maps"])).unwrap();
    assert!(maps.contains("librunsnap-preload.so") && !maps.contains(".runsnap-gpu"), "{maps}");
    sandbox.snapshot(&testbed.path("second"), &["--leave-running", TOGGLE]).unwrap();
    assert_eq!((sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox)), (expected.clone(), 0));
    restored(&testbed, &testbed.path("second"), &sandbox.bundle, &expected);
}

#[test]
fn a_buffer_that_is_still_mapped_goes_into_the_next_snapshot_too() {
    let testbed = testbed();
    let (sandbox, expected) = suspended(&testbed);
    sandbox.verb(Tool::Runsc, "pause").unwrap();
    sandbox.snapshot(&testbed.path("second"), &["--leave-running"]).unwrap();
    restored(&testbed, &testbed.path("second"), &sandbox.bundle, &expected);
}

#[test]
fn a_buffer_that_the_sandbox_truncates_or_swaps_for_a_link_fails_the_checkpoint() {
    let testbed = testbed();
    let ((sandbox, _), snapshot, secret) = (suspended(&testbed), testbed.path("second"), testbed.path("secret"));
    fs::write(&secret, "host file").unwrap();
    let buffer = format!("/dev/.runsnap-gpu/{}", buffer_files(&sandbox)[0].file_name().unwrap().display());
    for (script, words) in [
        (format!("truncate -s 4096 {buffer}"), "changed the size"),
        (format!("ln -sf {} {buffer}", secret.display()), "replaced"),
    ] {
        succeed(testbed.command(Tool::Runsc, "exec").args([&sandbox.id, "/bin/sh", "-c", &script])).unwrap();
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]), 128, &[words]);
        assert_eq!((status(&sandbox).as_str(), snapshot.exists()), ("running", false));
    }
    assert_eq!(fs::read_to_string(secret).unwrap(), "host file");
}

#[test]
fn a_damaged_buffer_never_gives_a_result() {
    for (driver, habit) in [(KNOWN_DRIVER, ""), (DRIVER_595, "direct"), (DRIVER_595, "no-memcpy")] {
        let testbed = testbed();
        let (sandbox, _) =
            start_spec(&testbed, &gpu_spec(&testbed, "--fake-gpu 256", driver).variable("FAKE_CUDA_HABIT", habit));
        let snapshot = testbed.path("snapshot");
        sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
        let (pack, len) = largest_pack(&snapshot);
        flip_bit(&pack, len / 2);
        let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[]).unwrap();
        assert_eq!(clone.ask_or_end("check").unwrap(), None);
        assert_eq!(clone.launcher.wait().unwrap().code(), Some(120));
        assert!(clone.errors().contains(pack.to_str().unwrap()), "{}", clone.errors());
    }
}

#[test]
fn the_death_of_the_loader_ends_the_sandbox() {
    let testbed = testbed();
    let ((sandbox, _), snapshot) = (start_gpu(&testbed, "--fake-gpu 1024"), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
    let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &["--detach"]).unwrap();
    let holds_a_buffer = |process: &PathBuf| {
        let is_ours = |link: &PathBuf| {
            link.read_link().is_ok_and(|file| {
                file.starts_with(testbed.path("state")) && file.extension().is_some_and(|slot| slot == "0")
            })
        };
        process.join("exe").read_link().is_ok_and(|program| program == testbed.runsnap)
            && files_in(&process.join("fd")).iter().any(is_ours)
    };
    let mut loader = None;
    eventually("the loader works", || {
        loader = files_in(Path::new("/proc"))
            .into_iter()
            .filter(|process| !process.ends_with(clone.launcher.id().to_string()))
            .find(holds_a_buffer);
        loader.is_some()
    });
    kill(Pid::from_raw(loader.unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap()), Signal::SIGKILL)
        .unwrap();
    let began = std::time::Instant::now();
    assert_eq!(clone.ask_or_end("check").unwrap(), None);
    assert!(began.elapsed().as_secs() < 120, "the sandbox is waiting, not ended");
}

#[test]
fn when_one_process_fails_or_hangs_all_run_again() {
    for (fault, words) in
        [("lock:600", "code 600"), ("checkpoint:801", "managed memory"), ("checkpoint:hang", "no progress")]
    {
        let testbed = testbed();
        let mut spec = gpu_spec(&testbed, "", KNOWN_DRIVER).variable("RUNSNAP_CUDA_TIMEOUT_MS", "3000");
        let script = format!(
            "FAKE_CUDA_FAULT={fault} /workload --fake-gpu 16 </dev/null | (read -r _; echo >/dev/shm/up; cat) & \
                              until [ -e /dev/shm/up ]; do sleep 0.1; done; exec /workload --fake-gpu 16"
        );
        spec.0["process"]["args"] = serde_json::json!(["/bin/sh", "-c", script]);
        let ((mut sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[TOGGLE]), 128, &["hook failed"]);
        assert!(lines(&testbed.path("log/calls")).iter().any(|line| line.contains(words)), "{fault}");
        assert_eq!(
            (sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox), snapshot.exists()),
            (expected, 0, false)
        );
    }
}

#[test]
fn a_buffer_that_would_exceed_the_memory_limit_is_refused_and_the_workload_lives() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    // The fake's memory counts too, and at its start it briefly needs twice that.
    let spec = gpu_spec(&testbed, "--fake-gpu 256 --dense 256", KNOWN_DRIVER).memory_limit(700 * MIB);
    let (mut sandbox, expected) = start_spec(&testbed, &spec);
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &[TOGGLE]), 128, &["hook failed"]);
    assert!(lines(&testbed.path("log/calls")).iter().any(|line| line.contains("memory limit")));
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
}
