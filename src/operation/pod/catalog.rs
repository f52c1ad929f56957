//! One namespace's snapshots, in a directory or a bucket. Those that pods have made lie at `NAME/KEY`.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};

use super::annotations::is_plain_name;
use crate::context::Context;
use crate::operation::listing::{self, Listing};
use crate::operation::remover::Remover;
use crate::remote::{self, Access, Address, Folder, Which, parse_size};
use crate::store::{MANIFEST_FILE, Snapshot};
use crate::sys::locks;
use crate::sys::paths::is_url;

const DEFAULT_QUOTA: u64 = 200_000_000_000;
const DEFAULT_KEEP: Duration = Duration::from_secs(30 * 24 * 3600);
/// Beside a snapshot, so that it can be taken before that exists.
const CLAIM: &str = ".claim";
/// In a snapshot that is whole and fits, and whose containers a kubelet would not start together.
const STALL_MARK: &str = "stalls";
/// In a bucket, where a manifest's time cannot be changed and no reader can be seen.
const USE_MARK: &str = "used";
/// How often that is renewed. A snapshot counts as in use for twice as long.
const USE_STEP: Duration = Duration::from_secs(600);
/// The cause may have been a passing one.
const MARK_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub struct Catalog {
    context: Context,
    location: PathBuf,
    bucket: Option<Folder>,
    pub quota: u64,
    keep: Duration,
}

pub struct Entry {
    /// From the namespace on.
    pub path: PathBuf,
    pub stalls: bool,
    bytes: u64,
    /// When it was written or last used.
    time: SystemTime,
    /// The age of its mark of use.
    unused_for: Option<Duration>,
}

/// The right to write one snapshot.
pub struct Claim<'a> {
    catalog: &'a Catalog,
    name: String,
    _lock: Option<File>,
}

/// A size, and any others as `NAMESPACE=SIZE`, with commas between.
fn parse_quota(text: &str, namespace: &str) -> Result<Option<u64>, &'static str> {
    let parse = |item: &str| {
        let (owner, size) = item.split_once('=').unwrap_or(("", item));
        parse_size(size.trim()).map(|size| (owner.trim().to_owned(), size))
    };
    let all = text.split(',').map(parse).collect::<Result<BTreeMap<_, _>, _>>()?;
    Ok(all.get(namespace).or(all.get("")).copied())
}

fn is_key(name: &str) -> bool {
    name.len() == 33 && name.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-')
}

/// The operator's setting.
pub fn root(context: &Context) -> Result<PathBuf> {
    let settings = context.settings();
    let given = settings.value("pod_snapshots", |text| Ok::<_, &str>(PathBuf::from(text)))?;
    let root = given.filter(|root| is_url(root)).or_else(|| settings.path("pod_snapshots"));
    Ok(root.map_or_else(|| settings.state_directory().map(|state| state.join("snapshots")), Ok)?)
}

impl Catalog {
    pub fn open(context: &Context, namespace: &str) -> Result<Self> {
        ensure!(is_plain_name(namespace), "the namespace {namespace:?} cannot name a directory");
        let (location, settings) = (root(context)?.join(namespace), context.settings());
        let connect = |address| Folder::connect(context, address, &Access::from_environment(context)?);
        Ok(Self {
            context: context.clone(),
            bucket: Address::parse(&location)?.map(connect).transpose()?,
            location,
            quota: settings.value("pod_quota", |text| parse_quota(text, namespace))?.flatten().unwrap_or(DEFAULT_QUOTA),
            keep: settings.value("pod_keep", humantime::parse_duration)?.unwrap_or(DEFAULT_KEEP),
        })
    }

    pub fn is_in_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    pub fn location_of(&self, path: impl AsRef<Path>) -> PathBuf {
        self.location.join(path)
    }

    pub fn open_snapshot(&self, location: &Path) -> Result<Snapshot> {
        let access = self.bucket.as_ref().map(|_| Access::from_environment(&self.context)).transpose()?;
        remote::open(&self.context, location, &access.unwrap_or_default(), None)
    }

    /// Each file three levels down, with its size and its time.
    fn files(&self, under: &Path) -> Result<Vec<(PathBuf, u64, SystemTime)>> {
        if let Some(bucket) = &self.bucket {
            return bucket.list(under);
        }
        let inside = |path: PathBuf| {
            let names = fs::read_dir(self.location.join(&path)).into_iter().flatten().flatten();
            names.map(move |entry| path.join(entry.file_name()))
        };
        let names: Vec<_> = if under == Path::new("") { inside(under.into()).collect() } else { vec![under.into()] };
        let describe = |path: PathBuf| {
            let facts = self.location.join(&path).symlink_metadata().ok()?;
            Some((path, facts.len(), facts.modified().ok()?))
        };
        Ok(names.into_iter().flat_map(inside).flat_map(inside).filter_map(describe).collect())
    }

