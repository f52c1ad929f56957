//! A pod that is driven with the calls of gVisor's shim.

use std::fs::File;
use std::process::{Child, Stdio};
use std::time::Instant;

use runsnap_integration::{Conversation, Spec, Testbed, Tool, succeed};
use serde_json::Value;

use crate::support::*;

pub struct Pod<'a> {
    testbed: &'a Testbed,
    id: &'a str,
    containers: Vec<String>,
    calls: Vec<Child>,
    /// The call that is under way at that time is killed, and later ones may fail.
    pub kill_at: Option<Instant>,
    pub has_failed: bool,
}

impl<'a> Pod<'a> {
    pub fn new(testbed: &'a Testbed, id: &'a str) -> Self {
        Self { testbed, id, containers: Vec::new(), calls: Vec::new(), kill_at: None, has_failed: false }
    }

    fn call(&mut self, verb: &str, flags: &[String], id: &str) -> Conversation {
        let (mut command, errors) = (self.testbed.command(Tool::Runsnap, verb), self.testbed.path("errors"));
        command.args(flags).arg(id).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut call =
            command.stderr(File::options().create(true).append(true).open(&errors).unwrap()).spawn().unwrap();
        let conversation = Conversation::with(&mut call).unwrap();
        if verb != "wait" {
            let is_due = || !self.has_failed && self.kill_at.is_some_and(|time| time < Instant::now());
            eventually("the call ends", || call.try_wait().unwrap().is_some() || (is_due() && call.kill().is_ok()));
            self.has_failed |= exit_code(&mut call) != Some(0);
            assert!(!self.has_failed || self.kill_at.is_some(), "{verb} {id}: {:?}", lines(&errors));
        }
        self.calls.push(call);
        conversation
    }

    /// The first is the pod's own. Each is created, and then started with that verb.
    pub fn add(&mut self, spec: &Spec, verb: &str, flags: &[String]) -> Conversation {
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
    pub fn start(&mut self, pause: Spec, spec: &Spec) -> Conversation {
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

    pub fn snapshot(&self, name: &str, directory: &str, flags: &[&str]) -> Value {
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

pub fn pause() -> Spec {
    Spec::new(&["/bin/sleep", "9999"])
}

pub fn named(spec: Spec, name: &str) -> Spec {
    spec.annotate("io.kubernetes.cri.container-name", name)
}
