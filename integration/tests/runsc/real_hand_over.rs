//! The hand-over on a real card, under real frameworks: `scripts/test --ignored real_hand_over`.
//! `real_gpu` explains the variables. The Python also needs JAX and CuPy here.

use runsnap_integration::{Spec, Testbed, Tool, succeed};

use crate::fake_gpu::{handed_over, keepers, places, start_spec};
use crate::real_gpu::{on_each_libcuda, python_spec};
use crate::support::*;

pub fn framework(scratch: &Testbed, name: &str) -> Spec {
    python_spec(scratch, &[], include_str!("../../frameworks.py"), &[name])
}

/// Each cycle leaves the workload running, and the last goes on in a clone. Every process hands over at least `mib`.
pub fn survives(spec: &Spec, cycles: usize, mib: u64) {
    survives_with_fallbacks(spec, cycles, mib, &[]);
}

fn survives_with_fallbacks(spec: &Spec, cycles: usize, mib: u64, allowed: &[&str]) {
    let testbed = testbed();
    let ((mut sandbox, expected), snapshot) =
        (start_spec(&testbed, spec), mount(&testbed, "tmpfs", "huge=never").join("snapshot"));
    for _ in 0..cycles {
        let _ = std::fs::remove_dir_all(&snapshot);
        let report = sandbox
            .snapshot(&snapshot, &["--leave-running"])
            .unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()));
        let with_buffer = handed_over(&report).into_iter().zip(places(&report)).filter(|(_, place)| *place != "none");
        assert!(with_buffer.map(|(mib, _)| mib).min() >= Some(mib), "{report}");
        assert!(own_fallbacks(&report).iter().all(|kind| allowed.contains(kind)), "{report}");
        assert_eq!(sandbox.confirm("check").unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors())), expected);
    }
    testbed.report("verify", &snapshot).unwrap();
    let bundle = sandbox.bundle.clone();
    drop(sandbox);
    let _clone = restored(&testbed, &snapshot, &bundle, &expected);
    eventually("the keeper has ended", || keepers(&testbed).is_empty());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn three_busy_processes_with_handles_of_their_own() {
    let flags = "--allocations 600 --busy 3 --child=--allocations,64,--busy,2 --child=--allocations,100";
    on_each_libcuda(Spec::workload(flags).with_gpu(), |spec| survives(&spec, 3, 112));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_allocation_looks_like_the_drivers_own() {
    let (testbed, spec) = (testbed(), Spec::workload("--allocations 300").with_gpu());
    let [ours, drivers] = [spec.clone(), spec.annotate("dev.runsnap.gpu-hand-over", "off")]
        .map(|spec| start_spec(&testbed, &spec).0.confirm("allocations describe").unwrap());
    assert_eq!(ours, drivers);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn frees_wait_and_pools_count_as_the_drivers_do() {
    let (testbed, scratch) = (testbed(), testbed());
    let spec = framework(&scratch, "frees").variable("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync");
    let [ours, drivers] =
        [spec.clone(), spec.annotate("dev.runsnap.gpu-hand-over", "off")].map(|spec| start_spec(&testbed, &spec));
    assert_eq!(ours.1, drivers.1, "{}{}", ours.0.errors(), drivers.0.errors());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn two_processes_with_each_others_memory_and_events() {
    on_each_libcuda(Spec::workload("--shares --child=--shares").with_gpu(), |spec| survives(&spec, 3, 46));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_workers_with_shared_tensors() {
    on_each_libcuda(framework(&testbed(), "workers"), |spec| survives(&spec, 3, 64));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_on_stream_ordered_pools() {
    let scratch = testbed();
    survives(&framework(&scratch, "training").variable("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"), 3, 64);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_cache_of_zeros_is_not_stored_and_pinned_zeros_come_back() {
    let (testbed, scratch) = (testbed(), testbed());
    let ((sandbox, expected), snapshot) =
        (start_spec(&testbed, &framework(&scratch, "zeros")), testbed.path("snapshot"));
    let report = sandbox.snapshot(&snapshot, &[]).unwrap();
    assert!(handed_over(&report)[0] >= 4096 && number(&report, "written_bytes") < 1024 * MIB, "{report}");
    assert!(number(&testbed.report("inspect", &snapshot).unwrap()["facts"], "gpu_pinned_bytes") >= 1024 * MIB);
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn plain_runsc_saves_pieces_through_the_driver() {
    let testbed = testbed();
    let (sandbox, expected) = start_spec(&testbed, &Spec::workload("--allocations 300").with_gpu());
    let (image, flag) = (testbed.path("stock"), "--cuda-checkpoint-path=/dev/.runsnap/cuda-checkpoint-group");
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &image, &[flag])).unwrap();
    let clone = restored(&testbed, &image, &sandbox.bundle, &expected);
    assert_eq!(handed_over(&clone.snapshot(&testbed.path("snapshot"), &[]).unwrap()), [302 + 48]);
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_with_graphs_and_a_compiled_network() {
    // The compiler's workers start in their own time.
    on_each_libcuda(framework(&testbed(), "graphs"), |spec| survives_with_fallbacks(&spec, 2, 128, &["repeated"]));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_process_that_starts_on_the_gpu_during_the_checkpoint() {
    on_each_libcuda(framework(&testbed(), "late"), |spec| {
        let testbed = testbed();
        let ((sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
        let report = sandbox.snapshot(&snapshot, &[]).unwrap();
        assert_eq!((places(&report).len(), own_fallbacks(&report)), (2, vec!["repeated"]), "{report}");
        assert!(handed_over(&report)[0] >= 128, "{report}");
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_with_expandable_segments() {
    let scratch = testbed();
    survives(&framework(&scratch, "training").variable("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"), 3, 64);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn training_threads_never_pause_for_a_hundred_cycles() {
    survives(&framework(&testbed(), "training"), 100, 64);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn nccl_on_one_rank() {
    survives(&framework(&testbed(), "nccl").variable("NCCL_SOCKET_IFNAME", "lo"), 2, 128);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn jax_and_its_one_large_allocation() {
    survives(&framework(&testbed(), "jax"), 2, 512);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cupy_and_its_pool() {
    survives(&framework(&testbed(), "cupy"), 2, 1024);
}

/// It needs the card to itself.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_gpu_that_is_95_percent_full() {
    survives(&framework(&testbed(), "full"), 1, 4096);
}

/// As the workers of `torch.compile` are.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_process_that_has_only_initialized_the_driver_is_no_fallback() {
    let testbed = testbed();
    let (mut sandbox, _) = start_spec(&testbed, &Spec::workload("--dense 1").with_gpu());
    sandbox.confirm("cuda dlsym cuInit 0").unwrap();
    let report = sandbox.snapshot(&testbed.path("snapshot"), &[]).unwrap();
    assert_eq!((places(&report), own_fallbacks(&report)), (vec!["none"], vec![]), "{report}");
}
