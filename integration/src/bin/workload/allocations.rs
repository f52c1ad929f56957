//! Large allocations, made as frameworks make them, through the driver's API alone. So it runs on the fake too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys as api;

use super::driver::{READ, READ_WRITE, allocate, call, create, enter, map, range_at, sum_of, unmap, write};
use super::memory::{MIB, PAGE, Region, checksum};

/// The smallest that runsnap hands over.
const OWN: usize = 16 * MIB;

/// What one GPU has.
struct Holdings {
    device: i32,
    /// From `cuMemAlloc`, with zeros in its second quarter.
    plain: (u64, usize),
    /// A handle that is mapped twice, the second time for reading.
    aliased: (u64, [u64; 2]),
    /// A mapping whose handle has been released.
    released: u64,
    /// A handle that is mapped only while it is checked.
    asleep: u64,
}

impl Holdings {
    fn new(device: i32, len: usize) -> Result<Self> {
        enter(device)?;
        let (plain, [aliased, released, asleep]) =
            (allocate(len)?, [create(OWN, device, false)?, create(OWN, device, false)?, create(OWN, device, false)?]);
        write(plain, Region::new(len, |page| page * 4 / (len / PAGE) != 1)?.bytes())?;
        let addresses = [
            map(aliased, OWN, device, READ_WRITE)?,
            map(released, OWN, device, READ_WRITE)?,
            map(asleep, OWN, device, READ_WRITE)?,
        ];
        addresses.iter().try_for_each(|address| write(*address, Region::new(OWN, |_| true)?.bytes()))?;
        call!(cuMemRelease(released));
        unmap(addresses[2], OWN)?;
        let aliased = (aliased, [addresses[0], map(aliased, OWN, device, READ)?]);
        Ok(Self { device, plain: (plain, len), aliased, released: addresses[1], asleep })
    }

    fn sum(&self) -> Result<u64> {
        let (&Self { device, plain, aliased: (handle, [writable, readable]), .. }, mut retained, mut access) =
            (self, 0, 0);
        enter(device)?;
        ensure!(range_at(plain.0 + plain.1 as u64 - 1)? == plain, "the allocation's range has changed");
        call!(cuMemRetainAllocationHandle(&mut retained, readable as _));
        call!(cuMemRelease(retained));
        call!(cuMemGetAccess(&mut access, [1, device].as_ptr().cast(), readable));
        ensure!((retained, access) == (handle, READ.into()), "a handle or its access has changed");
        // Shows that the two are still one memory.
        let before = sum_of(readable, OWN).context("in the second mapping")?;
        let mut first = [0u8; 8];
        call!(cuMemcpyDtoH_v2(first.as_mut_ptr().cast(), readable, 8));
        write(writable, &first.map(|byte| !byte))?;
        ensure!(sum_of(readable, OWN)? != before, "two mappings have come apart");
        write(writable, &first)?;
        let awake = map(self.asleep, OWN, device, READ)?;
        let sums = [
            before,
            sum_of(plain.0, plain.1).context("in the plain allocation")?,
            sum_of(self.released, OWN).context("in the released handle")?,
            sum_of(awake, OWN).context("in the handle that was unmapped")?,
        ];
        unmap(awake, OWN).map(|()| sums.into_iter().fold(0, |all: u64, sum| all.rotate_left(7) ^ sum))
    }
}

pub struct Allocations {
    gpus: Vec<Holdings>,
    expected: u64,
    /// Of each busy thread.
    rounds: Vec<Arc<AtomicU64>>,
    opened: Option<u64>,
    /// From `cuMemAllocAsync`.
    pooled: Vec<(u64, usize)>,
}

impl Allocations {
    /// The fake has to be started beforehand.
    pub fn new(bytes: usize, gpus: i32, busy_threads: usize) -> Result<Self> {
        call!(cuInit(0));
        // Not a round number, as few are.
        let gpus = (0..gpus).map(|device| Holdings::new(device, bytes + PAGE)).collect::<Result<_>>()?;
        let rounds = (0..busy_threads).map(start_busy_thread).collect();
        let mut allocations = Self { gpus, expected: 0, rounds, opened: None, pooled: Vec::new() };
        allocations.sum().map(|sum| allocations.expected = sum).map(|()| allocations)
    }

    fn sum(&self) -> Result<u64> {
        // Each GPU can read the others' plain allocations, as with the driver's own.
        for (reader, owner) in self.gpus.iter().zip(self.gpus.iter().rev()) {
            enter(reader.device)
                .and_then(|()| sum_of(owner.plain.0, PAGE))
                .context("at the start of the plain allocation")?;
        }
        let pooled = self.pooled.iter().try_fold(0, |all, (address, len)| anyhow::Ok(all ^ sum_of(*address, *len)?))?;
        self.gpus.iter().try_fold(pooled, |all: u64, gpu| Ok(all.rotate_left(1) ^ gpu.sum()?))
    }

