use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use serde_json::json;

use super::observe::{Timeline, with_progress};
use super::output::{SnapshotArguments, size, speed};
use crate::disk::IoMethod;
use crate::gofer::whole_stream::load_into;
use crate::host::own_headroom;
use crate::sys::threads::try_each_in_parallel;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cache {
    /// Read the snapshot into the page cache first
    Warm,
    /// Drop it from the page cache first
    Cold,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    snapshot: SnapshotArguments,
    /// How many copies to load at once
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    clones: u16,
    /// The state to start from; by default, whatever it is
    #[arg(long, value_enum, value_name = "STATE")]
    cache: Option<Cache>,
    #[command(flatten)]
    timeline: Timeline,
}

pub fn run(Arguments { snapshot: arguments, clones, cache, timeline }: &Arguments) -> Result<u8> {
    let snapshot = arguments.open()?;
    let bytes = snapshot.sizes().nonzero_bytes().saturating_mul((*clones).into());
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
    let load_all = || {
        crate::context::meter::begin_phase("load", bytes);
        let load = |_| load_clone(arguments).map(|clone| loaded.lock().push(clone));
        try_each_in_parallel(0..*clones, (*clones).into(), load).map(|()| began.elapsed().as_secs_f64())
    };
    let (seconds, loaded) = (timeline.record(|| with_progress(load_all))?, loaded.into_inner());
    let (path, io) = (snapshot.path.to_string_lossy(), &loaded[0].0);
    let report = json!({"snapshot": path, "clones": clones, "bytes": bytes, "seconds": seconds, "bytes_per_second": bytes as f64 / seconds, "io": io});
    arguments.format.print(&report, &format!("Loaded and verified {} with {io}", speed(bytes, seconds)))
}

fn load_clone(arguments: &SnapshotArguments) -> Result<(IoMethod, Vec<File>)> {
    let (loader, mut memories) = (Arc::new(arguments.loader()?), Vec::new());
    for (name, stream) in loader.snapshot().streams() {
        let memory = File::from(memfd_create("runsnap-replay", MFdFlags::MFD_CLOEXEC)?);
        memory.set_len(stream.len())?;
        load_into(&loader, name, memory.try_clone()?, false, |_| Ok(()))?;
        memories.push(memory);
    }
    Ok((loader.io_method(), memories))
}
