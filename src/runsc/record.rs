//! runsc's own files about a container, for what its commands do not tell.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::Deserialize;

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
        let alone = runsc.root().join(format!("{id}_sandbox:{id}.state"));
        if alone.exists() { Some(Self(alone)) } else { Self::only_one(runsc, &format!("{id}_sandbox:")) }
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

    pub fn changed_at(&self) -> Option<SystemTime> {
        self.0.metadata().ok()?.modified().ok()
    }

    /// The file that runsc locks with `flock`. It lasts as long as the container.
    pub fn lock_path(&self) -> PathBuf {
        self.0.with_extension("lock")
    }
}
