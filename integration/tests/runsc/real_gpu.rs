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
