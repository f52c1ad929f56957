//! A local cache of remote packs, which the restores of one host share.
//!
//! Each pack is a sparse file, whose holes are what has not been downloaded. Every byte read from
//! it is verified as if it came from the network, so it needs no journal and no sync.

mod eviction;

use std::collections::HashMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, ensure};
use nix::unistd::{Whence, lseek};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::store::{Pack, Part};
use crate::sys::paths::absolute_text_path;
use crate::sys::{PAGE, locks};

const DEFAULT_SIZE: u64 = 50_000_000_000;
const SUFFIX: &str = ".cached";
/// After this, we do ourselves what another process has begun.
const SHARING_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(3);

#[derive(Clone, Serialize, Deserialize)]
pub struct CacheSettings {
    pub directory: PathBuf,
    size: u64,
}

impl CacheSettings {
    /// From the flags, or else the settings. None if there is to be no cache.
    pub fn choose(context: &Context, directory: Option<PathBuf>, size: Option<u64>) -> Result<Option<Self>> {
        let Some(directory) = directory.or_else(|| context.settings().path("cache_dir")) else { return Ok(None) };
        let size = size.map_or_else(|| context.settings().value("cache_size", parse_size), |size| Ok(Some(size)))?;
        Ok(Some(Self { directory: absolute_text_path(&directory)?, size: size.unwrap_or(DEFAULT_SIZE) }))
    }
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let (unit, base) =
        unit.strip_suffix("IB").map_or((unit.strip_suffix('B').unwrap_or(&unit), 1000f64), |unit| (unit, 1024.0));
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == unit);
    let size = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    size.filter(|size| *size >= 0.0).map(|size| size as u64).ok_or("use a size such as 200GB or 64GiB")
}

/// Holds a shared lock on each of its files, which keeps them from being evicted.
pub struct Cache {
    context: Context,
    directory: PathBuf,
    files: HashMap<String, File>,
}

fn file_name(pack: &Pack) -> String {
    format!("{:032x}-{}{SUFFIX}", pack.name.0, pack.len)
}

fn eventually(mut succeeds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !succeeds() && began.elapsed() < SHARING_TIMEOUT {
        std::thread::sleep(POLL);
    }
}

impl Cache {
    /// Makes room for all of a snapshot, from the packs that have gone unused for longest.
    pub fn reserve(context: &Context, settings: &CacheSettings, packs: &[Pack]) -> Result<Self> {
        let directory = &settings.directory;
        let unusable =
            || format!("cannot use the cache {}; choose a directory that you can write to", directory.display());
        crate::sys::files::raise_open_file_limit();
        DirBuilder::new().recursive(true).mode(0o700).create(directory).with_context(unusable)?;
        let turn = File::open(directory).with_context(unusable)?;
        eventually(|| !matches!(turn.try_lock(), Err(TryLockError::WouldBlock)));
        let _wait = Wait::for_storage(context, directory);
        eviction::make_room(settings, &turn, packs)?;
        let open = |pack: &Pack| -> Result<_> {
            let mut options = File::options();
            options
                .read(true)
                .write(true)
                .create(true)
                .mode(0o600)
                .custom_flags(nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK);
            let file = options.open(directory.join(file_name(pack)))?;
            ensure!(crate::store::is_private(&file.metadata()?), "{} belongs to somebody else", file_name(pack));
            let _ = file.try_lock_shared();
            file.set_len(pack.len).and_then(|()| file.set_modified(SystemTime::now()))?;
            Ok((file_name(pack), file))
        };
        packs.iter().map(open).collect::<Result<_>>().with_context(unusable).map(|files| Self {
            context: context.clone(),
            directory: directory.clone(),
            files,
        })
    }

    /// What another process is downloading is waited for, and not downloaded again.
    pub fn read(&self, parts: &mut [Part], afresh: bool, download: impl Fn(&mut [Part]) -> Result<()>) -> Result<()> {
        // Without locks a part may be downloaded twice, and whatever is read here is verified.
        let may_fill = |part: &Part| locks::try_lock(self.file(part), &range_of(part)).unwrap_or(true);
        let (free, busy): (Vec<_>, Vec<_>) = parts.iter_mut().partition(|part| may_fill(part));
        self.fill(free, afresh, &download)?;
        busy.into_iter().try_for_each(|part| {
            eventually(|| may_fill(part));
            self.fill(vec![part], afresh, &download)
        })
    }

    fn file(&self, part: &Part) -> &File {
        &self.files[&file_name(&part.pack)]
    }

    /// Unlocks the parts when it is done.
    fn fill(&self, parts: Vec<&mut Part>, afresh: bool, download: &impl Fn(&mut [Part]) -> Result<()>) -> Result<()> {
        let (locked, mut missing): (Vec<_>, _) =
            (parts.iter().map(|part| (self.file(part), range_of(part))).collect(), Vec::new());
        for part in parts {
            let (file, range) = (self.file(part), range_of(part));
            let _wait = Wait::for_storage(&self.context, &self.directory);
            let hole = lseek(file, range.start as i64, Whence::SeekHole)
                .map_or(range.start, |hole| range.end.min(hole as u64));
            let wanted = if afresh { 0 } else { (hole - range.start) as usize / PAGE * PAGE };
            let cached = if file.read_exact_at(&mut part.bytes[..wanted], range.start).is_ok() { wanted } else { 0 };
            let rest = Part { pack: part.pack, offset: range.start + cached as u64, bytes: &mut part.bytes[cached..] };
            missing.extend(Some(rest).filter(|rest| !rest.bytes.is_empty()));
        }
        let outcome = download(&mut missing);
        for part in missing.iter().filter(|_| outcome.is_ok()) {
            let _wait = Wait::for_storage(&self.context, &self.directory);
            // A disk that fills now must not end a workload.
            let _ = self.file(part).write_all_at(part.bytes, part.offset);
        }
        locked.iter().for_each(|(file, range)| locks::unlock(file, range));
        outcome
    }
}

fn range_of(part: &Part) -> Range<u64> {
    part.offset..part.offset + part.bytes.len() as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::format::index::PackName;

    #[test]
    fn sizes_are_read_in_either_base() {
        assert_eq!(
            ["12", "1.5 kB", "2G", "64MiB"].map(parse_size),
            [Ok(12), Ok(1500), Ok(2_000_000_000), Ok(64 << 20)]
        );
        assert!(["", "-1", "5 parsecs", "GB"].iter().all(|text| parse_size(text).is_err()));
    }

    #[test]
    fn the_oldest_pack_goes_first_and_one_in_use_never() {
        let directory = tempfile::tempdir().unwrap();
        let settings = CacheSettings { directory: directory.path().into(), size: 2 * PAGE as u64 };
        let pack = |number| Pack { name: PackName(number), len: PAGE as u64 };
        let (reserve, has) = (
            |number| Cache::reserve(&Context::default(), &settings, &[pack(number)]),
            |number| directory.path().join(file_name(&pack(number))).exists(),
        );
        drop([1, 2, 1].map(reserve));
        let in_use = reserve(3).unwrap();
        assert_eq!([1, 2, 3].map(has), [true, false, true]);
        let _also_in_use = reserve(1).unwrap();
        assert!(reserve(4).err().unwrap().to_string().contains("is full"));
        drop(in_use);
        reserve(4).unwrap();
        assert_eq!([1, 3, 4].map(has), [true, false, true]);
    }
}
