//! Uploading a snapshot: the index as a claim on the prefix, then the packs, and the manifest last.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{Error, ObjectStoreExt};
use parking_lot::Mutex;

use super::bucket::{Bucket, Use};
use super::{Access, Address, STREAMS, TransferReport};
use crate::context::meter::Counter;
use crate::context::watchdog::Wait;
use crate::error::{Damage, ErrorKind};
use crate::store::{INDEX_FILE, MANIFEST_FILE, PackCheck, Snapshot};
use crate::sys::MIB;
use crate::sys::threads::try_each_in_parallel;

/// S3 wants parts of at least 5 MiB but for the last, and at most 10,000. A pack has at most 32 of these.
const PART: u64 = 8 * MIB as u64;
/// Ten pages of a listing.
const MAX_NEIGHBOURS: usize = 10_000;

pub fn push(snapshot: &Snapshot, target: Address, parent: Option<Address>, access: &Access) -> Result<TransferReport> {
    let (bucket, [index, manifest]) =
        (Bucket::connect(&snapshot.context, target, access, Use::Upload)?, snapshot.descriptions()?.map(Bytes::from));
    let (target, stored_bytes) = (&bucket.address, snapshot.sizes().stored_bytes);
    let present = bucket.wait(bucket.list()).map_err(|error| bucket.explain("", error))?;
    // A server that ignores the condition on a write is still stopped by the listing.
    let is_ours =
        |name, bytes: &Bytes| Ok::<_, Error>(!present.contains_key(name) || bucket.wait(bucket.holds(name, bytes))?);
    let taken = || {
        ErrorKind::Exists.error(format!(
            "{target} already holds another snapshot, or part of one; choose another URL or remove its objects"
        ))
    };
    for (name, bytes) in [(MANIFEST_FILE, &manifest), (INDEX_FILE, &index)] {
        ensure!(is_ours(name, bytes).map_err(|error| bucket.explain(name, error))?, taken());
    }
    let relatives = find_relatives(&bucket, parent)?;
    ensure!(present.contains_key(INDEX_FILE) || bucket.wait(bucket.create(INDEX_FILE, index))?, taken());

    bucket.context.begin_phase("push", stored_bytes);
    let (moved, packs) =
        (Mutex::new(TransferReport::default()), snapshot.pack_checks().zip(snapshot.pack_files()).collect::<Vec<_>>());
    try_each_in_parallel(packs.into_iter(), STREAMS, |(check, file)| {
        bucket.context.check()?;
        let (name, len) = (check.name(), check.pack.len);
        // A copy can fail inside a reply that says 200, so its result is looked at.
        let copy_and_look = async |source: &Key| {
            bucket.store.copy(source, &bucket.key(&name)).await?;
            bucket.store.head(&bucket.key(&name)).await
        };
        let copy = |source: &Key| {
            bucket.wait(bucket.persist(async || copy_and_look(source).await)).is_ok_and(|copy| copy.size == len)
        };
        if present.get(&name) == Some(&len) {
            moved.lock().resumed_bytes += len;
        } else if relatives.get(&(name.clone(), len)).is_some_and(copy) {
            moved.lock().reused_bytes += len;
        } else {
            upload(&bucket, &check, file)?;
            moved.lock().transferred_bytes += len;
            return Ok(());
        }
        bucket.context.meter().add(Counter::Loaded, len);
        Ok(())
    })?;
    ensure!(present.contains_key(MANIFEST_FILE) || bucket.wait(bucket.create(MANIFEST_FILE, manifest))?, taken());
    Ok(moved.into_inner())
}

/// Packs that the server can copy, by name and length: the parent's, or else those of the
/// snapshots beside the target. Names are random, so only a relative has the same.
fn find_relatives(bucket: &Bucket, parent: Option<Address>) -> Result<HashMap<(String, u64), Key>> {
    let objects = match parent {
        Some(parent) => {
            ensure!(
                parent.root() == bucket.address.root(),
                "the parent {parent} is in another bucket; push it to this one first"
            );
            let objects =
                bucket.wait(bucket.search(&parent.prefix, usize::MAX)).map_err(|error| bucket.explain("", error))?;
            let manifest = parent.prefix.clone().join(MANIFEST_FILE);
            ensure!(
                objects.iter().any(|object| object.location == manifest),
                ErrorKind::NotFound.error(format!("the parent {parent} is not a snapshot; check the URL"))
            );
            objects
        }
        None => {
            let mut parts: Vec<_> = bucket.address.prefix.parts().collect();
            parts.pop();
            bucket.wait(bucket.search(&Key::from_iter(parts), MAX_NEIGHBOURS)).unwrap_or_default()
        }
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
