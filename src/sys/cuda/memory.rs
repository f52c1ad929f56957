//! GPU memory that the host has made, or has imported from a sandbox.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::sys as api;

use super::{Context, Device, Driver, check, get};

/// Physical memory. It lives for as long as any process has a handle, a mapping or a descriptor of it.
pub struct Handle(api::CUmemGenericAllocationHandle);

impl Driver {
    /// It needs no context.
    pub fn import(self, descriptor: BorrowedFd) -> Result<Handle> {
        let (number, kind) =
            (descriptor.as_raw_fd() as usize, api::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        // SAFETY: it stores its result, and the driver checks the descriptor.
        unsafe { get("import GPU memory", |handle| api::cuMemImportFromShareableHandle(handle, number as _, kind)) }
            .map(Handle)
    }
}

impl Handle {
    pub fn device(&self) -> Result<Device> {
        // SAFETY: zeros are valid properties, and the call fills in the rest.
        let properties = unsafe {
            let mut properties: api::CUmemAllocationProp = std::mem::zeroed();
            check("describe GPU memory", api::cuMemGetAllocationPropertiesFromHandle(&mut properties, self.0))?;
            properties
        };
        ensure!(
            properties.location.type_ == api::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            "the memory is not on a GPU"
        );
        Ok(Device(properties.location.id))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { api::cuMemRelease(self.0) };
    }
}

/// A whole handle, mapped. Its methods check their ranges.
pub struct Memory {
    address: u64,
    len: u64,
    handle: Handle,
    pub context: Arc<Context>,
}

impl Context {
    fn location(&self) -> api::CUmemLocation {
        api::CUmemLocation { type_: api::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.device.0 }
    }

    /// `len` is a multiple of 2 MiB. The contents are undefined.
    pub fn allocate(self: &Arc<Self>, len: u64) -> Result<Memory> {
        self.enter()?;
        // SAFETY: zeros are valid properties, and the call stores its result.
        let handle = unsafe {
            let type_ = api::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            let properties = api::CUmemAllocationProp { type_, location: self.location(), ..std::mem::zeroed() };
            get("allocate GPU memory", |handle| api::cuMemCreate(handle, len as usize, &properties, 0))?
        };
        self.map(Handle(handle), len)
    }

    /// The driver refuses any length but the handle's own.
    pub fn map(self: &Arc<Self>, handle: Handle, len: u64) -> Result<Memory> {
        self.enter()?;
        let access = api::CUmemAccessDesc {
            location: self.location(),
            flags: api::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the first stores its result, and the others work on the range that it has reserved.
        unsafe {
            let address =
                get("reserve GPU addresses", |address| api::cuMemAddressReserve(address, len as usize, 0, 0, 0))?;
            let memory = Memory { address, len, handle, context: self.clone() };
            check("map GPU memory", api::cuMemMap(address, len as usize, 0, memory.handle.0, 0))?;
            check("get access to GPU memory", api::cuMemSetAccess(address, len as usize, &access, 1)).map(|()| memory)
        }
    }
}

impl Memory {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn address_of(&self, range: &Range<u64>) -> Result<u64> {
        ensure!(range.start <= range.end && range.end <= self.len, "{range:?} lies outside a piece of GPU memory");
        Ok(self.address + range.start)
    }

    /// Does not wait.
    pub fn copy_from(&self, position: u64, source: &Self, range: Range<u64>) -> Result<()> {
        let (source, len) = (source.address_of(&range)?, range.end - range.start);
        let (target, stream) = (self.address_of(&(position..position + len))?, self.context.enter()?);
        // SAFETY: both ranges are GPU memory of ours.
        check("copy on the GPU", unsafe { api::cuMemcpyDtoDAsync_v2(target, source, len as usize, stream) })
    }

    pub fn fill_with_zeros(&self, range: Range<u64>) -> Result<()> {
        let (address, stream) = (self.address_of(&range)?, self.context.enter()?);
        // SAFETY: the range is GPU memory of ours.
        check("clear GPU memory", unsafe {
            api::cuMemsetD8Async(address, 0, (range.end - range.start) as usize, stream)
        })?;
        self.context.synchronize()
    }

    pub fn read(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        let (address, stream) = (self.address_of(&(position..position + bytes.len() as u64))?, self.context.enter()?);
        // SAFETY: the bytes are borrowed until the copy has ended, or the context has failed.
        check("read GPU memory", unsafe {
            api::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream)
        })?;
        self.context.synchronize()
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        let (address, stream) = (self.address_of(&(position..position + bytes.len() as u64))?, self.context.enter()?);
        // SAFETY: as in `read`.
        check("write GPU memory", unsafe {
            api::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream)
        })?;
        self.context.synchronize()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = self.context.enter();
        // SAFETY: the range is ours. Unmapping fails harmlessly if it was never mapped.
        unsafe {
            api::cuMemUnmap(self.address, self.len as usize);
            api::cuMemAddressFree(self.address, self.len as usize);
        }
    }
}
