//! For a host with two NVIDIA GPUs: `scripts/test --ignored two_gpus`. `real_gpu` explains the variables.

use runsnap_integration::Spec;

use crate::real_hand_over::{framework, survives};
use crate::real_suspend::survives_suspends;
use crate::support::*;

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn one_process_on_both() {
    let spec = Spec::workload("--allocations 300 --gpus 2").with_gpu().with_second_gpu();
    survives(&spec, 2, 96);
    survives_suspends(&spec);
}

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn nccl_on_two_ranks() {
    let scratch = testbed();
    // Multicast is refused.
    let spec = framework(&scratch, "ranks")
        .with_second_gpu()
        .variable("NCCL_SOCKET_IFNAME", "lo")
        .variable("NCCL_NVLS_ENABLE", "0");
    survives(&spec, 2, 128);
    survives_suspends(&spec);
}
