//! Removing snapshots from a bucket at once, and their packs after a period of grace, since no reader can be seen there.
//! docs/internals/format.md says why this is safe beside those who write.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use object_store::ObjectMeta;
use object_store::path::Path as Key;

use super::bucket::{Bucket, Use};
use super::claim::{self, Claim, Token};
use super::failures::is_turned_down;
use super::lock::Lock;
use super::notice::Notice;
use super::{Access, Address, STREAMS, inventory};
use crate::context::Context;
use crate::error::Damage;
use crate::store::removal::REMOVED_MANIFEST;
use crate::store::{INDEX_FILE, MANIFEST_FILE, PackName, SHARED_PACKS};

/// Longer than a restore takes, and than a server accepts a signed request that was lost on its way.
const DEFAULT_GRACE: Duration = Duration::from_secs(3600);
/// Between two renewals of the lock.
const REMOVED_AT_ONCE: usize = 200;

/// Which snapshot at a URL is meant, since another may have taken its place.
#[derive(Clone, Copy)]
pub enum Which<'a> {
    WithId(&'a str),
    Any,
    /// Even if it is being read.
    Damaged,
    /// Only what lies there without a manifest.
    Unfinished,
}

pub struct Removal {
    root: Bucket,
    pub grace: Duration,
    /// One at a time, so that two prunes cannot wait for each other.
    lock: Option<(Key, Lock)>,
    /// The places whose packs may have become unused: a snapshot's own prefix, or that of shared packs.
    to_sweep: BTreeSet<Key>,
}

type Objects = HashMap<String, ObjectMeta>;

pub(super) fn grace(context: &Context) -> Result<Duration> {
    let parse = |text: &str| humantime::parse_duration(text).map_err(|_| "give a time such as 0s, 30m or 2h");
    Ok(context.settings().value("prune_grace", parse)?.unwrap_or(DEFAULT_GRACE))
}

fn objects_in(place: &Bucket) -> Result<Objects> {
    Ok(place.wait(inventory::folders(place))?.remove(&place.address.prefix).unwrap_or_default())
}

fn holds_shared_packs(place: &Bucket) -> bool {
    place.address.prefix.filename() == Some(SHARED_PACKS)
}

impl Removal {
    /// For a bucket that has just been listed.
    pub fn connect(context: &Context, address: Address, access: &Access) -> Result<Self> {
        let root = Bucket::connect(context, address, access, Use::Removal)?;
        root.note_answer();
        Ok(Self { root, grace: grace(context)?, lock: None, to_sweep: BTreeSet::new() })
    }

    /// The lock for a place, which is also that for those beside it.
    fn hold(&mut self, place: &Bucket) -> Result<&mut Lock> {
        let prefix = place.above();
        let held = self.lock.take().filter(|(held, _)| *held == prefix.address.prefix);
        let lock = held.map_or_else(|| Lock::take(&prefix), |(_, lock)| Ok(lock))?;
        let (_, lock) = self.lock.insert((prefix.address.prefix, lock));
        place.wait(lock.keep()).map(|()| lock)
    }

    fn locked(&mut self, url: &Path) -> Result<Bucket> {
        let bucket = self.root.at(Address::require(url)?.prefix);
        self.hold(&bucket).map(|_| bucket)
    }

    fn server_time(&mut self, place: &Bucket) -> Result<SystemTime> {
        place.wait(self.hold(place)?.server_time())
    }

    /// False if another snapshot has taken its place.
    pub fn remove(&mut self, url: &Path, which: Which) -> Result<bool> {
        let bucket = self.locked(url)?;
        let objects = objects_in(&bucket)?;
        if objects.contains_key(REMOVED_MANIFEST) && !objects.contains_key(MANIFEST_FILE) {
            return self.remove_remains(url).map(|()| true);
        }
        match (which, objects.contains_key(MANIFEST_FILE)) {
            (Which::Unfinished, true) => return Ok(false),
            (Which::Unfinished, false) if objects.contains_key(INDEX_FILE) => {}
            (_, false) => return Ok(true),
            (Which::WithId(id), true) => {
                if bucket.wait(inventory::manifest(&bucket))?.is_some_and(|manifest| manifest.id() != id) {
                    return Ok(false);
                }
            }
            (Which::Any | Which::Damaged, true) => {}
        }
        self.mark(&bucket)?;
        self.retire(&bucket, &objects, self.grace.is_zero() || !objects.contains_key(REMOVED_MANIFEST)).map(|()| true)
    }

