//! Digests of files, which a host reads once and then knows by their inodes and times.
//!
//! They lie in one file of a fixed size in the state directory, so nothing has to be removed. A page of it that is
//! full loses an entry, which costs only another reading.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use nix::sys::stat::{major, minor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::context::Context;
use crate::sys::files::{data_ranges, identity, is_served, open_place, open_state_file, path_of, random, read_up_to};
use crate::sys::threads::try_each_in_parallel;
use crate::sys::{MIB, PAGE, boot_id, cores, short_hash};

const PAGES: u64 = 2048;
const BLOCK: u64 = MIB as u64;
const SAMPLES: u64 = 256;
/// For files side by side. A large one gets all cores for itself.
pub const THREADS: usize = 4;

/// How much of a file a digest covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    #[default]
    Whole,
    /// Some pages, and the time of its last change.
    Sampled,
}

impl Extent {
    pub fn is_whole(&self) -> bool {
        *self == Self::Whole
    }

    /// For files of these lengths, of which the smallest are read whole for as long as `budget` lasts.
    pub fn by_length(lengths: impl Iterator<Item = u64>, mut budget: u64) -> impl Fn(u64) -> Self {
        let mut lengths = Vec::from_iter(lengths);
        lengths.sort();
        let too_long = lengths.into_iter().find(|len| budget.checked_sub(*len).map(|left| budget = left).is_none());
        move |len| if too_long.is_some_and(|limit| len >= limit) { Self::Sampled } else { Self::Whole }
    }
}

/// Stays the same for as long as the file does. It leaves out the device, which differs between two mounts of one
/// volume. None if the file's times could stay the same through a change.
pub fn stamp(path: &Path, metadata: &Metadata) -> Option<String> {
    let (seconds, nanoseconds) = (metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
    let changed = SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds))?;
    let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 10 });
    // The builder of an image such as SquashFS chooses all of these, and whole seconds betray it.
    let is_served = || seconds >= 1 << 30 && open_place(path).is_ok_and(|file| is_served(&file));
    let medium =
        if nanoseconds == 0 { medium_of(metadata).or_else(|| is_served().then(String::new))? } else { String::new() };
    let text = format!("{} {} {:?} {changed:?} {medium}", metadata.ino(), metadata.len(), metadata.modified().ok()?);
    (!changed.elapsed().is_ok_and(|age| age < tick)).then(|| short_hash(text))
}

/// Names what is in a file's block device, for as long as that stays attached.
fn medium_of(metadata: &Metadata) -> Option<String> {
    let device = format!("/sys/dev/block/{}:{}", major(metadata.dev()), minor(metadata.dev()));
    let number =
        ["diskseq", "../diskseq"].iter().find_map(|name| std::fs::read_to_string(format!("{device}/{name}")).ok())?;
    Some(format!("{} {device} {number}", boot_id()?))
}

/// It does not wait, whatever has come to lie there.
pub fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY).open(path)
}

/// `seen` is what was at that path, which a sandbox may have turned into a link to the host's files since.
pub fn open_again(path: &Path, seen: &Metadata) -> Result<File> {
    let place = open_place(path)?;
    ensure!(identity(&place.metadata()?) == identity(seen), "it has just been replaced");
    Ok(open(&path_of(&place))?)
}

pub struct Digests {
    pub context: Context,
    table: Option<File>,
}

/// The first `len` bytes of a file.
pub struct Part {
    /// As it was when it was looked at, or None if that is not to be trusted.
    pub stamp: Option<String>,
    pub len: u64,
    pub extent: Extent,
}

impl Part {
    fn key(&self) -> Option<String> {
        Some(format!("{} {} {:?}", self.stamp.as_ref()?, self.len, self.extent))
    }
}

impl Digests {
    /// Without its file, each digest is computed anew.
    pub fn open(context: &Context) -> Self {
        let table = context.settings().state_directory().and_then(|state| open_state_file(&state, "digests"));
        Self { context: context.clone(), table: table.ok() }
    }

    /// With the page for a key, its position, and the key as it is kept.
    fn page_for(&self, key: &str) -> Option<([u8; PAGE], u64, [u8; 16])> {
        let (key, mut page) = (XxHash3_128::oneshot(key.as_bytes()), [0; PAGE]);
        let position = key as u64 % PAGES * PAGE as u64;
        read_up_to(self.table.as_ref()?, &mut page, position).ok().map(|_| (page, position, key.to_le_bytes()))
    }

