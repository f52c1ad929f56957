//! Telling, in a paused sandbox, what the workload does with each file that it holds.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use super::Usage;
use crate::host::digests;
use crate::runsc::control::Control;
use crate::runsc::host_files::{Holdings, HostFile, on_host};
use crate::runsc::processes::{OpenFiles, Opening};
use crate::runsc::spec::Spec;

/// Engines mount these for each container, and programs read them again when they change.
const SETTINGS: [&str; 4] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/termination-log"];

pub struct Found {
    pub name: PathBuf,
    /// Where it can be read while the sandbox is paused.
    pub source: PathBuf,
    pub usage: Usage,
    /// Whether it may be written through a mapping, which need not change its times.
    pub is_volatile: bool,
}

/// The sandbox's own account, with the way to ask it for more.
pub struct Account<'a> {
    pub open: OpenFiles,
    pub control: &'a Control,
    pub sandbox: &'a str,
}

fn is_open_file(file: &HostFile) -> bool {
    file.is_open && file.metadata.is_file() && !SETTINGS.iter().any(|path| file.path == Path::new(path))
}

fn is_on_volume(file: &HostFile) -> bool {
    file.mount_point != Path::new("/")
}

fn is_postgresql(file: &HostFile) -> bool {
    file.metadata.is_dir()
        && ["PG_VERSION", "postmaster.pid"].iter().all(|name| file.link.join(name).symlink_metadata().is_ok())
}

/// False where the host's view is enough, as for a read-only file of the image.
pub fn needs_account(file: &HostFile) -> bool {
    let is_ours = file.path.starts_with(runsc_hooks::control::PROGRAMS_DIRECTORY);
    (is_open_file(file) && !is_ours && (is_on_volume(file) || file.is_writable)) || is_postgresql(file)
}

/// `held` has the paths for which any container of the sandbox has a descriptor.
pub fn find(
    (spec, bundle): (&Spec, &Path),
    holdings: &Holdings,
    held: &HashSet<&Path>,
    account: Option<&Account>,
) -> Vec<Found> {
    let mut found = Vec::new();
    for file in holdings.files.iter().filter(|file| !file.is_unlinked) {
        let Some(name) = file.name_in(spec, bundle) else { continue };
        let opening = account.and_then(|account| account.open.files.get(&file.path));
        let is_needed = |account: &Account| account.open.working_directories.contains(&file.path);
        if is_postgresql(file) && account.is_none_or(is_needed) {
            found.extend(files_of_postgresql(&name, &file.link));
        }
        // runsc makes the way to a mount point again, and holds a mounted file whether or not it is in use.
        let is_of_runsc = holdings.mount_points.iter().any(|point| point.starts_with(&file.path));
        let usage = match is_open_file(file) && (!is_of_runsc || opening.is_some() || account.is_none()) {
            false if is_of_runsc => continue,
            false => Usage::Name,
            true if !file.is_writable => Usage::Read,
            true => account.zip(opening).map_or(Usage::Data, |(account, opening)| of_writable(file, account, opening)),
        };
        let is_volatile = usage == Usage::Data && opening.is_none_or(|opening| opening.is_mapped_for_writing);
        found.push(Found { name, source: file.link.clone(), usage, is_volatile });
    }
    found.extend(account.into_iter().flat_map(|account| replaced((spec, bundle), holdings, held, account)));
    found
}

/// For a file that the workload has had open for writing, now or earlier.
fn of_writable(file: &HostFile, account: &Account, opening: &Opening) -> Usage {
    let mut usage = Usage::Read;
    for flags in opening.flags(account.control, account.sandbox).filter(writes) {
        // Redis appends to its data.
        let is_appended = flags.contains(OFlag::O_APPEND) && file.path.extension().is_none_or(|kind| kind != "aof");
        if !is_appended && (flags.intersects(OFlag::O_RDWR | OFlag::O_APPEND) || !is_text(&file.link)) {
            return Usage::Data;
        }
        usage = Usage::Name;
    }
    if opening.is_mapped_for_writing { Usage::Data } else { usage }
}

fn writes(flags: &OFlag) -> bool {
    flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR)
}

fn is_text(path: &Path) -> bool {
    let mut start = Vec::new();
    digests::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok() && !start.contains(&0)
}

/// An idle server has none of them open, and still knows where its log of transactions ends.
fn files_of_postgresql(name: &Path, directory: &Path) -> Vec<Found> {
    // A link could lead out of the volume.
    let is_plain =
        |path: &PathBuf| path.ancestors().take(path.iter().count()).all(|part| !directory.join(part).is_symlink());
    let log = fs::read_dir(directory.join("pg_wal")).into_iter().flatten().flatten();
    let paths = log.map(|entry| Path::new("pg_wal").join(entry.file_name())).chain(["global/pg_control".into()]);
    let found = |name, source| Found { name, source, usage: Usage::Data, is_volatile: false };
    let files = paths.filter(is_plain).filter(|path| directory.join(path).is_file());
    files
        .map(|path| found(name.join(&path), directory.join(path)))
        .chain([found(name.into(), directory.into())])
        .collect()
}

/// The paths under which the workload has opened a file that the host has since moved or removed. A restore opens
/// files by those.
fn replaced(
    (spec, bundle): (&Spec, &Path),
    holdings: &Holdings,
    held: &HashSet<&Path>,
    account: &Account,
) -> Vec<Found> {
    let is_stray = |file: &&HostFile| {
        is_open_file(file) && is_on_volume(file) && (file.is_unlinked || !account.open.files.contains_key(&file.path))
    };
    let volumes: HashSet<_> = holdings.files.iter().filter(is_stray).map(|file| &file.mount_point).collect();
    let is_lost = |(path, opening): &(&PathBuf, &Opening)| {
        let volume = holdings.mount_points.iter().filter(|point| path.starts_with(point)).max();
        let is_of_host =
            || on_host(spec, bundle, path).is_some_and(|path| path.metadata().map_or(true, |facts| facts.is_file()));
        // A log that has been rotated is only written to.
        let is_log = || opening.flags(account.control, account.sandbox).any(|flags| flags.contains(OFlag::O_WRONLY));
        volume.is_some_and(|volume| volumes.contains(volume) && volume != *path)
            && !held.contains(path.as_path())
            && is_of_host()
            && !is_log()
    };
    let found = |name: &PathBuf| Found {
        name: name.clone(),
        source: PathBuf::new(),
        usage: Usage::Replaced,
        is_volatile: false,
    };
    account.open.files.iter().filter(is_lost).map(|(path, _)| found(path)).collect()
}
