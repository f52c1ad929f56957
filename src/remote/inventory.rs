//! Finding the snapshots under a prefix, and the objects that each of them uses.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::StreamExt;
use object_store::ObjectMeta;
use object_store::path::Path as Key;

use super::bucket::{Bucket, Use};
use super::claim::{self, Token};
use super::notice::Notice;
use super::{Access, Address, STREAMS, removal};
use crate::context::Context;
use crate::error::Damage;
use crate::store::format::index::{Index, MAGIC};
use crate::store::format::manifest::{MAX_INDEX, MAX_LEN};
use crate::store::removal::{REMOVED_MANIFEST, is_snapshot_file};
use crate::store::{INDEX_FILE, MANIFEST_FILE, Manifest, PackName, SHARED_PACKS};

pub struct Inventory {
    pub snapshots: Vec<Result<Found>>,
    /// The URLs where a removal, a push or a checkpoint has died, and those that hold shared or retired packs.
    pub remains: Vec<PathBuf>,
}

pub struct Found {
    pub url: PathBuf,
    pub manifest: Manifest,
    /// Each one's key and length.
    pub objects: Vec<(String, u64)>,
    /// Whether those with which it shares packs lie outside of what was listed.
    pub has_unlisted_relatives: bool,
    /// Whether a request to delete its manifest may be on its way.
    pub is_marked: bool,
}

/// The objects directly under each prefix, by name.
pub(super) type Folders = BTreeMap<Key, HashMap<String, ObjectMeta>>;

pub(super) async fn folders(bucket: &Bucket) -> Result<Folders> {
    let mut folders = Folders::new();
    for object in bucket.everything().await? {
        let (folder, name) = (object.location.parent().unwrap_or_default(), object.location.filename());
        folders.entry(folder).or_default().insert(name.unwrap_or_default().into(), object.clone());
    }
    Ok(folders)
}

pub(super) fn age(object: &ObjectMeta, now: SystemTime) -> Duration {
    now.duration_since(object.last_modified.into()).unwrap_or_default()
}

/// Whether a push may have been given up there.
pub(super) fn is_abandoned(objects: &HashMap<String, ObjectMeta>, now: SystemTime) -> bool {
    objects.contains_key(INDEX_FILE)
        && !objects.contains_key(MANIFEST_FILE)
        && objects.values().all(|object| age(object, now) > claim::LIFETIME)
}

pub(super) fn dead_claims(objects: &HashMap<String, ObjectMeta>) -> impl Iterator<Item = Token> {
    let is_dead = |object: &ObjectMeta| age(object, SystemTime::now()) > claim::LIFETIME;
    objects.iter().filter(move |(_, object)| is_dead(object)).filter_map(|(name, _)| Token::of_claim(name))
}

pub(super) async fn manifest(bucket: &Bucket) -> Result<Option<Manifest>> {
    let bytes = bucket.find(MANIFEST_FILE, MAX_LEN).await?;
    bytes.map(|bytes| Manifest::decode(&bytes, &bucket.url().join(MANIFEST_FILE))).transpose()
}

/// The file names and lengths that the index there gives. None if there is none, or it is another program's.
pub(super) async fn packs(bucket: &Bucket) -> Result<Option<HashMap<String, u64>>> {
    let Some(bytes) = bucket.find(INDEX_FILE, MAX_INDEX).await?.filter(|bytes| bytes.starts_with(&MAGIC)) else {
        return Ok(None);
    };
    let path = bucket.url().join(INDEX_FILE);
    let index = Index::decode(&mut &bytes[..]).map_err(|bad| Damage::new(&path, bad.offset, bad.problem))?;
    Ok(Some(index.packs.iter().map(|pack| (pack.name.file_name(), pack.len)).collect()))
}

pub fn list(context: &Context, address: Address, access: &Access) -> Result<Inventory> {
    let root = Bucket::connect(context, address, access, Use::Download)?;
    let folders = root.wait(folders(&root))?;
    let describe = async |(prefix, own): (&Key, &HashMap<String, ObjectMeta>)| {
        context.check()?;
        let bucket = root.at(prefix.clone());
        // It may have been removed meanwhile.
        let Some(manifest) = manifest(&bucket).await? else { return Ok(None) };
        let is_marked = own.contains_key(REMOVED_MANIFEST);
        // The packs of an earlier snapshot at that URL may still be there.
        let needs_index = manifest.shared_packs || own.keys().any(|name| Notice::of(name).is_some());
        let own =
            own.iter().filter(|(name, _)| is_snapshot_file(name) && !(needs_index && PackName::is_file_name(name)));
        let mut objects: Vec<_> = own.map(|(_, object)| (object.location.to_string(), object.size)).collect();
        if needs_index {
            let (place, named) = (bucket.packs(manifest.shared_packs), packs(&bucket).await?.into_iter().flatten());
            objects.extend(named.map(|(name, len)| (place.key(&name).to_string(), len)));
        }
        let has_unlisted_relatives = manifest.shared_packs && *prefix == root.address.prefix;
        Ok(Some(Found { url: bucket.url(), manifest, objects, has_unlisted_relatives, is_marked }))
    };
    // Other programs have a manifest.json too.
    let whole = folders.iter().filter(|(_, own)| own.contains_key(MANIFEST_FILE) && own.contains_key(INDEX_FILE));
    let found: Vec<_> = root.wait(futures_util::stream::iter(whole).map(describe).buffered(STREAMS).collect());
    context.check()?;
    // Our clock only says where to look. The server's decides.
    let grace = removal::grace(context)?;
    let has_remains = |(prefix, own): &(&Key, &HashMap<String, _>)| {
        prefix.filename() == Some(SHARED_PACKS)
            || own.contains_key(REMOVED_MANIFEST)
            || own.iter().any(|(name, object)| Notice::of(name).is_some() && age(object, SystemTime::now()) >= grace)
            || is_abandoned(own, SystemTime::now())
            || dead_claims(own).next().is_some()
    };
    let remains = folders.iter().filter(has_remains).map(|(prefix, _)| root.at(prefix.clone()).url()).collect();
    Ok(Inventory { snapshots: found.into_iter().filter_map(Result::transpose).collect(), remains })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_push_is_abandoned_a_day_after_its_last_object_unless_it_has_finished() {
        let now = SystemTime::now();
        let judge = |ages: &[(&str, u64)]| {
            let object = |&(name, hours): &(&str, u64)| {
                let last_modified = (now - Duration::from_secs(3600 * hours)).into();
                (name.into(), ObjectMeta { location: name.into(), last_modified, size: 1, e_tag: None, version: None })
            };
            is_abandoned(&ages.iter().map(object).collect(), now)
        };
        assert!(judge(&[(INDEX_FILE, 30), ("a.pack", 25)]) && !judge(&[(INDEX_FILE, 30), ("a.pack", 23)]));
        assert!(!judge(&[(INDEX_FILE, 30), (MANIFEST_FILE, 30)]) && !judge(&[("a.pack", 30)]));
    }
}
