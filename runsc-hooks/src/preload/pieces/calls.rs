//! Taking the arguments of the driver's calls apart, and storing their results.

use super::driver::{self, BY_DESCRIPTOR, Code, INVALID_VALUE, OUT_OF_MEMORY, Properties, Result, WITHOUT_TIMING};
use super::sharing::{Handle, descriptors, events, ipc};
use super::table::{Allocation, SMALLEST_HANDED_OVER, TABLE, Table};
use super::{Coverage, agent, allocations, attributes, coverage, may_have_pieces, pools};
use crate::hand_over::GRANULE;
use crate::socket::Socket;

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

    Create,
    Release,
    Map,
    Unmap,
    SetAccess,
    Retain,
    GetProperties,
    BindToMulticast,

    AllocateAsync,
    AllocateFromPool,
    FreeAsync,
    /// It shows how much memory is free, or gives some back.
    Measure,
    GetPoolAttribute,
    SetPoolAttribute,
    SetPoolAccess,

    GetIpcHandle,
    OpenIpcHandle,
    CloseIpcHandle,
    Export,
    Import,

    CreateEvent,
    RecordEvent,
    WaitForEvent,
    QueryEvent,
    SynchronizeEvent,
    DestroyEvent,
    GetEventHandle,
    OpenEventHandle,
}

/// One call of the application's. Its arguments are valid for its function.
pub struct Invocation<'a> {
    pub call: Call,
    /// The driver's function.
    pub target: usize,
    pub arguments: [usize; 6],
    /// For the functions that take one by value.
    pub ipc_handle: Handle,
    /// Whether this version of the function takes a null stream for the thread's own.
    pub is_per_thread: bool,
    /// Calls `target`, with any arguments.
    pub pass_on: &'a dyn Fn([usize; 6]) -> Code,
}

/// # Safety
/// `address` must be null, or have room for the value.
unsafe fn store<T>(address: usize, value: T) {
    if address != 0 {
        // SAFETY: the caller's promise.
        unsafe { (address as *mut T).write_unaligned(value) }
    }
}

/// The GPUs among that many `CUmemAccessDesc`, each with its access.
///
/// # Safety
/// They must be there.
unsafe fn accesses(descriptions: usize, count: usize) -> impl Iterator<Item = (u32, u32)> {
    // SAFETY: the caller's promise.
    let all = (0..count).map(move |number| unsafe { *(descriptions as *const [u32; 3]).add(number) });
    all.filter_map(|[kind, device, access]| (kind == driver::ON_DEVICE).then_some((device, access)))
}

fn allocation_at(address: usize) -> Option<Allocation> {
    TABLE.lock().allocation_at(address).copied()
}

