//! One remover at a time among the snapshots under a prefix, by conditional writes to one object.
//!
//! Its holder keeps changing it. One that stays the same for half the stall limit is a dead process's, so no two clocks are compared.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, bail};
use bytes::Bytes;
use object_store::{Error, ObjectStoreExt, PutMode, UpdateVersion};

use super::bucket::Bucket;
use crate::error::ErrorKind;
use crate::store::SHARED_PACKS;

const NAME: &str = "lock";
const POLL: Duration = Duration::from_millis(100);
const RENEWAL: Duration = Duration::from_secs(1);
const LEAST_WAIT: Duration = Duration::from_secs(5);

pub struct Lock {
    bucket: Bucket,
    /// None once it is lost.
    version: Option<UpdateVersion>,
    renewed: Instant,
}

impl Lock {
    /// Waits for its holder.
    pub fn take(prefix: &Bucket) -> Result<Self> {
        let bucket = prefix.at(prefix.key(SHARED_PACKS));
        let (wait, mut seen) = (LEAST_WAIT.max(bucket.context.stall_limit()? / 2), None::<(UpdateVersion, Instant)>);
        loop {
            let dead = seen.clone().filter(|(_, since)| since.elapsed() > wait);
            let (renewed, mode) = (Instant::now(), dead.map_or(PutMode::Create, |(dead, _)| PutMode::Update(dead)));
            match bucket.wait(write(&bucket, mode))? {
                Ok(version) => return Ok(Self { bucket, version: Some(version), renewed }),
                Err(theirs) if theirs.as_ref() == seen.as_ref().map(|(version, _)| version) => {}
                Err(theirs) => seen = theirs.map(|version| (version, Instant::now())),
            }
            bucket.context.check()?;
            std::thread::sleep(POLL);
        }
    }

    /// To be called before each step that needs it.
    pub async fn keep(&mut self) -> Result<()> {
        self.bucket.context.check()?;
        if let Some(version) = self.version.clone().filter(|_| self.renewed.elapsed() > RENEWAL) {
            let now = Instant::now();
            (self.version, self.renewed) = (write(&self.bucket, PutMode::Update(version)).await?.ok(), now);
        }
        if self.version.is_none() {
            bail!(
                ErrorKind::Busy
                    .error(format!("another process has taken {}/{NAME} over; try again", self.bucket.address))
            );
        }
        Ok(())
    }

    /// The server's time at the last renewal. Ours may be wrong.
    pub async fn server_time(&self) -> Result<SystemTime> {
        let lock = self
            .bucket
            .describe(NAME)
            .await?
            .with_context(|| format!("{}/{NAME} has gone; try again", self.bucket.address));
        Ok(lock?.last_modified.into())
    }
}

/// The inner error is the version that somebody else has written, if it is still there.
async fn write(bucket: &Bucket, mode: PutMode) -> Result<Result<UpdateVersion, Option<UpdateVersion>>> {
    let (key, bytes) = (bucket.key(NAME), Bytes::from(crate::sys::files::random::<16>()?.to_vec()));
    let attempt = async || match bucket.store.put_opts(&key, bytes.clone().into(), mode.clone().into()).await {
        Err(Error::NotFound { .. }) if mode != PutMode::Create => Ok(Err(None)),
        Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => {
            let object = match bucket.store.get(&key).await {
                Err(Error::NotFound { .. }) => return Ok(Err(None)),
                object => object?,
            };
            let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: object.meta.version.clone() };
            // It is ours if only the reply was lost.
            let is_ours = object.meta.size == bytes.len() as u64 && object.bytes().await? == bytes;
            Ok(if is_ours { Ok(version) } else { Err(Some(version)) })
        }
        outcome => outcome.map(|written| Ok(written.into())),
    };
    bucket.persist(attempt).await.map_err(|error| bucket.explain(NAME, error))
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.version.is_some() && self.bucket.is_alive() {
            let _ = self.bucket.wait(self.bucket.remove([NAME]));
        }
    }
}
