//! The prefix that a push or a checkpoint writes to. The index claims it, and the manifest makes it a snapshot.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::{OptionFuture, join};
use futures_util::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use object_store::path::Path as Key;

use super::bucket::{Bucket, Use};
use super::failures::wrong_length;
use super::notice::Notice;
use super::{Access, Address, STREAMS};
use crate::context::Context;
use crate::error::{Damage, ErrorKind};
use crate::store::removal::REMOVED_MANIFEST;
use crate::store::{INDEX_FILE, MANIFEST_FILE, Pack, SHARED_PACKS};

const POLL: Duration = Duration::from_millis(250);
/// One page of a listing.
const LEAST_LISTED: usize = 1000;

pub struct Target {
    pub bucket: Bucket,
    pub packs: Bucket,
    pub is_shared: bool,
    /// What the prefix held at first.
    pub present: HashMap<String, u64>,
}

impl Target {
    pub fn open(context: &Context, address: Address, is_shared: bool, access: &Access) -> Result<Self> {
        let name = address.prefix.filename();
        ensure!(name != Some(SHARED_PACKS), "{address} is where shared packs go; choose another name");
        ensure!(name.is_some() || !is_shared, "a snapshot that shares its packs needs a name; add one to {address}");
        let bucket = Bucket::connect(context, address, access, Use::Upload)?;
        let (present, packs) = (bucket.wait(bucket.names())?, bucket.packs(is_shared));
        let unfinished = format!(
            "{} is being removed; choose another URL, or let `runsnap prune` finish that, which after a broken-off removal waits for the setting prune_grace",
            bucket.address
        );
        ensure!(!present.contains_key(REMOVED_MANIFEST), ErrorKind::Busy.error(unfinished));
        Ok(Self { bucket, packs, is_shared, present })
    }

    pub fn taken(&self) -> anyhow::Error {
        let address = &self.bucket.address;
        ErrorKind::Exists.error(format!(
            "{address} already holds another snapshot, or part of one; choose another URL or remove its objects"
        ))
    }

    pub fn require_same_bucket(&self, parent: &Address) -> Result<()> {
        let is_same = parent.root() == self.bucket.address.root();
        ensure!(is_same, "the parent {parent} is in another bucket; push it to this one first");
        Ok(())
    }

    /// Writes the index or the manifest, unless another snapshot's is there.
    pub fn create(&self, name: &str, bytes: Bytes) -> Result<()> {
        ensure!(self.bucket.wait(self.bucket.create(name, bytes))?, self.taken());
        Ok(())
    }

    /// After the index is written, and before a pack is relied on whose name is not new. Either a prune sees that
    /// index, or we see its notice. Returns the objects that are where our packs go.
    pub fn await_deletions(&self, packs: &[Pack]) -> Result<HashMap<String, u64>> {
        let (place, began) = (&self.packs, Instant::now());
        loop {
            let objects = place.wait(place.names())?;
            let mut doomed = HashSet::new();
            for name in objects.keys().filter(|name| Notice::of(name) == Some(Notice::Deleting)) {
                doomed.extend(place.wait(Notice::read(place, name))?);
            }
            if packs.iter().all(|pack| !doomed.contains(&pack.name.file_name())) {
                return Ok(objects);
            }
            let remedy = "choose another prefix, or try again when a `runsnap prune` has finished that, which it does \
                          once the setting prune_grace has passed";
            ensure!(
                began.elapsed() < place.context.stall_limit()? / 8,
                ErrorKind::Busy.error(format!(
                    "a prune may still be deleting this snapshot's packs under {}; {remedy}",
                    place.address
                ))
            );
            place.context.check()?;
            std::thread::sleep(POLL);
        }
    }

    /// Writes the manifest, and leaves it only if all that it leads to is there.
    pub fn publish(&self, manifest: Bytes, packs: &[Pack]) -> Result<()> {
        let bucket = &self.bucket;
        bucket.wait(self.check_presence(packs))?;
        bucket.context.check()?;
        self.create(MANIFEST_FILE, manifest)?;
        // Again, since that request may have been long on its way.
        bucket.wait(self.check_presence(packs)).inspect_err(|error| {
            if error.is::<Damage>() && !self.present.contains_key(MANIFEST_FILE) {
                let _ = bucket.wait(bucket.remove([MANIFEST_FILE]));
            }
        })
    }

    async fn check_presence(&self, packs: &[Pack]) -> Result<()> {
        let place = &self.packs;
        // The listing of shared packs only saves requests. It may be refused, or end before ours.
        let search = self.is_shared.then(|| place.search(&place.address.prefix, LEAST_LISTED.max(4 * packs.len())));
        let (shared, own) = join(OptionFuture::from(search), self.bucket.names()).await;
        let (own, missing) = (own?, |url: PathBuf| Damage::new(&url, 0, "it is missing"));
        // Under a mark, a prune may take the index at any time.
        let has_index = own.contains_key(INDEX_FILE) && !own.contains_key(REMOVED_MANIFEST);
        ensure!(has_index, missing(self.bucket.url().join(INDEX_FILE)));
        let listed: HashSet<_> = match shared {
            Some(objects) => objects.into_iter().flatten().map(|object| (object.location, object.size)).collect(),
            None => own.iter().map(|(name, len)| (place.key(name), *len)).collect(),
        };
        let unseen = packs.iter().filter(|pack| !listed.contains(&(place.key(&pack.name.file_name()), pack.len)));
        let look = async |&Pack { name, len }: &Pack| {
            let url = place.url().join(name.file_name());
            let found = place.describe(&name.file_name()).await?.ok_or_else(|| missing(url.clone()))?.size;
            ensure!(found == len, wrong_length(url, found, len));
            Ok(())
        };
        futures_util::stream::iter(unseen).map(look).buffer_unordered(4 * STREAMS).try_collect().await
    }

    /// The server does it.
    pub fn copy_pack(&self, source: &Key, name: &str, len: u64) -> Result<()> {
        let (packs, key) = (&self.packs, self.packs.key(name));
        // A copy can fail inside a reply that says 200, so its result is looked at.
        let copy_and_look = async || {
            packs.store.copy(source, &key).await?;
            packs.store.head(&key).await
        };
        let copy = packs.wait(packs.persist(copy_and_look));
        let found = copy.map_err(|error| packs.at(source.parent().unwrap_or_default()).explain(name, error))?.size;
        ensure!(found == len, wrong_length(packs.url().join(name), found, len));
        Ok(())
    }
}
