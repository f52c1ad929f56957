//! What we know of a pod, between the shim's calls. It lies in runsc's root, and lasts as long as the pod's sandbox.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::annotations::Wish;
use super::shape::{Inputs, Member, Shape};
use crate::runsc::Runsc;
use crate::runsc::record::Record;
use crate::sys::files::write_json;
use crate::sys::process::{ExitWatch, start_time};

const FILE: &str = "pod.json";
/// In the pod's log directory, which outlasts its sandboxes and which the kubelet removes with it.
const SETBACKS: &str = "runsnap.json";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// The shim takes the sandbox for started. Its containers will tell how to start it.
    Deferred,
    Cold,
    /// Nothing runs before all of the snapshot's containers have been started.
    Restoring,
    Restored,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    Created,
    /// The shim takes it for started, and a helper starts it when its turn has come.
    Waiting,
    Started,
    /// An init container of a restored pod, which runsc never hears of. Before and after its start.
    Skipping,
    Skipped,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub member: Member,
    pub progress: Progress,
    #[serde(default)]
    pub inputs: Inputs,
    /// Whether it has been skipped, and has to run after all if the pod starts cold.
    #[serde(default)]
    pub is_owed: bool,
    /// The helper that it waits in.
    #[serde(default)]
    pub starter: Option<Process>,
}

#[derive(Serialize, Deserialize)]
pub struct Pod {
    pub sandbox: String,
    pub namespace: String,
    pub name: String,
    pub(super) log_directory: PathBuf,
    pub(super) wish: Option<Wish>,
    pub(super) stage: Stage,
    pub(super) sandbox_digest: String,
    /// A digest of the rest of the pause container's spec, with the pod's limits.
    #[serde(default)]
    pub(super) sandbox_settings: String,
    /// The helper that is to take its snapshot.
    #[serde(default)]
    pub(super) taker: Option<Process>,
    /// The sources of the `emptyDir` volumes that the sandbox holds.
    pub(super) volumes: Vec<PathBuf>,
    /// The one that it is restored from, or that has fitted so far.
    pub(super) snapshot: Option<(PathBuf, Shape)>,
    /// The latest of each name, in the order of their first starts.
    pub(super) containers: Vec<Container>,
    /// When one was last created or started.
    pub(super) changed: SystemTime,
    #[serde(skip)]
    pub(super) directory: PathBuf,
}

/// A pid, with the start time that tells it from a later one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Process(i32, Option<u64>);

impl Process {
    pub fn of(pid: i32) -> Self {
        Self(pid, start_time(pid))
    }

    pub fn lives(self) -> bool {
        self.1.is_some() && start_time(self.0) == self.1
    }
}

impl Container {
    /// Whether the shim has been told more of it than is true yet.
    pub fn is_behind(&self) -> bool {
        self.is_owed || self.progress == Progress::Waiting
    }
}

/// What has gone wrong for a pod, which its next sandbox is not to try again.
#[derive(Default, Serialize, Deserialize)]
pub struct Setbacks {
    /// With the cause.
    pub snapshots: BTreeMap<PathBuf, String>,
    /// Whether a restore was left waiting for one of its containers.
    pub has_stalled: bool,
    /// Why its volumes have to stay on the host.
    pub volumes: Option<String>,
    /// Whether a container has failed that was started late, where the kubelet could not see why.
    #[serde(default)]
    pub starts_cold: bool,
}

impl Setbacks {
    pub fn read(log_directory: &Path) -> Self {
        fs::read(log_directory.join(SETBACKS))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }
}

pub fn kubelet_directory(context: &crate::context::Context) -> PathBuf {
    context.settings().path("kubelet_dir").unwrap_or("/var/lib/kubelet".into())
}

/// It has a directory for each sandbox, and a link to that for each container.
fn all_pods(runsc: &Runsc) -> PathBuf {
    runsc.root().join("runsnap-pods")
}

impl Pod {
    /// By the whole id of any of its containers.
    pub fn of(runsc: &Runsc, id: &str) -> Option<Self> {
        let bytes = fs::read(all_pods(runsc).join(Path::new(id).file_name()?).join(FILE)).ok()?;
        let pod: Self = serde_json::from_slice(&bytes).ok()?;
        Some(Self { directory: all_pods(runsc).join(&pod.sandbox), ..pod })
    }

    /// None once its sandbox has ended.
    pub(super) fn running(runsc: &Runsc, id: &str) -> Option<Self> {
        Self::of(runsc, id).filter(|pod| pod.sentry_pid(runsc).is_some())
    }

