//! Making room in the cache. A pack counts with its whole length from the moment that it is reserved.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

use super::{CacheSettings, SUFFIX, file_name};
use crate::store::Pack;

pub fn make_room(CacheSettings { directory, size }: &CacheSettings, handle: &File, packs: &[Pack]) -> Result<()> {
    let ours: HashMap<_, _> = packs.iter().map(|pack| (file_name(pack), pack.len)).collect();
    let needed: u64 = ours.values().sum();
    let (mut to_download, mut others) = (needed, Vec::new());
    for entry in fs::read_dir(directory)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.metadata().ok().filter(|metadata| metadata.is_file() && name.ends_with(SUFFIX)) {
            Some(metadata) if ours.contains_key(&name) => {
                to_download = to_download.saturating_sub(metadata.blocks() * 512)
            }
            Some(metadata) => others.push((entry.path(), metadata)),
            None => {}
        }
    }
    others.sort_by_key(|(_, metadata)| (metadata.mtime(), metadata.mtime_nsec()));
    let mut used: u64 = others.iter().map(|(_, metadata)| metadata.len()).sum();
    let mut free = nix::sys::statvfs::fstatvfs(handle)
        .map_or(u64::MAX, |metadata| metadata.blocks_available().saturating_mul(metadata.fragment_size()));
    let mut evicted = Vec::new();
    for (path, metadata) in others {
        let is_full = used + needed > *size || to_download > free;
        if is_full && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
            used -= metadata.len();
            free = free.saturating_add(metadata.blocks() * 512);
            evicted.push(path);
        }
    }
    let mib = |bytes: u64| bytes.div_ceil(1 << 20);
    ensure!(
        used + needed <= *size && to_download <= free,
        "the cache {} is full: this snapshot needs {} MiB, other restores are using {} MiB, the limit is {} MiB and its disk has {} MiB; \
         raise --cache-size, free some space, or restore without a cache",
        directory.display(),
        mib(needed),
        mib(used),
        mib(*size),
        mib(free)
    );
    Ok(evicted.iter().try_for_each(fs::remove_file)?)
}
