//! Noting, at a checkpoint, the files of images and volumes that the workload has in use.
//!
//! They are listed during the save and looked at before the sandbox goes on. What has to be read waits until the
//! snapshot is published, so that it does not lengthen the pause.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use runsc_hooks::control::{CLONE_FILE, PROGRAMS_DIRECTORY};
use tokio_util::sync::CancellationToken;

use super::usage::{self, Account, Found, View};
use super::{ContainerFiles, FileInUse, OVERRULE, Usage};
use crate::context::Context;
use crate::error::{Fallback, Incompatible};
use crate::host::digests::{self, Digests, Extent, Part};
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::host_files::{self, Holdings, HostFile};
use crate::runsc::processes::OpenFiles;
use crate::runsc::record::Record;
use crate::runsc::sandbox_settings::{SandboxSettings, flags_of_sandbox};
use crate::runsc::spec::Spec;
use crate::sys::MIB;
use crate::sys::files::{identity, path_of};
use crate::sys::threads::{Background, try_each_in_parallel};

/// Of the manifest's 1 MiB.
const MAX_RECORD_BYTES: usize = 768 << 10;
/// How much of a database that goes on is read whole, since no digest of it lasts.
const DATA_BUDGET: u64 = 2 << 30;
/// The same for what has to be read within the pause.
const VOLATILE_BUDGET: u64 = 64 * MIB as u64;
const LARGE_FILE: u64 = 16 * MIB as u64;
const READ_BEFORE_PAUSE: u64 = 8 << 30;

struct Container {
    spec: Spec,
    bundle: PathBuf,
    file_gofer: i32,
}

pub struct Recorder {
    digests: Digests,
    sandbox: String,
    sentry_pid: i32,
    containers: Vec<Container>,
    holdings: Vec<Holdings>,
    /// Whether the container is to end, so that its snapshot will be its only copy.
    ends: bool,
    has_host_inodes: bool,
    reading: Option<Background<()>>,
}

/// The files, some of them still without their digests.
#[derive(Default)]
pub struct Draft {
    files: Vec<ContainerFiles>,
    /// Each with its container's number and its path.
    unread: Vec<(usize, String, File)>,
    reading: Option<Background<()>>,
    pub fallbacks: Vec<Fallback>,
}

impl Recorder {
    pub fn new(runsc: &Runsc, id: &str, sentry_pid: i32, ends: bool) -> Self {
        let (records, flags) = (Record::of_sandbox(runsc, id), flags_of_sandbox(sentry_pid).unwrap_or_default());
        let containers = Vec::from_iter(records.iter().map(|record| Container {
            spec: Spec::of_running(&record.bundle_dir),
            bundle: record.bundle_dir.clone(),
            file_gofer: record.gofer_pid,
        }));
        let settings = Vec::from_iter(containers.iter().map(|container| SandboxSettings::new(&container.spec, &flags)));
        Self {
            digests: Digests::open(&runsc.context),
            sandbox: records.iter().find_map(|record| record.sandbox.as_ref()).map_or(id, |own| &own.id).into(),
            sentry_pid,
            ends,
            has_host_inodes: settings.iter().any(|settings| !settings.virtual_inodes),
            containers,
            holdings: Vec::new(),
            reading: None,
        }
    }

    /// Begins on the large files that are mapped, beside the save. A container that is to end waits for a model's
    /// worth of them, which would otherwise be read while nothing runs.
    pub fn read_ahead(&mut self) {
        let pid = self.sentry_pid;
        let (mapped, mut seen) = (LazyCell::new(|| host_files::mapped_inodes(pid)), HashSet::new());
        let claimed = LazyCell::new(|| host_files::claimed_inodes(pid));
        let unread = |link: PathBuf| {
            let facts = link.metadata().ok().filter(|facts| facts.is_file() && facts.len() >= LARGE_FILE)?;
            link.read_link().ok().filter(|path| path.starts_with(host_files::SENTRY_ROOT))?;
            let part = Part { stamp: Some(digests::stamp(&link, &facts)?), len: facts.len(), extent: Extent::Whole };
            let is_due = self.digests.known(&part).is_none()
                && !claimed.contains(&identity(&facts))
                && mapped.contains(&facts.ino());
            (is_due && seen.insert(facts.ino()))
                .then(|| digests::open_again(&link, &facts).ok())?
                .map(|file| (file, part))
        };
        let files = Vec::from_iter(host_files::descriptors(pid).filter_map(unread));
        if files.is_empty() {
            return;
        }
        let digests = Digests::open(&self.digests.context);
        let is_awaited = self.ends && files.iter().map(|(_, part)| part.len).sum::<u64>() > READ_BEFORE_PAUSE;
        let read = move |stop: &CancellationToken| {
            let one = |(file, part): &(File, Part)| {
                if stop.is_cancelled() { Ok(()) } else { digests.compute(file, part).map(drop) }
            };
            drop(try_each_in_parallel(files.iter(), digests::THREADS, one));
        };
        self.reading = Background::spawn("read-ahead", read).ok();
        let _ = self.reading.take_if(|_| is_awaited).map(Background::finish);
    }

