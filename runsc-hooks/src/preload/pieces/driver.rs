//! The driver's calls that pieces are made with. They go straight to it, past our own wrappers.

use core::ffi::CStr;
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use crate::preload::loader;
use crate::sys::File;

pub type Code = u32;
pub type Result<T = ()> = core::result::Result<T, Code>;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const INVALID_CONTEXT: Code = 201;
pub const OPERATING_SYSTEM: Code = 304;
pub const INVALID_HANDLE: Code = 400;
pub const NOT_READY: Code = 600;

const PINNED: u32 = 1;
pub const ON_DEVICE: u32 = 1;
pub const BY_DESCRIPTOR: u32 = 1;
pub const READ_WRITE: u32 = 3;
pub const WITHOUT_TIMING: usize = 2;

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Properties {
    kind: u32,
    pub handle_types: u32,
    location_kind: u32,
    pub device: u32,
    for_windows: usize,
    compression: u8,
    is_rdma_capable: u8,
    usage: u16,
    reserved: [u8; 4],
}

impl Properties {
    /// Those of the memory that `cuMemAlloc` gives.
    pub fn plain(device: u32) -> Self {
        const RDMA_WITH_VIRTUAL_MEMORY: usize = 110;
        let is_rdma_capable = device_has(RDMA_WITH_VIRTUAL_MEMORY, device).into();
        Self { kind: PINNED, location_kind: ON_DEVICE, device, is_rdma_capable, ..Self::default() }
    }

    /// Not host memory, compressed memory, a pool of tiles, or what a fabric may share.
    pub fn can_be_handed_over(&self) -> bool {
        let plain = Self { kind: PINNED, location_kind: ON_DEVICE, ..Self::default() };
        self.handle_types & !BY_DESCRIPTOR == 0
            && Self { handle_types: 0, device: 0, is_rdma_capable: 0, ..*self } == plain
    }
}

macro_rules! functions {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy)]
        enum Function { $($variant),* }
        const NAMES: &[&CStr] = &[$($name),*];
    };
}

functions! {
    Allocate = c"cuMemAlloc_v2",
    Free = c"cuMemFree_v2",
    Reserve = c"cuMemAddressReserve",
    FreeAddresses = c"cuMemAddressFree",
    Create = c"cuMemCreate",
    Release = c"cuMemRelease",
    Map = c"cuMemMap",
    Unmap = c"cuMemUnmap",
    SetAccess = c"cuMemSetAccess",
    Export = c"cuMemExportToShareableHandle",
    Import = c"cuMemImportFromShareableHandle",
    GetContext = c"cuCtxGetCurrent",
    SetContext = c"cuCtxSetCurrent",
    GetDevice = c"cuCtxGetDevice",
    Synchronize = c"cuCtxSynchronize",
    CountDevices = c"cuDeviceGetCount",
    DeviceAttribute = c"cuDeviceGetAttribute",
    CanAccessPeer = c"cuDeviceCanAccessPeer",
    PrimaryState = c"cuDevicePrimaryCtxGetState",
    RetainPrimary = c"cuDevicePrimaryCtxRetain",
    ReleasePrimary = c"cuDevicePrimaryCtxRelease_v2",
    ExchangeCaptureMode = c"cuThreadExchangeStreamCaptureMode",
    GetProperties = c"cuMemGetAllocationPropertiesFromHandle",
    DefaultPool = c"cuDeviceGetDefaultMemPool",
    CurrentPool = c"cuDeviceGetMemPool",
    PoolAttribute = c"cuMemPoolGetAttribute",
    ContextOfStream = c"cuStreamGetCtx",
    IsCapturing = c"cuStreamIsCapturing",
    CreateEvent = c"cuEventCreate",
    RecordEvent = c"cuEventRecord",
    QueryEvent = c"cuEventQuery",
    DestroyEvent = c"cuEventDestroy_v2",
    RegisterHostMemory = c"cuMemHostRegister_v2",
    AddressOfHostMemory = c"cuMemHostGetDevicePointer_v2",
    WriteValue = c"cuStreamWriteValue32_v2",
    WaitForValue = c"cuStreamWaitValue32_v2",
    // It is never called.
    AllocateIn32Bits = c"cuMemAlloc",
}