    /// It keeps writers away from that URL.
    fn mark(&mut self, bucket: &Bucket) -> Result<()> {
        self.hold(bucket)?;
        bucket.wait(bucket.put(REMOVED_MANIFEST, "\n".into()))
    }

    /// The mark goes last, so that the next prune finishes what this one leaves. It stays for the grace after a
    /// request that got no answer, which could otherwise delete a new snapshot's manifest.
    fn retire(&mut self, bucket: &Bucket, objects: &Objects, may_unmark: bool) -> Result<()> {
        let mut is_settled = self.delete(bucket, &[MANIFEST_FILE.into()])?;
        if objects.contains_key(INDEX_FILE) || objects.contains_key(MANIFEST_FILE) {
            let own: Vec<_> = objects.keys().filter(|name| PackName::is_file_name(name)).cloned().collect();
            let mut shared = match bucket.wait(inventory::packs(bucket)) {
                // No restore can be reading by such an index.
                Err(error) if error.is::<Damage>() => Vec::new(),
                named => named?.unwrap_or_default().into_keys().collect(),
            };
            shared.retain(|name| !objects.contains_key(name));
            for (place, packs) in [(bucket.clone(), own), (bucket.packs(true), shared)] {
                if !packs.is_empty() {
                    bucket.wait(Notice::Retired.post(&place, &packs))?;
                    self.to_sweep.insert(place.address.prefix);
                }
            }
        }
        is_settled &= self.delete(bucket, &[INDEX_FILE.into()])?;
        if !is_settled {
            self.mark(bucket)?;
        } else if may_unmark {
            self.delete(bucket, &[REMOVED_MANIFEST.into()])?;
        }
        Ok(())
    }

    /// Each attempt is made under the lock. False if one has failed in a way that may yet take effect.
    fn delete(&mut self, place: &Bucket, names: &[String]) -> Result<bool> {
        let (lock, mut is_settled) = (self.hold(place)?, true);
        for names in names.chunks(REMOVED_AT_ONCE) {
            let attempt = async || {
                if let Err(lost) = lock.keep().await {
                    return Ok(Err(lost));
                }
                let outcome = place.try_remove(names).await;
                outcome.inspect_err(|error| is_settled &= is_turned_down(&error.to_string())).map(Ok)
            };
            place.wait(place.persist(attempt)).map_err(|error| place.explain("", error))??;
        }
        Ok(is_settled)
    }

