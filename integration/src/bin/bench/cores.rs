//! The limits that the cores and the memory set, with none of runsnap's code.

use std::fs::File;
use std::hint::black_box;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use memmap2::{Advice, MmapMut};
use nix::sys::memfd::{MFdFlags, memfd_create};
use runsnap_integration::Tool;

use crate::Options;
use crate::measuring::{on_each, seconds, warm_free_memory};
use crate::table::Table;

/// An average chunk.
const BLOCK: usize = 256 << 10;

pub fn measure(options: &Options, table: &mut Table) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let blocks = (options.size as usize * 4).div_ceil(cores);
    let bytes = blocks * BLOCK;
    for _ in 0..options.rounds {
        let files = (0..cores).map(|_| Ok(File::from(memfd_create("limit", MFdFlags::MFD_CLOEXEC)?)));
        let files = files.collect::<Result<Vec<_>>>()?;
        let positions = || (0..bytes as u64).step_by(BLOCK);
        let mut add = |measure, work: &(dyn Fn(&File, &mut [u8]) -> Result<()> + Sync)| {
            let (time, ()) = seconds(|| on_each(&files, |file| work(file, &mut vec![1; BLOCK])))?;
            table.add(["limit", "all cores", measure], Tool::Runsc, (bytes * cores) as f64 / 1e9 / time);
            anyhow::Ok(())
        };
        add("BLAKE3 (GB/s)", &|_, block| {
            positions().for_each(|_| _ = black_box(blake3::hash(black_box(block))));
            Ok(())
        })?;
        warm_free_memory((bytes * cores) as u64)?;
        add("copy into new huge pages (GB/s)", &|_, block| {
            let mut memory = MmapMut::map_anon(bytes)?;
            let _ = memory.advise(Advice::HugePage);
            black_box(&mut memory).chunks_mut(BLOCK).for_each(|target| target.copy_from_slice(block));
            Ok(())
        })?;
        add("copy into new small pages of a memfd (GB/s)", &|file, block| {
            Ok(positions().try_for_each(|position| file.write_all_at(block, position))?)
        })?;
        add("read those and BLAKE3 (GB/s)", &|file, block| {
            for position in positions() {
                file.read_exact_at(block, position)?;
                black_box(blake3::hash(block));
            }
            Ok(())
        })?;
    }
    Ok(())
}