/// In each of these, None leaves the call to the driver.
impl Invocation<'_> {
    fn pass_on(&self, arguments: [usize; 6]) -> Result {
        driver::check((self.pass_on)(arguments))
    }

    fn stream(&self, argument: usize) -> usize {
        const THREADS_OWN: usize = 2;
        if argument == 0 && self.is_per_thread { THREADS_OWN } else { argument }
    }

    /// For any call that `share` has left.
    ///
    /// # Safety
    /// The fields must be as they are described.
    pub unsafe fn serve(&self) -> Code {
        let is_covered = match self.call {
            Call::Other => false,
            Call::Allocate => coverage() == Coverage::All && !driver::is_old_allocate(self.target),
            Call::AllocateAsync | Call::AllocateFromPool => coverage() == Coverage::All,
            Call::Create | Call::CreateEvent => coverage() != Coverage::Nothing,
            _ => may_have_pieces(),
        };
        if !is_covered {
            return (self.pass_on)(self.arguments);
        }
        let attempt = || {
            // SAFETY: the caller's promise.
            let served = unsafe {
                self.on_events()
                    .or_else(|| self.on_pools())
                    .or_else(|| self.on_allocations())
                    .or_else(|| self.on_handles())
            };
            served.unwrap_or_else(|| self.pass_on(self.arguments)).err().unwrap_or(0)
        };
        match attempt() {
            OUT_OF_MEMORY if pools::has_pending_frees() => (pools::await_frees(), attempt()).1,
            code => code,
        }
    }

    /// The exports and imports that a checkpoint can bring back.
    ///
    /// # Safety
    /// As for `serve`.
    pub unsafe fn share(&self) -> Option<Code> {
        let [a, b, c, ..] = self.arguments;
        let may_import = || coverage() != Coverage::Nothing;
        // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
        let outcome = unsafe {
            match self.call {
                _ if a == 0 => return None,
                Call::GetIpcHandle if may_have_pieces() => {
                    ipc::export(TABLE.lock().allocation_at(b)?).map(|handle| store(a, handle))
                }
                Call::OpenIpcHandle if self.ipc_handle[0] == ipc::MAGIC && may_import() => {
                    ipc::open(self.ipc_handle).map(|address| store(a, address))
                }
                Call::Export if Table::is_name(b) && c as u32 != BY_DESCRIPTOR => Err(INVALID_VALUE),
                Call::Export if Table::is_name(b) => {
                    descriptors::export(b).map(|descriptor| store(a, descriptor as u32))
                }
                Call::Import if c as u32 == BY_DESCRIPTOR && may_import() => {
                    descriptors::import(&*Socket::borrow(b as u32 as usize)?).map(|name| store(a, name))
                }
                Call::GetEventHandle => events::find(b)?.export().map(|handle| store(a, handle)),
                Call::OpenEventHandle if self.ipc_handle[0] == events::MAGIC && may_import() => {
                    events::open(self.ipc_handle).map(|event| store(a, event))
                }
                _ => return None,
            }
        };
        Some(outcome.err().unwrap_or(0))
    }

    /// # Safety
    /// As for `serve`.
    unsafe fn on_events(&self) -> Option<Result> {
        let arguments @ [a, b, ..] = self.arguments;
        match self.call {
            Call::CreateEvent if a != 0 && b & events::INTERPROCESS != 0 && b & WITHOUT_TIMING != 0 => {
                let create = || self.pass_on([a, b & !events::INTERPROCESS, 0, 0, 0, 0]);
                // SAFETY: the driver has stored the event there.
                return events::create(|| create().map(|()| unsafe { *(a as *const usize) })).ok().map(|_| Ok(()));
            }
            Call::RecordEvent => events::find(a)?.record(self.stream(b)),
            Call::WaitForEvent => events::find(b)?.hold_back(self.stream(a)),
            Call::QueryEvent => events::find(a)?.query(),
            Call::SynchronizeEvent => (events::find(a)?.wait(), Ok(())).1,
            Call::DestroyEvent => (events::forget(a), Ok(())).1,
            _ => return None,
        }
        .and_then(|()| self.pass_on(arguments))
        .into()
    }

    /// # Safety
    /// As for `serve`.
    unsafe fn on_pools(&self) -> Option<Result> {
        let arguments @ [a, b, c, d, ..] = self.arguments;
        let pass_on = || self.pass_on(arguments);
        // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
        unsafe {
            Some(match self.call {
                Call::AllocateAsync if a != 0 => pools::allocate(b, None, self.stream(c), |at| store(a, at), pass_on),
                Call::AllocateFromPool if a != 0 => {
                    pools::allocate(b, Some(c), self.stream(d), |at| store(a, at), pass_on)
                }
                Call::FreeAsync => pools::free_later(a, self.stream(b)).or_else(|| allocations::free(a, false))?,
                Call::Measure => (pools::finish_frees(), pass_on()).1,
                Call::GetPoolAttribute => {
                    let correct = pools::correct_attribute(a, b as u32 as usize)?;
                    pass_on().map(|()| store(c, correct(*(c as *const u64))))
                }
                Call::SetPoolAttribute => pass_on().map(|()| pools::note_attribute_set(a, b as u32 as usize)),
                Call::SetPoolAccess => {
                    pass_on().map(|()| accesses(b, c).for_each(|(device, _)| TABLE.lock().note_device(device)))
                }
                _ => return None,
            })
        }
    }

    /// # Safety
    /// As for `serve`.
    unsafe fn on_allocations(&self) -> Option<Result> {
        let arguments @ [a, b, c, d, ..] = self.arguments;
        let pass_on = || self.pass_on(arguments);
        // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
        unsafe {
            Some(match self.call {
                Call::Allocate | Call::EnablePeer => {
                    let mut table = TABLE.lock();
                    table.note_current_device().ok()?;
                    (self.call == Call::Allocate && a != 0 && b != 0 && agent::start()).then_some(())?;
                    // After any failure the driver gets its turn, and gives its own answer.
                    table.allocate(b, false).ok().map(|address| store(a, address)).map(Ok)?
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
                    pass_on().map(|()| attributes::correct(&allocation, b as u32, a))
                }
                Call::GetAttributes => {
                    let allocation = allocation_at(d)?;
                    let correct =
                        |at| attributes::correct(&allocation, *(b as *const u32).add(at), *(c as *const usize).add(at));
                    pass_on().map(|()| (0..a as u32 as usize).for_each(correct))
                }
                Call::SetAttribute if b as u32 == attributes::SYNC_MEMOPS && a != 0 => {
                    TABLE.lock().allocation_at(c)?.syncs_copies = *(a as *const u8) != 0;
                    Ok(())
                }
                Call::Retain => allocation_at(b).map(|_| Err(INVALID_VALUE))?,
                Call::DestroyContext if a != 0 => {
                    // Locked throughout, since a new context may get the same address.
                    let mut table = TABLE.lock();
                    pass_on().map(|()| table.free_all_in(a))
                }
                Call::EndPrimaryContext => {
                    let mut table = TABLE.lock();
                    (table.devices_in_use >> (a as u32 % u32::BITS) & 1 != 0).then_some(())?;
                    let context = driver::primary_context(a as u32)?;
                    let outcome = pass_on();
                    if outcome.is_ok() && driver::primary_context(a as u32).is_none() {
                        table.free_all_in(context);
                    }
                    outcome
                }
                _ => return None,
            })
        }
    }

    /// # Safety
    /// As for `serve`.
    unsafe fn on_handles(&self) -> Option<Result> {
        let arguments @ [a, b, c, d, e, f] = self.arguments;
        let pass_on = |arguments| self.pass_on(arguments);
        // SAFETY: each pointer that is used is one of the call's, with the type that the driver's API gives it.
        unsafe {
            Some(match self.call {
                Call::Create if a != 0 && c != 0 && d == 0 && b != 0 && b.is_multiple_of(GRANULE) => {
                    let (properties, mut table) = (*(c as *const Properties), TABLE.lock());
                    let is_wanted = b >= SMALLEST_HANDED_OVER || properties.handle_types == BY_DESCRIPTOR;
                    (is_wanted && properties.can_be_handed_over() && agent::start()).then_some(())?;
                    table.create(b, properties).ok().map(|name| store(a, name)).map(Ok)?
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
                    let note = |(device, access)| table.note_access(a, b, device, access);
                    pass_on(arguments).map(|()| accesses(c, d).for_each(note))
                }
                Call::Retain => {
                    let mut table = TABLE.lock();
                    pass_on(arguments).and_then(|()| table.retain(*(a as *const usize))).map(|handle| store(a, handle))
                }
                Call::GetProperties if Table::is_name(b) => {
                    TABLE.lock().named(b).map(|piece| store(a, piece.properties))
                }

                // Any export waits for the lock, so that the keeper cannot take it for one of the agent's.
                Call::Export | Call::BindToMulticast => {
                    let (mut table, mut translated) = (TABLE.lock(), arguments);
                    // The handle's place among the arguments depends on the function's version.
                    let places = &mut translated[1..if self.call == Call::Export { 2 } else { 4 }];
                    for name in places.iter_mut().filter(|word| Table::is_name(**word)) {
                        let Ok(piece) = table.named(*name) else { return Some(Err(INVALID_VALUE)) };
                        piece.change(|piece| piece.stays = true);
                        *name = piece.handle;
                    }
                    pass_on(translated)
                }
                _ => return None,
            })
        }
    }
}
