use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::json;

use super::output::{SnapshotArguments, size, speed};
use crate::gofer::whole_stream::load_into;
use crate::gpu::limits::memory_headroom;

pub fn run(arguments: &SnapshotArguments) -> Result<u8> {
    let began = Instant::now();
    let loader = Arc::new(arguments.loader()?);
    let (path, sizes) = (loader.snapshot().path.to_string_lossy(), loader.snapshot().sizes());
    let bytes = sizes.image_bytes - sizes.zero_bytes;
    let room = memory_headroom(Path::new("/"), std::process::id() as i32).unwrap_or(u64::MAX);
    ensure!(bytes <= room, "replay needs {} of memory and {} is free; use `runsnap verify`", size(bytes), size(room));

    // Kept until the end, since freeing memory is no part of a restore.
    let mut memories = Vec::new();
    for (name, stream) in loader.snapshot().streams() {
        let memory = File::from(memfd_create("runsnap-replay", MFdFlags::MFD_CLOEXEC)?);
        memory.set_len(stream.len())?;
        load_into(&loader, name, memory.try_clone()?, false, |_| Ok(()))?;
        memories.push(memory);
    }
    let (seconds, io) = (began.elapsed().as_secs_f64(), loader.io_method());
    let report = json!({"snapshot": path, "bytes": bytes, "seconds": seconds, "bytes_per_second": bytes as f64 / seconds, "io": io});
    arguments.format.print(&report, &format!("Loaded and verified {} with {io}", speed(bytes, seconds)))
}
