//! GPU memory, on a real card or in the fake driver.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use nix::unistd::{ForkResult, fork, pause};

use super::memory::{MIB, PAGE, Region, checksum, fresh_seed};

pub trait Gpu {
    /// The checksum, if it is what it was at the start.
    fn check(&self) -> Result<Option<u64>>;

    fn clear_half(&mut self) -> Result<()> {
        bail!("only the fake GPU can be cleared")
    }
}

pub fn open(real_bytes: usize, pinned_bytes: usize, fake_bytes: usize) -> Result<Vec<Box<dyn Gpu>>> {
    let mut gpus: Vec<Box<dyn Gpu>> = Vec::new();
    if real_bytes > 0 {
        gpus.push(Box::new(Real::new(real_bytes)?));
    }
    if pinned_bytes > 0 {
        gpus.push(Box::new(Pinned::new(pinned_bytes)?));
    }
    if fake_bytes > 0 {
        gpus.push(Box::new(Fake::new(fake_bytes)?));
    }
    Ok(gpus)
}

/// A child that inherits the driver's descriptors but has no CUDA state, like a data loader.
pub fn fork_helper() -> Result<()> {
    // SAFETY: the child makes only system calls.
    if let ForkResult::Child = unsafe { fork() }? {
        let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL);
        loop {
            pause();
        }
    }
    Ok(())
}

struct Real {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    /// The words, and one more for their sum.
    address: u64,
    words: u64,
    expected: u64,
}

impl Real {
    fn new(bytes: usize) -> Result<Self> {
        // SAFETY: it only tries to load the library, without which cudarc would panic.
        ensure!(unsafe { cudarc::driver::sys::is_culib_present() }, "this workload needs an NVIDIA driver");
        let context = CudaContext::new(0)?;
        let kernel = context.load_module(Ptx::from_src(include_str!("sweep.ptx")))?.load_function("sweep")?;
        // SAFETY: the first sweep writes all of it before anything is read.
        let address = unsafe { result::malloc_sync(bytes + 8) }?;
        let mut gpu = Self { stream: context.default_stream(), kernel, address, words: bytes as u64 / 8, expected: 0 };
        gpu.expected = gpu.sweep(fresh_seed() | 1)?;
        Ok(gpu)
    }

    /// Sums the words, after filling them if the seed is not zero.
    fn sweep(&self, seed: u64) -> Result<u64> {
        let shape = LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        let (total, mut sum) = (self.address + 8 * self.words, [0u64]);
        // SAFETY: the kernel takes these three arguments, and stays within the allocation.
        unsafe {
            result::memset_d8_sync(total, 0, 8)?;
            self.stream.launch_builder(&self.kernel).arg(&self.address).arg(&self.words).arg(&seed).launch(shape)?;
            self.stream.synchronize()?;
            result::memcpy_dtoh_sync(&mut sum, total)?;
        }
        Ok(sum[0])
    }
}

impl Gpu for Real {
    fn check(&self) -> Result<Option<u64>> {
        Ok(Some(self.sweep(0)?).filter(|sum| *sum == self.expected))
    }
}

/// Host memory, of which only the pages that were written are checked, and by the GPU's own copy.
struct Pinned {
    pages: Vec<(u64, u64)>,
}

impl Pinned {
    fn new(bytes: usize) -> Result<Self> {
        // SAFETY: the memory is never freed, and nothing else refers to it.
        let memory = unsafe { std::slice::from_raw_parts_mut(result::malloc_host(bytes, 0)?.cast::<u8>(), bytes) };
        let fill = |part: &mut [u8]| {
            part[..PAGE].copy_from_slice(Region::new(PAGE, |_| true)?.bytes());
            Ok((part.as_ptr() as u64, checksum(&part[..2 * PAGE])))
        };
        Ok(Self { pages: memory.chunks_mut(64 * MIB).map(fill).collect::<Result<_>>()? })
    }
}

impl Gpu for Pinned {
    fn check(&self) -> Result<Option<u64>> {
        let mut copy = [0u8; 2 * PAGE];
        for &(address, expected) in &self.pages {
            // SAFETY: a GPU knows pinned memory by the same address.
            unsafe { result::memcpy_dtoh_sync(&mut copy, address) }?;
            if checksum(&copy) != expected {
                return Ok(None);
            }
        }
        Ok(Some(self.pages[0].1))
    }
}

struct Fake {
    library: libloading::Library,
    expected: u64,
}

impl Fake {
    fn new(bytes: usize) -> Result<Self> {
        let contents = Region::new(bytes, |page| page * 4 / (bytes / PAGE) != 1)?;
        // SAFETY: the fake's constructors do nothing, and its functions have these signatures.
        unsafe {
            let library = libloading::Library::new("libcuda.so.1")?;
            library.get::<unsafe extern "C" fn(*const u8, usize)>(b"fake_start")?(contents.bytes().as_ptr(), bytes);
            // As any program does that uses its GPU.
            library.get::<unsafe extern "C" fn(&mut usize, &mut usize)>(b"cuMemGetInfo_v2")?(&mut 0, &mut 0);
            Ok(Self { library, expected: checksum(contents.bytes()) })
        }
    }
}

impl Gpu for Fake {
    fn check(&self) -> Result<Option<u64>> {
        Ok(Some(self.sum()?).filter(|sum| *sum == self.expected))
    }

    fn clear_half(&mut self) -> Result<()> {
        // SAFETY: `fake_clear_half` has this signature.
        (unsafe { self.library.get::<extern "C" fn()>(b"fake_clear_half") }?)();
        self.sum().map(|sum| self.expected = sum)
    }
}

impl Fake {
    fn sum(&self) -> Result<u64> {
        type Show = extern "C" fn(*const u8, usize) -> u64;
        extern "C" fn sum(bytes: *const u8, len: usize) -> u64 {
            // SAFETY: the fake passes its own vector, and holds its lock meanwhile.
            checksum(unsafe { std::slice::from_raw_parts(bytes, len) })
        }
        // SAFETY: `fake_inspect` has this signature.
        let inspect = unsafe { self.library.get::<extern "C" fn(Show) -> u64>(b"fake_inspect") }?;
        Ok(inspect(sum))
    }
}

/// Makes the driver call `NAME ARGUMENT...`, found by `dlsym` or by `cuGetProcAddress`. An argument is a
/// number, or `out` for room for the result, which is returned.
pub fn call_driver(line: &str) -> Result<u64> {
    type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64) -> u32;
    let [lookup, name, words @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else { bail!("a call needs a name") };
    let (mut out, mut arguments) = ([0u64; 8], [0; 5]);
    for (argument, word) in arguments.iter_mut().zip(words) {
        *argument = if *word == "out" { out.as_mut_ptr() as u64 } else { word.parse()? };
    }
    // SAFETY: the tests that send these lines give each function the arguments that it takes.
    let code = unsafe {
        let driver = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1")?);
        let mut function = *driver.get::<Function>(if *lookup == "dlsym" { name } else { "cuGetProcAddress_v2" })?;
        if *lookup != "dlsym" {
            let plain = std::ffi::CString::new(name.trim_end_matches("_v2"))?;
            ensure!(function(plain.as_ptr() as u64, &raw mut function as u64, 13_000, 0, 0) == 0, "no {name}");
        }
        let [a, b, c, d, e] = arguments;
        function(a, b, c, d, e)
    };
    ensure!(code == 0, "{name} gave {code}");
    Ok(out[0])
}
