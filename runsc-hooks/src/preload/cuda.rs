//! Standing in front of the driver's calls that make, describe or share GPU memory. Shared and managed
//! memory is counted here, and `pieces` serves what concerns its own.
//!
//! Programs reach them through the linker, `dlsym` or `cuGetProcAddress`, and each way can lead
//! to several versions of a function. So every version that is met gets a wrapper of its own.

use core::ffi::{CStr, c_char};
use core::mem::transmute;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::loader::{self, RTLD_DEFAULT, RTLD_NEXT};
use super::pieces::{self, Call, Invocation};
use super::special_memory::{self, Name};
use super::{channel, gate};
use crate::channel::{Special, Word};

const NOT_INITIALIZED: u32 = 3;
const FABRIC_HANDLE: u32 = 8;
/// A flag of `cuGetProcAddress`.
const PER_THREAD_STREAM: usize = 2;

/// `cuIpcOpenMemHandle` takes this on the stack. The other functions ignore it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle([usize; 8]);

/// Fits every watched function.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, IpcHandle) -> u32;

#[derive(Clone, Copy)]
enum Effect {
    None,
    LooksUp,
    MakesPointer(Special),
    MakesHandle(Special),
    ExportsPointer,
    ExportsHandle,
    ImportsPool,
    Maps,
    Unmaps,
    FreesPointer,
    ReleasesHandle,
    DestroysPool,
    DestroysContext,
    ResetsDevice,
    PinsHostMemory,
    Synchronizes,
}

/// By the names without their versions.
const WATCHED: [(&str, Effect, Call); 49] = [
    ("cuGetProcAddress", Effect::LooksUp, Call::Other),
    ("cuMemAlloc", Effect::None, Call::Allocate),
    ("cuMemAllocManaged", Effect::MakesPointer(Special::Managed), Call::Other),
    ("cuMemFree", Effect::FreesPointer, Call::Free),
    ("cuMemFreeAsync", Effect::FreesPointer, Call::FreeAsync),
    ("cuMemAllocAsync", Effect::None, Call::AllocateAsync),
    ("cuMemAllocFromPoolAsync", Effect::None, Call::AllocateFromPool),
    ("cuMemGetInfo", Effect::None, Call::Measure),
    ("cuMemPoolTrimTo", Effect::None, Call::Measure),
    ("cuMemPoolGetAttribute", Effect::None, Call::GetPoolAttribute),
    ("cuMemPoolSetAttribute", Effect::None, Call::SetPoolAttribute),
    ("cuMemPoolSetAccess", Effect::None, Call::SetPoolAccess),
    ("cuMemHostAlloc", Effect::PinsHostMemory, Call::Other),
    ("cuMemAllocHost", Effect::PinsHostMemory, Call::Other),
    ("cuMemHostRegister", Effect::PinsHostMemory, Call::Other),
    ("cuEventCreate", Effect::None, Call::CreateEvent),
    ("cuEventRecord", Effect::None, Call::RecordEvent),
    ("cuEventRecordWithFlags", Effect::None, Call::RecordEvent),
    ("cuStreamWaitEvent", Effect::None, Call::WaitForEvent),
    ("cuEventQuery", Effect::None, Call::QueryEvent),
    ("cuEventSynchronize", Effect::None, Call::SynchronizeEvent),
    ("cuEventDestroy", Effect::None, Call::DestroyEvent),
    ("cuIpcGetEventHandle", Effect::None, Call::GetEventHandle),
    ("cuIpcOpenEventHandle", Effect::None, Call::OpenEventHandle),
    ("cuMemGetAddressRange", Effect::None, Call::GetRange),
    ("cuPointerGetAttribute", Effect::None, Call::GetAttribute),
    ("cuPointerGetAttributes", Effect::None, Call::GetAttributes),
    ("cuPointerSetAttribute", Effect::None, Call::SetAttribute),
    ("cuIpcGetMemHandle", Effect::ExportsPointer, Call::GetIpcHandle),
    ("cuIpcOpenMemHandle", Effect::MakesPointer(Special::IpcImport), Call::OpenIpcHandle),
    ("cuIpcCloseMemHandle", Effect::FreesPointer, Call::CloseIpcHandle),
    ("cuMemCreate", Effect::None, Call::Create),
    ("cuMemRelease", Effect::ReleasesHandle, Call::Release),
    ("cuMemMap", Effect::Maps, Call::Map),
    ("cuMemUnmap", Effect::Unmaps, Call::Unmap),
    ("cuMemSetAccess", Effect::None, Call::SetAccess),
    ("cuMemRetainAllocationHandle", Effect::None, Call::Retain),
    ("cuMemGetAllocationPropertiesFromHandle", Effect::None, Call::GetProperties),
    ("cuMemExportToShareableHandle", Effect::ExportsHandle, Call::Export),
    ("cuMemImportFromShareableHandle", Effect::MakesHandle(Special::HandleImport), Call::Import),
    ("cuMemPoolImportFromShareableHandle", Effect::ImportsPool, Call::Other),
    ("cuMemPoolDestroy", Effect::DestroysPool, Call::Other),
    ("cuMulticastCreate", Effect::MakesHandle(Special::Multicast), Call::Other),
    ("cuMulticastBindMem", Effect::None, Call::BindToMulticast),
    ("cuCtxEnablePeerAccess", Effect::None, Call::EnablePeer),
    ("cuCtxDestroy", Effect::DestroysContext, Call::DestroyContext),
    ("cuDevicePrimaryCtxReset", Effect::ResetsDevice, Call::EndPrimaryContext),
    ("cuDevicePrimaryCtxRelease", Effect::None, Call::EndPrimaryContext),
    ("cuCtxSynchronize", Effect::Synchronizes, Call::Other),
];
/// Of one function: its versions, with and without a stream for each thread, and those of other interposers.
const VERSIONS: usize = 6;

