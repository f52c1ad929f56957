//! Large allocations on a GPU, made of pieces that can be handed to the host. This file serves the
//! driver's calls that would show the difference, and passes on whatever it does not recognise.

mod agent;
mod allocations;
mod attributes;
mod driver;
mod handles;
mod ipc;
mod socket;
mod table;

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::SeqCst;

use crate::control::MAX_GPUS;
use crate::hand_over::{GRANULE, PIECES_PATH};
use crate::sys;
use driver::{Code, INVALID_VALUE, Properties, Result};
use table::{Allocation, TABLE, Table};

/// Smaller memory is cheaper for the driver to copy than for us to hand over.
const SMALLEST: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Other,
    Allocate,
    Free,
    GetRange,
    GetAttribute,
    GetAttributes,
    SetAttribute,
    EnablePeer,
    DestroyContext,
    /// By a reset, or perhaps by a release.
    EndPrimaryContext,
    GetIpcHandle,
    OpenIpcHandle,
    CloseIpcHandle,
    Create,
    Release,
    Map,
    Unmap,
    SetAccess,
    Retain,
    GetProperties,
    Export,
    BindToMulticast,
}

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
        // SAFETY: this is the child's only thread, and `clear` needs no consistent table.
        unsafe { TABLE.take_over() }.clear();
        agent::forget_after_fork();
        ipc::forget_after_fork();
    }
}

fn allocation_at(address: usize) -> Option<Allocation> {
    TABLE.lock().allocation_at(address).copied()
}

/// Where the allocation that holds an address begins, if it is made of pieces.
pub fn start_of(address: usize) -> Option<usize> {
    allocation_at(address).map(|allocation| allocation.address)
}

/// Serves a call of the driver's function at `target`, which `pass_on` makes with any arguments.
///
/// # Safety
/// The arguments must be valid for that function.
pub unsafe fn serve(
    call: Call,
    target: usize,
    arguments: [usize; 6],
    ipc_handle: ipc::Handle,
    pass_on: &dyn Fn([usize; 6]) -> Code,
) -> Code {
    let is_covered = match call {
        Call::Other => false,
        Call::Allocate => coverage() == Coverage::All && !driver::is_old_allocate(target),
        Call::Create => coverage() != Coverage::Nothing,
        Call::OpenIpcHandle => ipc::is_ours(&ipc_handle) && coverage() != Coverage::Nothing,
        _ => may_have_pieces(),
    };
    let checked = |arguments| driver::check(pass_on(arguments));
    // SAFETY: the caller's promise.
    let served = is_covered.then(|| unsafe { on_allocations(call, arguments, ipc_handle, &checked) }).flatten();
    // SAFETY: the same.
    let served = served.or_else(|| is_covered.then(|| unsafe { on_handles(call, arguments, &checked) }).flatten());
    served.map_or_else(|| pass_on(arguments), |outcome| outcome.err().unwrap_or(0))
}

/// # Safety
/// `address` must be null, or have room for the value.
unsafe fn store<T>(address: usize, value: T) {
    if address != 0 {
        // SAFETY: the caller's promise.
        unsafe { (address as *mut T).write_unaligned(value) }
    }
}

