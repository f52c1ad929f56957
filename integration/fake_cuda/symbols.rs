//! The names of the calls that concern memory.

use std::ffi::{CStr, c_char, c_int};

use crate::{memory, sharing, streams, work};

/// Each function under its symbol, and for `cuGetProcAddress` under its name without the version.
macro_rules! export {
    ($($symbol:literal = $function:path),* $(,)?) => {
        $(const _: () = {
            #[unsafe(export_name = $symbol)]
            #[unsafe(naked)]
            extern "C" fn symbol() {
                std::arch::naked_asm!("jmp {}", sym $function)
            }
        };)*

        fn find(name: &str) -> Option<usize> {
            let all = [$(($symbol, $function as *const () as usize)),*];
            all.into_iter().find(|(symbol, _)| symbol.trim_end_matches("_v2") == name).map(|(_, address)| address)
        }
    };
}

export! {
    "cuGetProcAddress_v2" = look_up,
    "cuMulticastCreate" = sharing::make,
    "cuIpcGetMemHandle" = sharing::make,
    "cuMemAllocManaged" = sharing::make_managed,
    "cuIpcOpenMemHandle_v2" = sharing::import,
    "cuMemPoolImportFromShareableHandle" = sharing::import,
    "cuIpcCloseMemHandle" = sharing::free,
    "cuMemPoolDestroy" = sharing::free,
    "cuDevicePrimaryCtxReset_v2" = sharing::reset,

    "cuMemCreate" = memory::create,
    "cuMemRelease" = memory::release,
    "cuMemRetainAllocationHandle" = memory::retain,
    "cuMemGetAllocationPropertiesFromHandle" = memory::describe,
    "cuMemAddressReserve" = memory::reserve,
    "cuMemAddressFree" = memory::free_addresses,
    "cuMemMap" = memory::map,
    "cuMemUnmap" = memory::unmap,
    "cuMemSetAccess" = memory::set_access,
    "cuMemGetAccess" = memory::get_access,
    "cuMemExportToShareableHandle" = memory::export,
    "cuMemImportFromShareableHandle" = memory::import,

    "cuMemAlloc_v2" = work::allocate,
    "cuMemAlloc" = work::allocate_in_32_bits,
    "cuMemFree_v2" = work::free,
    "cuMemGetAddressRange_v2" = work::range_of,
    "cuMemGetInfo_v2" = work::measure,
    "cuDeviceGetAttribute" = work::give_one,
    "cuDeviceCanAccessPeer" = work::can_access_peer,
    "cuDevicePrimaryCtxGetState" = work::primary_state,
    "cuDevicePrimaryCtxRetain" = work::primary_context,
    "cuCtxCreate_v2" = work::create_context,
    "cuCtxSetCurrent" = work::set_context,
    "cuCtxGetCurrent" = work::get_context,
    "cuCtxGetDevice" = work::get_device,
    "cuMemcpyHtoD_v2" = work::copy_to_gpu,
    "cuMemcpyHtoDAsync_v2" = work::copy_to_gpu,
    "cuMemcpyDtoH_v2" = work::copy_from_gpu,
    "cuMemcpyDtoHAsync_v2" = work::copy_from_gpu,
    "cuMemcpyDtoDAsync_v2" = work::copy_on_gpu,
    "cuMemsetD8Async" = work::fill,
    "cuModuleLoadData" = work::give_name,
    "cuModuleGetFunction" = work::give_name,
    "cuLaunchKernel" = work::launch,
    "cuDevicePrimaryCtxRelease_v2" = work::succeed,
    "cuCtxDestroy_v2" = work::succeed,
    "cuCtxSynchronize" = work::synchronize,
    "cuCtxGetLimit" = work::pass_the_lock,
    "cuStreamSynchronize" = work::succeed,
    "cuMemHostRegister_v2" = work::succeed,
    "cuThreadExchangeStreamCaptureMode" = work::succeed,

    "cuMemAllocAsync" = work::allocate,
    "cuMemFreeAsync" = work::free,
    "cuDeviceGetDefaultMemPool" = streams::pool_of,
    "cuDeviceGetMemPool" = streams::pool_of,
    "cuMemPoolGetAttribute" = streams::pool_attribute,
    "cuStreamGetCtx" = streams::context_of,
    "cuStreamIsCapturing" = streams::is_capturing,
    "cuMemHostGetDevicePointer_v2" = streams::address_of_host_memory,
    "cuStreamWriteValue32_v2" = streams::write_value,
    "cuStreamWaitValue32_v2" = streams::unsupported,
    "cuIpcGetEventHandle" = streams::unsupported,
    "cuIpcOpenEventHandle" = streams::unsupported,
    "cuEventCreate" = work::give_name,
    "cuEventRecord" = work::pass_the_lock,
    "cuEventQuery" = work::pass_the_lock,
    "cuEventSynchronize" = work::pass_the_lock,
    "cuEventDestroy_v2" = work::succeed,
    "cuStreamWaitEvent" = work::pass_the_lock,
}

unsafe extern "C" fn look_up(name: *const c_char, address: &mut usize) -> c_int {
    // SAFETY: the API promises a string.
    find(unsafe { CStr::from_ptr(name) }.to_str().unwrap()).map(|found| *address = found).map_or(500, |()| 0)
}
