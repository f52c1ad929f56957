//! `suspend` and `resume` on a real card. `real_gpu` explains the variables.

use runsnap_integration::{Spec, Tool, succeed};
use serde_json::json;

use crate::fake_gpu::start_spec;
use crate::real_gpu::on_each_libcuda;
use crate::real_hand_over::framework;
use crate::support::*;
use crate::suspend::{command, on_storage};

/// Through memory, through storage, and through a snapshot of the suspended sandbox.
pub fn survives_suspends(spec: &Spec) {
    let testbed = testbed();
    let ((mut sandbox, expected), snapshot) = (start_spec(&testbed, spec), testbed.path("snapshot"));
    for flag in ["--keep-gpu-buffer", "--keep-gpu-buffer=false", &on_storage(&testbed)] {
        let report = json(&mut command(&testbed, "suspend", &sandbox, &[flag]));
        assert!(own_fallbacks(&report).is_empty(), "{report}");
        let mut exec =
            command(&testbed, "exec", &sandbox, &["--user=0:0", "--cap=CAP_SYS_PTRACE", "--cap=CAP_DAC_OVERRIDE"]);
        let open = succeed(exec.args(["/bin/sh", "-c", "readlink /proc/[0-9]*/fd/*; true"])).unwrap();
        // The library holds that one, so that runsc asks the drop-in before a save.
        assert!(open.contains("host:") && !open.replace("/dev/nvidiactl", "").contains("/dev/nvidia"), "{open}");
        let flag_of_runsc = "--cuda-checkpoint-path=/dev/.runsnap/cuda-checkpoint";
        fails(&mut sandbox.checkpoint_command(Tool::Runsc, &testbed.path("stock"), &[flag_of_runsc]), 128, &[]);
        let _ = std::fs::remove_dir_all(testbed.path("stock"));
        sandbox.tell("check").unwrap();
        if flag.contains("image-path") {
            sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
        }
        let report = json(&mut command(&testbed, "resume", &sandbox, &[]));
        assert!(own_fallbacks(&report).is_empty(), "{report}");
        assert_eq!(sandbox.read_ok().unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors())), expected);
    }
    succeed(&mut command(&testbed, "delete", &sandbox, &["--force"])).unwrap();
    let mut clone = testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[]).unwrap();
    assert_eq!(clone.confirm("check").unwrap_or_else(|error| panic!("{error}: {}", clone.errors())), expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn busy_processes_of_another_user_that_share_memory() {
    let mut spec = Spec::workload("--allocations 300 --busy 3 --shares --child=--shares").with_gpu();
    spec.0["process"]["user"] = json!({"uid": 1000, "gid": 1000});
    on_each_libcuda(spec, |spec| survives_suspends(&spec));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_workers_with_shared_tensors_and_pinned_memory() {
    survives_suspends(&framework(&testbed(), "workers"));
}
