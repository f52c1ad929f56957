//! The prefix that a push or a checkpoint writes to. The index claims it, and the manifest makes it a snapshot.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::path::Path as Key;

use super::bucket::{Bucket, Use};
use super::failures::wrong_length;
use super::lock::Lock;
use super::{Access, Address};
use crate::context::Context;
use crate::error::ErrorKind;
use crate::store::SHARED_PACKS;
use crate::store::removal::REMOVED_MANIFEST;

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
        let unfinished =
            format!("{} is being removed; choose another URL, or let `runsnap prune` finish that", bucket.address);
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

    /// After the index is written, and before a shared pack that no snapshot may be using is relied on. A prune that
    /// has not seen our index has ended when this returns.
    pub fn outlast_prune(&self) -> Result<()> {
        self.is_shared.then(|| Lock::take(&self.bucket.above())).transpose().map(drop)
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
