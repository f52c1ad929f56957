//! The host's own use of a GPU, through cudarc, which loads libcuda when it is first needed.

mod memory;

use std::ffi::CStr;
use std::fs::DirEntry;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::{self as api, CUresult};
use parking_lot::Mutex;

pub use memory::{Handle, Memory};

pub type Uuid = [u8; 16];

fn check(what: &str, code: CUresult) -> Result<()> {
    ensure!(code == CUresult::CUDA_SUCCESS, "cannot {what}: {code:?}");
    Ok(())
}

/// # Safety
/// `call` must store a `T` if it succeeds.
unsafe fn get<T>(what: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's promise.
    check(what, call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// Copies of the descriptors that the driver has open in this process.
pub fn open_devices() -> Vec<OwnedFd> {
    let all =
        HAS_STARTED.load(Relaxed).then(|| std::fs::read_dir("/proc/self/fd")).into_iter().flatten().flatten().flatten();
    let is_device =
        |entry: &DirEntry| entry.path().read_link().is_ok_and(|path| path.to_string_lossy().starts_with("/dev/nvidia"));
    let numbers: Vec<_> = all.filter(is_device).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.into_iter().flat_map(super::descriptors::inherited).collect()
}

/// It shows that libcuda is loaded and initialized.
#[derive(Clone, Copy)]
pub struct Driver(());

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Device(api::CUdevice);

impl Driver {
    pub fn start() -> Result<Self> {
        // SAFETY: the first only tries to load the library, without which cudarc would panic.
        unsafe {
            if !api::is_culib_present() {
                bail!("libcuda.so.1 is not on the host's library path");
            }
            HAS_STARTED.store(true, Relaxed);
            check("start CUDA on the host", api::cuInit(0)).map(Self)
        }
    }

    pub fn devices(self) -> Result<Vec<Device>> {
        // SAFETY: each stores its result.
        unsafe {
            let count = get("count the GPUs", |count| api::cuDeviceGetCount(count))?;
            (0..count).map(|number| get("find a GPU", |device| api::cuDeviceGet(device, number)).map(Device)).collect()
        }
    }
}

impl Device {
    pub fn uuid(self) -> Result<Uuid> {
        // SAFETY: it stores its result.
        unsafe { get("identify a GPU", |uuid| api::cuDeviceGetUuid(uuid, self.0)) }
            .map(|uuid| uuid.bytes.map(|byte| byte as u8))
    }

    /// Not the primary context, which a program that embeds us may be using.
    pub fn open(self) -> Result<Arc<Context>> {
        // Our waits last microseconds, and sleeping through them has made a restore a fifth slower.
        let flags = api::CUctx_flags::CU_CTX_SCHED_YIELD as u32;
        // SAFETY: it stores its result.
        let raw = unsafe { get("open a context on the GPU", |raw| api::cuCtxCreate_v2(raw, flags, self.0)) }?;
        Ok(Arc::new(Context { raw: raw as usize, device: self, pinned: Mutex::default() }))
    }
}

/// Each thread's work goes to a stream of its own, in order.
pub struct Context {
    raw: usize,
    pub device: Device,
    /// The owners of pinned memory, which must outlive the pinning.
    pinned: Mutex<Vec<Box<dyn Send>>>,
}

impl Context {
    /// Returns this thread's stream.
    fn enter(&self) -> Result<api::CUstream> {
        const STREAM_OF_THIS_THREAD: usize = 2;
        // SAFETY: the context lives.
        check("use the GPU", unsafe { api::cuCtxSetCurrent(self.raw as _) }).map(|()| STREAM_OF_THIS_THREAD as _)
    }

    /// Waits for this thread's work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream always exists.
        check("finish work on the GPU", unsafe { api::cuStreamSynchronize(self.enter()?) })
    }

    pub fn free_and_total_bytes(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        self.enter()?;
        // SAFETY: it stores both results.
        check("measure the GPU's memory", unsafe { api::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok((free as u64, total as u64))
    }

    /// Lets every GPU reach these addresses by DMA. `owner` keeps them mapped.
    pub fn pin(&self, regions: &[Range<usize>], owner: impl Send + 'static) -> Result<()> {
        self.enter()?;
        self.pinned.lock().push(Box::new(owner));
        // SAFETY: neither call changes the memory. A fork would otherwise copy it, or take it from under the GPU.
        regions.iter().try_for_each(|region| unsafe {
            nix::libc::madvise(region.start as _, region.len(), nix::libc::MADV_DONTFORK);
            check(
                "pin memory for the GPU",
                api::cuMemHostRegister_v2(region.start as _, region.len(), api::CU_MEMHOSTREGISTER_PORTABLE),
            )
        })
    }

    /// The kernel must take two addresses, and touch no more there than `launch` is told.
    pub fn load_kernel(self: &Arc<Self>, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        self.enter()?;
        // SAFETY: both strings are terminated, and each call stores its result. The module ends with the context.
        let function = unsafe {
            let module =
                get("compile a kernel for the GPU", |module| api::cuModuleLoadData(module, ptx.as_ptr().cast()))?;
            get("find a kernel", |function| api::cuModuleGetFunction(function, module, name.as_ptr()))?
        };
        Ok(Kernel { context: self.clone(), function: function as usize })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever uses the context holds it.
        unsafe { api::cuCtxDestroy_v2(self.raw as _) };
    }
}

pub struct Kernel {
    context: Arc<Context>,
    function: usize,
}

impl Kernel {
    /// Does not wait.
    pub fn launch(&self, blocks: u32, threads: u32, ranges: [(&Memory, Range<u64>); 2]) -> Result<()> {
        let [input, output] = ranges.map(|(memory, range)| memory.address_of(&range));
        let (mut addresses, stream) = ([input?, output?], self.context.enter()?);
        let mut arguments = addresses.each_mut().map(|address| std::ptr::from_mut(address).cast());
        // SAFETY: the kernel takes these two arguments, which lie in GPU memory.
        check("start a kernel", unsafe {
            api::cuLaunchKernel(
                self.function as _,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        })
    }
}
