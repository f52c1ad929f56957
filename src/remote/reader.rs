//! Opening a snapshot at a URL, and reading its packs by ranges, perhaps through the cache.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::future::{OptionFuture, join, try_join_all};

use super::bucket::Bucket;
use super::cache::{Cache, CacheSettings};
use super::failures::wrong_length;
use crate::context::meter::Counter;
use crate::error::Damage;
use crate::store::format::manifest;
use crate::store::{INDEX_FILE, MANIFEST_FILE, Manifest, Pack, Part, RemotePacks, Snapshot};

/// Requests that one job has in flight, where its chunks lie apart.
const PARTS_AT_ONCE: usize = 8;

/// Five pages of a listing.
const MOST_LISTED: usize = 5000;

pub struct Opened {
    pub snapshot: Snapshot,
    /// Where its packs are.
    pub packs: Bucket,
    pub index: Bytes,
    pub manifest: Bytes,
}

pub fn open(bucket: &Bucket, cache: Option<&CacheSettings>) -> Result<Opened> {
    let url = bucket.url();
    let get = async |name, limit| match bucket.get(name, limit).await.map_err(|error| bucket.explain(name, error))? {
        Some(bytes) => Ok(bytes),
        None => bail!(Damage::new(&url.join(name), 0, format!("it is longer than {limit} bytes"))),
    };
    let describe = async {
        let bytes = get(MANIFEST_FILE, manifest::MAX_LEN).await?;
        let manifest = Manifest::decode(&bytes, &url.join(MANIFEST_FILE))?;
        let index = get(INDEX_FILE, manifest.index_bytes.min(manifest::MAX_INDEX));
        let (index, shared) = join(index, OptionFuture::from(manifest.shared_packs.then(|| list_shared(bucket)))).await;
        anyhow::Ok((index?, manifest, bytes, shared))
    };
    let (described, own) = bucket.wait(join(describe, bucket.list()));
    let (index, parsed, manifest, shared) = described?;
    let (listing, place) = (shared.unwrap_or(own.ok()), bucket.packs(parsed.shared_packs));
    let reach = |packs: &[Pack]| {
        // Without a listing, a missing pack is found when it is read.
        for (pack, listing) in packs.iter().zip(listing.iter().cycle()) {
            let name = pack.name.file_name();
            match listing.get(&name) {
                None => bail!(Damage::new(&place.url().join(name), 0, "it is missing")),
                Some(&found) if found != pack.len => bail!(wrong_length(place.url().join(name), found, pack.len)),
                Some(_) => {}
            }
        }
        let cache = cache.map(|settings| Cache::reserve(&bucket.context, settings, packs)).transpose()?;
        Ok(Arc::new(Reader { bucket: place.clone(), cache }) as _)
    };
    let snapshot = Snapshot::remote(&bucket.context, url.clone(), parsed, &index, reach)?;
    Ok(Opened { snapshot, packs: place, index, manifest })
}

/// None without the right to list, or if that would take too long.
async fn list_shared(bucket: &Bucket) -> Option<HashMap<String, u64>> {
    let objects = bucket.search(&bucket.packs(true).address.prefix, MOST_LISTED).await.ok()?;
    let named = objects.iter().filter_map(|object| Some((object.location.filename()?.to_owned(), object.size)));
    (objects.len() < MOST_LISTED).then(|| named.collect())
}

struct Reader {
    bucket: Bucket,
    cache: Option<Cache>,
}

impl Reader {
    fn download(&self, parts: &mut [Part]) -> Result<()> {
        let download = async |Part { pack, offset, bytes }: &mut Part| {
            let (range, mut rest) = (*offset..*offset + bytes.len() as u64, &mut **bytes);
            self.bucket
                .stream(&pack.name.file_name(), pack.len, range, |piece| {
                    Ok(std::io::Write::write_all(&mut rest, piece)?)
                })
                .await
        };
        parts.chunks_mut(PARTS_AT_ONCE).try_for_each(|parts| {
            let requests = parts.len() as u64;
            self.bucket.context.meter().add(Counter::QueuedRequests, requests);
            let outcome = self.bucket.wait(try_join_all(parts.iter_mut().map(&download)));
            self.bucket.context.meter().subtract(Counter::QueuedRequests, requests);
            outcome.map(drop)
        })
    }
}

impl RemotePacks for Reader {
    fn read(&self, parts: &mut [Part], afresh: bool) -> Result<()> {
        match &self.cache {
            Some(cache) => cache.read(parts, afresh, |parts| self.download(parts)),
            None => self.download(parts),
        }
    }
}