    pub fn recall(&self, key: &str) -> Option<String> {
        let (page, _, key) = self.page_for(key)?;
        let digest = page.as_chunks::<32>().0.iter().find_map(|entry| entry.strip_prefix(&key)?.first_chunk())?;
        Some(format!("{:032x}", u128::from_le_bytes(*digest)))
    }

    pub fn remember(&self, key: &str, digest: &str) -> Option<()> {
        let ((page, position, key), digest) = (self.page_for(key)?, u128::from_str_radix(digest, 16).ok()?);
        let entries = page.as_chunks::<32>().0;
        let free = entries.iter().position(|entry| *entry == [0; 32] || entry.starts_with(&key));
        let slot = free.or_else(|| Some(usize::from(random::<1>().ok()?[0]) % entries.len()))? as u64;
        self.table.as_ref()?.write_all_at([key, digest.to_le_bytes()].as_flattened(), position + 32 * slot).ok()
    }

    pub fn known(&self, part: &Part) -> Option<String> {
        self.recall(&part.key()?)
    }

    pub fn of_path(&self, path: &Path, seen: &Metadata, part: &Part) -> Result<String> {
        self.known(part).map_or_else(|| self.compute(&open_again(path, seen)?, part), Ok)
    }

    pub fn compute(&self, file: &File, part: &Part) -> Result<String> {
        let before = file.metadata()?;
        ensure!(before.is_file(), "it is not a regular file");
        let (step, len) = match part.extent {
            Extent::Whole => (BLOCK, BLOCK),
            Extent::Sampled => (part.len.div_ceil(SAMPLES).next_multiple_of(PAGE as u64).max(1), PAGE as u64),
        };
        let data = match part.len > BLOCK && part.extent.is_whole() && !is_served(file) {
            true => data_ranges(file).ok(),
            false => None,
        };
        let blocks = data.unwrap_or_else(|| Vec::from_iter(Some(0..part.len))).into_iter();
        let mut blocks =
            Vec::from_iter(blocks.flat_map(|data| data.start / step..data.end.min(part.len).div_ceil(step)));
        blocks.dedup();
        // A sum, so that threads may take blocks in any order. Zeros add nothing, so a hole is the same as they are.
        let sum = Mutex::new(0u128);
        try_each_in_parallel(blocks.chunks(16), cores(), |blocks| {
            let mut buffer = vec![0; len.min(part.len) as usize];
            blocks.iter().map(|block| block * step).try_for_each(|position| {
                let bytes = &mut buffer[..len.min(part.len.saturating_sub(position)) as usize];
                file.read_exact_at(bytes, position)?;
                if bytes.chunks(PAGE).any(|page| page != &[0; PAGE][..page.len()]) {
                    let (hash, mut sum) = (XxHash3_128::oneshot_with_seed(position, bytes), sum.lock());
                    *sum = sum.wrapping_add(hash);
                }
                self.context.note_progress();
                self.context.check()
            })
        })?;
        let time = (!part.extent.is_whole()).then(|| (before.mtime(), before.mtime_nsec()));
        let digest = short_hash(format!("{} {time:?} {}", part.len, sum.into_inner()));
        let is_unchanged = part.stamp.is_some() && stamp(&path_of(file), &file.metadata()?) == part.stamp;
        part.key().filter(|_| is_unchanged).and_then(|key| self.remember(&key, &digest));
        Ok(digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_zeros_and_every_byte_and_its_place_counts() {
        let digests = Digests { context: Context::default(), table: None };
        let digest = |is_sparse: bool, marks: &[u64]| {
            let (file, len) = (tempfile::tempfile().unwrap(), 40 * BLOCK + 5);
            if is_sparse { file.set_len(len) } else { file.write_all_at(&vec![0; len as usize], 0) }.unwrap();
            marks.iter().for_each(|position| file.write_all_at(b"x", *position).unwrap());
            digests.compute(&file, &Part { stamp: None, len, extent: Extent::Whole }).unwrap()
        };
        let (marks, end) = ([7, 17 * BLOCK + 7], 40 * BLOCK + 4);
        assert_eq!(digest(true, &marks), digest(false, &marks));
        for other in [&[7][..], &[7, 18 * BLOCK + 7], &[7, 17 * BLOCK + 7, end]] {
            assert_ne!(digest(true, other), digest(true, &marks));
        }
        assert_eq!(digest(true, &[7, end + 1]), digest(true, &[7]));
    }

    #[test]
    fn the_smallest_files_are_read_whole() {
        let extent = Extent::by_length([9, 1, 4, 4].into_iter(), 9);
        assert_eq!([1, 4, 9].map(|len| extent(len).is_whole()), [true, true, false]);
    }
}
