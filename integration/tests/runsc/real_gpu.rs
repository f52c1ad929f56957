//! On a real card: `scripts/test --ignored`. The llm workload's generations are in the benchmark,
//! which checks its tokens after every restore.

use runsnap_integration::{Spec, Tool, succeed};

use crate::support::*;

fn gpu_spec(flags: &str) -> Spec {
    Spec::workload(flags).with_gpu()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn two_cuda_processes_and_a_forked_helper_come_back() {
    let testbed = testbed();
    let mut sandbox =
        testbed.start(Tool::Runsnap, &gpu_spec("--gpu 512 --churn 16 --helper --child=--gpu,256")).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    for (name, flag, place) in [("a", "--cuda-checkpoint-sequential", "host"), ("b", "--gpu-buffer=sandbox", "sandbox")]
    {
        let report = sandbox.snapshot(&testbed.path(name), &["--leave-running", flag]).unwrap();
        assert_eq!([&report["gpu"][0]["buffer"], &report["gpu"][1]["buffer"]], [place, place], "{report}");
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        sandbox = restored(&testbed, &testbed.path(name), &sandbox.bundle, &expected);
    }
    let image = testbed.path("stock");
    let flag = "--cuda-checkpoint-path=/dev/.runsnap/cuda-checkpoint";
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &image, &[flag])).unwrap();
    restored(&testbed, &image, &sandbox.bundle, &expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_paused_container_is_saved_twice_and_gets_its_gpu_back_on_resume() {
    let testbed = testbed();
    let mut sandbox = testbed.start(Tool::Runsnap, &gpu_spec("--gpu 256")).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    sandbox.verb(Tool::Runsnap, "pause").unwrap();
    for name in ["first", "second"] {
        sandbox.snapshot(&testbed.path(name), &["--leave-running"]).unwrap();
        assert_eq!(status(&sandbox), "paused");
    }
    sandbox.verb(Tool::Runsnap, "resume").unwrap();
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    restored(&testbed, &testbed.path("second"), &sandbox.bundle, &expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_full_disk_leaves_the_workload_with_its_gpu() {
    let testbed = testbed();
    let mut sandbox = testbed.start(Tool::Runsnap, &gpu_spec("--gpu 1024")).unwrap();
    let (expected, disk) = (sandbox.confirm("check").unwrap(), mount(&testbed, "tmpfs", "size=600m"));
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &disk, &[]), 128, &["No space left"]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_snapshot_taken_with_a_hook_restores_with_the_library_that_it_was_saved_with() {
    let testbed = testbed();
    let (mut sandbox, snapshot) =
        (testbed.start(Tool::Runsnap, &gpu_spec("--gpu 256")).unwrap(), testbed.path("snapshot"));
    let expected = sandbox.confirm("check").unwrap();
    sandbox.snapshot(&snapshot, &["--save-restore-exec-argv=/workload hook"]).unwrap();
    // With RUNSNAP_OTHER_BUILD, a runsnap whose library differs does the restore.
    let mut other = crate::support::testbed();
    other.runsnap = std::env::var_os("RUNSNAP_OTHER_BUILD").map_or(other.runsnap.clone(), Into::into);
    restored(&other, &snapshot, &sandbox.bundle, &expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_damaged_gpu_buffer_never_gives_a_result() {
    let testbed = testbed();
    let (sandbox, snapshot) =
        (testbed.start(Tool::Runsnap, &gpu_spec("--gpu 2048")).unwrap(), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[]).unwrap();
    let (pack, len) = largest_pack(&snapshot);
    flip_bit(&pack, len / 2);
    let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[]).unwrap();
    assert_eq!(clone.ask("check").ok(), None);
    assert_eq!(clone.launcher.wait().unwrap().code(), Some(120));
}

/// The snapshot and nvidia-smi are made to lie, so that the card is never asked for too much.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn another_driver_or_model_or_a_full_gpu_is_refused() {
    let testbed = testbed();
    let (sandbox, snapshot) = (testbed.start(Tool::Runsnap, &gpu_spec("--gpu 256")).unwrap(), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[]).unwrap();
    let restore = || {
        let mut command = testbed.command(Tool::Runsnap, "restore");
        command.arg("--image-path").arg(&snapshot).arg("--bundle").arg(&sandbox.bundle).arg("clone");
        command
    };
    let (uuid, query) =
        (testbed.report("inspect", &snapshot).unwrap()["facts"]["gpus"][0]["uuid"].clone(), testbed.path("nvidia-smi"));
    std::fs::write(&query, format!("#!/bin/sh\necho {uuid}, 100\n")).unwrap();
    std::fs::set_permissions(&query, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    fails(restore().env("PATH", testbed.path("")), 121, &["100 MiB is free"]);
    edit_manifest(&snapshot, |manifest| manifest["facts"]["gpus"][0]["model"] = "Other".into());
    fails(&mut restore(), 121, &["GPU model \"Other\""]);
    edit_manifest(&snapshot, |manifest| manifest["facts"]["driver_version"] = "570.1".into());
    fails(&mut restore(), 121, &["driver 570.1"]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_killed_checkpoint_and_one_that_the_application_starts_keep_the_gpu() {
    let (testbed, prefix) = (testbed(), "dev.gvisor.internal.checkpoint");
    let own = testbed.path("own");
    succeed(testbed.command(Tool::Runsnap, "prepare").arg(&own)).unwrap();
    let settings = [("path", own.to_str().unwrap()), ("enable", "true"), ("resume", "true")];
    let spec = settings
        .into_iter()
        .fold(gpu_spec("--gpu 2048"), |spec, (name, value)| spec.annotate(&format!("{prefix}.{name}"), value));
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    for milliseconds in [0, 100, 250, 500] {
        let mut command =
            sandbox.checkpoint_command(Tool::Runsnap, &testbed.path(&milliseconds.to_string()), &["--leave-running"]);
        let mut checkpoint = command.spawn().unwrap();
        eventually("it is paused", || status(&sandbox) == "paused");
        std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        checkpoint.kill().and_then(|()| checkpoint.wait()).unwrap();
        let _ = sandbox.verb(Tool::Runsnap, "resume");
        assert_eq!((status(&sandbox).as_str(), &sandbox.confirm("check").unwrap()), ("running", &expected));
    }
    assert_eq!(sandbox.ask("save checkpoint").unwrap(), "resume");
    let mut clone = testbed.restore(Tool::Runsnap, &own, &sandbox.bundle, &[]).unwrap();
    assert_eq!((clone.read().unwrap().as_str(), clone.confirm("check").unwrap()), ("restore", expected));
}
