//! Downloading a snapshot. Only verified bytes are written, and the manifest comes last.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;

use super::bucket::{Bucket, Use};
use super::reader::{self, Opened};
use super::{Access, Address, STREAMS, TransferReport};
use crate::context::Context;
use crate::context::meter::Counter;
use crate::error::ErrorKind;
use crate::store::{Download, MANIFEST_FILE, Manifest, Parent, Snapshot};
use crate::sys::ranges;
use crate::sys::threads::try_each_in_parallel;

const MAX_NEIGHBOURS: usize = 1000;

pub fn pull(
    context: &Context,
    source: Address,
    target: &Path,
    parent: Option<&Path>,
    access: &Access,
) -> Result<TransferReport> {
    let relatives = match parent {
        Some(parent) => vec![Snapshot::open(context, parent).context(Parent::UNUSABLE)?.path],
        None => neighbours(target),
    };
    let bucket = Bucket::connect(context, source, access, Use::Download)?;
    let Opened { snapshot, packs, index, manifest } = reader::open(&bucket, None)?;
    let manifest = Manifest::relocate(manifest.into(), &bucket.url().join(MANIFEST_FILE), false)?;
    let is_at_hand = |name: &str| {
        relatives.iter().map(PathBuf::as_path).chain([target]).any(|directory| directory.join(name).exists())
    };
    let needed: u64 =
        snapshot.pack_checks().filter(|check| !is_at_hand(&check.name())).map(|check| check.pack.len).sum();
    let download = Download::begin(target, &snapshot)?;
    let has_room = download.free_bytes().is_none_or(|free| free >= needed);
    ensure!(
        has_room,
        ErrorKind::NoSpace.error(format!(
            "No space left in {}: the snapshot needs {} MiB; free some space or choose another directory",
            target.display(),
            needed >> 20
        ))
    );

    context.begin_phase("pull", snapshot.sizes().stored_bytes);
    let moved = Mutex::new(TransferReport::default());
    try_each_in_parallel(snapshot.pack_checks().collect::<Vec<_>>().into_iter(), STREAMS, |check| {
        let (name, len) = (check.name(), check.pack.len);
        context.check()?;
        let mut pack = download.open(check, &relatives)?;
        let missing = pack.missing();
        context.meter().add(Counter::Loaded, missing.start);
        let receive =
            |bytes: &[u8]| pack.receive(bytes).map(|()| context.meter().add(Counter::Loaded, bytes.len() as u64));
        packs.wait(packs.stream(&name, len, missing.clone(), receive))?;
        let is_linked = pack.is_linked;
        pack.finish()?;
        let TransferReport { transferred_bytes, reused_bytes, resumed_bytes } = &mut *moved.lock();
        *transferred_bytes += ranges::len(&missing);
        *if is_linked { reused_bytes } else { resumed_bytes } += missing.start;
        Ok(())
    })?;
    download.publish(&index, &manifest).map(|()| moved.into_inner())
}

/// The snapshots beside the target. Names of packs are random, so only a relative has the same.
fn neighbours(target: &Path) -> Vec<PathBuf> {
    let entries = target.parent().and_then(|parent| std::fs::read_dir(parent).ok()).into_iter().flatten().flatten();
    entries.take(MAX_NEIGHBOURS).map(|entry| entry.path()).filter(|path| path.join(MANIFEST_FILE).exists()).collect()
}
