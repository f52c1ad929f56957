//! Sandboxes with several containers, driven without a kubelet. `kubernetes` has the tests under one.

use std::fs::{self, File};
use std::process::{Child, Stdio};

use runsnap_integration::{Conversation, Spec, Testbed, Tool, succeed};
use serde_json::Value;

use crate::fake_gpu::*;
use crate::real_gpu::on_each_libcuda;
use crate::support::*;

struct Pod<'a> {
    testbed: &'a Testbed,
    id: &'a str,
    containers: Vec<String>,
    calls: Vec<Child>,
}

impl<'a> Pod<'a> {
    fn new(testbed: &'a Testbed, id: &'a str) -> Self {
        Self { testbed, id, containers: Vec::new(), calls: Vec::new() }
    }

    fn call(&mut self, verb: &str, flags: &[String], id: &str) -> Conversation {
        let (mut command, errors) = (self.testbed.command(Tool::Runsnap, verb), self.testbed.path("errors"));
        command.args(flags).arg(id).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut call =
            command.stderr(File::options().create(true).append(true).open(&errors).unwrap()).spawn().unwrap();
        let conversation = Conversation::with(&mut call).unwrap();
        assert!(verb == "wait" || exit_code(&mut call) == Some(0), "{verb} {id}: {:?}", lines(&errors));
        self.calls.push(call);
        conversation
    }

    /// The first is the pod's own. Each is created, and then started with that verb.
    fn add(&mut self, spec: &Spec, verb: &str, flags: &[String]) -> Conversation {
        let (kind, id) = match self.containers.len() {
            0 => ("sandbox", self.id.to_owned()),
            count => ("container", format!("{count}-of-{}", self.id)),
        };
        self.containers.push(id.clone());
        let spec = spec.clone().annotate("io.kubernetes.cri.container-type", kind);
        let bundle = self.testbed.bundle(&spec.annotate("io.kubernetes.cri.sandbox-id", self.id)).unwrap();
        let bundle = [format!("--bundle={}", bundle.display())];
        self.call("create", &bundle, &id);
        let bundle = if verb == "restore" { &bundle[..] } else { &[] };
        let conversation = self.call(verb, &[bundle, flags].concat(), &id);
        self.call("wait", &[], &id);
        conversation
    }

    /// As gVisor's shim starts a kubelet's pod. A sidecar comes last, so the GPU's memory has to wait for that.
    fn start(&mut self, pause: Spec, spec: &Spec) -> Conversation {
        let identify = |spec: Spec| {
            let fields = [("namespace", "team"), ("name", self.id), ("uid", self.id)];
            fields
                .iter()
                .fold(spec, |spec, (key, value)| spec.annotate(&format!("io.kubernetes.cri.sandbox-{key}"), value))
        };
        let containers = [pause, named(spec.clone(), "model"), named(self::pause(), "sidecar")].map(identify);
        let [_, workload, _] = containers.map(|spec| self.add(&spec, "start", &[]));
        workload
    }

    fn snapshot(&self, name: &str, directory: &str, flags: &[&str]) -> Value {
        let mut command = self.testbed.command(Tool::Runsnap, "checkpoint");
        command.args(["--json", "--leave-running", "--image-path"]).arg(self.testbed.path(directory));
        json(command.args(flags).arg(name))
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        for id in self.containers.iter().rev() {
            let _ = succeed(self.testbed.command(Tool::Runsnap, "delete").args(["--force", id]));
        }
        self.calls.iter_mut().for_each(|call| drop(call.kill().and_then(|()| call.wait())));
    }
}

fn pause() -> Spec {
    Spec::new(&["/bin/sleep", "9999"])
}

fn named(spec: Spec, name: &str) -> Spec {
    spec.annotate("io.kubernetes.cri.container-name", name)
}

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
