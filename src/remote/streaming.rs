//! A checkpoint straight into a bucket: its claim, the packs as they fill, and then the index and the manifest.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, anyhow, ensure};
use bytes::Bytes;

use super::bucket::Bucket;
use super::claim::{self, Claim, Token};
use super::target::Target;
use super::{Access, Address, STREAMS, inventory};
use crate::context::Context;
use crate::error::{Damage, ErrorKind};
use crate::store::{INDEX_FILE, MANIFEST_FILE, Pack, PackName, RemoteTarget, Snapshot};
use crate::sys::threads::try_each_in_parallel;

/// The bucket may be why the checkpoint has failed. What stays is left to a prune.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Streaming {
    target: Target,
    url: PathBuf,
    token: Token,
    began: SystemTime,
    /// Where the parent's packs are.
    inherited: Option<Bucket>,
    relatives: u64,
    pack_count: AtomicU64,
    /// From then on the snapshot may exist, whatever the server has answered.
    has_sent_manifest: AtomicBool,
    has_ended: AtomicBool,
}

impl Streaming {
    /// Fails unless a snapshot can be written there.
    pub fn begin(
        context: &Context,
        address: Address,
        (shares_packs, parent): (bool, Option<&Snapshot>),
        token: Token,
        access: &Access,
    ) -> Result<Self> {
        let target = Target::open(context, address, shares_packs, access)?;
        ensure!([INDEX_FILE, MANIFEST_FILE].iter().all(|name| !target.present.contains_key(*name)), target.taken());
        let mut streaming = Self {
            url: target.bucket.url(),
            target,
            token,
            began: SystemTime::now(),
            inherited: None,
            relatives: 0,
            pack_count: AtomicU64::new(0),
            has_sent_manifest: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
        };
        let bucket = streaming.target.bucket.clone();
        let inherited = parent.iter().filter(|_| shares_packs).flat_map(|parent| parent.pack_checks());
        let claim = Claim { inherited: inherited.map(|check| check.name()).collect() };
        bucket.wait(bucket.put(&token.claim_name(), serde_json::to_vec(&claim)?.into()))?;
        if let Some(parent) = parent {
            let address = Address::require(&parent.path)?;
            streaming.target.require_same_bucket(&address)?;
            let theirs = bucket.at(address.prefix);
            // After the claim: either a prune sees that, or we see that the parent has gone.
            let is_there =
                bucket.wait(inventory::manifest(&theirs))?.is_some_and(|now| now.id() == parent.manifest.id());
            let gone = format!("{} is being removed; choose another snapshot", theirs.address);
            ensure!(is_there, ErrorKind::NotFound.error(gone));
            streaming.inherited = Some(theirs.packs(parent.manifest.shared_packs));
            streaming.relatives = if shares_packs { streaming.count_neighbours()? } else { 0 };
        }
        Ok(streaming)
    }

    /// The prefixes beside ours, without that of the packs.
    fn count_neighbours(&self) -> Result<u64> {
        let above = self.target.bucket.above();
        let list = async || above.store.list_with_delimiter(Some(&above.address.prefix)).await;
        let listing = above.wait(above.persist(list)).map_err(|error| above.explain("", error))?;
        Ok(listing.common_prefixes.len().saturating_sub(2) as u64)
    }

    fn own_packs(&self) -> impl Iterator<Item = PackName> {
        (0..self.pack_count.load(SeqCst)).map(|number| self.token.pack_name(number))
    }

    fn copy_inherited(&self, source: &Bucket, packs: &[Pack]) -> Result<()> {
        self.target.await_deletions(packs)?;
        let inherited: Vec<_> = packs.iter().filter(|pack| !self.token.begins(&pack.name.file_name())).collect();
        try_each_in_parallel(inherited.into_iter(), STREAMS, |Pack { name, len }| {
            source.context.check()?;
            self.target.copy_pack(&source.key(&name.file_name()), &name.file_name(), *len)
        })
    }

    /// What we have written ourselves, and has gone, is no damage of a snapshot's.
    fn blame_others(&self, error: anyhow::Error) -> anyhow::Error {
        let is_ours = |name: &str| name == INDEX_FILE || self.token.begins(name);
        match error.downcast_ref::<Damage>() {
            Some(Damage { file, .. }) if file.file_name().is_some_and(|name| is_ours(&name.to_string_lossy())) => {
                anyhow!(
                    "{} was removed or changed while the snapshot was being written; keep other programs, and rules that \
                 expire objects, away from that prefix",
                    file.display()
                )
            }
            _ => error,
        }
    }

    fn clean_up(&self, work: impl Future<Output = Result<()>>) {
        let outcome = self.target.bucket.wait(async { tokio::time::timeout(CLEANUP_TIMEOUT, work).await? });
        if let Err(error) = outcome {
            tracing::warn!(
                "unused data stays at {} until a `runsnap prune` a day from now: {error:#}",
                self.url.display()
            );
        }
    }
}

impl RemoteTarget for Streaming {
    fn url(&self) -> &Path {
        &self.url
    }

    fn shares_packs(&self) -> bool {
        self.target.is_shared
    }

    fn relatives(&self) -> u64 {
        self.relatives
    }

    fn new_pack_name(&self) -> PackName {
        self.token.pack_name(self.pack_count.fetch_add(1, SeqCst))
    }

    fn upload(&self, name: PackName, bytes: Bytes) -> Result<()> {
        let (packs, name) = (&self.target.packs, name.file_name());
        packs.wait(async {
            tokio::select! {
                outcome = packs.put(&name, bytes) => outcome,
                // A paused workload may be waiting for this buffer.
                cancelled = packs.context.cancelled() => Err(cancelled),
            }
        })
    }

    fn publish(&self, index: Bytes, manifest: Bytes, packs: &[Pack]) -> Result<()> {
        let target = &self.target;
        target.create(INDEX_FILE, index)?;
        if let Some(source) = self.inherited.as_ref().filter(|source| source.address != target.packs.address) {
            self.copy_inherited(source, packs).context("cannot copy the parent's data; try again without --parent")?;
        }
        let is_in_time = !self.began.elapsed().is_ok_and(|age| age > claim::LIFETIME / 2);
        ensure!(is_in_time, "the upload has taken over 12 hours; use a directory, and `runsnap push`");
        self.has_sent_manifest.store(true, SeqCst);
        target.publish(manifest, packs).map_err(|error| self.blame_others(error))?;
        self.has_ended.store(true, SeqCst);
        let used: HashSet<_> = packs.iter().map(|pack| pack.name).collect();
        self.clean_up(async {
            target.packs.remove(self.own_packs().filter(|name| !used.contains(name)).map(PackName::file_name)).await?;
            target.bucket.remove([self.token.claim_name()]).await
        });
        Ok(())
    }

    fn discard(&self) {
        if self.has_ended.swap(true, SeqCst) {
            return;
        }
        let Target { bucket, packs, is_shared, .. } = &self.target;
        let unseen = self.own_packs().filter(|_| *is_shared && !self.has_sent_manifest.load(SeqCst));
        self.clean_up(async {
            packs.remove(unseen.map(PackName::file_name)).await?;
            claim::remove_remains(bucket, self.token).await
        });
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        self.discard();
    }
}
