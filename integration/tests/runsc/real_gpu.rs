//! On a real card: `scripts/test --ignored --skip two_gpus`. The llm workload's generations are in the benchmark,
//! which checks its tokens after every restore.
//!
//! `RUNSNAP_PYTHON` names a Python with torch, under /usr or /opt. `RUNSNAP_LIBCUDAS` lists
//! directories with other versions of libcuda, separated by colons.

use runsnap_integration::{Conversation, Spec, Testbed, Tool, succeed};
use serde_json::json;

use crate::fake_gpu::{DRIVER_595, NVML, SHARED_MEMORY, buffer_bytes, places, start_spec};
use crate::support::*;

/// The script is kept in `scratch`.
pub fn python_spec(scratch: &Testbed, launcher: &[&str], script: &str, arguments: &[&str]) -> Spec {
    let python = std::env::var("RUNSNAP_PYTHON").unwrap_or("/usr/bin/python3".into());
    std::fs::write(scratch.path("script.py"), script).unwrap();
    let spec = Spec::new(&[launcher, &[&python, "/script.py"], arguments].concat()).with_gpu();
    spec.bind(scratch.path("script.py"), "/script.py", "ro")
}

fn sharing(scratch: &Testbed, launcher: &[&str]) -> Spec {
    python_spec(scratch, launcher, include_str!("../../sharing.py"), &[])
}

/// Runs a test on the host's libcuda and on each of the others, at once.
pub fn on_each_libcuda(spec: Spec, test: impl Fn(Spec) + Sync) {
    let others = std::env::var("RUNSNAP_LIBCUDAS").unwrap_or_default();
    let others = others.split_terminator(':').map(|directory| spec.clone().with_libcuda(directory.as_ref()));
    std::thread::scope(|scope| others.chain([spec.clone()]).for_each(|spec| drop(scope.spawn(|| test(spec)))));
}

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
    assert_eq!(clone.ask_or_end("check").unwrap(), None);
    assert_eq!(clone.launcher.wait().unwrap().code(), Some(120));
}

