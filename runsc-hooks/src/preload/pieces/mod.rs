//! Allocations on a GPU, made of pieces that can be handed to the host and shared across that.
//! `calls` serves the driver's calls that would show the difference, and passes on whatever it does not recognise.

mod agent;
mod allocations;
mod attributes;
mod calls;
mod driver;
mod handles;
mod moving;
mod pools;
mod sharing;
mod slabs;
mod spans;
mod table;

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::SeqCst;

use crate::control::MAX_GPUS;
use crate::hand_over::PIECES_PATH;
use crate::sys;
pub use calls::{Call, Invocation};
use table::TABLE;

#[derive(Clone, Copy, PartialEq)]
enum Coverage {
    Nothing = 1,
    /// Between GPUs that are no peers, the driver copies only its own allocations.
    OnlyCreate,
    All,
}

static COVERAGE: AtomicU8 = AtomicU8::new(0);

fn known_coverage() -> Option<Coverage> {
    [Coverage::Nothing, Coverage::OnlyCreate, Coverage::All]
        .into_iter()
        .find(|known| *known as u8 == COVERAGE.load(SeqCst))
}

fn may_have_pieces() -> bool {
    known_coverage().is_some_and(|coverage| coverage != Coverage::Nothing)
}

/// Whether the container has the hand-over turned on.
pub fn are_wanted() -> bool {
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(SeqCst) == 0 {
        ANSWER.store(1 + u8::from(sys::is_readable(PIECES_PATH)), SeqCst);
    }
    ANSWER.load(SeqCst) == 2
}

/// Decided at the first allocation after `cuInit`.
fn coverage() -> Coverage {
    const EXPORTS_BY_DESCRIPTOR: usize = 103;
    if let Some(known) = known_coverage() {
        return known;
    }
    let coverage = match (are_wanted() && driver::load()).then(driver::device_count) {
        Some(0) => return Coverage::Nothing,
        Some(count)
            if count as usize <= MAX_GPUS && (0..count).all(|gpu| driver::device_has(EXPORTS_BY_DESCRIPTOR, gpu)) =>
        {
            let are_peers =
                (0..count).all(|gpu| (0..count).all(|peer| gpu == peer || driver::can_access_peer(gpu, peer)));
            if are_peers { Coverage::All } else { Coverage::OnlyCreate }
        }
        _ => Coverage::Nothing,
    };
    COVERAGE.store(coverage as u8, SeqCst);
    coverage
}

/// CUDA does not survive a fork, but a child must not wait for a lock that a lost thread holds.
pub extern "C" fn forget_after_fork() {
    if may_have_pieces() {
        // SAFETY: this is the child's only thread, and neither call needs a consistent table.
        let mut table = unsafe { TABLE.take_over() };
        sharing::forget_after_fork(&table);
        table.clear();
        agent::forget_after_fork();
        pools::forget_after_fork();
    }
}