    /// The whole ones that pods have made under a name, or with an empty one, all. The newest come first.
    pub fn entries(&self, name: &str) -> Result<Vec<Entry>> {
        let mut found = BTreeMap::<PathBuf, (u64, Option<SystemTime>, bool, Option<SystemTime>)>::new();
        for (file, len, time) in self.files(name.as_ref())? {
            let is_ours = |path: &&Path| {
                path.iter().count() == 2 && path.file_name().is_some_and(|key| is_key(&key.to_string_lossy()))
            };
            let Some(path) = file.parent().filter(is_ours) else { continue };
            let (bytes, published, stalls, used) = found.entry(path.into()).or_default();
            *used = used.or(file.ends_with(USE_MARK).then_some(time));
            *stalls |= file.ends_with(STALL_MARK) && !time.elapsed().is_ok_and(|age| age > MARK_LIFETIME);
            (*bytes, *published) = (*bytes + len, published.or(file.ends_with(MANIFEST_FILE).then_some(time)));
        }
        let mut entries: Vec<_> = found
            .into_iter()
            .filter_map(|(path, (bytes, published, stalls, used))| {
                let unused_for = used.map(|time| time.elapsed().unwrap_or_default());
                Some(Entry {
                    path,
                    stalls,
                    bytes,
                    time: published?.max(used.unwrap_or(SystemTime::UNIX_EPOCH)),
                    unused_for,
                })
            })
            .collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.time));
        Ok(entries)
    }

    /// None while another pod has it.
    pub fn claim(&self, path: &Path) -> Result<Option<Claim<'_>>> {
        let name = format!("{}{CLAIM}", path.display());
        if let Some(bucket) = &self.bucket {
            return Ok(bucket.claim(&name)?.then(|| Claim { catalog: self, name, _lock: None }));
        }
        let path = self.location.join(&name);
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
            File::create(&path)
        };
        let lock =
            create().with_context(|| format!("cannot write {}; check the setting pod_snapshots", path.display()))?;
        let is_ours = locks::try_lock_whole(&lock)
            .with_context(|| format!("cannot lock {}; check the setting pod_snapshots", path.display()))?;
        Ok(is_ours.then(|| Claim { catalog: self, name, _lock: Some(lock) }))
    }

    pub fn mark_as_stalling(&self, path: &Path) -> Result<()> {
        let mark = path.join(STALL_MARK);
        match &self.bucket {
            Some(bucket) => bucket.claim(&mark.to_string_lossy()).map(drop),
            None => Ok(fs::write(self.location.join(mark), "\n")?),
        }
    }

    /// Before a restore from a bucket. Nodes that may only read there do without.
    pub fn mark_as_used(&self, entry: &Entry) {
        if let Some(bucket) = self.bucket.as_ref().filter(|_| entry.unused_for.is_none_or(|time| time > USE_STEP)) {
            let _ = bucket.touch(&entry.path.join(USE_MARK).to_string_lossy());
        }
    }

    /// False if it is in use.
    pub fn remove(&self, path: &Path, which: Which) -> Result<bool> {
        let mut remover = Remover::new(&self.context, &self.location)?;
        let is_gone = self.remove_with(&mut remover, path, which)?;
        remover.finish().map(|_| is_gone)
    }

    fn remove_with(&self, remover: &mut Remover, path: &Path, which: Which) -> Result<bool> {
        if !remover.remove(&self.location_of(path), which)? {
            return Ok(false);
        }
        for mark in [STALL_MARK, USE_MARK].map(|mark| path.join(mark)) {
            match &self.bucket {
                Some(bucket) => bucket.release(&mark.to_string_lossy())?,
                None => drop((fs::remove_file(self.location_of(mark)), fs::remove_dir(self.location_of(path)))),
            }
        }
        Ok(true)
    }

    /// Keeps the newest that fit into the quota, none that is too old, and all that are in use. `new` is the one that
    /// has just been written.
    pub fn trim(&self, new: &Path) -> Result<()> {
        let Listing { snapshots, remains, .. } = listing::list(&self.context, &self.location)?;
        let (mut remover, mut entries) = (Remover::new(&self.context, &self.location)?, self.entries("")?);
        entries.sort_by_key(|entry| entry.path != new);
        let mut total = 0;
        for Entry { path, bytes, time, unused_for, .. } in entries {
            // Without the packs of an earlier snapshot there, which are on their way out.
            let listed = snapshots.iter().find(|listed| listed.snapshot.ends_with(&path));
            let bytes = listed.map_or(bytes, |listed| listed.stored_bytes);
            let is_due = total + bytes > self.quota || time.elapsed().is_ok_and(|age| age > self.keep);
            let is_idle = unused_for.is_none_or(|time| time > 2 * USE_STEP);
            if is_due && is_idle && self.remove_with(&mut remover, &path, Which::Any)? {
                tracing::info!("removed {}, which is too old or beyond the quota", path.display());
            } else {
                total += bytes;
            }
        }
        remains.iter().try_for_each(|path| remover.remove_remains(path)).and_then(|()| remover.finish().map(drop))
    }
}

pub fn check_settings(context: &Context) -> Result<()> {
    Catalog::open(context, "default").map(drop)
}

/// For a snapshot in a directory.
pub fn note_use(snapshot: &Path) {
    let _ = File::open(snapshot.join(MANIFEST_FILE)).and_then(|file| file.set_modified(SystemTime::now()));
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = match &self.catalog.bucket {
            Some(bucket) => bucket.release(&self.name),
            None => fs::remove_file(self.catalog.location.join(&self.name)).map_err(Into::into),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_has_its_own_quota_or_the_general_one() {
        let quotas = ["a", "b"].map(|namespace| parse_quota("1GB, a = 2GB", namespace));
        assert_eq!(quotas, [Ok(Some(2_000_000_000)), Ok(Some(1_000_000_000))]);
        assert!(parse_quota("a=much", "b").is_err());
    }
}
