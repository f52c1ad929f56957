//! Loading a snapshot into memory as a restore would, with no sandbox, to measure the storage.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use serde::Serialize;

use crate::context::Context;
use crate::disk::{IoMethod, Restrictions};
use crate::gofer::whole_stream::load_into;
use crate::host::own_headroom;
use crate::remote::{self, Access};
use crate::store::{Loader, Snapshot};
use crate::sys::threads::try_each_in_parallel;
use crate::sys::units::size;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Cache {
    /// Read the snapshot into the page cache first
    Warm,
    /// Drop it from the page cache first
    Cold,
}

#[derive(Serialize)]
pub struct Report {
    snapshot: String,
    clones: u16,
    pub bytes: u64,
    pub seconds: f64,
    bytes_per_second: f64,
    pub io: IoMethod,
}

pub fn run(context: &Context, location: &Path, clones: u16, cache: Option<Cache>) -> Result<Report> {
    let open = || remote::open(context, location, &Access::from_environment(context)?, None);
    let snapshot = open()?;
    let bytes = snapshot.sizes().nonzero_bytes().saturating_mul(clones.into());
    let room = own_headroom().unwrap_or(u64::MAX);
    ensure!(
        bytes <= room,
        "replay needs {} of memory and {} is free; use fewer clones, or `runsnap verify`",
        size(bytes),
        size(room)
    );
    for pack in snapshot.pack_files() {
        match cache {
            Some(Cache::Warm) => std::io::copy(&mut &**pack, &mut std::io::sink()).map(drop)?,
            Some(Cache::Cold) => crate::sys::cache::evict(pack)?,
            None => {}
        }
    }

    // Kept until the end, since freeing memory is no part of a restore.
    let (began, loaded) = (Instant::now(), Mutex::new(Vec::new()));
    context.begin_phase("load", bytes);
    try_each_in_parallel(0..clones, clones.into(), |_| load_clone(open()?).map(|clone| loaded.lock().push(clone)))?;
    let (seconds, io) = (began.elapsed().as_secs_f64(), loaded.lock()[0].0.clone());
    let snapshot = snapshot.path.to_string_lossy().into();
    Ok(Report { snapshot, clones, bytes, seconds, bytes_per_second: bytes as f64 / seconds, io })
}

fn load_clone(snapshot: Snapshot) -> Result<(IoMethod, Vec<File>)> {
    let restrictions = Restrictions::from_settings(&snapshot.context)?;
    let (loader, mut memories) = (Arc::new(Loader::start(snapshot.into(), restrictions)?), Vec::new());
    for (name, stream) in loader.snapshot().streams().iter().filter(|(name, _)| !crate::store::is_tags_stream(name)) {
        let memory = File::from(memfd_create("runsnap-replay", MFdFlags::MFD_CLOEXEC)?);
        memory.set_len(stream.len())?;
        load_into(&loader, name, memory.try_clone()?, false, |_| Ok(()))?;
        memories.push(memory);
    }
    Ok((loader.io_method(), memories))
}