/// None leaves the call to the driver.
///
/// # Safety
/// As for `serve`.
unsafe fn on_allocations(
    call: Call,
    arguments @ [a, b, c, d, ..]: [usize; 6],
    ipc_handle: ipc::Handle,
    pass_on: &dyn Fn([usize; 6]) -> Result,
) -> Option<Result> {
    // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
    unsafe {
        Some(match call {
            Call::Allocate | Call::EnablePeer => {
                let mut table = TABLE.lock();
                table.note_current_device().ok()?;
                (call == Call::Allocate && a != 0 && b >= SMALLEST && agent::start()).then_some(())?;
                // After any failure the driver gets its turn, and gives its own answer.
                table.allocate(b, driver::create).ok().map(|allocation| store(a, allocation.address))?;
                Ok(())
            }
            Call::Free => allocations::free(a, false)?,
            Call::CloseIpcHandle => allocations::free(a, true)?,
            Call::GetRange => {
                let allocation = allocation_at(c)?;
                store(a, allocation.address);
                store(b, allocation.len);
                Ok(())
            }
            Call::GetAttribute => {
                let allocation = allocation_at(c)?;
                pass_on(arguments).map(|()| attributes::correct(&allocation, b as u32, a))
            }
            Call::GetAttributes => {
                let allocation = allocation_at(d)?;
                let correct =
                    |at| attributes::correct(&allocation, *(b as *const u32).add(at), *(c as *const usize).add(at));
                pass_on(arguments).map(|()| (0..a as u32 as usize).for_each(correct))
            }
            Call::SetAttribute if b as u32 == attributes::SYNC_MEMOPS && a != 0 => {
                TABLE.lock().allocation_at(c)?.syncs_copies = *(a as *const u8) != 0;
                Ok(())
            }
            Call::Retain => allocation_at(b).map(|_| Err(INVALID_VALUE))?,
            Call::DestroyContext => {
                // Locked throughout, since a new context may get the same address.
                let mut table = TABLE.lock();
                pass_on(arguments).map(|()| table.free_all_in(a))
            }
            Call::EndPrimaryContext => {
                let mut table = TABLE.lock();
                table.allocations.iter().find(|allocation| allocation.device == a as u32)?;
                let context = driver::primary_context(a as u32)?;
                let outcome = pass_on(arguments);
                if outcome.is_ok() && driver::primary_context(a as u32).is_none() {
                    table.free_all_in(context);
                }
                outcome
            }
            Call::GetIpcHandle if a != 0 => ipc::export(TABLE.lock().allocation_at(b)?).map(|handle| store(a, handle)),
            Call::OpenIpcHandle if a != 0 => ipc::open(ipc_handle).map(|address| store(a, address)),
            _ => return None,
        })
    }
}

/// None leaves the call to the driver.
///
/// # Safety
/// As for `serve`.
unsafe fn on_handles(
    call: Call,
    arguments @ [a, b, c, d, e, f]: [usize; 6],
    pass_on: &dyn Fn([usize; 6]) -> Result,
) -> Option<Result> {
    // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
    unsafe {
        Some(match call {
            Call::Create if a != 0 && c != 0 && d == 0 && b >= SMALLEST && b.is_multiple_of(GRANULE) => {
                let (properties, mut table) = (*(c as *const Properties), TABLE.lock());
                (properties.can_be_handed_over() && agent::start()).then_some(())?;
                table.create(b, properties).ok().map(|name| store(a, name))?;
                Ok(())
            }
            Call::Release if Table::is_name(a) => TABLE.lock().release_name(a),
            Call::Map if Table::is_name(d) => TABLE.lock().map(a, b, d, |handle| pass_on([a, b, c, handle, e, f])),
            Call::Unmap => {
                let mut table = TABLE.lock();
                table.mappings.iter().find(|mapping| mapping.address.wrapping_sub(a) < b)?;
                pass_on(arguments).map(|()| table.forget_mappings(a, b))
            }
            Call::SetAccess => {
                let mut table = TABLE.lock();
                pass_on(arguments).map(|()| {
                    let descriptions = (0..d).map(|number| *(c as *const [u32; 3]).add(number));
                    for [_, device, access] in descriptions.filter(|[kind, ..]| *kind == driver::ON_DEVICE) {
                        table.note_access(a, b, device, access);
                    }
                })
            }
            Call::Retain => {
                let mut table = TABLE.lock();
                pass_on(arguments).and_then(|()| table.retain(*(a as *const usize))).map(|handle| store(a, handle))
            }
            Call::GetProperties if Table::is_name(b) => TABLE.lock().named(b).map(|piece| store(a, piece.properties)),
            // Any export waits for the lock, so that the keeper cannot take it for one of the agent's.
            Call::Export | Call::BindToMulticast => {
                let (mut table, mut translated) = (TABLE.lock(), arguments);
                // The handle's place among the arguments depends on the function's version.
                for name in translated[1..if call == Call::Export { 2 } else { 4 }]
                    .iter_mut()
                    .filter(|word| Table::is_name(**word))
                {
                    let Ok(piece) = table.named(*name) else { return Some(Err(INVALID_VALUE)) };
                    (*name, piece.is_shared) = (piece.handle, true);
                }
                pass_on(translated)
            }
            _ => return None,
        })
    }
}
