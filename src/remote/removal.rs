//! Removing snapshots from a bucket, and then the shared packs that nothing uses any more.
//! docs/internals/format.md says why this is safe beside those who write.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use futures_util::future::try_join_all;
use object_store::ObjectMeta;
use object_store::path::Path as Key;

use super::bucket::{Bucket, Use};
use super::claim::{self, Claim, Token};
use super::lock::Lock;
use super::{Access, Address, STREAMS, inventory};
use crate::context::Context;
use crate::store::removal::REMOVED_MANIFEST;
use crate::store::{INDEX_FILE, MANIFEST_FILE, PackName, SHARED_PACKS};

/// Between two renewals of the lock.
const REMOVED_AT_ONCE: usize = 200;

pub struct Removal {
    root: Bucket,
    /// One at a time, so that two prunes cannot wait for each other.
    lock: Option<(Key, Lock)>,
    /// The prefixes whose shared packs may have become unused.
    to_sweep: BTreeSet<Key>,
}

impl Removal {
    pub fn connect(context: &Context, address: Address, access: &Access) -> Result<Self> {
        Ok(Self {
            root: Bucket::connect(context, address, access, Use::Download)?,
            lock: None,
            to_sweep: BTreeSet::new(),
        })
    }

    fn hold(&mut self, prefix: &Bucket) -> Result<()> {
        let key = &prefix.address.prefix;
        let held = self.lock.take().filter(|(held, _)| held == key);
        let lock = held.map_or_else(|| Lock::take(prefix), |(_, lock)| Ok(lock))?;
        self.lock.insert((key.clone(), lock)).1.keep()
    }

    fn locked(&mut self, url: &Path) -> Result<Bucket> {
        let bucket = self.root.at(Address::require(url)?.prefix);
        self.hold(&bucket.above()).map(|()| bucket)
    }

    /// False if another snapshot has taken its place.
    pub fn remove(&mut self, url: &Path, id: &str) -> Result<bool> {
        let bucket = self.locked(url)?;
        let Some(manifest) = bucket.wait(inventory::manifest(&bucket))? else { return Ok(true) };
        if manifest.id() != id {
            return Ok(false);
        }
        self.to_sweep.extend(manifest.shared_packs.then(|| bucket.above().address.prefix));
        bucket.wait(bucket.put(REMOVED_MANIFEST, Bytes::from(id.to_owned())))?;
        self.finish(&bucket).map(|()| true)
    }

    /// The mark goes last, so that the next prune finishes what this one leaves.
    fn finish(&mut self, bucket: &Bucket) -> Result<()> {
        bucket.wait(bucket.remove([MANIFEST_FILE]))?;
        let packs = bucket.wait(bucket.names())?.into_keys().filter(|name| PackName::is_file_name(name)).collect();
        [packs, vec![INDEX_FILE.into()], vec![REMOVED_MANIFEST.into()]]
            .iter()
            .try_for_each(|names| self.remove_all(bucket, names))
    }

    fn remove_all(&mut self, bucket: &Bucket, names: &[String]) -> Result<()> {
        let prefix = bucket.above();
        names
            .chunks(REMOVED_AT_ONCE)
            .try_for_each(|names| self.hold(&prefix).and_then(|()| bucket.wait(bucket.remove(names))))
    }

    /// For one of an inventory's `remains`.
    pub fn remove_remains(&mut self, url: &Path) -> Result<()> {
        let bucket = self.locked(url)?;
        if bucket.address.prefix.filename() == Some(SHARED_PACKS) {
            self.to_sweep.insert(bucket.above().address.prefix);
            return Ok(());
        }
        let objects = bucket.wait(inventory::folders(&bucket))?.remove(&bucket.address.prefix).unwrap_or_default();
        inventory::dead_claims(&objects).try_for_each(|token| bucket.wait(claim::remove_remains(&bucket, token)))?;
        if objects.contains_key(REMOVED_MANIFEST) { self.finish(&bucket) } else { Ok(()) }
    }

    /// Removes the shared packs that no index names and no checkpoint claims.
    pub fn sweep(mut self) -> Result<()> {
        while let Some(prefix) = self.to_sweep.pop_first().map(|prefix| self.root.at(prefix)) {
            self.hold(&prefix)?;
            // First, so that whoever has written one of these has a claim or an index in the second listing.
            let packs = prefix.at(prefix.key(SHARED_PACKS));
            let mut unused = packs.wait(packs.names())?;
            unused.retain(|name, _| PackName::is_file_name(name));
            let folders = prefix.wait(inventory::folders(&prefix))?;
            let is_beside = |(folder, _): &(&Key, _)| folder.parent().as_ref() == Some(&prefix.address.prefix);
            for folders in folders.iter().filter(is_beside).collect::<Vec<_>>().chunks(STREAMS) {
                self.hold(&prefix)?;
                let uses = folders.iter().map(|(folder, objects)| Uses::of(prefix.at((*folder).clone()), objects));
                let unknown =
                    || format!("no shared pack under {} was removed, since some may be in use", prefix.address);
                for Uses { tokens, packs } in prefix.wait(try_join_all(uses)).with_context(unknown)? {
                    for name in packs {
                        unused.remove(&name);
                    }
                    tokens.iter().for_each(|token| unused.retain(|name, _| !token.begins(name)));
                }
            }
            self.remove_all(&packs, &unused.into_keys().collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

/// What one snapshot, whole or in the making, needs of the shared packs.
#[derive(Default)]
struct Uses {
    tokens: Vec<Token>,
    packs: Vec<String>,
}

impl Uses {
    async fn of(bucket: Bucket, objects: &HashMap<String, ObjectMeta>) -> Result<Self> {
        let mut uses =
            Self { tokens: objects.keys().filter_map(|name| Token::of_claim(name)).collect(), packs: Vec::new() };
        for token in &uses.tokens {
            uses.packs.extend(Claim::read(&bucket, *token).await?.into_iter().flat_map(|claim| claim.inherited));
        }
        // After the claims, since one that has just gone has left an index.
        if objects.contains_key(INDEX_FILE) || !uses.tokens.is_empty() {
            let named = inventory::packs(&bucket).await?;
            uses.packs
                .extend(named.into_iter().flat_map(HashMap::into_keys).filter(|name| !objects.contains_key(name)));
        }
        Ok(uses)
    }
}
