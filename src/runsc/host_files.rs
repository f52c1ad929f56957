//! The files of the root file system and the volumes that a sandbox has in use. A snapshot holds only their
//! names: the restore fails if one has gone, and the workload dies later if a mapped one has become shorter.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};
use serde_json::json;

use super::spec::{Spec, items};
use crate::sys::PAGE;
use crate::sys::process::children;

/// Where the sentry sees the container's root.
pub const SENTRY_ROOT: &str = "/root";
/// Of all names together, which have to fit into the manifest.
const MAX_NAME_BYTES: usize = 256 << 10;

/// By path in the container: the length that the file must have at least.
pub type HostFiles = BTreeMap<String, u64>;

/// The inodes that the sentry and the processes in which it runs the workload have mapped. Only before a save, which
/// unmaps them. The sandbox could tell more, but its `ProcfsDump` crashes it if a process exits meanwhile.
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
fn on_host(spec: &Spec, bundle: &Path, path: &Path) -> Option<PathBuf> {
    let mounts =
        || items(&spec.0["mounts"]).filter_map(|mount| Some((Path::new(mount["destination"].as_str()?), mount)));
    let is_ours = [PROGRAMS_DIRECTORY, EXCHANGE_DIRECTORY].iter().any(|ours| path.starts_with(ours));
    if is_ours || mounts().any(|(destination, _)| destination.starts_with(path)) || !path.is_absolute() {
        return None;
    }
    let nearest = mounts().filter(|(destination, _)| path.starts_with(destination));
    let (destination, source) = match nearest.max_by_key(|(destination, _)| destination.components().count()) {
        Some((destination, mount)) => (destination, &mount["source"]),
        None => (Path::new("/"), &spec.0["root"]["path"]),
    };
    Some(bundle.join(source.as_str()?).join(path.strip_prefix(destination).ok()?))
}

/// The mount points that runsc's file gofer has, with links resolved, and whether each is read-only.
fn mounts_of(file_gofer_pid: i32) -> BTreeMap<PathBuf, bool> {
    let mount = |line: &str| {
        let mut fields = line.split(' ').skip(4);
        Some((fields.next()?.replace("\\040", " ").into(), fields.next()?.starts_with("ro")))
    };
    fs::read_to_string(format!("/proc/{file_gofer_pid}/mountinfo"))
        .unwrap_or_default()
        .lines()
        .filter_map(mount)
        .collect()
}

/// A file in use of a ConfigMap, a Secret or a token, whose directory the kubelet names after the time. Only during a save.
pub fn in_dated_directory(sentry_pid: i32) -> Option<PathBuf> {
    let links =
        fs::read_dir(format!("/proc/{sentry_pid}/fd")).ok()?.flatten().flat_map(|entry| entry.path().read_link());
    let is_dated = |path: &PathBuf| path.iter().any(|part| part.as_encoded_bytes().starts_with(b"..20"));
    links.filter(is_dated).max().map(|path| Path::new("/").join(path.strip_prefix(SENTRY_ROOT).unwrap_or(&path)))
}

/// Only during a save, when the sentry has closed whatever it had merely cached.
pub fn in_use(sentry_pid: i32, file_gofer_pid: i32, spec: &Spec, bundle: &Path, mapped: &HashSet<u64>) -> HostFiles {
    let mounts = mounts_of(file_gofer_pid);
    let describe = |link: PathBuf| {
        let path = Path::new("/").join(fs::read_link(&link).ok()?.strip_prefix(SENTRY_ROOT).ok()?);
        // runsc makes the way to a mount point again.
        mounts.keys().all(|point| !point.starts_with(&path)).then_some(())?;
        let (open, named) = (link.metadata().ok()?, on_host(spec, bundle, &path)?.symlink_metadata().ok()?);
        // What a hook has mounted, or another container of the pod has open, is not found that way.
        ((open.dev(), open.ino()) == (named.dev(), named.ino())).then_some(())?;
        // A mapping shows only once it has been touched. But an image does not change, so any file of it counts.
        let (point, is_read_only) = mounts.iter().rfind(|(point, _)| path.starts_with(point))?;
        let must_not_shrink = (point == Path::new("/") && *is_read_only) || mapped.contains(&open.ino());
        Some((
            path.into_os_string().into_string().ok()?,
            if open.is_file() && must_not_shrink { open.len() } else { 0 },
        ))
    };
    let links = fs::read_dir(format!("/proc/{sentry_pid}/fd")).into_iter().flatten().flatten();
    let files: HostFiles = links.filter_map(|entry| describe(entry.path())).collect();
    let mut room = MAX_NAME_BYTES;
    let fits = |(name, _): &(String, u64)| {
        room.checked_sub(json!(name).to_string().len() + 32).map(|left| room = left).is_some()
    };
    files.into_iter().filter(fits).collect()
}

/// The first file that would fail a restore with this spec, or kill its workload.
pub fn obstacle(files: &HostFiles, spec: &Spec, bundle: &Path) -> Option<String> {
    files.iter().find_map(|(name, mapped)| {
        let path = on_host(spec, bundle, name.as_ref())?;
        let (shown, remedy) = (path.display(), "put back the image or the volume as it was at the checkpoint");
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Some(format!("the workload had {name} open, and {shown} is gone; {remedy}"))
            }
            Ok(metadata) if metadata.is_file() && metadata.len().next_multiple_of(PAGE as u64) < *mapped => {
                Some(format!(
                    "the workload may have {mapped} bytes of {name} mapped, and {shown} has only {}; {remedy}",
                    metadata.len()
                ))
            }
            _ => None,
        }
    })
}
