//! The host's contexts, one for each GPU that has pieces, and hashing on them.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::{Context as _, Result, ensure};

use crate::disk::Pool;
use crate::store::{BLOCK, Hash};
use crate::sys::cuda::{Context, Device, Driver, Kernel, Memory, Uuid};
use crate::sys::{HUGE_PAGE, KIB};

const PTX: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("blake3.ptx"), "\0").as_bytes()) {
    Ok(text) => text,
    Err(_) => panic!("the PTX is text"),
};
/// Each worker's room for hashes. It takes those of 1 GiB.
const HASHES_BYTES: usize = 64 * KIB;
pub const MAX_HASHED: u64 = (HASHES_BYTES / size_of::<Hash>() * BLOCK) as u64;

/// Blocks of zeros, of zeros but for the last bit, and of noise, with their hashes.
static SAMPLE: LazyLock<(Vec<u8>, Vec<Hash>)> = LazyLock::new(|| {
    let mut bytes = vec![0; HUGE_PAGE];
    bytes[2 * BLOCK - 1] = 128;
    blake3::Hasher::new().finalize_xof().fill(&mut bytes[2 * BLOCK..]);
    let hashes = bytes.chunks(BLOCK).map(|block| blake3::hash(block).into()).collect();
    (bytes, hashes)
});

pub struct Gpu {
    pub context: Arc<Context>,
    pub uuid: Uuid,
    kernel: Kernel,
    /// For each worker, `staging_bytes`; and after those, its room for hashes.
    pub scratch: Memory,
    hashes_start: u64,
}

impl Gpu {
    /// Hashes at most `MAX_HASHED` bytes. `pinned` is a buffer of the pool, which the hashes pass through.
    pub fn hash(&self, memory: &Memory, range: Range<u64>, worker: usize, pinned: &mut [u8]) -> Result<Vec<Hash>> {
        let blocks = (range.end - range.start) as usize / BLOCK;
        let (start, bytes) = (
            self.hashes_start + (worker * HASHES_BYTES) as u64,
            &mut pinned[..HASHES_BYTES][..blocks * size_of::<Hash>()],
        );
        let ranges = [(memory, range), (&self.scratch, start..start + bytes.len() as u64)];
        self.kernel.launch(blocks as u32, (BLOCK / KIB) as u32, ranges)?;
        self.scratch.read(start, bytes)?;
        Ok(bytes.as_chunks().0.to_vec())
    }

    /// The driver compiles the kernel for this card. A wrong hash would name a block that no restore accepts, or pass
    /// a changed block for a known one.
    fn test_kernel(&self) -> Result<()> {
        let (sample, expected) = &*SAMPLE;
        let memory = self.context.allocate(sample.len() as u64)?;
        memory.write(0, sample)?;
        ensure!(
            self.hash(&memory, 0..memory.len(), 0, &mut vec![0; HASHES_BYTES])? == *expected,
            "the GPU gives wrong hashes for a known sample; check the card and its driver"
        );
        Ok(())
    }
}

pub struct Gpus {
    pub driver: Driver,
    workers: usize,
    staging_bytes: u64,
    /// They are pinned with the first context.
    pools: Vec<Pool>,
    open: Vec<Arc<Gpu>>,
}

impl Gpus {
    pub fn new(driver: Driver, workers: usize, staging_bytes: u64, pools: Vec<Pool>) -> Self {
        Self { driver, workers, staging_bytes, pools, open: Vec::new() }
    }

    pub fn open(&mut self, device: Device) -> Result<Arc<Gpu>> {
        if let Some(gpu) = self.open.iter().find(|gpu| gpu.context.device == device) {
            return Ok(gpu.clone());
        }
        let (context, hashes_start) = (device.open()?, self.workers as u64 * self.staging_bytes);
        for pool in std::mem::take(&mut self.pools) {
            context.pin(&pool.regions(), pool)?;
        }
        let scratch =
            context.allocate(hashes_start + (self.workers * HASHES_BYTES).next_multiple_of(HUGE_PAGE) as u64)?;
        let gpu = Arc::new(Gpu {
            kernel: context.load_kernel(PTX, c"hash_blocks")?,
            uuid: device.uuid()?,
            context,
            scratch,
            hashes_start,
        });
        gpu.test_kernel()?;
        self.open.push(gpu.clone());
        Ok(gpu)
    }

    pub fn open_by_uuid(&mut self, wanted: Uuid) -> Result<Arc<Gpu>> {
        let device = self.driver.devices()?.into_iter().find(|device| device.uuid().is_ok_and(|uuid| uuid == wanted));
        self.open(device.context("CUDA on the host does not see the container's GPU")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn the_gpu_gives_the_hashes_of_the_cpu() {
        let mut bytes = vec![0; 64 * BLOCK];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes[3 * BLOCK..]);
        (bytes[BLOCK], bytes[3 * BLOCK - 1]) = (1, 128);
        let driver = Driver::start().unwrap();
        let gpu = Gpus::new(driver, 2, 0, Vec::new()).open(driver.devices().unwrap()[0]).unwrap();
        let memory = gpu.context.allocate(bytes.len() as u64).unwrap();
        memory.write(0, &bytes).unwrap();
        let expected: Vec<Hash> = bytes.chunks(BLOCK).map(|block| blake3::hash(block).into()).collect();
        assert_eq!(gpu.hash(&memory, 0..memory.len(), 1, &mut [0; HASHES_BYTES]).unwrap(), expected);
    }
}