    pub fn check(&self) -> Result<Option<u64>> {
        for (rounds, before) in self.rounds.iter().map(|rounds| (rounds, rounds.load(SeqCst))) {
            while rounds.load(SeqCst) < before + 2 {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(Some(self.sum()?).filter(|sum| *sum == self.expected))
    }

    pub fn rewrite(&mut self, percent: usize) -> Result<()> {
        let (address, len) = self.gpus[0].plain;
        enter(0).and_then(|()| write(address, Region::new(len / 100 * percent / PAGE * PAGE, |_| true)?.bytes()))?;
        self.sum().map(|sum| self.expected = sum)
    }

    /// `describe`, `time KIB`, `pool MIB`, `time-pool MIB`, and for the first plain allocation `touch`, `export`, `open HANDLE`, `peek` and `close`.
    pub fn answer(&mut self, line: &str) -> Result<String> {
        let (address, len) = self.gpus[0].plain;
        enter(0)?;
        let mut handle = api::CUipcMemHandle { reserved: [0; 64] };
        Ok(match line.split_once(' ').unwrap_or((line, "")) {
            ("describe", _) => {
                let (small, medium, pooled) = ((allocate(100)?, 100), (allocate(3 * MIB)?, 3 * MIB), from_pool(OWN)?);
                [(address, len), small, medium, (pooled, OWN)].map(|(start, len)| describe(start, len)).join(" ")
            }
            ("pool", mib) => {
                let len = mib.parse::<usize>()? * MIB;
                let address = from_pool(len)?;
                write(address, Region::new(len, |_| true)?.bytes())?;
                self.pooled.push((address, len));
                self.expected = self.sum()?;
                let mut used = 0u64;
                call!(cuMemPoolGetAttribute(
                    default_pool()?,
                    api::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
                    (&raw mut used).cast()
                ));
                (used / MIB as u64).to_string()
            }
            ("time-pool", mib) => seconds_for_each(5000, || {
                let address = from_pool(mib.parse::<usize>()? * MIB)?;
                call!(cuMemFreeAsync(address, std::ptr::null_mut()));
                Ok(())
            })?,
            ("touch", _) => sum_of(address, PAGE)?.to_string(),
            ("time", kib) => seconds_for_each(200, || {
                let address = allocate(kib.parse::<usize>()? << 10)?;
                call!(cuMemFree_v2(address));
                Ok(())
            })?,
            ("export", _) => {
                call!(cuIpcGetMemHandle(&mut handle, address + len as u64 - 1));
                serde_json::to_string(&handle.reserved[..])?
            }
            ("open", text) => {
                handle.reserved.copy_from_slice(&serde_json::from_str::<Vec<_>>(text)?);
                call!(cuIpcOpenMemHandle_v2(self.opened.insert(0), handle, 1));
                "opened".into()
            }
            ("peek", _) => {
                range_at(self.opened.unwrap_or(address)).and_then(|(start, len)| sum_of(start, len))?.to_string()
            }
            ("close", _) => {
                let opened = self.opened.take().context("nothing is open")?;
                call!(cuIpcCloseMemHandle(opened));
                "closed".into()
            }
            _ => bail!("unknown command {line:?}"),
        })
    }
}

fn seconds_for_each(rounds: u32, work: impl Fn() -> Result<()>) -> Result<String> {
    let began = Instant::now();
    (0..rounds).try_for_each(|_| work()).map(|()| (began.elapsed() / rounds).as_secs_f64().to_string())
}

fn default_pool() -> Result<api::CUmemoryPool> {
    let mut pool = std::ptr::null_mut();
    call!(cuDeviceGetDefaultMemPool(&mut pool, 0));
    Ok(pool)
}

fn from_pool(len: usize) -> Result<u64> {
    let mut address = 0;
    call!(cuMemAllocAsync(&mut address, len, std::ptr::null_mut()));
    Ok(address)
}

/// What the driver says about the end of an allocation, without what differs from run to run.
fn describe(start: u64, len: usize) -> String {
    let (address, mut context, mut handle) = (start + len as u64 - 1, std::ptr::null_mut(), 0);
    // SAFETY: each has room for its result, and these are attributes' numbers.
    unsafe {
        api::cuCtxGetCurrent(&mut context);
        let attribute = |number: u32| {
            let mut value = 0u64;
            let code = api::cuPointerGetAttribute(
                (&raw mut value).cast(),
                std::mem::transmute::<u32, api::CUpointer_attribute>(number),
                address,
            );
            let base = match number {
                1 if value != 0 => context as u64,
                // A pool's blocks depend on what it has held before.
                18 | 19 if len == OWN => value,
                3 | 11 => start,
                17 if value != 0 => default_pool().map_or(0, |pool| pool as u64),
                19 => start >> 21 << 21,
                _ => 0,
            };
            format!("{number}:{code:?}:{}", value.wrapping_sub(base))
        };
        let attributes = [1, 2, 3, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19].map(attribute).join(",");
        format!("{attributes},{:?}", api::cuMemRetainAllocationHandle(&mut handle, address as _))
    }
}

/// It writes and reads back without rest, and every other one allocates and frees as well. The third only
/// makes a call that runsnap does not stand in front of. A fault ends the process.
fn start_busy_thread(number: usize) -> Arc<AtomicU64> {
    let rounds = Arc::new(AtomicU64::new(0));
    let counter = rounds.clone();
    let work = move || -> Result<()> {
        enter(0)?;
        while number == 2 && counter.fetch_add(1, SeqCst) < u64::MAX {
            call!(cuCtxGetLimit(&mut 0, api::CUlimit::CU_LIMIT_STACK_SIZE));
            std::thread::sleep(Duration::from_micros(100));
        }
        let (mut address, mut expected) = (allocate(OWN)?, None);
        loop {
            ensure!(expected.is_none() || expected == Some(sum_of(address, PAGE)?), "a write was lost");
            if number % 2 == 1 {
                call!(cuMemFree_v2(address));
                address = allocate(OWN)?;
            }
            let bytes = counter.fetch_add(1, SeqCst).to_ne_bytes().repeat(PAGE / 8);
            write(address, &bytes)?;
            call!(cuCtxSynchronize());
            expected = Some(checksum(&bytes));
        }
    };
    std::thread::spawn(move || {
        eprintln!("a busy thread has failed: {:?}", work());
        std::process::exit(3)
    });
    rounds
}