    /// During the save.
    pub fn list(&mut self) {
        let file_gofers = Vec::from_iter(self.containers.iter().map(|container| container.file_gofer));
        self.holdings = host_files::held(self.sentry_pid, &file_gofers);
    }

    fn held(&self) -> impl Iterator<Item = &HostFile> {
        self.holdings.iter().flat_map(|holdings| &holdings.files)
    }

    /// A file in use of a ConfigMap, a Secret or a token, whose directory the kubelet names after the time.
    pub fn dated_file(&self) -> Option<&Path> {
        let is_dated = |path: &&Path| path.iter().any(|part| part.as_encoded_bytes().starts_with(b"..20"));
        self.held().map(|file| file.path.as_path()).filter(is_dated).max()
    }

    /// After the save, and before the sandbox goes on.
    pub fn look(mut self, control: &Control) -> Draft {
        let open = self.holdings.iter().any(usage::needs_account).then(|| OpenFiles::ask(control, &self.sandbox));
        let (mut draft, mut room) = (Draft::default(), MAX_RECORD_BYTES);
        let open = open
            .transpose()
            .inspect_err(|error| {
                draft.fallbacks.push(unchecked(format!("not every file in use can be checked: {error:#}")))
            })
            .ok()
            .flatten();
        let account = open.map(|open| Account { open, control, sandbox: &self.sandbox });
        let held = HashSet::from_iter(self.held().filter(|file| !file.is_unlinked).map(|file| file.path.as_path()));
        crate::sys::files::raise_open_file_limit();
        for (Container { spec, bundle, .. }, holdings) in self.containers.iter().zip(&self.holdings) {
            let (name, in_pod) = (spec.container_name(), spec.is_in_pod());
            // A restore could not tell which of several containers without a name it has before it.
            if self.containers.iter().filter(|other| other.spec.is_container(name, in_pod)).count() == 1 {
                let found = View {
                    mounts: host_files::MountSources::of(spec, bundle),
                    holdings,
                    held: &held,
                    account: account.as_ref(),
                }
                .files();
                let paths = self.describe(found, &mut room, &mut draft);
                draft.files.push(ContainerFiles { container_name: name.map(String::from), in_pod, paths });
            }
        }
        draft.fallbacks.extend(self.shared_randomness(&held));
        draft.reading = self.reading.take();
        draft
    }