/// The snapshot and NVML are made to lie, so that the card is never asked for too much.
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
    compile(&testbed, "libnvidia-ml.so.1", NVML, &["-shared", "-fPIC"]);
    std::fs::write(testbed.path("free"), "100").unwrap();
    let lying = [("LD_LIBRARY_PATH", testbed.path("")), ("FAKE_NVML_FREE", testbed.path("free"))];
    fails(restore().envs(lying), 121, &["100 MiB is free"]);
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

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_libcuda_takes_the_fast_path_in_a_worker_with_its_own_preload() {
    on_each_libcuda(sharing(&testbed(), &["/usr/bin/env", "LD_PRELOAD=libm.so.6"]), |spec| {
        let mut testbed = testbed();
        testbed.globals.push("--file-access-mounts=exclusive".into());
        let (mut sandbox, expected) = start_spec(&testbed, &spec);
        for (name, flag) in [("first", "--keep-gpu-buffer"), ("second", "--gpu-buffer=host")] {
            let report = sandbox.snapshot(&testbed.path(name), &["--leave-running", flag]).unwrap();
            assert_eq!((places(&report), own_fallbacks(&report)), (vec!["host"], vec![]), "{report}");
            // A kept buffer has its pages already.
            assert_eq!(number(&report["gpu"][0], "zero_bytes") > 0, name == "first", "{report}");
            assert_eq!(sandbox.confirm("check").unwrap(), expected);
        }
        let mut restore = testbed.command(Tool::Runsnap, "restore");
        let (mut clone, report) =
            restored_with_report(&testbed, &mut restore, &testbed.path("second"), &sandbox.bundle);
        assert_eq!((own_fallbacks(&report), clone.confirm("check").unwrap()), (vec![], expected), "{report}");
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn without_a_hand_over_shared_memory_is_refused_for_as_long_as_it_is_shared() {
    on_each_libcuda(sharing(&testbed(), &[]).annotate("dev.runsnap.gpu-hand-over", "off"), |spec| {
        let testbed = testbed();
        let (mut sandbox, expected) = start_spec(&testbed, &spec);
        for (way, words) in [("tensor", ["has exported", "has opened"]), ("handle", ["has exported", "has imported"])] {
            let snapshot = testbed.path(way);
            sandbox.confirm(&format!("share {way}")).unwrap();
            let said = fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]), 128, &words);
            assert!(said.contains("cannot checkpoint the GPU: ") && said.contains("process 1 (python"), "{said}");
            assert_eq!((status(&sandbox).as_str(), &sandbox.confirm("check").unwrap()), ("running", &expected));
            sandbox.confirm("unshare").unwrap();
            assert_eq!(places(&sandbox.snapshot(&snapshot, &[]).unwrap()), ["host"]);
            sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_cuda_process_from_exec_is_gone_in_the_clone_and_so_is_its_buffer() {
    let testbed = testbed();
    let ((sandbox, expected), snapshot) = (start_spec(&testbed, &gpu_spec("--gpu 256")), testbed.path("snapshot"));
    let mut exec = testbed.command(Tool::Runsnap, "exec");
    exec.args(["--env=LD_PRELOAD=", &sandbox.id, "/workload", "--gpu", "256"]);
    let mut exec = exec.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut visitor = Conversation::with(&mut exec).unwrap();
    visitor.expect_ready().unwrap();
    assert_eq!(places(&sandbox.snapshot(&snapshot, &[]).unwrap()), ["host", "host"]);
    exec.wait().unwrap();
    let mut clone = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    eventually("both buffers are freed", || buffer_bytes(&clone) == 0);
    assert_eq!(clone.confirm("check").unwrap(), expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn threads_that_synchronize_outlast_the_drivers_own_path() {
    let spec = gpu_spec("--allocations 16 --busy 6").annotate("dev.runsnap.gpu-hand-over", "off");
    on_each_libcuda(spec, |spec| {
        let testbed = testbed();
        let ((mut sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
        for _ in 0..8 {
            let _ = std::fs::remove_dir_all(&snapshot);
            let answer = sandbox.snapshot(&snapshot, &["--leave-running"]).and_then(|_| sandbox.confirm("check"));
            assert_eq!(answer.unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors())), expected);
        }
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_process_without_the_library_is_refused_unless_it_shares_nothing() {
    let (testbed, spec) = (testbed(), gpu_spec("--gpu 64").variable("RUNSNAP_PRELOAD", "off"));
    let ((mut sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]);
    fails(&mut checkpoint, 128, &["has not loaded runsnap's library", SHARED_MEMORY]);
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    let (sandbox, expected) = start_spec(&testbed, &spec.variable(SHARED_MEMORY, "none"));
    assert_eq!(own_fallbacks(&sandbox.snapshot(&snapshot, &[]).unwrap()), ["library_not_loaded"]);
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}

/// An open device is enough for runsc to run its own CUDA phase, here on the fake.
fn fake_in_runscs_cuda_phase(testbed: &Testbed) -> Spec {
    let mut spec = gpu_spec("").with_libcuda(&fake_driver(testbed, DRIVER_595));
    spec.0["process"]["args"] = json!(["/bin/sh", "-c", "exec /workload --fake-gpu 2048 3</dev/nvidiactl"]);
    spec
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_guard_works_while_runsc_holds_back_segmentation_faults() {
    let testbed = testbed();
    let spec = fake_in_runscs_cuda_phase(&testbed).variable("FAKE_CUDA_HABIT", "direct");
    let ((sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[]).unwrap();
    let mut restore = testbed.command(Tool::Runsnap, "restore");
    let (mut clone, report) = restored_with_report(&testbed, &mut restore, &snapshot, &sandbox.bundle);
    let steps = report["gpu"][0]["steps"].as_array().unwrap();
    assert!(steps.iter().any(|step| step["name"] == "wait" && step["seconds"].as_f64() > Some(0.0)), "{report}");
    assert_eq!(clone.confirm("check").unwrap(), expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_failed_gpu_restore_gives_the_drivers_words() {
    let testbed = testbed();
    let spec = fake_in_runscs_cuda_phase(&testbed).variable("FAKE_CUDA_FAULT", "restore:2");
    let ((sandbox, _), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[]).unwrap();
    for flags in [&["--detach"][..], &[]] {
        let clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &sandbox.bundle, flags).unwrap();
        eventually("it is told", || clone.errors().contains("its GPU did not come back: Could not restore"));
    }
}
