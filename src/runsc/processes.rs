//! What a sandbox's processes have open, by its own account. The host cannot tell: the sentry keeps one descriptor
//! for a file, with every right that any process has ever asked for.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::fcntl::OFlag;
use serde::Deserialize;

use super::control::Control;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    cwd: String,
    root: String,
    status: Status,
    fdlist: Vec<Descriptor>,
    maps: Vec<Mapping>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    pid: i32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    number: i32,
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mapping {
    pathname: String,
    /// `s` or `p`.
    private: String,
    permissions: Permissions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Permissions {
    write: bool,
}

/// How processes have one file open.
#[derive(Default)]
pub struct Opening {
    /// Each as a pid and a number.
    descriptors: Vec<(i32, i32)>,
    pub is_mapped_for_writing: bool,
}

/// By their paths in the container. What the workload has deleted is left out, since a snapshot holds that.
pub struct OpenFiles {
    pub files: HashMap<PathBuf, Opening>,
    pub working_directories: HashSet<PathBuf>,
}

impl OpenFiles {
    /// Only while the sandbox is paused, since a process that exits meanwhile would crash it. `sandbox` sees all processes.
    pub fn ask(control: &Control, sandbox: &str) -> Result<Self> {
        // The sentry asks each open file for its mode, which one that a paused process serves would never tell.
        for Status { pid } in control.call::<Vec<Status>>("containerManager.Processes", "".into())? {
            let mounts = control.read_file(sandbox, &format!("/proc/{pid}/mounts")).unwrap_or_default();
            let is_fuse = |line: &str| line.split(' ').nth(2).is_some_and(|kind| kind.starts_with("fuse"));
            ensure!(!mounts.lines().any(is_fuse), "a sandbox with a FUSE mount cannot be asked for its open files");
        }
        let processes: Vec<Process> = control.call("containerManager.ProcfsDump", serde_json::json!({}))?;
        let mut all = Self { files: HashMap::new(), working_directories: HashSet::new() };
        for Process { cwd, root, status, fdlist, maps } in processes {
            let place = |path: &str| {
                Some(Path::new("/").join(&root).join(path.strip_prefix('/').filter(|_| !path.ends_with(" (deleted)"))?))
            };
            all.working_directories.extend(place(&cwd));
            for (path, number) in fdlist.iter().filter_map(|open| Some((place(&open.path)?, open.number))) {
                all.files.entry(path).or_default().descriptors.push((status.pid, number));
            }
            for (path, map) in maps.iter().filter_map(|map| Some((place(&map.pathname)?, map))) {
                all.files.entry(path).or_default().is_mapped_for_writing |= map.private == "s" && map.permissions.write;
            }
        }
        Ok(all)
    }
}

impl Opening {
    /// Those of its descriptors, with the worst assumed of one that does not tell. `sandbox` sees all processes.
    pub fn flags(&self, control: &Control, sandbox: &str) -> impl Iterator<Item = OFlag> {
        self.descriptors.iter().map(move |(pid, number)| {
            let facts = control.read_file(sandbox, &format!("/proc/{pid}/fdinfo/{number}"));
            facts.ok().and_then(|facts| super::host_files::flags_in(&facts)).unwrap_or(OFlag::O_RDWR)
        })
    }
}