static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; _];

/// Whether the driver has them all. It takes the loader's lock, so ours must not be held.
pub fn load() -> bool {
    NAMES.iter().zip(&ADDRESSES).all(|(name, address)| {
        address.store(loader::driver_symbol(name), SeqCst);
        address.load(SeqCst) != 0
    })
}

/// The first version of `cuMemAlloc`, whose pointers have 32 bits.
pub fn is_old_allocate(address: usize) -> bool {
    address == ADDRESSES[Function::AllocateIn32Bits as usize].load(SeqCst)
}

pub fn check(code: Code) -> Result {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// # Safety
/// The arguments must be those of the function, and valid.
unsafe fn call<const N: usize>(function: Function, arguments: [usize; N]) -> Result {
    type Any = Option<unsafe extern "C" fn(usize, usize, usize, usize, usize) -> Code>;
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the caller's promise; spare argument registers are ignored.
    unsafe {
        let function = transmute::<usize, Any>(ADDRESSES[function as usize].load(SeqCst)).ok_or(INVALID_VALUE)?;
        check(function(at(0), at(1), at(2), at(3), at(4)))
    }
}

/// # Safety
/// The function must take room for a result of at most a word, and then these arguments.
unsafe fn get<const N: usize>(function: Function, arguments: [usize; N]) -> Result<usize> {
    let (mut result, at) = (0, |index: usize| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    unsafe { call(function, [&raw mut result as usize, at(0), at(1), at(2), at(3)]) }.map(|()| result)
}

/// Safe forms of calls whose arguments are integers, or point to locals.
macro_rules! wrap {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$doc])*
        $visibility fn $name($($argument: $type),*) -> $result {
            // SAFETY: these are the function's arguments. The driver checks handles and GPU addresses itself.
            unsafe { $body }
        }
    )*};
}

