//! The files of images and volumes for which a sandbox holds descriptors, as the host sees them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::fcntl::OFlag;
use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};

use super::flags::Flags;
use super::spec::{Spec, items};
use crate::sys::process::children;

/// Where the sentry sees the container's root.
pub const SENTRY_ROOT: &str = "/root";

pub struct HostFile {
    /// In the container, with links resolved.
    pub path: PathBuf,
    pub mount_point: PathBuf,
    /// One of the sentry's descriptors, under `/proc`.
    pub link: PathBuf,
    pub metadata: Metadata,
    /// False if the sentry only holds its place.
    pub is_open: bool,
    pub is_writable: bool,
    /// Whether `path` has been removed, or leads to another file now.
    pub is_unlinked: bool,
}

pub fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// From a descriptor's `fdinfo`.
pub(super) fn flags_in(facts: &str) -> Option<OFlag> {
    i32::from_str_radix(field(facts, "flags:")?, 8).ok().map(OFlag::from_bits_retain)
}

fn field<'a>(facts: &'a str, name: &str) -> Option<&'a str> {
    facts.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

pub fn descriptors(pid: i32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The inodes that the sentry and the processes in which it runs the workload have mapped. Only before a save, which
/// unmaps them.
pub fn mapped_inodes(sentry_pid: i32) -> HashSet<u64> {
    let (mut unread, mut inodes) = (vec![sentry_pid], HashSet::new());
    while let Some(pid) = unread.pop() {
        unread.extend(children(pid));
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let inode = |line: &str| line.split_ascii_whitespace().nth(4)?.parse::<u64>().ok();
        inodes
            .extend(String::from_utf8_lossy(&maps).lines().filter(|line| !line.contains("/memfd:")).filter_map(inode));
    }
    inodes
}

/// Where a path in the container lies on the host. None for a place that runsc or we make.
pub fn on_host(spec: &Spec, bundle: &Path, path: &Path) -> Option<PathBuf> {
    let places = || items(&spec.0["mounts"]).filter_map(|mount| mount["destination"].as_str().map(Path::new));
    let is_ours = [PROGRAMS_DIRECTORY, EXCHANGE_DIRECTORY].iter().any(|ours| path.starts_with(ours));
    if is_ours || !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return None;
    }
    let (place, source) = match places().filter(|place| path.starts_with(place)).max() {
        Some(place) => spec.binds(bundle).filter(|(destination, _)| *destination == place).last()?,
        None => (Path::new("/"), spec.root_in(bundle)),
    };
    Some(below(&source, path.strip_prefix(place).ok()?))
}

/// Without the slash that `join` would leave at the end for an empty `rest`.
fn below(place: &Path, rest: &Path) -> PathBuf {
    place.iter().chain(rest).collect()
}

impl HostFile {
    /// The path by which `on_host` finds it, though a mount's destination may lead through a link. None for what a
    /// hook has mounted.
    pub fn name_in(&self, spec: &Spec, bundle: &Path) -> Option<PathBuf> {
        let is_it = |name: &PathBuf| {
            let found = on_host(spec, bundle, name).and_then(|path| path.metadata().ok());
            found.is_some_and(|found| identity(&found) == identity(&self.metadata))
        };
        let rest = self.path.strip_prefix(&self.mount_point).ok()?;
        [self.path.clone()].into_iter().chain(spec.binds(bundle).map(|(place, _)| below(place, rest))).find(is_it)
    }
}

/// What one container holds.
#[derive(Default)]
pub struct Holdings {
    pub files: Vec<HostFile>,
    pub mount_points: Vec<PathBuf>,
}

/// For each container, given by the process that serves its files. Only during a save, when the sentry has closed
/// whatever it had merely cached, are these the files in use.
pub fn held(sentry_pid: i32, file_gofers: &[i32]) -> Vec<Holdings> {
    let mut all = Vec::from_iter(file_gofers.iter().map(|_| Holdings::default()));
    let mut mounts = HashMap::new();
    for (container, pid) in file_gofers.iter().enumerate() {
        let table = procfs::process::Process::new(*pid).and_then(|gofer| gofer.mountinfo());
        for mount in table.into_iter().flatten() {
            let point = PathBuf::from(mount.mount_point.to_string_lossy().replace("\\040", " "));
            all[container].mount_points.push(point.clone());
            mounts.insert(mount.mnt_id, (container, point));
        }
    }
    // By its mount, since a file of the host's, such as an overlay's, may have a path that begins in the same way.
    let describe = |link: PathBuf| {
        let target = fs::read_link(&link).ok()?;
        let path = Path::new("/").join(target.strip_prefix(SENTRY_ROOT).ok()?);
        let facts = fs::read_to_string(format!("/proc/{sentry_pid}/fdinfo/{}", link.file_name()?.display())).ok()?;
        let (container, mount_point) = mounts.get(&field(&facts, "mnt_id:")?.parse().ok()?)?.clone();
        let (flags, metadata) = (flags_in(&facts)?, link.metadata().ok()?);
        let former = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
        let file = HostFile {
            is_open: !flags.intersects(OFlag::O_PATH | OFlag::O_NONBLOCK),
            is_writable: flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR),
            is_unlinked: former.is_some(),
            path: former.unwrap_or(path),
            mount_point,
            link,
            metadata,
        };
        Some((container, file))
    };
    let mut files = BTreeMap::<_, HostFile>::new();
    for (container, file) in descriptors(sentry_pid).filter_map(describe) {
        let (is_open, is_writable) = (file.is_open, file.is_writable);
        let first = files.entry((container, file.path.clone(), identity(&file.metadata))).or_insert(file);
        (first.is_open, first.is_writable) = (first.is_open || is_open, first.is_writable || is_writable);
    }
    files.into_iter().for_each(|((container, ..), file)| all[container].files.push(file));
    all
}

/// The inodes that a sandbox has open for writing, and the directories that it holds.
pub fn claimed_inodes(sentry_pid: i32) -> HashSet<(u64, u64)> {
    let claimed = |link: PathBuf| {
        let (is_writable, metadata) = (link.symlink_metadata().ok()?.mode() & 0o200 != 0, link.metadata().ok()?);
        (is_writable || metadata.is_dir()).then(|| identity(&metadata))
    };
    descriptors(sentry_pid).filter_map(claimed).collect()
}

/// The pid and the id of each sandbox on this host, under whatever `--root`.
pub fn all_sandboxes() -> impl Iterator<Item = (i32, String)> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(|process| {
        let (.., words) = Flags::of_process(process.pid).filter(|(_, verb, _)| verb == "boot")?;
        Some((process.pid, words.last()?.to_string_lossy().into()))
    })
}
