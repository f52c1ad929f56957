//! Putting verified bytes into the sandbox's memory, in huge pages where a read covers them.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use nix::errno::Errno;

use super::ClientFile;
use crate::context::Context;
use crate::context::meter::Counter;
use crate::store::Sink;
use crate::sys::files::{committed_bytes, is_on_tmpfs};
use crate::sys::ranges;
use crate::sys::shared_memory::{Advice, SharedMemory};
use crate::sys::{HUGE_PAGE, PAGE};

const BLOCK: u64 = HUGE_PAGE as u64;
const MAX_GAPS: u64 = BLOCK / 32;
const NO_MEMORY: &str = "the sandbox's memory has shrunk, or cannot be allocated";

/// A client file that reads go into.
pub struct Destination {
    context: Context,
    file: File,
    /// For memory files. `pwrite` would take turns on the file's lock and ignore page advice.
    memory: Option<SharedMemory>,
    /// Where the first touch gives a huge page by itself, or none is wanted.
    advised: Vec<Range<u64>>,
    /// Whether what has not been written yet is known to be zero.
    untouched: bool,
    pub allocates_zeros: bool,
    is_abandoned: AtomicBool,
}

/// The end of a read whose file the sentry has closed. It is no failure of ours.
#[derive(Debug, thiserror::Error)]
#[error("the sandbox no longer wants these pages")]
pub struct Abandoned;

impl Destination {
    /// `write_once` promises that no byte of the file is read into twice.
    pub fn new(
        context: &Context,
        ClientFile { file, size, page_advice }: ClientFile,
        write_once: bool,
    ) -> Result<Self> {
        let (mut memory, advised) = (None, ranges::cover(page_advice.iter().map(|(range, _)| range.clone()), BLOCK));
        if write_once && size > 0 && is_on_tmpfs(&file) {
            let mapped = SharedMemory::map(&file, size as usize).context("cannot map the sandbox's memory")?;
            for (range, huge) in page_advice {
                let advice = if huge { Advice::Huge } else { Advice::Small };
                // Only advice: a kernel without huge pages refuses it.
                let _ = mapped.advise(range.start as usize..range.end as usize, advice);
            }
            memory = Some(mapped);
        }
        Ok(Self {
            context: context.clone(),
            untouched: write_once && committed_bytes(&file)? == 0,
            file,
            memory,
            advised,
            allocates_zeros: false,
            is_abandoned: AtomicBool::new(false),
        })
    }

    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

/// One read of the sentry's: consecutive bytes of a stream, scattered over ranges of a file.
pub struct Scatter {
    destination: Arc<Destination>,
    /// Each range with the position in the read at which it starts.
    ranges: Vec<(u64, Range<u64>)>,
    /// The blocks that are to be huge pages, ascending, each with whether it became one.
    huge_blocks: Vec<(u64, OnceLock<bool>)>,
}

impl Scatter {
    /// `cut_short` says that the read ends only because it may be no larger.
    pub fn new(destination: Arc<Destination>, ranges: &[Range<u64>], cut_short: bool) -> Self {
        let mut blocks = Vec::new();
        if let Some(memory) = &destination.memory {
            blocks.extend(nearly_covered(ranges));
            // A long run that a read cuts in two almost surely goes on in the next read, and
            // without this the block at every such cut would get small pages.
            if let Some(last) = ranges.last().filter(|last| cut_short && ranges::len(last) >= BLOCK) {
                blocks.push((last.end - 1) / BLOCK);
                blocks.extend((ranges.len() == 1).then_some(last.start / BLOCK));
            }
            blocks.retain(|block| *block < memory.len() as u64 / BLOCK);
            blocks.retain(|block| !destination.advised.iter().any(|range| range.contains(&(block * BLOCK))));
            blocks.sort_unstable();
            blocks.dedup();
        }
        let place = |position: &mut u64, range: &Range<u64>| {
            *position += ranges::len(range);
            Some((*position - ranges::len(range), range.clone()))
        };
        Self {
            destination,
            ranges: ranges.iter().scan(0, place).collect(),
            huge_blocks: blocks.into_iter().map(|block| (block, OnceLock::new())).collect(),
        }
    }