    /// For one of an inventory's `remains`.
    pub fn remove_remains(&mut self, url: &Path) -> Result<()> {
        let bucket = self.locked(url)?;
        if holds_shared_packs(&bucket) {
            self.to_sweep.insert(bucket.address.prefix);
            return Ok(());
        }
        let objects = objects_in(&bucket)?;
        inventory::dead_claims(&objects).try_for_each(|token| bucket.wait(claim::remove_remains(&bucket, token)))?;
        if objects.keys().any(|name| Notice::of(name).is_some()) {
            self.to_sweep.insert(bucket.address.prefix.clone());
        }
        let (now, has_manifest) = (self.server_time(&bucket)?, objects.contains_key(MANIFEST_FILE));
        match objects.get(REMOVED_MANIFEST).map(|mark| inventory::age(mark, now) >= self.grace) {
            // The mark may have come late, and be meant for an earlier snapshot. So only the rules remove this one.
            Some(true) if has_manifest => self.delete(&bucket, &[REMOVED_MANIFEST.into()]).map(drop),
            Some(may_unmark) if !has_manifest => self.retire(&bucket, &objects, may_unmark),
            // Other programs have an index.bin too.
            None if inventory::is_abandoned(&objects, now) && bucket.wait(inventory::packs(&bucket))?.is_some() => {
                self.remove(url, Which::Unfinished).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Deletes the packs that nothing has used for the grace, and returns their bytes.
    pub fn sweep(mut self) -> Result<u64> {
        let mut bytes = 0;
        while let Some(place) = self.to_sweep.pop_first().map(|prefix| self.root.at(prefix)) {
            let kind = if holds_shared_packs(&place) { "shared pack" } else { "pack" };
            bytes += self
                .sweep_place(&place)
                .with_context(|| format!("no {kind} under {} was removed, or only some", place.address))?;
        }
        Ok(bytes)
    }

    fn sweep_place(&mut self, place: &Bucket) -> Result<u64> {
        // First, so that whoever has written one of these has a claim or an index in the later listings.
        let (now, objects) = (self.server_time(place)?, objects_in(place)?);
        let packs = objects.iter().filter(|(name, _)| PackName::is_file_name(name));
        let mut unused: HashMap<_, _> = packs.map(|(name, object)| (name.clone(), object.size)).collect();
        let notices = objects.keys().filter(|name| Notice::of(name).is_some()).cloned();
        let (mut spent, young): (Vec<_>, Vec<_>) =
            notices.partition(|name| inventory::age(&objects[name], now) >= self.grace);
        // Those of an earlier attempt to delete wait too, so that such notices do not pile up.
        for names in young.chunks(STREAMS) {
            self.hold(place)?;
            let listed = place.wait(try_join_all(names.iter().map(|name| Notice::read(place, name))))?;
            listed.iter().flatten().for_each(|pack| _ = unused.remove(pack));
        }
        self.spare_used(place, &mut unused)?;
        if !unused.is_empty() {
            let notice = place.wait(Notice::Deleting.post(place, &Vec::from_iter(unused.keys().cloned())))?;
            // Again: a writer that has missed the notice has its index by now.
            self.spare_used(place, &mut unused)?;
            let is_settled = self.delete(place, &Vec::from_iter(unused.keys().cloned()))?;
            spent.extend(is_settled.then_some(notice));
        }
        self.delete(place, &spent).map(|_| unused.values().sum())
    }

    /// Takes out those that an index names or a checkpoint claims.
    fn spare_used(&mut self, place: &Bucket, unused: &mut HashMap<String, u64>) -> Result<()> {
        if unused.is_empty() {
            return Ok(());
        }
        let (is_shared, above) = (holds_shared_packs(place), place.above());
        let folders = place.wait(inventory::folders(if is_shared { &above } else { place }))?;
        let may_use = |(folder, _): &(&Key, _)| match is_shared {
            true => folder.parent().as_ref() == Some(&above.address.prefix),
            false => **folder == place.address.prefix,
        };
        for folders in folders.iter().filter(may_use).collect::<Vec<_>>().chunks(STREAMS) {
            self.hold(place)?;
            let uses = folders.iter().map(|(folder, objects)| Uses::of(place.at((*folder).clone()), objects));
            for Uses { tokens, packs } in place.wait(try_join_all(uses))? {
                packs.iter().for_each(|name| _ = unused.remove(name));
                tokens.iter().for_each(|token| unused.retain(|name, _| !token.begins(name)));
            }
        }
        Ok(())
    }
}

/// The packs that one snapshot needs, whole or in the making.
struct Uses {
    tokens: Vec<Token>,
    packs: Vec<String>,
}

impl Uses {
    async fn of(bucket: Bucket, objects: &Objects) -> Result<Self> {
        let mut uses =
            Self { tokens: objects.keys().filter_map(|name| Token::of_claim(name)).collect(), packs: Vec::new() };
        for token in &uses.tokens {
            uses.packs.extend(Claim::read(&bucket, *token).await?.into_iter().flat_map(|claim| claim.inherited));
        }
        // After the claims, since one that has just gone has left an index.
        if objects.contains_key(INDEX_FILE) || !uses.tokens.is_empty() {
            uses.packs.extend(inventory::packs(&bucket).await?.into_iter().flat_map(HashMap::into_keys));
        }
        Ok(uses)
    }
}