    pub fn all(runsc: &Runsc) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(all_pods(runsc)).into_iter().flatten().flatten();
        entries
            .filter(|entry| !entry.path().is_symlink())
            .filter_map(|entry| Self::of(runsc, entry.file_name().to_str()?))
    }

    /// For a change. The pod is read once the lock is ours.
    pub(super) fn lock(runsc: &Runsc, id: &str) -> Result<(File, Self)> {
        let lock = File::open(all_pods(runsc).join(id)).and_then(|file| file.lock().map(|()| file)).ok();
        lock.zip(Self::of(runsc, id)).context("the pod's sandbox has ended")
    }

    pub(super) fn create(mut self, runsc: &Runsc) -> Result<()> {
        let is_old = |pod: &Self| pod.changed.elapsed().is_ok_and(|age| age > Duration::from_secs(600));
        Self::all(runsc)
            .filter(|pod| is_old(pod) && Record::exact(runsc, &pod.sandbox).is_none())
            .for_each(Self::remove);
        self.directory = all_pods(runsc).join(&self.sandbox);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        self.save()
    }

    pub(super) fn save(&mut self) -> Result<()> {
        self.changed = SystemTime::now();
        write_json(&self.directory, FILE, self)
    }

    pub(super) fn remove(self) {
        self.containers.iter().for_each(|container| self.unlink(&container.id));
        let _ = fs::remove_dir_all(&self.directory);
    }

    pub(super) fn unlink(&self, id: &str) {
        self.let_go_of_root(id);
        let _ = (fs::remove_file(self.directory.with_file_name(id)), fs::remove_dir_all(self.directory.join(id)));
    }

    /// For what is kept of one container.
    pub(super) fn directory_of(&self, id: &str) -> Result<PathBuf> {
        Ok(fs::create_dir_all(self.directory.join(id)).map(|()| self.directory.join(id))?)
    }

    /// Where an init container's image stays mounted while it is owed. That is outside the directory of all pods, whose
    /// files are trusted, and are removed with all that is in them.
    pub(super) fn kept_root(&self, id: &str) -> PathBuf {
        self.directory.parent().unwrap_or(&self.directory).with_file_name("runsnap-roots").join(id)
    }

    pub(super) fn let_go_of_root(&self, id: &str) {
        let _ = nix::mount::umount2(&self.kept_root(id), nix::mount::MntFlags::MNT_DETACH);
        let _ = fs::remove_dir(self.kept_root(id));
    }

    /// Those that were created before that one.
    pub(super) fn before(&self, id: &str) -> impl Iterator<Item = &Container> {
        self.containers.iter().take_while(move |container| container.id != id)
    }

    /// In the place of any earlier one of that name.
    pub(super) fn add(&mut self, container: Container) -> Result<()> {
        std::os::unix::fs::symlink(&self.sandbox, self.directory.with_file_name(&container.id))?;
        match self.containers.iter().position(|known| known.member.name == container.member.name) {
            Some(at) => {
                let earlier = std::mem::replace(&mut self.containers[at], container);
                self.unlink(&earlier.id)
            }
            None => self.containers.push(container),
        }
        self.save()
    }

    pub(super) fn container(&mut self, id: &str) -> Option<&mut Container> {
        self.containers.iter_mut().find(|container| container.id == id)
    }

    pub fn is_waiting(&self, id: &str) -> bool {
        self.containers.iter().any(|container| container.id == id && container.progress == Progress::Waiting)
    }

    pub(super) fn shape(&self) -> Shape {
        let containers = self.containers.iter().map(|container| container.member.clone()).collect();
        Shape { sandbox: self.sandbox_digest.clone(), containers }
    }

    pub(super) fn note_setback(&self, change: impl FnOnce(&mut Setbacks)) -> Result<()> {
        let mut setbacks = Setbacks::read(&self.log_directory);
        change(&mut setbacks);
        write_json(&self.log_directory, SETBACKS, &setbacks)
    }

    /// None once it has ended.
    pub(super) fn sentry_pid(&self, runsc: &Runsc) -> Option<i32> {
        let pid = Record::sandbox(runsc, &self.sandbox)?.pid;
        let line = start_time(pid).and_then(|_| fs::read(format!("/proc/{pid}/cmdline")).ok())?;
        line.split(|byte| *byte == 0).any(|word| word == self.sandbox.as_bytes()).then_some(pid)
    }

    /// The kubelet then starts the pod again whole, unless it is deleting it.
    pub(super) fn end_sandbox(&self, runsc: &Runsc) {
        if let Some(sentry) = self.sentry_pid(runsc).and_then(|pid| ExitWatch::new(pid).ok()) {
            sentry.kill();
            sentry.exits_within(Duration::from_secs(10));
        }
    }
}
