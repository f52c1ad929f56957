//! The files of the root file system and the volumes that a sandbox has in use. A snapshot holds only their
//! names: the restore fails if one has gone, and the workload dies later if a mapped one has become shorter.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};
use serde::Deserialize;
use serde_json::json;

use super::control::Control;
use super::spec::{Spec, items};
use crate::sys::PAGE;

/// Where the sentry sees the container's root.
pub const SENTRY_ROOT: &str = "/root";
/// Of all names together, which have to fit into the manifest.
const MAX_NAME_BYTES: usize = 256 << 10;

/// By path in the container: how much of the file is mapped.
pub type HostFiles = BTreeMap<String, u64>;

#[derive(Deserialize)]
struct Process {
    #[serde(default)]
    maps: Vec<Mapping>,
}

#[derive(Deserialize)]
struct Mapping {
    address: Addresses,
    offset: u64,
    pathname: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Addresses {
    start: u64,
    end: u64,
}

/// How far each file is mapped by any process.
pub fn mapped_lengths(control: &Control) -> Result<HashMap<String, u64>> {
    let processes: Vec<Process> = control.call("containerManager.ProcfsDump", json!({}))?;
    let mut lengths = HashMap::new();
    for Mapping { address, offset, pathname } in processes.into_iter().flat_map(|process| process.maps) {
        let longest = lengths.entry(pathname.unwrap_or_default()).or_default();
        *longest = offset.saturating_add(address.end.saturating_sub(address.start)).max(*longest);
    }
    Ok(lengths)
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

/// Only during a save, when the sentry has closed whatever it had merely cached.
pub fn in_use(sentry_pid: i32, spec: &Spec, bundle: &Path, mapped: &HashMap<String, u64>) -> HostFiles {
    let describe = |link: PathBuf| {
        let path = Path::new("/").join(fs::read_link(&link).ok()?.strip_prefix(SENTRY_ROOT).ok()?);
        let (open, named) = (link.metadata().ok()?, on_host(spec, bundle, &path)?.symlink_metadata().ok()?);
        // What a hook has mounted, or another container of the pod has open, is not found that way.
        let name = path
            .into_os_string()
            .into_string()
            .ok()
            .filter(|_| (open.dev(), open.ino()) == (named.dev(), named.ino()))?;
        let length = mapped.get(&name).map_or(0, |length| open.len().min(*length));
        Some((name, length))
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
            Ok(facts) if facts.is_file() && facts.len().next_multiple_of(PAGE as u64) < *mapped => Some(format!(
                "the workload had {mapped} bytes of {name} mapped, and {shown} has only {}; {remedy}",
                facts.len()
            )),
            _ => None,
        }
    })
}
