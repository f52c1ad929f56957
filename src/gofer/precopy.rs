//! Storing a live sandbox's memory before the pause, so that the pause finds it known.
//!
//! Nothing tracks dirty pages. After one pass over all that holds still, blocks are sampled, and those
//! that have changed and then settled are passed again. A missed change costs only time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::Sender;
use tokio_util::sync::CancellationToken;

use super::memory::Memory;
use crate::store::{Writer, fingerprint};
use crate::sys::files::{data_ranges, next_data, read_up_to};
use crate::sys::ranges;
use crate::sys::threads::{self, Background};
use crate::sys::{HUGE_PAGE, MIB, PAGE};

const BLOCK: u64 = HUGE_PAGE as u64;
const MAX_PASSES: usize = 32;
/// Pre-copy ends when it has written this many times the sandbox's memory.
const MAX_WRITTEN: u64 = 2;
/// A block that changes this often is left to the pause.
const MAX_REPEATS: u8 = 2;
/// Less than this is not worth one of the passes.
const MIN_PASS: u64 = 32 * MIB as u64;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const FIRST_STEP: u64 = 32 * MIB as u64;
/// In bytes a second: a tenth of what a core can store.
const FAST_CHANGE: f64 = 200e6;
const WATCH_INTERVAL: Duration = Duration::from_millis(15);

/// `caught_up` is dropped when the passes have stopped paying. They go on watching after that,
/// for what a hook or the GPU driver will write.
pub fn start(writer: Arc<Writer>, memory: Arc<Memory>, caught_up: Sender<()>) -> Result<Background<()>> {
    // A failed write is remembered by the writer, and any other failure only loses the head start.
    Background::spawn("precopy", move |stop| drop(run(&writer, &memory, Some(caught_up), stop)))
}

#[derive(Clone, Copy, Default)]
struct Block {
    stored: u64,
    seen: u64,
    repeats: u8,
}

/// By number. Only those that have had data, since the file may be vast and empty.
type Blocks = BTreeMap<u64, Block>;
type Signatures = BTreeMap<u64, u64>;

fn span(number: u64) -> Range<u64> {
    number * BLOCK..(number + 1) * BLOCK
}

fn run(writer: &Writer, files: &Memory, mut caught_up: Option<Sender<()>>, stop: &CancellationToken) -> Result<()> {
    // The hook or the GPU driver is what the pause waits for, so it keeps half of a large host.
    let threads = Writer::threads().min(2).max(Writer::threads() / 2);
    let as_stored = |(number, signature)| (number, Block { stored: signature, seen: signature, repeats: 0 });
    let _span = writer.context().timeline_span("pre-copy", "pre-copy");
    let is_known = |file, data: &[Range<u64>]| {
        anyhow::Ok(writer.has_parent() && is_mostly_known(writer, file, data, threads, stop)?)
    };
    // Files change less than memory does, so they go first, and get one pass.
    for file in files.overlays() {
        let data = data_ranges(file)?;
        if !is_known(file, &data)? {
            writer.scan_memory(file, &data, threads, stop)?;
        }
    }
    let memory = files.main();
    let mut blocks: Blocks = sample(memory, stop)?.into_iter().map(as_stored).collect();
    let everything = data_ranges(memory)?;
    let store = |ranges: &[Range<u64>]| writer.scan_memory(memory, ranges, threads, stop).map(drop);
    if !is_known(memory, &everything)? && !first_pass(memory, &mut blocks, &everything, store, stop)? {
        caught_up.take();
        threads::sleep(stop, SAMPLE_INTERVAL);
    }

    let (mut passes, mut last_changed) = (1, u64::MAX);
    while passes < MAX_PASSES && writer.written_bytes() < MAX_WRITTEN * files.committed_bytes()? && !stop.is_cancelled()
    {
        let due = settled_changes(&mut blocks, &sample(memory, stop)?);
        let unsettled = blocks.values().filter(|block| block.seen != block.stored).count() as u64 * BLOCK;
        let changed = unsettled + ranges::total(&due);
        // Little is left, or the workload changes it as fast as we store it.
        if changed < MIN_PASS || (changed > last_changed / 2 && (due.is_empty() || passes > 1)) {
            caught_up.take();
        }
        if !due.is_empty() {
            store(&due)?;
            passes += 1;
        }
        last_changed = changed;
        threads::sleep(stop, SAMPLE_INTERVAL);
    }
    Ok(())
}

