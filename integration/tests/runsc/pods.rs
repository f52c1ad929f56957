//! Sandboxes with several containers, driven without a kubelet. `kubernetes` has the tests under one.

use std::fs;

use runsnap_integration::{Spec, Testbed};

use crate::fake_gpu::*;
use crate::real_gpu::on_each_libcuda;
use crate::shim::{Pod, named, pause};
use crate::support::*;

/// Each restore gives its report at once, although nothing runs before the last.
fn pair_comes_back(saved: [Spec; 2], restored: [Spec; 2]) {
    let testbed = testbed();
    let (mut original, mut clone) = (Pod::new(&testbed, "original"), Pod::new(&testbed, "clone"));
    original.add(&pause(), "start", &[]);
    let expected = saved.map(|spec| {
        let mut workload = original.add(&spec, "start", &[]);
        workload.expect_ready().unwrap();
        (workload.confirm("check").unwrap(), workload)
    });
    original.snapshot("original", "snapshot", &[]);
    let flags = ["--detach".into(), "--json".into(), format!("--image-path={}", testbed.path("snapshot").display())];
    clone.add(&pause(), "restore", &flags);
    let workloads = restored.map(|spec| clone.add(&spec, "restore", &flags));
    for (mut workload, (expected, _)) in workloads.into_iter().zip(&expected) {
        assert!(workload.read().unwrap().starts_with('{'));
        assert_eq!(&workload.confirm("check").unwrap(), expected);
    }
}

#[test]
fn containers_without_names_come_back_in_their_order() {
    let specs = ["--dense 8", "--dense 9"].map(Spec::workload);
    pair_comes_back(specs.clone(), specs);
}

#[test]
fn a_remap_may_swap_two_names() {
    let [a, b] = ["--dense 8", "--dense 9"].map(Spec::workload);
    let remap = |spec: Spec| {
        spec.annotate("dev.gvisor.container-name-remap.1", "a=b").annotate("dev.gvisor.container-name-remap.2", "b=a")
    };
    pair_comes_back([named(a.clone(), "a"), named(b.clone(), "b")], [named(a, "b"), named(b, "a")].map(remap));
}

/// A clone and its clone, each by the annotation.
fn gpu_pod_comes_back(testbed: &Testbed, spec: &Spec, flags: &[&str], mib: u64) {
    let mut pod = Pod::new(testbed, "first");
    let mut workload = pod.start(pause(), spec);
    workload.expect_ready().unwrap_or_else(|error| panic!("{error}: {:?}", lines(&testbed.path("errors"))));
    let expected = workload.confirm("check").unwrap();
    for (name, next) in [("first", "second"), ("team/second", "third")] {
        let report = pod.snapshot(name, &format!("state/snapshots/team/{next}"), flags);
        assert!(handed_over(&report)[0] >= mib && own_fallbacks(&report).is_empty(), "{report}");
        assert_eq!((places(&report)[0], &workload.confirm("check").unwrap()), ("host", &expected));
        pod = Pod::new(testbed, next);
        let began = std::time::Instant::now();
        workload = pod.start(pause().annotate("dev.runsnap.restore-from", next), spec);
        let answer =
            workload.confirm("check").unwrap_or_else(|error| panic!("{error}: {:?}", lines(&testbed.path("errors"))));
        assert_eq!(answer, expected);
        println!("{name}: saved in {} s, restored in {:?}", report["seconds"], began.elapsed());
    }
    drop(pod);
    eventually("nothing is left", || keepers(testbed).is_empty() && gofers(testbed).is_empty());
    eventually("no bundle is left", || fs::read_dir(testbed.path("state/bundles")).unwrap().count() == 0);
}

#[test]
fn a_pod_hands_its_gpu_memory_over_as_a_lone_container_does() {
    let testbed = with_fake_on_host(testbed());
    gpu_pod_comes_back(&testbed, &spec_with_pieces(&testbed, "--allocations 32"), &[TOGGLE], 82);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn real_gpu_memory_comes_back_in_a_pod() {
    on_each_libcuda(Spec::workload("--allocations 600").with_gpu(), |spec| {
        let mut testbed = testbed();
        testbed.globals.push("--nvproxy".into());
        gpu_pod_comes_back(&testbed, &spec, &[], 600);
    });
}

#[test]
fn a_pod_that_was_saved_without_the_library_restores_into_containers_that_have_it() {
    let (testbed, spec) = (testbed(), Spec::workload("--dense 8"));
    let (mut original, mut clone) = (Pod::new(&testbed, "original"), Pod::new(&testbed, "clone"));
    let mut workload = original.start(pause(), &spec.clone().variable("RUNSNAP_PRELOAD", "off"));
    let expected = workload.expect_ready().and_then(|()| workload.confirm("check")).unwrap();
    original.snapshot("original", "state/snapshots/team/warm", &[]);
    let mut workload = clone.start(pause().annotate("dev.runsnap.restore-from", "warm"), &spec);
    assert_eq!(workload.confirm("check").unwrap(), expected);
}