wrap! {
    pub fn reserve(len: usize) -> Result<usize> = get(Function::Reserve, [len, 0, 0, 0]);
    pub fn free_addresses(address: usize, len: usize) -> Result = call(Function::FreeAddresses, [address, len]);
    /// It can be exported, whatever the properties say.
    pub fn create(len: usize, properties: Properties) -> Result<usize> = {
        let properties = Properties { handle_types: BY_DESCRIPTOR, ..properties };
        get(Function::Create, [len, &raw const properties as usize, 0])
    };
    pub fn release(handle: usize) -> Result = call(Function::Release, [handle]);
    pub fn map(address: usize, len: usize, handle: usize) -> Result = call(Function::Map, [address, len, 0, handle, 0]);
    pub fn unmap(address: usize, len: usize) -> Result = call(Function::Unmap, [address, len]);
    pub fn set_access(address: usize, len: usize, device: u32, access: u32) -> Result = {
        let description = [ON_DEVICE, device, access];
        call(Function::SetAccess, [address, len, description.as_ptr() as usize, 1])
    };
    pub fn export(handle: usize) -> Result<File> = get(Function::Export, [handle, BY_DESCRIPTOR as usize, 0]).map(File);
    pub fn import(file: &File) -> Result<usize> = get(Function::Import, [file.0, BY_DESCRIPTOR as usize]);
    pub fn context() -> Result<usize> = get(Function::GetContext, []);
    fn set_context(context: usize) -> Result = call(Function::SetContext, [context]);
    pub fn device() -> Result<u32> = get(Function::GetDevice, []).map(|device| device as u32);
    pub fn device_count() -> u32 = get(Function::CountDevices, []).unwrap_or(0) as u32;
    pub fn device_has(attribute: usize, device: u32) -> bool =
        get(Function::DeviceAttribute, [attribute, device as usize]) == Ok(1);
    pub fn can_access_peer(device: u32, peer: u32) -> bool =
        get(Function::CanAccessPeer, [device as usize, peer as usize]) == Ok(1);
    /// None unless it is active.
    pub fn primary_context(device: u32) -> Option<usize> = {
        let (mut flags, mut is_active) = (0u32, 0u32);
        call(Function::PrimaryState, [device as usize, &raw mut flags as usize, &raw mut is_active as usize]).ok()?;
        let context = (is_active != 0).then(|| get(Function::RetainPrimary, [device as usize]).ok())??;
        call(Function::ReleasePrimary, [device as usize]).ok().map(|()| context)
    };
    /// Returns the mode that this thread had.
    fn exchange_capture_mode(mode: u32) -> u32 = {
        let mut mode = mode;
        let _ = call(Function::ExchangeCaptureMode, [&raw mut mode as usize]);
        mode
    };
    pub fn allocate(len: usize) -> Result<usize> = get(Function::Allocate, [len]);
    /// A free of the driver's own waits just as the application expects. `cuCtxSynchronize` would also
    /// spoil the capture of a graph, so it is only for a GPU that is too full for that.
    fn wait_as_free_does(len: usize) -> Result = match allocate(len) {
        Ok(address) => call(Function::Free, [address]),
        Err(OUT_OF_MEMORY) => call(Function::Synchronize, []),
        Err(code) => Err(code),
    };
    pub fn properties_of(handle: usize) -> Result<Properties> = {
        let mut properties = Properties::default();
        call(Function::GetProperties, [&raw mut properties as usize, handle]).map(|()| properties)
    };
    pub fn default_pool(device: u32) -> Result<usize> = get(Function::DefaultPool, [device as usize]);
    pub fn current_pool(device: u32) -> Result<usize> = get(Function::CurrentPool, [device as usize]);
    pub fn pool_attribute(pool: usize, attribute: usize) -> Result<usize> = {
        let mut value = 0;
        call(Function::PoolAttribute, [pool, attribute, &raw mut value as usize]).map(|()| value)
    };
    pub fn context_of_stream(stream: usize) -> Result<usize> = {
        let mut context = 0;
        call(Function::ContextOfStream, [stream, &raw mut context as usize]).map(|()| context)
    };
    /// In doubt it is.
    pub fn is_capturing(stream: usize) -> bool = {
        let mut status = 0u32;
        call(Function::IsCapturing, [stream, &raw mut status as usize]).is_err() || status != 0
    };
    pub fn create_event() -> Result<usize> = get(Function::CreateEvent, [WITHOUT_TIMING]);
    pub fn record_new_event(stream: usize) -> Result<usize> = {
        let event = create_event()?;
        call(Function::RecordEvent, [event, stream]).inspect_err(|_| _ = destroy_event(event)).map(|()| event)
    };
    pub fn query_event(event: usize) -> Result = call(Function::QueryEvent, [event]);
    pub fn destroy_event(event: usize) -> Result = call(Function::DestroyEvent, [event]);
    /// Where the GPUs see host memory that is never unmapped. It is registered if it is not that any more.
    pub fn share_with_gpus(address: usize, len: usize) -> Result<usize> = {
        const PORTABLE_AND_MAPPED: usize = 3;
        get(Function::AddressOfHostMemory, [address, 0]).or_else(|_| {
            call(Function::RegisterHostMemory, [address, len, PORTABLE_AND_MAPPED])?;
            get(Function::AddressOfHostMemory, [address, 0])
        })
    };
    pub fn write_in_stream(stream: usize, address: usize, value: u32) -> Result =
        call(Function::WriteValue, [stream, address, value as usize, 0]);
    /// The stream goes on once the word has counted up to `value`.
    pub fn wait_in_stream(stream: usize, address: usize, value: u32) -> Result =
        call(Function::WaitForValue, [stream, address, value as usize, 0]);
}

/// The calls in `work` do not spoil another thread's capture of a graph.
pub fn with_relaxed_capture<T>(work: impl FnOnce() -> T) -> T {
    const RELAXED: u32 = 2;
    let (mode, outcome) = (exchange_capture_mode(RELAXED), work());
    exchange_capture_mode(mode);
    outcome
}

pub fn in_context<T>(wanted: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let current = context()?;
    if current == wanted {
        return work();
    }
    set_context(wanted)?;
    let outcome = work();
    set_context(current).and(outcome)
}

/// Returns once the work that has been submitted in a context has ended, as a free of `len` bytes would.
pub fn wait_for(owner: usize, len: usize) -> Result {
    in_context(owner, || wait_as_free_does(len))
}
