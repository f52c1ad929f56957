//! The files of images and volumes for which a sandbox holds descriptors, as the host sees them.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;
use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};

use super::Runsc;
use super::flags::Flags;
use super::sandbox_settings::flags_of_sandbox;
use super::spec::{Spec, items};
use crate::sys::files::identity;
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

/// An image or a volume.
struct Source {
    path: PathBuf,
    is_writable: bool,
    opened: OnceCell<nix::Result<OwnedFd>>,
}

/// A place on the host, within an image or a volume.
pub struct HostPath {
    source: Rc<Source>,
    rest: PathBuf,
}

/// A container's mounts, the deepest first, read once for all its files. runsc or we make those without a source.
pub struct MountSources<'a>(Vec<(&'a Path, Option<Rc<Source>>)>);

impl<'a> MountSources<'a> {
    pub fn of(spec: &'a Spec, bundle: &Path) -> Self {
        let source = |place, path| {
            let is_writable = spec.has_writable_mount(place);
            Rc::new(Source { path, is_writable, opened: OnceCell::new() })
        };
        let binds = HashMap::<_, _>::from_iter(spec.binds(bundle));
        let places = items(&spec.0["mounts"]).filter_map(|mount| mount["destination"].as_str().map(Path::new));
        let places = BTreeMap::from_iter(places.map(|at| (at, binds.get(at).map(|path| source(at, path.clone())))));
        let ours = [PROGRAMS_DIRECTORY, EXCHANGE_DIRECTORY].map(|place| (Path::new(place), None));
        let root = (Path::new("/"), Some(source(Path::new("/"), spec.root_in(bundle))));
        Self(ours.into_iter().chain(places.into_iter().rev()).chain([root]).collect())
    }

    pub fn of_volumes(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(|(place, source)| source.is_some() && place.parent().is_some()).map(|(place, _)| *place)
    }

    /// Where a path in the container lies on the host.
    pub fn on_host(&self, path: &Path) -> Option<HostPath> {
        let (rest, source) =
            self.0.iter().find_map(|(place, source)| Some((path.strip_prefix(place).ok()?, source)))?;
        Some(HostPath { source: source.clone().filter(|_| path.is_absolute())?, rest: rest.into() })
    }
}

/// Without the slash that `join` would leave at the end for an empty `rest`.
pub fn below(place: &Path, rest: &Path) -> PathBuf {
    place.iter().chain(rest).collect()
}

impl HostPath {
    pub fn whole(&self) -> PathBuf {
        below(&self.source.path, &self.rest)
    }

    /// Whether it is on a volume to which the container may write.
    pub fn is_writable(&self) -> bool {
        self.source.is_writable
    }

    /// It follows no link within, since the sandbox can make one to any file of the host's.
    fn open(&self, flags: OFlag) -> std::io::Result<fs::File> {
        let Source { path, opened, .. } = &*self.source;
        let source = opened.get_or_init(|| open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()));
        let source = source.as_ref().map_err(|error| *error)?;
        let how = OpenHow::new().flags(flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC);
        Ok(openat2(source, &self.rest, how.resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS))?
            .into())
    }

    pub fn metadata(&self) -> std::io::Result<Metadata> {
        if self.rest.as_os_str().is_empty() {
            self.source.path.metadata()
        } else {
            self.open(OFlag::O_PATH)?.metadata()
        }
    }

    /// An empty file, unless another restore has just made it.
    pub fn create(&self, [user, group, mode]: [u32; 3]) -> std::io::Result<()> {
        let file = match self.open(OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => return Ok(()),
            file => file?,
        };
        file.set_permissions(fs::Permissions::from_mode(mode & 0o666))?;
        std::os::unix::fs::fchown(&file, Some(user), Some(group))
    }
}

impl HostFile {
    /// The name by which `on_host` finds it at `path`, though a mount's destination may lead through a link.
    pub fn name_for(&self, path: &Path, mounts: &MountSources) -> Option<PathBuf> {
        let is_it = |name: &PathBuf| {
            let found = mounts.on_host(name).and_then(|place| place.metadata().ok());
            found.is_some_and(|found| identity(&found) == identity(&self.metadata))
        };
        let rest = path.strip_prefix(&self.mount_point).ok()?;
        [path.into()].into_iter().chain(mounts.of_volumes().map(|place| below(place, rest))).find(is_it)
    }
}

/// What one container holds.
#[derive(Default)]
pub struct Holdings {
    pub files: Vec<HostFile>,
    pub mount_points: Vec<PathBuf>,
    /// Whether it can write to a directory of the host's, other than those that an engine gives every container.
    pub may_write: bool,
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
            all[container].may_write |=
                mount.mount_options.contains_key("rw") && !point.starts_with("/dev") && !point.starts_with("/etc");
            all[container].mount_points.push(point.clone());
            mounts.insert(mount.mnt_id, (container, point));
        }
    }
    // Without directfs, the gofer holds the places, and gives the sentry only files that it has opened.
    let has_places =
        flags_of_sandbox(sentry_pid).is_none_or(|flags| !flags.has("directfs") || flags.is_set("directfs"));
    let of_places = if has_places { OFlag::O_PATH | OFlag::O_NONBLOCK } else { OFlag::O_PATH };
    // By its mount, since a file of the host's, such as an overlay's, may have a path that begins in the same way.
    let describe = |link: PathBuf| {
        let target = fs::read_link(&link).ok()?;
        let path = Path::new("/").join(target.strip_prefix(SENTRY_ROOT).ok()?);
        let facts = fs::read_to_string(format!("/proc/{sentry_pid}/fdinfo/{}", link.file_name()?.display())).ok()?;
        let (container, mount_point) = mounts.get(&field(&facts, "mnt_id:")?.parse().ok()?)?.clone();
        let (flags, metadata) = (flags_in(&facts)?, link.metadata().ok()?);
        let former = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
        let file = HostFile {
            is_open: !flags.intersects(of_places),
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

/// The pid and the id of each sandbox on this host, under whatever `--root`, but for the one with this id under ours.
pub fn other_sandboxes(runsc: &Runsc, own: &str) -> impl Iterator<Item = (i32, String)> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(move |process| {
        let (globals, _, words) = Flags::of_process(process.pid).filter(|(_, verb, _)| verb == "boot")?;
        let (id, root) =
            (words.last()?.to_string_lossy(), globals.value("root").and_then(|root| fs::canonicalize(root).ok()));
        let is_own = id == own && root.is_none_or(|root| runsc.root().canonicalize().is_ok_and(|ours| ours == root));
        (!is_own).then(|| (process.pid, id.into()))
    })
}
