//! runsc's own files about a container, for what its commands do not tell.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Runsc;

/// The path of the state file, which runsc replaces whenever the container's status changes.
pub struct Record(PathBuf);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    pub id: String,
    /// As of runsc's last command.
    pub status: super::Status,
    pub bundle_dir: PathBuf,
    /// Of the process that serves its files.
    #[serde(default)]
    pub gofer_pid: i32,
    pub sandbox: Option<Sandbox>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub id: String,
    pub pid: i32,
    pub control_socket_path: PathBuf,
    #[serde(default)]
    pub no_root_container: bool,
}

impl Record {
    /// Of the container with exactly this id.
    pub fn exact(runsc: &Runsc, id: &str) -> Option<Self> {
        Some(Self::alone_in(&runsc.root(), id))
            .filter(Self::exists)
            .or_else(|| Self::only_one(runsc, &format!("{id}_sandbox:")))
    }

    /// The sandbox of the container with exactly this id.
    pub fn sandbox(runsc: &Runsc, id: &str) -> Option<Sandbox> {
        Self::exact(runsc, id)?.read()?.sandbox
    }

    /// The place for that of a container which is in no pod.
    pub fn alone_in(root: &Path, id: &str) -> Self {
        Self(root.join(format!("{id}_sandbox:{id}.state")))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// The same for an id that may be shortened, as runsc allows.
    pub fn find(runsc: &Runsc, id: &str) -> Option<Self> {
        Self::exact(runsc, id).or_else(|| Self::only_one(runsc, id))
    }

    /// Of all the containers in the sandbox that has this one.
    pub fn of_sandbox(runsc: &Runsc, id: &str) -> Vec<Contents> {
        let Some(sandbox) = Self::find(runsc, id).and_then(|record| record.read()?.sandbox) else { return Vec::new() };
        let (entries, end) =
            (fs::read_dir(runsc.root()).into_iter().flatten().flatten(), format!("_sandbox:{}.state", sandbox.id));
        entries
            .filter(|entry| entry.file_name().to_string_lossy().ends_with(&end))
            .filter_map(|entry| Self(entry.path()).read())
            .collect()
    }

    /// Of all the containers under runsc's root.
    pub fn all_ids(runsc: &Runsc) -> Vec<String> {
        let names = fs::read_dir(runsc.root())
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|entry| entry.file_name().into_string());
        names.filter_map(|name| Some(name.strip_suffix(".state")?.split_once("_sandbox:")?.0.into())).collect()
    }

    fn only_one(runsc: &Runsc, prefix: &str) -> Option<Self> {
        let fits = |name: &str| name.starts_with(prefix) && name.ends_with(".state");
        let mut entries = fs::read_dir(runsc.root()).ok()?.flatten();
        let mut next = || entries.find(|entry| fits(&entry.file_name().to_string_lossy()));
        next().filter(|_| next().is_none()).map(|entry| Self(entry.path()))
    }

    pub fn read(&self) -> Option<Contents> {
        serde_json::from_slice(&fs::read(&self.0).ok()?).ok()
    }

    /// With the fields that only runsc knows.
    pub fn read_whole(&self) -> Result<Value> {
        let whole: Value = serde_json::from_slice(&fs::read(&self.0)?)?;
        let is_known = ["spec", "sandbox", "saver"].iter().all(|field| whole[field].is_object());
        ensure!(is_known, "{} is not a record of a sandbox that runsnap understands", self.0.display());
        Ok(whole)
    }

    /// In one step, and under runsc's own lock.
    pub fn change(&self, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let (_lock, mut whole) = (self.lock()?, self.read_whole()?);
        edit(&mut whole);
        let draft = self.0.with_added_extension("draft");
        fs::write(&draft, whole.to_string())?;
        fs::set_permissions(&draft, self.0.metadata()?.permissions())?;
        Ok(fs::rename(draft, &self.0)?)
    }

    /// It keeps its time.
    pub fn move_to(&self, place: &Self) -> Result<()> {
        let _lock = self.lock()?;
        Ok(fs::rename(&self.0, &place.0)?)
    }

    fn lock(&self) -> std::io::Result<File> {
        let file = File::options().append(true).create(true).mode(0o600).open(self.lock_path())?;
        file.lock().map(|()| file)
    }

    pub fn changed_at(&self) -> Option<SystemTime> {
        self.0.metadata().ok()?.modified().ok()
    }

    /// The file that runsc locks with `flock`. It lasts as long as the container.
    pub fn lock_path(&self) -> PathBuf {
        self.0.with_extension("lock")
    }
}

/// Of a whole record.
pub fn has_cgroup(record: &Value) -> bool {
    record["sandbox"]["cgroup"].as_object().is_some_and(|kinds| kinds.values().any(|cgroup| !cgroup.is_null()))
}

/// runsc removes a cgroup with the container for which it has made it. This makes that the second, if both are in one.
pub fn pass_cgroup_on(old: &mut Value, new: &mut Value) {
    if has_cgroup(old) && has_cgroup(new) && old["spec"]["linux"]["cgroupsPath"] == new["spec"]["linux"]["cgroupsPath"]
    {
        for field in ["/sandbox/cgroup", "/compatCgroup"] {
            if let Some((from, to)) = old.pointer_mut(field).zip(new.pointer_mut(field)) {
                *to = std::mem::replace(from, json!({"cgroupunknown": null}));
            }
        }
    }
}
