//! Telling, in a paused sandbox, what the workload does with each file that it holds.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};

use super::Usage;
use crate::host::digests;
use crate::runsc::control::Control;
use crate::runsc::host_files::{Holdings, HostFile, MountSources};
use crate::runsc::processes::{OpenFiles, Opening};
use crate::sys::files::identity;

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

/// One container of that sandbox.
pub struct View<'a> {
    pub mounts: MountSources<'a>,
    pub holdings: &'a Holdings,
    /// The paths for which any container has a descriptor.
    pub held: &'a HashSet<&'a Path>,
    pub account: Option<&'a Account<'a>>,
}

fn is_open_file(file: &HostFile) -> bool {
    let is_exempt =
        SETTINGS.iter().chain(&[PROGRAMS_DIRECTORY, EXCHANGE_DIRECTORY]).any(|path| file.path.starts_with(path));
    file.is_open && file.metadata.is_file() && !is_exempt
}

fn is_on_volume(file: &HostFile) -> bool {
    file.mount_point != Path::new("/")
}

fn is_text(path: &Path) -> bool {
    let mut start = Vec::new();
    digests::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok() && !start.contains(&0)
}

/// False where the host's view is enough, as for read-only files of the image.
pub fn needs_account(holdings: &Holdings) -> bool {
    holdings.may_write
        || holdings.files.iter().any(|file| is_open_file(file) && (is_on_volume(file) || file.is_unlinked))
}

impl Found {
    fn new(name: PathBuf, source: PathBuf, usage: Usage) -> Self {
        Self { name, source, usage, is_volatile: false }
    }
}