/// The driver's function behind each wrapper, or 0.
static TARGETS: [[AtomicUsize; VERSIONS]; WATCHED.len()] = [const { [const { AtomicUsize::new(0) }; _] }; _];
/// For each of those, whether it takes a null stream for the thread's own.
static PER_THREAD: [[AtomicBool; VERSIONS]; WATCHED.len()] = [const { [const { AtomicBool::new(false) }; _] }; _];

unsafe extern "C" fn wrapper<const NUMBER: usize, const VERSION: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    handle: IpcHandle,
) -> u32 {
    // SAFETY: a wrapper is handed out only with its target set, and stands in for it.
    unsafe { observe(NUMBER, VERSION, [a, b, c, d, e, f], handle) }
}

macro_rules! wrappers {
    ($($number:literal)*) => {
        [$([wrapper::<$number, 0>, wrapper::<$number, 1>, wrapper::<$number, 2>,
            wrapper::<$number, 3>, wrapper::<$number, 4>, wrapper::<$number, 5>]),*]
    };
}
static WRAPPERS: [[Function; VERSIONS]; WATCHED.len()] = wrappers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36
        37 38 39 40 41 42 43 44 45 46 47 48);

fn number_of(name: &CStr) -> Option<usize> {
    let plain = name.to_bytes().split(|byte| *byte == b'_').next()?;
    WATCHED.iter().position(|(watched, ..)| watched.as_bytes() == plain)
}

/// What to hand out in place of the function of that name at `address`.
fn wrap(name: &CStr, address: usize) -> usize {
    wrap_version(name, address, name.to_bytes().ends_with(b"_ptsz"))
}

