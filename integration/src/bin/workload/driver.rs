//! Short forms of the driver's calls.

use anyhow::Result;

use super::memory::checksum;

pub const READ: u32 = 1;
pub const READ_WRITE: u32 = 3;

/// Makes a driver call, whose arguments the module has checked against the driver's API.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the pointers are to locals, or to buffers of the given length.
        let code = unsafe { cudarc::driver::sys::$function($($argument),*) };
        anyhow::ensure!(code as u32 == 0, "{} gave {code:?}", stringify!($function($($argument),*)));
    }};
}
pub(crate) use call;

pub fn enter(device: i32) -> Result<()> {
    let mut context = std::ptr::null_mut();
    call!(cuDevicePrimaryCtxRetain(&mut context, device));
    call!(cuCtxSetCurrent(context));
    Ok(())
}

pub fn allocate(len: usize) -> Result<u64> {
    let mut address = 0;
    call!(cuMemAlloc_v2(&mut address, len));
    Ok(address)
}

pub fn write(address: u64, bytes: &[u8]) -> Result<()> {
    call!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()));
    Ok(())
}

pub fn sum_of(address: u64, len: usize) -> Result<u64> {
    let mut bytes = vec![0u8; len];
    call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, len));
    Ok(checksum(&bytes))
}

pub fn range_at(address: u64) -> Result<(u64, usize)> {
    let (mut start, mut len) = (0, 0);
    call!(cuMemGetAddressRange_v2(&mut start, &mut len, address));
    Ok((start, len))
}

/// Pinned memory on that device.
pub fn create(len: usize, device: i32, can_be_exported: bool) -> Result<u64> {
    let (mut handle, properties) = (0, [1 | u64::from(can_be_exported) << 32, 1 | (device as u64) << 32, 0, 0]);
    call!(cuMemCreate(&mut handle, len, properties.as_ptr().cast(), 0));
    Ok(handle)
}

pub fn map(handle: u64, len: usize, device: i32, access: u32) -> Result<u64> {
    let mut address = 0;
    call!(cuMemAddressReserve(&mut address, len, 0, 0, 0));
    call!(cuMemMap(address, len, 0, handle, 0));
    call!(cuMemSetAccess(address, len, [1, device as u32, access].as_ptr().cast(), 1));
    Ok(address)
}

pub fn unmap(address: u64, len: usize) -> Result<()> {
    call!(cuMemUnmap(address, len));
    call!(cuMemAddressFree(address, len));
    Ok(())
}
