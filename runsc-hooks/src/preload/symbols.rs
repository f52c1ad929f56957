//! The functions that the library stands in front of. Each keeps the contract of its C namesake,
//! which is the safety argument of every block here.

use core::ffi::{CStr, c_int};
use core::sync::atomic::AtomicUsize;

use crate::preload::cuda::{self, IpcHandle};
use crate::preload::{self, gate, mappings};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = preload::start;

export! {
    fn memcpy(target: *mut u8, source: *const u8, len: usize) -> *mut u8 = preload::copy(target, source, len);
    fn munmap(address: usize, len: usize) -> c_int = mappings::unmap(address, len);
    fn mprotect(address: usize, len: usize, access: c_int) -> c_int = mappings::protect(address, len, access);
    fn mremap(address: usize, len: usize, new_len: usize, flags: c_int, target: usize) -> usize =
        mappings::remap(address, len, new_len, flags, target);
    fn pthread_rwlock_rdlock(lock: usize) -> c_int = gate::read_lock(lock);
}

/// Passes the return address on as a seventh argument.
macro_rules! export_mmap {
    ($($name:ident)*) => {$(
        export_in_assembly!($name, mappings::map,
            "push qword ptr [rsp]", ".cfi_def_cfa_offset 16", "call {}", "pop rcx", ".cfi_def_cfa_offset 8", "ret");
    )*};
}
export_mmap!(mmap mmap64);

// It ends in a jump, since libc's `dlsym` goes by its return address.
export_in_assembly!(
    dlsym,
    cuda::route_dlsym,
    "push rdi; push rsi; push rdx",
    ".cfi_def_cfa_offset 32",
    "call {}",
    "pop rdx; pop rsi; pop rdi",
    ".cfi_def_cfa_offset 8",
    "jmp rax"
);

macro_rules! export_driver_calls {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, handle: IpcHandle) -> u32 {
            static KNOWN: AtomicUsize = AtomicUsize::new(0);
            // SAFETY: the name has one NUL, and the caller keeps the driver's contract.
            unsafe {
                let name = CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes());
                cuda::call_linked(name, &KNOWN, [a, b, c, d, e, f], handle)
            }
        }
    )*};
}
export_driver_calls!(
    cuGetProcAddress cuGetProcAddress_v2 cuMemAllocManaged cuMemFree_v2 cuMemFreeAsync cuMemFreeAsync_ptsz
    cuIpcGetMemHandle cuIpcOpenMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle
    cuMemExportToShareableHandle cuMemImportFromShareableHandle cuMemMap cuMemUnmap cuMemRelease
    cuMemPoolImportFromShareableHandle cuMemPoolDestroy cuMulticastCreate cuCtxDestroy_v2 cuDevicePrimaryCtxReset_v2
    cuMemAlloc_v2 cuMemGetAddressRange_v2 cuPointerGetAttribute cuPointerGetAttributes cuPointerSetAttribute
    cuMemCreate cuMemRetainAllocationHandle cuMemGetAllocationPropertiesFromHandle cuMulticastBindMem
    cuMulticastBindMem_v2 cuMemSetAccess cuCtxEnablePeerAccess cuDevicePrimaryCtxRelease_v2
    cuMemAllocAsync cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz cuMemGetInfo_v2
    cuMemPoolTrimTo cuMemPoolGetAttribute cuMemPoolSetAttribute cuMemPoolSetAccess
    cuMemHostAlloc cuMemAllocHost_v2 cuMemHostRegister_v2
    cuEventCreate cuEventRecord cuEventRecord_ptsz cuEventRecordWithFlags cuEventRecordWithFlags_ptsz cuEventQuery
    cuStreamWaitEvent cuStreamWaitEvent_ptsz cuEventSynchronize cuEventDestroy_v2 cuIpcGetEventHandle
    cuIpcOpenEventHandle cuCtxSynchronize cuCtxSynchronize_v2
);
// These only wait at the gate.
export_driver_calls!(
    cuMemcpy cuMemcpy_ptds cuMemcpyPeer cuMemcpyPeer_ptds cuMemcpy3DPeer cuMemcpy3DPeer_ptds cuMemcpyHtoD_v2
    cuMemcpyHtoD_v2_ptds cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds cuMemcpyDtoD_v2 cuMemcpyDtoD_v2_ptds cuMemcpy2D_v2
    cuMemcpy2D_v2_ptds cuMemcpy2DUnaligned_v2 cuMemcpy2DUnaligned_v2_ptds cuMemcpy3D_v2 cuMemcpy3D_v2_ptds
    cuMemsetD8_v2 cuMemsetD8_v2_ptds cuMemsetD16_v2 cuMemsetD16_v2_ptds cuMemsetD32_v2 cuMemsetD32_v2_ptds
    cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds
    cuMemcpyAsync cuMemcpyAsync_ptsz cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz cuMemcpy3DPeerAsync
    cuMemcpy3DPeerAsync_ptsz cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz cuMemcpyDtoHAsync_v2
    cuMemcpyDtoHAsync_v2_ptsz cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz cuMemcpy2DAsync_v2
    cuMemcpy2DAsync_v2_ptsz cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz cuMemsetD8Async cuMemsetD8Async_ptsz
    cuMemsetD16Async cuMemsetD16Async_ptsz cuMemsetD32Async cuMemsetD32Async_ptsz cuMemsetD2D8Async
    cuMemsetD2D8Async_ptsz cuMemsetD2D16Async cuMemsetD2D16Async_ptsz cuMemsetD2D32Async cuMemsetD2D32Async_ptsz
    cuStreamWriteValue32_v2 cuStreamWriteValue32_v2_ptsz cuStreamWriteValue64_v2 cuStreamWriteValue64_v2_ptsz
    cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz
    cuTensorMapEncodeTiled cuTensorMapEncodeIm2col cuTexObjectCreate cuGraphAddMemcpyNode cuGraphAddMemsetNode
    cuMemGetAccess
);