    /// Splits part of the read into pieces that each lie in one range and one block.
    fn each_piece(&self, part: Range<u64>, mut visit: impl FnMut(u64, Range<usize>) -> Result<()>) -> Result<()> {
        let mut position = part.start;
        while position < part.end {
            let (start, range) = &self.ranges[self.ranges.partition_point(|(start, _)| *start <= position) - 1];
            let offset = range.start + (position - start);
            let len = (part.end - position).min(range.end - offset).min(BLOCK - offset % BLOCK);
            let done = (position - part.start) as usize;
            visit(offset, done..done + len as usize)?;
            position += len;
        }
        Ok(())
    }

    fn put(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(memory) = &self.destination.memory else {
            return self.destination.file.write_all_at(bytes, offset).context("cannot write to the sandbox's file");
        };
        self.allocate(memory, offset, bytes.len())?;
        memory.try_write(offset as usize, bytes).context(NO_MEMORY)
    }

    /// For a span within one block.
    fn allocate(&self, memory: &SharedMemory, offset: u64, len: usize) -> Result<()> {
        let start = offset as usize;
        let huge = self.huge_blocks.binary_search_by_key(&(offset / BLOCK), |(block, _)| *block);
        let is_huge = huge.is_ok_and(|found| {
            *self.huge_blocks[found].1.get_or_init(|| make_huge(&self.destination.context, memory, start))
        });
        if is_huge { Ok(()) } else { populate(memory, start..start + len).context(NO_MEMORY) }
    }
}

/// A heap has a few untouched pages between its allocations. A huge page gives those memory too, and is much faster to make.
fn nearly_covered(ranges: &[Range<u64>]) -> impl Iterator<Item = u64> {
    let mut covered = std::collections::BTreeMap::<u64, u64>::new();
    for range in ranges {
        for block in range.start / BLOCK..range.end.div_ceil(BLOCK) {
            *covered.entry(block).or_default() += range.end.min((block + 1) * BLOCK) - range.start.max(block * BLOCK);
        }
    }
    covered.into_iter().filter(|(_, bytes)| *bytes >= BLOCK - MAX_GAPS).map(|(block, _)| block)
}

/// One call in place of a fault for every page.
fn populate(memory: &SharedMemory, range: Range<usize>) -> Result<(), Errno> {
    match memory.advise(range, Advice::Populate) {
        // Before Linux 5.14; the copy then faults the pages in.
        Err(Errno::EINVAL) => Ok(()),
        other => other,
    }
}

/// Collapsing keeps the block's contents, and needs one page of it to exist.
fn make_huge(context: &Context, memory: &SharedMemory, own_offset: usize) -> bool {
    let block = own_offset - own_offset % HUGE_PAGE;
    let is_huge = populate(memory, own_offset..own_offset + 1).is_ok()
        && memory.advise(block..block + HUGE_PAGE, Advice::Collapse).is_ok();
    context.meter().add(if is_huge { Counter::HugeBlocks } else { Counter::SmallBlocks }, 1);
    is_huge
}

impl Sink for Scatter {
    fn check_wanted(&self) -> Result<()> {
        if self.destination.is_abandoned.load(Relaxed) { Err(Abandoned.into()) } else { Ok(()) }
    }

    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.each_piece(position..position + bytes.len() as u64, |offset, span| self.put(offset, &bytes[span]))
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        if self.destination.untouched {
            let memory = self.destination.memory.as_ref().filter(|_| self.destination.allocates_zeros);
            return memory
                .map_or(Ok(()), |memory| self.each_piece(range, |at, span| self.allocate(memory, at, span.len())));
        }
        let zeros = [0; PAGE];
        range.clone().step_by(PAGE).try_for_each(|at| self.write(at, &zeros[..PAGE.min((range.end - at) as usize)]))
    }
}

impl Drop for Scatter {
    /// The pages are the sandbox's: left mapped here, they would look like our memory.
    fn drop(&mut self) {
        let start = self.ranges.iter().map(|(_, range)| range.start).min().unwrap_or(0);
        let end = self.ranges.iter().map(|(_, range)| range.end).max().unwrap_or(0);
        if let Some(memory) = &self.destination.memory {
            let _ = memory.advise(start as usize..end as usize, Advice::Unmap);
        }
    }
}
