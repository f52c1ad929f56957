//! A Kubernetes cluster of one node, from `scripts/cluster`, on which the project's DaemonSet has installed runsnap.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::{Daemon, succeed};

pub struct Cluster {
    _node: Daemon,
    directory: tempfile::TempDir,
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("runsnap-cluster-").tempdir_in("/var/tmp")?;
        let (mut command, log) = (Command::new(in_repository("scripts/cluster")), directory.path().join("log"));
        command.arg("start").arg(directory.path()).env("RUNSNAP_PROGRAM", crate::build_directory().join("runsnap"));
        let (cluster, began) = (Self { _node: Daemon::start(&mut command, &log)?, directory }, Instant::now());
        while !cluster.path("ready").exists() {
            ensure!(began.elapsed() < Duration::from_secs(150), "no cluster: {}", fs::read_to_string(&log)?);
            std::thread::sleep(Duration::from_millis(100));
        }
        cluster.shell(&format!("kubectl apply -f {}", in_repository("deploy/install.yaml").display()))?;
        cluster.shell("kubectl -n kube-system rollout status daemonset/runsnap --timeout 120s")?;
        // The node has no say over cgroups.
        cluster.shell(r#"echo 'ignore-cgroups = "true"' >>/etc/runsnap/shim.toml"#)?;
        Ok(cluster)
    }

    /// Where a file under the node's `var/lib` lies on this machine.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new(in_repository("scripts/cluster"));
        command.arg("enter").arg(self.directory.path()).args(["sh", "-ec", script]);
        command
    }

    /// Runs on the node, and gives the trimmed output.
    pub fn shell(&self, script: &str) -> Result<String> {
        Ok(succeed(&mut self.command(script))?.trim().into())
    }

    /// Runs `work`, and whatever that starts, in the node's network.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let pid = fs::read_to_string(self.path("pid"))?;
        let namespace = File::open(format!("/proc/{}/ns/net", pid.trim()))?;
        let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(enter).join()).ok().context("the thread has panicked")?
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.directory)?;
        fs::write(&file, object.to_string())?;
        self.shell(&format!("kubectl create -f {}", file.path().display())).map(drop)
    }

    /// What `kubectl describe` says has happened to a pod.
    pub fn events(&self, pod: &str) -> String {
        self.shell(&format!("kubectl describe pod {pod} | sed -n '/^Events/,$p'")).unwrap_or_default()
    }

    pub fn await_ready(&self, pod: &str) -> Result<()> {
        let waited = self.shell(&format!("kubectl wait --for condition=Ready pod/{pod} --timeout 100s"));
        waited.map(drop).with_context(|| self.events(pod))
    }

    /// A container of busybox that runs a script.
    pub fn container(name: &str, script: &str) -> Value {
        json!({"name": name, "image": "busybox", "imagePullPolicy": "Never", "command": ["sh", "-ec", script]})
    }

    pub fn pod(name: &str, annotations: Value, mut spec: Value) -> Value {
        (spec["runtimeClassName"], spec["terminationGracePeriodSeconds"]) = ("runsnap".into(), 1.into());
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": annotations}, "spec": spec})
    }
}