impl View<'_> {
    pub fn files(&self) -> Vec<Found> {
        // The sentry has one descriptor for all hard links to a file, which has the first name that it has met.
        let aliases = LazyCell::new(|| {
            let unheld = self
                .account
                .iter()
                .flat_map(|account| account.open.files.keys())
                .filter(|path| !self.held.contains(path.as_path()));
            HashMap::<_, _>::from_iter(
                unheld.filter_map(|path| Some((identity(&self.look_up(path)?.1), path.as_path()))),
            )
        });
        let (mut found, mut logs, mut strays) = (Vec::new(), Vec::new(), Vec::new());
        for file in &self.holdings.files {
            let is_stray = self.account.is_some()
                && is_open_file(file)
                && (file.is_unlinked || self.opening(&file.path).is_none());
            let alias = is_stray.then(|| aliases.get(&identity(&file.metadata)).copied()).flatten();
            strays.extend((is_stray && alias.is_none()).then_some(file));
            let Some(one) =
                alias.or((!file.is_unlinked).then_some(&file.path)).and_then(|path| self.describe(file, path))
            else {
                continue;
            };
            if one.usage == Usage::Log { logs.push(one) } else { found.push(one) }
        }
        // A store such as LevelDB keeps its newest data in a log, beside the file that it locks.
        let stores = HashSet::<PathBuf>::from_iter(
            found.iter().filter(|file| file.usage == Usage::Data).flat_map(|file| file.name.parent().map(Into::into)),
        );
        for mut log in logs {
            let is_numbered =
                log.name.file_stem().is_some_and(|stem| stem.as_encoded_bytes().iter().all(u8::is_ascii_digit));
            if log.name.parent().is_some_and(|place| stores.contains(place)) && (is_numbered || !is_text(&log.source)) {
                log.usage = Usage::Data;
            }
            found.push(log);
        }
        if let Some(account) = self.account {
            found.extend(
                account.open.working_directories.iter().flat_map(|path| self.files_of_postgresql(path)).flatten(),
            );
            let lost = account.open.files.iter().filter(|(path, opening)| {
                self.is_lost(path, &strays) && !self.is_held(path) && !account.is_log(opening)
            });
            found.extend(lost.map(|(path, _)| Found::new(path.clone(), PathBuf::new(), Usage::Replaced)));
        }
        found
    }

    fn opening(&self, path: &Path) -> Option<&Opening> {
        self.account?.open.files.get(path)
    }

    /// With its path on the host.
    fn look_up(&self, path: &Path) -> Option<(PathBuf, Metadata)> {
        self.mounts.on_host(path).and_then(|place| Some((place.whole(), place.metadata().ok()?)))
    }

    /// Whether that leads to a file that the sandbox holds, under whatever name.
    fn is_held(&self, path: &Path) -> bool {
        self.look_up(path).is_some_and(|(_, found)| {
            self.holdings.files.iter().any(|file| identity(&file.metadata) == identity(&found))
        })
    }

    /// `path` is the one by which the workload knows it. None for what a restore does not need, or a hook has mounted.
    fn describe(&self, file: &HostFile, path: &Path) -> Option<Found> {
        // The source of its mount may have been moved since, or have been swapped for another.
        let is_of_spec = !is_on_volume(file) || self.mounts.of_volumes().any(|place| place == file.mount_point);
        let name = file.name_for(path, &self.mounts).or((is_of_spec && is_open_file(file)).then(|| path.into()))?;
        // runsc makes the way to a mount point again, and holds a mounted file whether or not it is in use.
        let is_of_runsc = self.holdings.mount_points.iter().any(|point| point.starts_with(path));
        let opening = self.opening(path);
        let usage = match is_open_file(file) && (!is_of_runsc || opening.is_some() || self.account.is_none()) {
            false if is_of_runsc => return None,
            false => Usage::Name,
            true if !file.is_writable => Usage::Read,
            true => match self.account.zip(opening) {
                Some((account, opening)) => account.usage_of_writable(file, opening),
                // Such as a log that the host has rotated.
                None if file.metadata.len() > 0 && is_text(&file.link) => return None,
                None => Usage::Data,
            },
        };
        let is_volatile = usage == Usage::Data && opening.is_none_or(|opening| opening.is_mapped_for_writing);
        Some(Found { is_volatile, ..Found::new(name, file.link.clone(), usage) })
    }

    /// An idle server has none of them open, and still knows where its log of transactions ends.
    fn files_of_postgresql(&self, directory: &Path) -> Option<Vec<Found>> {
        let held = self.holdings.files.iter().find(|file| file.path == directory);
        let name = held.and_then(|file| file.name_for(directory, &self.mounts)).unwrap_or(directory.into());
        ["PG_VERSION", "postmaster.pid"].iter().try_for_each(|mark| self.look_up(&name.join(mark)).map(drop))?;
        let log = name.join("pg_wal");
        let log =
            self.look_up(&log).and_then(|(path, _)| path.read_link().ok()).map_or(log, |target| name.join(target));
        let segments =
            self.look_up(&log).filter(|(_, facts)| facts.is_dir()).and_then(|(path, _)| fs::read_dir(path).ok());
        let files = segments
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| log.join(entry.file_name()))
            .chain([name.join("global/pg_control")]);
        let files = files.filter_map(|name| {
            self.look_up(&name).filter(|(_, facts)| facts.is_file()).map(|(source, _)| (name, source))
        });
        Some(
            files
                .chain([(name.clone(), PathBuf::new())])
                .map(|(name, source)| Found::new(name, source, Usage::Data))
                .collect(),
        )
    }

    /// Whether the workload has opened a file at that path which the host has since moved or removed. A restore would
    /// open what is there now. `strays` are the open files that the sandbox knows by no name that they have.
    fn is_lost(&self, path: &Path, strays: &[&HostFile]) -> bool {
        let volume = self.holdings.mount_points.iter().filter(|point| path.starts_with(point)).max();
        let has_been_moved = |stray: &HostFile| {
            let is_of_host = || {
                self.mounts.on_host(path).is_some_and(|place| place.metadata().map_or(true, |facts| facts.is_file()))
            };
            !stray.is_unlinked
                && is_on_volume(stray)
                && stray.path != stray.mount_point
                && Some(&stray.mount_point) == volume
                && is_of_host()
        };
        // The sandbox's account has that character for bytes that are no text.
        !self.held.contains(path)
            && !path.to_string_lossy().contains(char::REPLACEMENT_CHARACTER)
            && strays.iter().any(|stray| (stray.is_unlinked && stray.path == path) || has_been_moved(stray))
    }
}

impl Account<'_> {
    /// For a file that the workload has had open for writing, now or earlier.
    fn usage_of_writable(&self, file: &HostFile, opening: &Opening) -> Usage {
        let mut usage = Usage::Read;
        for flags in
            opening.flags(self.control, self.sandbox).filter(|flags| flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR))
        {
            // Redis appends to its data.
            let is_appended = flags.contains(OFlag::O_APPEND) && file.path.extension().is_none_or(|kind| kind != "aof");
            if !is_appended && (flags.intersects(OFlag::O_RDWR | OFlag::O_APPEND) || !is_text(&file.link)) {
                return Usage::Data;
            }
            usage = Usage::Log;
        }
        if opening.is_mapped_for_writing { Usage::Data } else { usage }
    }

    fn is_log(&self, opening: &Opening) -> bool {
        opening.flags(self.control, self.sandbox).any(|flags| flags.intersects(OFlag::O_WRONLY | OFlag::O_APPEND))
    }
}