/// Stores `everything` in steps that double, without the blocks that are seen to change meanwhile.
/// While many new ones do, it only watches. False if it has given up, because they are the greater part.
fn first_pass(
    memory: &File,
    blocks: &mut Blocks,
    everything: &[Range<u64>],
    store: impl Fn(&[Range<u64>]) -> Result<()>,
    stop: &CancellationToken,
) -> Result<bool> {
    let within_blocks = |range: &Range<u64>| {
        let Range { start, end } = *range;
        (start / BLOCK..end.div_ceil(BLOCK)).map(move |number| span(number).start.max(start)..span(number).end.min(end))
    };
    let (mut remaining, mut step) = (everything.iter().flat_map(within_blocks).peekable(), FIRST_STEP);
    let (mut changing, mut is_spreading, half) = (BTreeSet::new(), false, blocks.len() / 2);
    while remaining.peek().is_some() && changing.len() <= half.max((MIN_PASS / BLOCK) as usize) && !stop.is_cancelled()
    {
        let (began, known) = (Instant::now(), changing.len());
        if is_spreading {
            threads::sleep(stop, WATCH_INTERVAL);
        } else {
            let (mut ranges, mut taken) = (Vec::new(), 0);
            while let Some(range) = remaining.next_if(|_| taken < step) {
                taken += ranges::len(&range);
                if !changing.contains(&(range.start / BLOCK)) {
                    ranges::push_merged(&mut ranges, range);
                }
            }
            store(&ranges)?;
            step *= 2;
        }
        if remaining.peek().is_some() {
            let now = sample(memory, stop)?;
            changing.extend(
                blocks
                    .iter()
                    .filter(|(number, block)| now.get(number) != Some(&block.stored))
                    .map(|(number, _)| *number),
            );
            is_spreading =
                ((changing.len() - known) as u64 * BLOCK) as f64 > FAST_CHANGE * began.elapsed().as_secs_f64();
        }
    }
    let unread = remaining.peek().map(|range| range.start / BLOCK);
    let is_missing = |number: &u64| unread.is_some_and(|first| *number >= first) || changing.contains(number);
    blocks.iter_mut().filter(|(number, _)| is_missing(number)).for_each(|(_, block)| block.stored = 0);
    Ok(unread.is_none())
}

/// Passes over a few windows. If the parent holds nearly all of them, the pause has little to
/// write in any case, and a whole pass would only double the hashing.
fn is_mostly_known(
    writer: &Writer,
    memory: &File,
    data: &[Range<u64>],
    threads: usize,
    stop: &CancellationToken,
) -> Result<bool> {
    // Without tags, a window must hold many whole chunks.
    let (size, count) = if writer.knows_pages() { (16 * PAGE as u64, 48) } else { (16 * MIB as u64, 8) };
    let windows =
        || data.iter().flat_map(|range| ranges::split(range, size)).filter(|window| ranges::len(window) == size);
    let windows: Vec<_> = windows().step_by(windows().count().div_ceil(count).max(1)).collect();
    let before = writer.written_bytes();
    writer.scan_memory(memory, &windows, threads, stop)?;
    Ok(writer.written_bytes() - before < ranges::total(&windows) / 5)
}

/// A signature for each block, from its middle and last pages, unless both are zero.
fn sample(memory: &File, stop: &CancellationToken) -> Result<Signatures> {
    let (mut page, mut signatures) = ([0; PAGE], Signatures::new());
    let mut sample_page = |end: u64| read_up_to(memory, &mut page, end - PAGE as u64).map(|_| fingerprint(&page));
    let (mut next, count) = (Some(0), memory.metadata()?.len() / BLOCK);
    while let Some(number) = next.filter(|number| *number < count && !stop.is_cancelled()) {
        let end = span(number).end;
        next = match sample_page(end)? ^ sample_page(end - BLOCK / 2)?.rotate_left(1) {
            0 => next_data(memory, end)?.map(|position| position / BLOCK),
            signature => (signatures.insert(number, signature), Some(number + 1)).1,
        };
    }
    Ok(signatures)
}

/// The blocks that differ from what was stored but not from the last sample.
fn settled_changes(blocks: &mut Blocks, signatures: &Signatures) -> Vec<Range<u64>> {
    for number in signatures.keys() {
        blocks.entry(*number).or_default();
    }
    let mut due = Vec::new();
    for (&number, block) in blocks.iter_mut() {
        let now = signatures.get(&number).copied().unwrap_or(0);
        let is_due = now == block.seen && now != block.stored && now != 0 && block.repeats < MAX_REPEATS;
        block.seen = now;
        due.extend(is_due.then_some((number, block)));
    }
    let mut changed = Vec::new();
    if due.len() as u64 * BLOCK >= MIN_PASS {
        for (number, block) in due {
            (block.stored, block.repeats) = (block.seen, block.repeats + 1);
            ranges::push_merged(&mut changed, span(number));
        }
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filling_buffer_is_taken_once_it_has_settled() {
        let mut blocks = Blocks::new();
        let filled = |count| (0..count).map(|block| (block, block + 1)).collect::<Signatures>();
        assert_eq!(settled_changes(&mut blocks, &filled(40)), []);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), vec![0..40 * BLOCK; 1]);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), vec![40 * BLOCK..80 * BLOCK; 1]);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), []);
    }

    #[test]
    fn memory_that_keeps_changing_is_given_up() {
        let mut blocks = Blocks::new();
        let passes = (2..100).filter(|round| {
            !settled_changes(&mut blocks, &(0..100).map(|block| (block, round / 2)).collect()).is_empty()
        });
        assert_eq!(passes.count(), usize::from(MAX_REPEATS));
    }
}
