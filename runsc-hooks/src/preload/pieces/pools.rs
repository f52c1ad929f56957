//! `cuMemAllocAsync` and `cuMemFreeAsync`, for large allocations from a GPU's default pool.
//!
//! Pieces cost far more to make than a pool's memory does to reuse. So they serve what lives long, such as weights,
//! and a process that frees them often is left to the driver's pool.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};
use core::time::Duration;

use super::agent;
use super::driver::{self, INVALID_VALUE, NOT_READY, Result};
use super::table::{Allocation, Origin, SMALLEST_HANDED_OVER, TABLE};
use crate::control::MAX_GPUS;
use crate::sys;

/// Each free counts for this long, which is over a hundred times what it has cost.
const NANOSECONDS_PER_FREE: u64 = 50_000_000;
/// As many frees as loading a model makes.
const FREES_AT_ONCE: u64 = 1000;
const LONGEST_WAIT_FOR_FREES: Duration = Duration::from_secs(10);
/// A pool's attributes: the reserved and the used bytes. The next number is that of their high-water mark.
const CURRENT_BYTES: [usize; 2] = [5, 7];

/// What we have given out in a default pool's name.
struct Usage {
    bytes: AtomicU64,
    /// With the driver's, for each of `CURRENT_BYTES`.
    highest: [AtomicU64; 2],
}

static USAGE: [Usage; MAX_GPUS] =
    [const { Usage { bytes: AtomicU64::new(0), highest: [const { AtomicU64::new(0) }; 2] } }; _];
/// The time until which the frees so far count.
static FREES_COUNT_UNTIL: AtomicU64 = AtomicU64::new(0);
static PENDING_FREES: AtomicUsize = AtomicUsize::new(0);

pub fn forget_after_fork() {
    PENDING_FREES.store(0, SeqCst);
}

/// `pool` is None for the GPU's current one. `store` takes the address.
pub fn allocate(
    len: usize,
    pool: Option<usize>,
    stream: usize,
    store: impl FnOnce(usize),
    pass_on: impl FnOnce() -> Result,
) -> Result {
    let is_wanted = || {
        let device = driver::device().ok()?;
        let is_usual = pool.map_or_else(|| driver::current_pool(device), Ok) == driver::default_pool(device)
            && driver::context_of_stream(stream) == driver::context()
            && !driver::is_capturing(stream);
        let is_rare = FREES_COUNT_UNTIL.load(SeqCst) < sys::nanoseconds() + FREES_AT_ONCE * NANOSECONDS_PER_FREE;
        (is_usual && is_rare).then_some(device)
    };
    let ours = (len >= SMALLEST_HANDED_OVER).then(is_wanted).flatten().and_then(|device| {
        let mut table = TABLE.lock();
        let address = agent::start().then(|| table.allocate(len, true))?.ok()?;
        USAGE[device as usize].bytes.fetch_add(len as u64, SeqCst);
        Some(address)
    });
    ours.map(store).map_or_else(pass_on, Ok).inspect(|()| note_highest())
}

fn note_highest() {
    let Some(device) = driver::device().ok().filter(|device| USAGE[*device as usize].bytes.load(SeqCst) != 0) else {
        return;
    };
    let Usage { bytes, highest } = &USAGE[device as usize];
    for (attribute, highest) in CURRENT_BYTES.into_iter().zip(highest) {
        let drivers = driver::default_pool(device).and_then(|pool| driver::pool_attribute(pool, attribute));
        highest.fetch_max(drivers.unwrap_or(0) as u64 + bytes.load(SeqCst), SeqCst);
    }
}

/// None leaves it to `cuMemFree`'s way.
pub fn free_later(address: usize, stream: usize) -> Option<Result> {
    let mut table = TABLE.lock();
    let allocation = table.allocation_at(address)?;
    matches!(allocation.origin, Origin::Plain | Origin::FromPool).then_some(())?;
    if allocation.address != address || allocation.freed_at != 0 || driver::is_capturing(stream) {
        return Some(Err(INVALID_VALUE));
    }
    Some(driver::context_of_stream(stream).and_then(|context| {
        let event = driver::in_context(context, || driver::record_new_event(stream))?;
        forget(allocation);
        // The event ends with that context.
        (allocation.freed_at, allocation.context) = (event, context);
        PENDING_FREES.fetch_add(1, SeqCst);
        agent::wake();
        Ok(())
    }))
}

/// For an allocation that is freed now, or has just been given an event for that.
pub fn forget(allocation: &Allocation) {
    if allocation.freed_at != 0 {
        PENDING_FREES.fetch_sub(1, SeqCst);
    } else if allocation.origin == Origin::FromPool {
        USAGE[allocation.device as usize].bytes.fetch_sub(allocation.len as u64, SeqCst);
        FREES_COUNT_UNTIL.fetch_max(sys::nanoseconds(), SeqCst);
        FREES_COUNT_UNTIL.fetch_add(NANOSECONDS_PER_FREE, SeqCst);
    }
}

pub fn has_pending_frees() -> bool {
    PENDING_FREES.load(SeqCst) != 0
}

/// Frees what the streams are done with.
pub fn finish_frees() {
    if has_pending_frees() {
        let mut table = TABLE.lock();
        let is_due = |allocation: &Allocation| {
            allocation.freed_at != 0 && driver::query_event(allocation.freed_at) != Err(NOT_READY)
        };
        driver::with_relaxed_capture(|| {
            while let Some(allocation) = table.allocations.take(is_due) {
                let _ = driver::destroy_event(allocation.freed_at);
                let _ = table.dismantle(allocation);
            }
        });
    }
}

/// For a GPU that is full. The driver would have reused that memory in the stream's order.
pub fn await_frees() {
    sys::poll_until(LONGEST_WAIT_FOR_FREES, || {
        finish_frees();
        !has_pending_frees()
    });
}

fn usage_of(pool: usize) -> Option<&'static Usage> {
    let is_used = |usage: &Usage| usage.highest.iter().chain([&usage.bytes]).any(|bytes| bytes.load(SeqCst) != 0);
    (0..)
        .zip(&USAGE)
        .find(|(device, usage)| is_used(usage) && driver::default_pool(*device) == Ok(pool))
        .map(|found| found.1)
}

/// What to make of the driver's answer, if that attribute counts bytes.
pub fn correct_attribute(pool: usize, attribute: usize) -> Option<impl Fn(u64) -> u64> {
    let kind = CURRENT_BYTES.iter().position(|current| attribute.wrapping_sub(*current) < 2)?;
    let Usage { bytes, highest } = usage_of(pool)?;
    let is_current = attribute == CURRENT_BYTES[kind];
    Some(
        move |drivers: u64| {
            if is_current { drivers + bytes.load(SeqCst) } else { drivers.max(highest[kind].load(SeqCst)) }
        },
    )
}

/// Setting a high-water mark starts it afresh.
pub fn note_attribute_set(pool: usize, attribute: usize) {
    if let Some((kind, usage)) = CURRENT_BYTES.iter().position(|current| attribute == current + 1).zip(usage_of(pool)) {
        let drivers = driver::pool_attribute(pool, CURRENT_BYTES[kind]).unwrap_or(0) as u64;
        usage.highest[kind].store(drivers + usage.bytes.load(SeqCst), SeqCst);
    }
}
