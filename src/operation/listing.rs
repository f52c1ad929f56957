//! Finding the snapshots under a directory or a URL, and the room that they take.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;

use super::facts::Facts;
use super::order::{self, Uptime};
use crate::context::Context;
use crate::error::ErrorKind;
use crate::remote::inventory::{self, Found, Inventory};
use crate::remote::{Access, Address};
use crate::store::removal::{REMOVED_MANIFEST, is_snapshot_file};
use crate::store::{DRAFT_MANIFEST, INDEX_FILE, MANIFEST_FILE, Manifest, peek_manifest};
use crate::sys::paths::absolute_text_path;

/// The snapshots under a directory or a URL. It serializes to the report of `runsnap snapshots --json`.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// The oldest first.
    pub snapshots: Vec<ListedSnapshot>,
    /// The room that they take together, with shared files counted once.
    pub total_bytes: u64,
    /// A sentence for each place that could not be read. Nothing there is listed or removed.
    pub problems: Vec<String>,
    /// The places with what a killed process has left.
    #[serde(skip)]
    pub(crate) remains: Vec<PathBuf>,
}

/// One snapshot of a [`Listing`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ListedSnapshot {
    /// Its directory or URL.
    pub snapshot: PathBuf,
    /// Its own id.
    pub id: String,
    /// That of its parent, which may have been removed.
    pub parent_id: Option<String>,
    /// The id of the container that was saved.
    pub container: String,
    /// When it was taken, in Unix milliseconds.
    pub created_ms: u64,
    /// Those that its checkpoint was given.
    pub labels: BTreeMap<String, String>,
    /// The room that its files take.
    pub stored_bytes: u64,
    /// The part of that which removing it alone would free.
    pub frees_bytes: u64,
    #[serde(skip)]
    pub(crate) files: Vec<SharedFile>,
    /// Its time, as far as that agrees with what else is known of its place among the others.
    #[serde(skip)]
    pub(crate) order_ms: u64,
    #[serde(skip)]
    pub(crate) uptime: Option<Uptime>,
    /// Snapshots that differ in this cannot stand in for one another.
    #[serde(skip)]
    pub(crate) subject: String,
    /// Whether a removal of it was broken off, and may yet take effect.
    #[serde(skip)]
    pub(crate) is_marked: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct SharedFile {
    pub name: String,
    /// Its device and inode, or a hash of its key.
    pub identity: u128,
    pub bytes: u64,
    /// Those from outside the listing too.
    pub links: u64,
}

pub fn list(context: &Context, root: &Path) -> Result<Listing> {
    let mut listing = match Address::parse(root)? {
        Some(address) => list_bucket(context, address),
        None => list_directory(context, root),
    }?;
    order::sort(&mut listing.snapshots);
    let files = listing.snapshots.iter().flat_map(|snapshot| &snapshot.files);
    listing.total_bytes = files.map(|file| (file.identity, file.bytes)).collect::<HashMap<_, _>>().values().sum();
    Ok(listing)
}

fn list_bucket(context: &Context, address: Address) -> Result<Listing> {
    let Inventory { snapshots, remains } = inventory::list(context, address, &Access::from_environment(context)?)?;
    let (mut listing, mut users) = (Listing { remains, ..Listing::default() }, HashMap::<String, u64>::new());
    for (key, _) in snapshots.iter().flatten().flat_map(|found| &found.objects) {
        *users.entry(key.clone()).or_default() += 1;
    }
    for found in snapshots {
        let added = found.and_then(|Found { url, manifest, objects, has_unlisted_relatives, is_marked }| {
            let file = |(key, bytes): &(String, u64)| SharedFile {
                name: key.rsplit('/').next().unwrap_or(key).into(),
                identity: twox_hash::XxHash3_128::oneshot(key.as_bytes()),
                bytes: *bytes,
                links: users[key] + u64::from(has_unlisted_relatives && key.ends_with(".pack")),
            };
            listing.add(url, manifest, objects.iter().map(file).collect(), is_marked)
        });
        listing.problems.extend(added.err().map(|error| format!("{error:#}")));
    }
    Ok(listing)
}

/// It follows no symbolic link below `root`.
fn list_directory(context: &Context, root: &Path) -> Result<Listing> {
    let (root, mut listing) = (absolute_text_path(root)?, Listing::default());
    ensure!(
        root.is_dir(),
        ErrorKind::NotFound.error(format!("there is no directory {}; check the path", root.display()))
    );
    let mut directories = vec![root];
    while let Some(directory) = directories.pop() {
        context.check()?;
        context.note_progress();
        match listing.visit(context, &directory, &mut directories) {
            Err(error)
                if directory.join(MANIFEST_FILE).exists()
                    || fs::read_dir(&directory).is_err_and(|error| error.kind() != NotFound) =>
            {
                listing.problems.push(format!("{error:#}"))
            }
            // Any other has been removed meanwhile.
            _ => {}
        }
    }
    Ok(listing)
}

/// A lock on a directory does not reach across hosts, so only time shows that its checkpoint or pull has died.
fn is_stale(file: &Path) -> bool {
    let age = file.symlink_metadata().and_then(|facts| facts.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > std::time::Duration::from_secs(24 * 3600))
}

impl Listing {
    fn visit(&mut self, context: &Context, directory: &Path, below: &mut Vec<PathBuf>) -> Result<()> {
        let (mut files, mut names) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?.flatten()
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type()?.is_dir() {
                below.push(entry.path());
            } else if let Some(Ok(facts)) = is_snapshot_file(&name).then(|| entry.metadata()) {
                let identity = u128::from(facts.dev()) << 64 | u128::from(facts.ino());
                files.push(SharedFile {
                    name: name.clone(),
                    identity,
                    bytes: facts.blocks() * 512,
                    links: facts.nlink(),
                });
            }
            names.push(name);
        }
        let has = |wanted| names.iter().any(|name| name == wanted);
        // Other programs have a manifest.json too.
        if !has(MANIFEST_FILE) || !has(INDEX_FILE) {
            let is_dead = || has(DRAFT_MANIFEST) && names.iter().all(|name| is_stale(&directory.join(name)));
            self.remains.extend((has(REMOVED_MANIFEST) || is_dead()).then(|| directory.into()));
            return Ok(());
        }
        self.add(absolute_text_path(directory)?, peek_manifest(context, directory)?, files, false)
    }

    fn add(&mut self, snapshot: PathBuf, manifest: Manifest, files: Vec<SharedFile>, is_marked: bool) -> Result<()> {
        let facts = Facts::in_manifest(&manifest, &snapshot)?;
        // An imported image names no container.
        let origin = if facts.container_id.is_empty() { manifest.root_id() } else { facts.container_id.clone() };
        self.snapshots.extend((!facts.gpu_copy).then(|| ListedSnapshot {
            snapshot,
            id: manifest.id(),
            parent_id: manifest.ancestry.parent_id,
            created_ms: facts.unix_milliseconds(),
            order_ms: facts.earliest_ms(),
            subject: format!("{} {origin}", facts.kind.verb()),
            uptime: facts.uptime,
            is_marked,
            container: facts.container_id,
            labels: facts.labels,
            stored_bytes: files.iter().map(|file| file.bytes).sum(),
            frees_bytes: files.iter().filter(|file| file.links == 1).map(|file| file.bytes).sum(),
            files,
        }));
        Ok(())
    }
}
