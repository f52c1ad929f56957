//! What the disk engine gets from a directory, measured with a file that has no name.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context as _, Result};

use super::Finding;
use crate::context::Context;
use crate::disk::{Direction, Engine, Probe, Restrictions};
use crate::sys::MIB;

const BLOCK: usize = 4 * MIB;
const DEPTH: usize = 16;
const BYTES: usize = 256 * MIB;
const SLOW_GB_PER_SECOND: f64 = 0.5;

pub fn examine(context: &Context, directory: Option<&Path>) -> Vec<Finding> {
    let uring = if crate::disk::has_uring() {
        Finding::ok("io_uring", "available")
    } else {
        Finding::warning(
            "io_uring",
            "refused, so threads do the I/O",
            "set the sysctl kernel.io_uring_disabled to 0, and allow it in any seccomp filter",
        )
    };
    let measured = directory.map(|directory| {
        let hint = || format!("cannot write {} MiB to {}", BYTES / MIB, directory.display());
        let remedy = "choose a directory that you can write to, with room for a snapshot";
        measure(context, directory)
            .with_context(hint)
            .unwrap_or_else(|error| vec![Finding::problem("storage", format!("{error:#}"), remedy)])
    });
    [uring].into_iter().chain(measured.into_iter().flatten()).collect()
}

fn measure(context: &Context, directory: &Path) -> Result<Vec<Finding>> {
    let directory = std::path::absolute(directory)?;
    let directory = directory.ancestors().find(|path| path.exists()).unwrap_or(&directory);
    let engine = Engine::for_directory(context, &File::open(directory)?, Restrictions::from_settings(context)?)?;
    if engine.is_ordered() {
        // A file without a name cannot be made there, and one with a name would be a change.
        let finding = format!(
            "{} is on FUSE or a network, so packs are written front to back, without O_DIRECT",
            directory.display()
        );
        return Ok(vec![Finding::warning(
            "storage",
            finding,
            "measure it with `runsnap replay`; for a bucket, `push` is faster",
        )]);
    }
    let file = engine.adopt(tempfile::tempfile_in(directory)?, directory.into());
    file.grow(BYTES as u64)?;
    let (probe, began) = (Probe::new(DEPTH, BLOCK)?, Instant::now());
    probe.time(&engine, &file, Direction::Write, BYTES as u64)?;
    file.sync()?;
    let times = [began.elapsed(), probe.time(&engine, &file, Direction::Read, BYTES as u64)?];
    let ([write, read], method) = (times.map(|time| BYTES as f64 / 1e9 / time.as_secs_f64()), engine.method());

    let direct = if method.direct || method.engine != "io_uring" && method.engine != "threads" {
        Finding::ok("O_DIRECT", if method.direct { "in use" } else { "not needed on this file system" })
    } else {
        Finding::warning(
            "O_DIRECT",
            "not in use, so snapshots pass through the page cache",
            "use ext4 or XFS, and leave RUNSNAP_IO unset",
        )
    };
    let finding = format!("{} writes and syncs {write:.2} GB/s, and reads {read:.2} GB/s", directory.display());
    let remedy = "expect snapshots to wait for it; use faster storage, or write less with --parent";
    Ok(vec![
        direct,
        if write.min(read) < SLOW_GB_PER_SECOND {
            Finding::warning("storage", finding, remedy)
        } else {
            Finding::ok("storage", finding)
        },
    ])
}
