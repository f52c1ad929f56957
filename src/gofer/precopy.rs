//! Storing a live sandbox's memory before the pause, so that the pause finds it known.
//!
//! Nothing tracks dirty pages. After one pass over everything, blocks are sampled, and those
//! that have changed and then settled are passed again. A missed change costs only time.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::Sender;

use crate::ranges;
use crate::store::{Writer, fingerprint};
use crate::sys::files::{committed_bytes, data_ranges, read_up_to};
use crate::sys::{HUGE_PAGE, MIB, PAGE};
use crate::workers::{Background, Stop};

const BLOCK: u64 = HUGE_PAGE as u64;
const MAX_PASSES: usize = 32;
/// Pre-copy ends when it has written this many times the sandbox's memory.
const MAX_WRITTEN: u64 = 2;
/// A block that changes this often is left to the pause.
const MAX_REPEATS: u8 = 2;
/// Less than this is not worth one of the passes.
const MIN_PASS: u64 = 32 * MIB as u64;
const SAMPLE_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);

/// `caught_up` is dropped when the passes have stopped paying. They go on watching after that,
/// for what a hook or the GPU driver will write. `is_all_there` says that no GPU state is to come.
pub fn start(writer: Arc<Writer>, memory: File, is_all_there: bool, caught_up: Sender<()>) -> Result<Background<()>> {
    // A failed write is remembered by the writer, and any other failure only loses the head start.
    Background::spawn("precopy", move |stop| drop(run(&writer, &memory, is_all_there, Some(caught_up), stop)))
}

#[derive(Clone, Copy, Default)]
struct Block {
    stored: u64,
    seen: u64,
    repeats: u8,
}

fn run(
    writer: &Writer,
    memory: &File,
    is_all_there: bool,
    mut caught_up: Option<Sender<()>>,
    stop: &Stop,
) -> Result<()> {
    // The hook or the GPU driver is what the pause waits for, so it keeps half of a large host.
    let threads = Writer::threads().min(2).max(Writer::threads() / 2);
    let as_stored = |signature| Block { stored: signature, seen: signature, repeats: 0 };
    let _span = crate::meter::timeline::Span::begin("pre-copy", "pre-copy");
    let mut blocks: Vec<Block> = sample(memory, stop)?.into_iter().map(as_stored).collect();
    let everything = data_ranges(memory)?;
    if !(writer.has_parent() && is_mostly_known(writer, memory, &everything, threads, stop)?) {
        if is_all_there {
            writer.expect_repeats();
        }
        writer.scan(memory, &everything, threads, stop.flag())?;
    }

    let (mut passes, mut last_changed) = (1, u64::MAX);
    while passes < MAX_PASSES && writer.written_bytes() < MAX_WRITTEN * committed_bytes(memory)? {
        let signatures = sample(memory, stop)?;
        let due = settled_changes(&mut blocks, &signatures);
        let changed = blocks.iter().filter(|block| block.seen != block.stored).count() as u64 * BLOCK;
        if !due.is_empty() {
            writer.scan(memory, &due, threads, stop.flag())?;
            passes += 1;
        } else if changed < MIN_PASS || changed > last_changed / 2 {
            // Little is left, or the workload changes it faster than it settles.
            caught_up.take();
        }
        last_changed = if due.is_empty() { changed } else { last_changed.min(changed + ranges::total(&due)) };
        if stop.wait(SAMPLE_INTERVAL) {
            break;
        }
    }
    Ok(())
}

/// Passes over a few windows. If the parent holds nearly all of them, the pause has little to
/// write in any case, and a whole pass would only double the hashing.
fn is_mostly_known(writer: &Writer, memory: &File, data: &[Range<u64>], threads: usize, stop: &Stop) -> Result<bool> {
    const WINDOW: u64 = 16 * MIB as u64;
    let windows = data.iter().flat_map(|range| ranges::split(range, WINDOW));
    let windows: Vec<_> = windows.filter(|window| ranges::len(window) == WINDOW).collect();
    let windows: Vec<_> = windows.iter().step_by(windows.len().div_ceil(8).max(1)).cloned().collect();
    let before = writer.written_bytes();
    writer.scan(memory, &windows, threads, stop.flag())?;
    Ok(writer.written_bytes() - before < ranges::total(&windows) / 5)
}

/// A signature for each block, from its middle and last pages. Zero if both are zero.
fn sample(memory: &File, stop: &Stop) -> Result<Vec<u64>> {
    let mut page = [0; PAGE];
    let mut sample_page = |end: u64| read_up_to(memory, &mut page, end - PAGE as u64).map(|_| fingerprint(&page));
    (1..=memory.metadata()?.len() / BLOCK)
        .take_while(|_| !stop.is_set())
        .map(|count| Ok(sample_page(count * BLOCK)? ^ sample_page(count * BLOCK - BLOCK / 2)?.rotate_left(1)))
        .collect()
}

/// The blocks that differ from what was stored but not from the last sample.
fn settled_changes(blocks: &mut Vec<Block>, signatures: &[u64]) -> Vec<Range<u64>> {
    blocks.resize(blocks.len().max(signatures.len()), Block::default());
    let mut due = Vec::new();
    for (number, (block, &now)) in blocks.iter_mut().zip(signatures).enumerate() {
        if now == block.seen && now != block.stored && now != 0 && block.repeats < MAX_REPEATS {
            due.push(number);
        }
        block.seen = now;
    }
    let mut changed = Vec::new();
    if due.len() as u64 * BLOCK >= MIN_PASS {
        for number in due {
            let block = &mut blocks[number];
            (block.stored, block.repeats) = (block.seen, block.repeats + 1);
            ranges::push_merged(&mut changed, number as u64 * BLOCK..(number as u64 + 1) * BLOCK);
        }
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filling_buffer_is_taken_once_it_has_settled() {
        let mut blocks = vec![Block::default(); 10];
        let filled = |count| (0..100).map(|block| if block < count { block + 1 } else { 0 }).collect::<Vec<u64>>();
        assert_eq!(settled_changes(&mut blocks, &filled(40)), []);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), vec![0..40 * BLOCK; 1]);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), vec![40 * BLOCK..80 * BLOCK; 1]);
        assert_eq!(settled_changes(&mut blocks, &filled(80)), []);
    }

    #[test]
    fn memory_that_keeps_changing_is_given_up() {
        let mut blocks = Vec::new();
        let passes = (2..100).filter(|round| !settled_changes(&mut blocks, &[round / 2; 100]).is_empty());
        assert_eq!(passes.count(), usize::from(MAX_REPEATS));
    }
}