    fn describe(&self, mut found: Vec<Found>, room: &mut usize, draft: &mut Draft) -> BTreeMap<String, FileInUse> {
        let above = HashSet::<PathBuf>::from_iter(found.iter().filter_map(|file| file.name.parent().map(Into::into)));
        found.retain(|file| file.usage != Usage::Name || !above.contains(&file.name));
        // What matters most comes first, in case the room runs out.
        found.sort_by_key(|file| std::cmp::Reverse(file.usage as u8));
        let lengths = |is_volatile| {
            let data = found.iter().filter(move |file| file.usage == Usage::Data && file.is_volatile == is_volatile);
            data.flat_map(|file| file.source.metadata()).map(|metadata| metadata.len())
        };
        let of_data = Extent::by_length(lengths(false), DATA_BUDGET);
        let of_volatile = Extent::by_length(lengths(true), VOLATILE_BUDGET);
        let mut paths = BTreeMap::new();
        for (number, Found { name, source, usage, is_volatile }) in found.iter().enumerate() {
            let Some(name) = name.to_str().filter(|name| !paths.contains_key(*name)) else { continue };
            let Some(left) = room.checked_sub(serde_json::json!(name).to_string().len() + 256) else {
                let cause = format!("the workload has so many files in use that {} go unchecked", found.len() - number);
                draft.fallbacks.push(unchecked(cause));
                break;
            };
            *room = left;
            let mut file = FileInUse { usage: *usage, ..FileInUse::default() };
            if *usage == Usage::Log {
                file.owner = source.metadata().ok().map(|facts| [facts.uid(), facts.gid(), facts.mode()]);
            }
            let has_contents = matches!(usage, Usage::Read | Usage::Data);
            if let Some(metadata) = has_contents.then(|| source.metadata().ok()).flatten().filter(Metadata::is_file) {
                (file.len, file.inode) = (metadata.len(), self.has_host_inodes.then(|| metadata.ino()));
                file.stamp = digests::stamp(source, &metadata).filter(|_| !is_volatile);
                if *usage == Usage::Data && !self.ends {
                    file.extent = if *is_volatile { of_volatile(file.len) } else { of_data(file.len) };
                }
                if *is_volatile && !file.extent.is_whole() {
                    draft
                        .fallbacks
                        .push(unchecked(format!("{name} is mapped for writing, and too large to be read in a pause")));
                }
                file.digest = match file.stamp {
                    // Later, nothing would show whether it has changed.
                    None if *usage == Usage::Data => self.digests.of_path(source, &metadata, &file.part()).ok(),
                    _ => self.digests.known(&file.part()),
                };
                let opened = file.digest.is_none().then(|| digests::open(source).ok()).flatten();
                draft.unread.extend(opened.map(|opened| (draft.files.len(), name.into(), opened)));
            }
            paths.insert(name.into(), file);
        }
        paths
    }

    /// Where it is plain that OpenSSL is in use and our library is not.
    fn shared_randomness(&self, held: &HashSet<&Path>) -> Option<Fallback> {
        let is_openssl = |name: &str| name == "node" || (name.starts_with("libcrypto") && name.contains(".so"));
        let user = held.iter().find(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_openssl))?;
        let cause = format!(
            "clones will draw the same keys from {}, since the container lacks runsnap's library",
            user.display()
        );
        let remedy =
            "start it afresh with `runsnap run` or `create`; docs/randomness.md says what keeps the library out";
        let number = Path::new(PROGRAMS_DIRECTORY).join(CLONE_FILE);
        (!held.contains(number.as_path())).then(|| Fallback::new("shared_randomness", cause, remedy).warning())
    }
}

fn unchecked(cause: String) -> Fallback {
    Fallback::new("files_unchecked", cause, "see to it that its image and its volumes are the same at a restore")
        .warning()
}

impl FileInUse {
    fn part(&self) -> Part {
        Part { stamp: self.stamp.clone(), len: self.len, extent: self.extent }
    }
}

impl Draft {
    pub fn first_with(&self, usage: Usage) -> Option<&str> {
        self.files.iter().flat_map(|files| &files.paths).find(|(_, file)| file.usage == usage).map(|(path, _)| &**path)
    }

    /// With `must_restore`, it fails rather than note a file that nothing could ever match.
    pub fn finish(self, context: &Context, must_restore: bool) -> Result<Vec<ContainerFiles>> {
        self.reading.map(Background::finish).transpose()?;
        let (digests, files) = (Digests::open(context), Mutex::new(self.files));
        try_each_in_parallel(self.unread.into_iter(), digests::THREADS, |(container, path, opened)| {
            let file = files.lock()[container].paths[&path].clone();
            let read = digests
                .known(&file.part())
                .map_or_else(|| digests.compute(&opened, &file.part()), Ok)
                .inspect_err(|error| tracing::warn!("cannot read {path}: {error:#}"));
            context.check()?;
            let now = opened.metadata()?;
            // What is only read may grow meanwhile, as a log does.
            let is_same = digests::stamp(&path_of(&opened), &now).is_some_and(|stamp| Some(stamp) == file.stamp)
                || (file.usage == Usage::Read
                    && (now.len() > file.len || (file.stamp.is_none() && now.len() == file.len)));
            let changed = || {
                format!(
                    "{path} has been changed during the checkpoint, so that no restore would find it as the workload knows it; stop whatever else writes to it, {OVERRULE}"
                )
            };
            ensure!(is_same || !must_restore, Incompatible(changed()));
            let digest = read.ok().filter(|_| is_same);
            files.lock()[container].paths.insert(path, FileInUse { digest, ..file });
            Ok(())
        })?;
        Ok(files.into_inner())
    }
}