fn wrap_version(name: &CStr, address: usize, is_per_thread: bool) -> usize {
    let Some(number) = number_of(name).filter(|_| address != 0 && !loader::is_in_this_library(address)) else {
        let is_gated =
            address != 0 && number_of(name).is_none() && gate::applies_to(name.to_bytes()) && pieces::are_wanted();
        return if is_gated { gate::stub_for(address) } else { address };
    };
    let claim = |target: &AtomicUsize| {
        target.compare_exchange(0, address, SeqCst, SeqCst).err().is_none_or(|old| old == address)
    };
    TARGETS[number].iter().position(claim).map_or(address, |version| {
        PER_THREAD[number][version].store(is_per_thread, SeqCst);
        WRAPPERS[number][version] as usize
    })
}

/// The function that a call of `dlsym` goes on to, with its caller unchanged.
///
/// # Safety
/// `name` must be NUL-terminated.
pub unsafe extern "C" fn route_dlsym(library: usize, name: *const c_char) -> usize {
    // SAFETY: the caller's promise. Sanitizers come here before libc's `strlen` can be called.
    let name = unsafe { (*name == b'c' as c_char && *name.add(1) == b'u' as c_char).then(|| CStr::from_ptr(name)) };
    let is_watched = name.is_some_and(|name| number_of(name).is_some() || gate::applies_to(name.to_bytes()));
    if is_watched && library != RTLD_NEXT { look_up as *const () as usize } else { loader::real_dlsym() }
}

unsafe extern "C" fn look_up(library: usize, name: *const c_char) -> usize {
    // SAFETY: these are the arguments of a call of `dlsym`.
    unsafe {
        let name = CStr::from_ptr(name);
        let address = loader::symbol_in(library, name);
        // Our own definitions must not make a program believe that it has a driver. And the caller
        // may be a plug-in, which would have found a libcuda that only it has loaded.
        if (address == 0 && library == RTLD_DEFAULT) || (address != 0 && loader::is_in_this_library(address)) {
            return match loader::driver_symbol(name) {
                0 => loader::symbol_in(RTLD_NEXT, name),
                address => wrap(name, address),
            };
        }
        wrap(name, address)
    }
}

/// Serves a call that the linker has bound to us. `known` remembers the wrapper.
///
/// # Safety
/// The arguments must be valid for the driver's function of that name.
pub unsafe fn call_linked(name: &CStr, known: &AtomicUsize, [a, b, c, d, e, f]: [usize; 6], handle: IpcHandle) -> u32 {
    if known.load(SeqCst) == 0 {
        known.store(wrap(name, loader::load_driver_symbol(name)), SeqCst);
    }
    match known.load(SeqCst) {
        0 => NOT_INITIALIZED,
        // SAFETY: the caller's promise.
        function => unsafe { transmute::<usize, Function>(function)(a, b, c, d, e, f, handle) },
    }
}

/// The first result of one of the driver's queries, or 0.
///
/// # Safety
/// The function must take room for up to two results, and then an integer.
unsafe fn query(name: &CStr, argument: usize) -> usize {
    let (mut first, mut second) = (0, 0);
    let function = loader::driver_symbol(name);
    if function != 0 {
        // SAFETY: the caller's promise; spare argument registers are ignored.
        unsafe {
            transmute::<usize, unsafe extern "C" fn(&mut usize, &mut usize, usize)>(function)(
                &mut first,
                &mut second,
                argument,
            )
        };
    }
    first
}

fn pointer(address: usize) -> Name {
    // SAFETY: each takes room for its result.
    unsafe { Name::Pointer { address, context: query(c"cuCtxGetCurrent", 0), device: query(c"cuCtxGetDevice", 0) } }
}

fn is_pointer(wanted: usize) -> impl Fn(Name) -> bool {
    move |name| matches!(name, Name::Pointer { address, .. } if address == wanted)
}

