//! Uploading a snapshot: the index as a claim on the prefix, then the packs, and the manifest last.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{Error, ObjectStoreExt};
use parking_lot::Mutex;

use super::bucket::Bucket;
use super::target::Target;
use super::{Access, Address, STREAMS, TransferReport, inventory};
use crate::context::meter::Counter;
use crate::context::watchdog::Wait;
use crate::error::{Damage, ErrorKind};
use crate::store::{INDEX_FILE, MANIFEST_FILE, Manifest, PackCheck, Snapshot};
use crate::sys::MIB;
use crate::sys::threads::try_each_in_parallel;

/// S3 wants parts of at least 5 MiB but for the last, and at most 10,000. A pack has at most 32 of these.
const PART: u64 = 8 * MIB as u64;
/// Ten pages of a listing.
const MAX_NEIGHBOURS: usize = 10_000;

pub fn push(
    snapshot: &Snapshot,
    address: Address,
    parent: Option<Address>,
    shares_packs: bool,
    access: &Access,
) -> Result<TransferReport> {
    let (target, [index, manifest]) =
        (Target::open(&snapshot.context, address, shares_packs, access)?, snapshot.descriptions()?);
    let manifest = Manifest::relocate(manifest, &snapshot.path.join(MANIFEST_FILE), shares_packs)?;
    let (Target { bucket, packs, present, .. }, [index, manifest]) = (&target, [index, manifest].map(Bytes::from));
    // A server that ignores the condition on a write is still stopped by the listing.
    for (name, bytes) in [(MANIFEST_FILE, &manifest), (INDEX_FILE, &index)] {
        let holds = || bucket.wait(bucket.holds(name, bytes)).map_err(|error| bucket.explain(name, error));
        ensure!(!present.contains_key(name) || holds()?, target.taken());
    }
    let (relatives, is_resumed) = (find_relatives(&target, parent)?, present.contains_key(INDEX_FILE));
    (!is_resumed).then(|| target.create(INDEX_FILE, index)).transpose()?;
    let listed: Vec<_> = snapshot.pack_checks().map(|check| check.pack).collect();
    let in_place = target.await_deletions(&listed)?;

    bucket.context.begin_phase("push", snapshot.sizes().stored_bytes);
    let (moved, all) =
        (Mutex::new(TransferReport::default()), snapshot.pack_checks().zip(snapshot.pack_files()).collect::<Vec<_>>());
    try_each_in_parallel(all.into_iter(), STREAMS, |(check, file)| {
        bucket.context.check()?;
        let (name, len) = (check.name(), check.pack.len);
        let is_there = in_place.get(&name) == Some(&len);
        let copy =
            || relatives.get(&(name.clone(), len)).is_some_and(|source| target.copy_pack(source, &name, len).is_ok());
        let is_kept = (is_there || copy()) && is_intact(packs, check.clone())?;
        if is_kept && is_there && is_resumed {
            moved.lock().resumed_bytes += len;
        } else if is_kept {
            moved.lock().reused_bytes += len;
        } else {
            upload(packs, &check, file)?;
            moved.lock().transferred_bytes += len;
            return Ok(());
        }
        bucket.context.meter().add(Counter::Loaded, len);
        Ok(())
    })?;
    target.publish(manifest, &listed).map_err(|error| match error.downcast::<Damage>() {
        Ok(Damage { file, .. }) => anyhow!("{} was removed or changed during the push; push again", file.display()),
        Err(error) => error,
    })?;
    Ok(moved.into_inner())
}

/// Reads back one that this push has not sent, since the copy here may be removed on the strength of it.
fn is_intact(bucket: &Bucket, mut check: PackCheck) -> Result<bool> {
    let (name, len) = (check.name(), check.pack.len);
    match bucket.wait(bucket.stream(&name, len, 0..len, |bytes| check.feed(bytes, |_, _| Ok(())))) {
        Err(error) if error.is::<Damage>() => {
            tracing::warn!("{}/{name} is damaged, and is uploaded again", bucket.address);
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// Packs that the server can copy, by name and length: the parent's, or else those of the
/// snapshots beside the target. Names are random, so only a relative has the same.
fn find_relatives(target: &Target, parent: Option<Address>) -> Result<HashMap<(String, u64), Key>> {
    let bucket = &target.bucket;
    let objects = match parent {
        Some(parent) => {
            target.require_same_bucket(&parent)?;
            let theirs = bucket.at(parent.prefix.clone());
            let missing = || ErrorKind::NotFound.error(format!("the parent {parent} is not a snapshot; check the URL"));
            let manifest = bucket.wait(inventory::manifest(&theirs))?.ok_or_else(missing)?;
            bucket.wait(theirs.packs(manifest.shared_packs).everything())?
        }
        None => bucket.wait(bucket.search(&bucket.above().address.prefix, MAX_NEIGHBOURS)).unwrap_or_default(),
    };
    Ok(objects
        .into_iter()
        .filter_map(|object| Some(((object.location.filename()?.to_owned(), object.size), object.location)))
        .collect())
}

/// The object comes to exist only when all its bytes have been verified and received.
fn upload(bucket: &Bucket, check: &PackCheck, file: &File) -> Result<()> {
    let (name, len) = (check.name(), check.pack.len);
    let (key, mut counted) = (bucket.key(&name), 0);
    let mut read = |check: &mut PackCheck, start: u64| -> Result<Bytes> {
        bucket.context.check()?;
        let (mut bytes, _wait) =
            (vec![0; PART.min(len - start) as usize], Wait::for_storage(&bucket.context, &check.path));
        file.read_exact_at(&mut bytes, start).with_context(|| format!("cannot read {}", check.path.display()))?;
        check.feed::<Damage>(&bytes, |_, _| Ok(()))?;
        let end = counted.max(start + bytes.len() as u64);
        bucket.context.meter().add(Counter::Loaded, end - std::mem::replace(&mut counted, end));
        Ok(bytes.into())
    };
    let attempt = async || {
        let mut check = check.clone();
        if len <= PART {
            return match read(&mut check, 0) {
                Ok(bytes) => bucket.store.put(&key, bytes.into()).await.map(|_| Ok(())),
                Err(error) => Ok(Err(error)),
            };
        }
        let mut upload = bucket.store.put_multipart(&key).await?;
        let send = async {
            for start in (0..len).step_by(PART as usize) {
                match read(&mut check, start) {
                    Ok(bytes) => upload.put_part(bytes.into()).await.map(|()| bucket.note_answer())?,
                    Err(error) => return Ok(Err(error)),
                }
            }
            upload.complete().await.map(|_| Ok(()))
        };
        match send.await {
            Ok(Ok(())) => Ok(Ok(())),
            // The upload is gone, as when its completion has gone through and the reply was lost.
            Err(Error::NotFound { source, .. }) => Err(Error::Generic {
                store: "upload",
                source: source.to_string().replace("status code", "status").into(),
            }),
            failure if bucket.is_alive() => (upload.abort().await, failure).1,
            failure => failure,
        }
    };
    bucket.wait(bucket.persist(attempt)).map_err(|error| bucket.explain(&name, error))?
}
