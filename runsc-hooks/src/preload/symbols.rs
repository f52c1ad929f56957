//! The functions that the library stands in front of. Each keeps the contract of its C namesake,
//! which is the safety argument of every block here.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicUsize;

use crate::preload::children::{self, Strings, own_environment, start_program};
use crate::preload::cuda::{self, IpcHandle};
use crate::preload::{self, gate, mappings};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = preload::start;

/// AddressSanitizer otherwise refuses to start behind any preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract.
            unsafe { $body }
        }
    )*};
}

export! {
    fn memcpy(target: *mut u8, source: *const u8, len: usize) -> *mut u8 = preload::copy(target, source, len);
    fn munmap(address: usize, len: usize) -> c_int = mappings::unmap(address, len);
    fn mprotect(address: usize, len: usize, access: c_int) -> c_int = mappings::protect(address, len, access);
    fn mremap(address: usize, len: usize, new_len: usize, flags: c_int, target: usize) -> usize =
        mappings::remap(address, len, new_len, flags, target);
    fn pthread_rwlock_rdlock(lock: usize) -> c_int = gate::read_lock(lock);

    fn execve(path: usize, words: usize, variables: usize) -> usize =
        start_program(&children::EXECVE, [path, words, variables, 0, 0, 0], 2);
    fn execvpe(name: usize, words: usize, variables: usize) -> usize =
        start_program(&children::EXECVPE, [name, words, variables, 0, 0, 0], 2);
    fn execv(path: usize, words: usize) -> usize = execve(path, words, own_environment() as usize);
    fn execvp(name: usize, words: usize) -> usize = execvpe(name, words, own_environment() as usize);
    fn fexecve(file: usize, words: usize, variables: usize) -> usize =
        start_program(&children::FEXECVE, [file, words, variables, 0, 0, 0], 2);
    fn execveat(directory: usize, path: usize, words: usize, variables: usize, flags: usize) -> usize =
        start_program(&children::EXECVEAT, [directory, path, words, variables, flags, 0], 3);
    fn posix_spawn(pid: usize, path: usize, actions: usize, options: usize, words: usize, variables: usize) -> usize =
        start_program(&children::POSIX_SPAWN, [pid, path, actions, options, words, variables], 5);
    fn posix_spawnp(pid: usize, name: usize, actions: usize, options: usize, words: usize, variables: usize) -> usize =
        start_program(&children::POSIX_SPAWNP, [pid, name, actions, options, words, variables], 5);
    fn system(command: *const c_char) -> usize = children::start_shell(&children::SYSTEM, command, 0);
    fn popen(command: *const c_char, mode: usize) -> usize = children::start_shell(&children::POPEN, command, mode);
}

/// A function in assembly that debuggers and profilers can unwind through.
macro_rules! export_in_assembly {
    ($name:ident, $target:path, $($line:literal),+) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            naked_asm!(".cfi_startproc", $($line),+, ".cfi_endproc", sym $target)
        }
    };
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

/// Puts the arguments that came in registers right before those on the stack, which makes them one list.
macro_rules! export_with_list {
    ($($name:ident = $target:path;)*) => {$(
        export_in_assembly!($name, $target,
            "pop rax; push r9; push r8; push rcx; push rdx; push rsi; mov rsi, rsp; push rax",
            ".cfi_def_cfa_offset 48", ".cfi_offset rip, -48",
            "call {}",
            "pop rcx; add rsp, 40; push rcx",
            ".cfi_def_cfa_offset 8", ".cfi_offset rip, -8",
            "ret");
    )*};
}
export_with_list! {
    execl = execv;
    execlp = execvp;
    execle = execute_with_trailing_environment;
}

unsafe extern "C" fn execute_with_trailing_environment(path: usize, words: Strings) -> usize {
    // SAFETY: the environment follows the null that ends the words.
    unsafe { execve(path, words as usize, *words.add(children::entries(words).count() + 1) as usize) }
}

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