/// # Safety
/// That version of the watched function must be known, and the arguments valid for it.
#[inline(never)]
unsafe fn observe(number: usize, version: usize, arguments @ [a, b, c, d, ..]: [usize; 6], handle: IpcHandle) -> u32 {
    let (mut code, (_, effect, call)) = (0, WATCHED[number]);
    let (target, is_per_thread) = (TARGETS[number][version].load(SeqCst), PER_THREAD[number][version].load(SeqCst));
    // SAFETY: the caller's promise. `pieces` changes only handles and flags.
    let pass_on =
        |[a, b, c, d, e, f]: [usize; 6]| unsafe { transmute::<usize, Function>(target)(a, b, c, d, e, f, handle) };
    let invocation = Invocation { call, target, arguments, ipc_handle: handle.0, is_per_thread, pass_on: &pass_on };
    gate::wait();
    if !matches!(effect, Effect::LooksUp) && channel(Word::HasUsedGpu).load(SeqCst) == 0 {
        channel(Word::HasUsedGpu).store(1, SeqCst);
    }
    // SAFETY: the caller's promise.
    if let Some(code) = unsafe { invocation.share() } {
        return code;
    }
    let mut call = || {
        // SAFETY: the caller's promise.
        code = unsafe { invocation.serve() };
        code == 0
    };
    // SAFETY: it is used only after a call that has stored its result there.
    let result = || unsafe { *(a as *const usize) };
    match effect {
        Effect::None => drop(call()),
        Effect::Synchronizes => gate::synchronize(|| _ = call()),
        Effect::LooksUp => {
            if call() {
                // SAFETY: it has succeeded, so it got a name and room for an address.
                let (name, address) = unsafe { (CStr::from_ptr(a as *const c_char), &mut *(b as *mut usize)) };
                *address = wrap_version(name, *address, d & PER_THREAD_STREAM != 0);
            }
        }
        Effect::MakesPointer(kind) => special_memory::add(kind, || call().then(|| pointer(result()))),
        Effect::MakesHandle(kind) => special_memory::add(kind, || call().then(|| Name::Handle(result()))),
        Effect::ImportsPool => special_memory::add(Special::HandleImport, || call().then(|| Name::Pool(result()))),
        Effect::ExportsPointer => {
            // SAFETY: it takes room for its result.
            channel(Word::DriverVersion).store(unsafe { query(c"cuDriverGetVersion", 0) } as u64, SeqCst);
            special_memory::add(Special::IpcExport, || {
                // SAFETY: it takes room for a base and a size, and an address. A whole allocation is exported.
                let base = call().then(|| unsafe { query(c"cuMemGetAddressRange_v2", b) })?;
                special_memory::find(is_pointer(base)).is_none().then(|| pointer(base))
            });
        }
        Effect::ExportsHandle => {
            let kind = if c as u32 == FABRIC_HANDLE { Special::FabricExport } else { Special::HandleExport };
            let is_new = || special_memory::find(|name| name == Name::Handle(b)).is_none();
            special_memory::add(kind, || (call() && is_new()).then_some(Name::Handle(b)));
        }
        Effect::Maps => match special_memory::find(|name| name == Name::Handle(d)) {
            Some(kind) => special_memory::add(kind, || call().then_some(Name::Mapping(a))),
            None => drop(call()),
        },
        Effect::Unmaps => {
            let is_inside = |name| matches!(name, Name::Mapping(address) if address.wrapping_sub(a) < b);
            special_memory::remove(usize::MAX, is_inside, call);
        }
        // The driver counts how often a handle was opened.
        Effect::FreesPointer => special_memory::remove(1, is_pointer(a), call),
        Effect::ReleasesHandle => special_memory::remove(1, |name| name == Name::Handle(a), call),
        Effect::DestroysPool => special_memory::remove(1, |name| name == Name::Pool(a), call),
        Effect::DestroysContext => {
            special_memory::remove(
                usize::MAX,
                |name| matches!(name, Name::Pointer { context, .. } if context == a),
                call,
            );
        }
        Effect::PinsHostMemory => _ = call().then(|| channel(Word::PinnedBytes).fetch_add(b as u64, SeqCst)),
        Effect::ResetsDevice => {
            let is_on_it = |name| matches!(name, Name::Pointer { device, .. } if device as u32 == a as u32);
            special_memory::remove(usize::MAX, is_on_it, call);
        }
    }
    code
}
