//! libcuda's checkpoint calls, resolved by name so that an old driver gives a clear error.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};
use core::mem::transmute;

use super::device_map::{self, Pair, Uuid};
use super::os;

unsafe extern "C" {
    #[cfg_attr(program = "tool", link_name = "dlopen@GLIBC_2.2.5")]
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    #[cfg_attr(program = "tool", link_name = "dlsym@GLIBC_2.2.5")]
    fn dlsym(library: usize, name: *const c_char) -> usize;
}

/// The driver's result. The negative ones are ours.
pub type Code = i32;
pub const NO_CUDA_STATE: Code = 3;
pub const WRONG_STATE: Code = 401;
pub const NOT_READY: Code = 600;
const NOT_FOUND: Code = 500;
pub const HUNG: Code = -1;
pub const CRASHED: Code = -2;
pub const NO_ROOM: Code = -3;
pub const NOT_LOADED: Code = -4;
const NO_DEVICE_MAP: Code = -5;
pub const NOT_TRACED: Code = -6;
pub const NOT_RETURNED: Code = -7;
/// What `cuDriverGetVersion` gives for driver 580. Older ones ignore a device map.
const FIRST_WITH_DEVICE_MAP: c_int = 13_000;

pub const RUNNING: u32 = 0;
pub const LOCKED: u32 = 1;
pub const CHECKPOINTED: u32 = 2;

#[derive(Clone, Copy)]
pub enum Call<'a> {
    State,
    Thread,
    Lock { timeout_ms: u32 },
    Checkpoint,
    Restore(&'a [Pair]),
    Unlock,
}

pub struct Driver(usize);

impl Driver {
    pub fn load() -> Result<Self, &'static str> {
        const LAZY: c_int = 1;
        // SAFETY: the name is NUL-terminated, and libcuda's constructors start nothing.
        let driver = Self(unsafe { dlopen(c"libcuda.so.1".as_ptr(), LAZY) });
        if driver.0 == 0 {
            Err("cannot load libcuda.so.1; put NVIDIA's driver libraries on the library path")
        } else if driver.symbol(c"cuCheckpointProcessGetState").is_none() {
            Err("this NVIDIA driver has no checkpoint calls; upgrade it to 570 or later")
        } else {
            Ok(driver)
        }
    }

    fn symbol(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the library stays loaded, and the name is NUL-terminated.
        Some(unsafe { dlsym(self.0, name.as_ptr()) }).filter(|address| *address != 0)
    }

    /// # Safety
    /// The function must take at most two integers or pointers, and these must be valid for it.
    unsafe fn invoke(&self, name: &CStr, first: usize, second: usize) -> Result<(), Code> {
        let address = self.symbol(name).ok_or(NOT_FOUND)?;
        // SAFETY: the caller's promise; a spare argument register is ignored.
        match unsafe { transmute::<usize, unsafe extern "C" fn(usize, usize) -> Code>(address)(first, second) } {
            0 => Ok(()),
            code => Err(code),
        }
    }

    /// Returns the state or the thread id, for the calls that have a result.
    pub fn call(&self, call: Call, pid: u64) -> Result<u32, Code> {
        let perform = |name, first: u64, second: u64| {
            let mut block = [first, second, 0, 0, 0, 0, 0, 0];
            // SAFETY: each of these calls takes a pid, and 64 bytes of arguments or room for an int.
            unsafe { self.invoke(name, pid as usize, block.as_mut_ptr() as usize) }.map(|()| block[0] as u32)
        };
        match call {
            Call::State => perform(c"cuCheckpointProcessGetState", 0, 0),
            Call::Thread => perform(c"cuCheckpointProcessGetRestoreThreadId", 0, 0),
            Call::Lock { timeout_ms } => perform(c"cuCheckpointProcessLock", timeout_ms.into(), 0),
            Call::Checkpoint => perform(c"cuCheckpointProcessCheckpoint", 0, 0),
            Call::Unlock => perform(c"cuCheckpointProcessUnlock", 0, 0),
            // `cuInit` takes a second on a large host, and persistence mode makes it needless.
            Call::Restore([]) => match perform(c"cuCheckpointProcessRestore", 0, 0) {
                Err(NO_CUDA_STATE) => self.initialize().and_then(|()| perform(c"cuCheckpointProcessRestore", 0, 0)),
                outcome => outcome,
            },
            Call::Restore(wanted) if self.version()? < FIRST_WITH_DEVICE_MAP => {
                wanted.iter().all(|[old, new]| old == new).then_some(()).ok_or(NO_DEVICE_MAP)?;
                self.call(Call::Restore(&[]), pid)
            }
            Call::Restore(wanted) => {
                self.initialize()?;
                let pairs = device_map::complete(wanted, &self.gpus()?);
                perform(c"cuCheckpointProcessRestore", pairs.as_ptr() as u64, pairs.len() as u64)
            }
        }
    }

    fn version(&self) -> Result<c_int, Code> {
        let mut version: c_int = 0;
        // SAFETY: takes room for an int.
        unsafe { self.invoke(c"cuDriverGetVersion", &raw mut version as usize, 0) }.map(|()| version)
    }

    fn initialize(&self) -> Result<(), Code> {
        // SAFETY: takes one integer.
        unsafe { self.invoke(c"cuInit", 0, 0) }
    }

    fn gpus(&self) -> Result<Vec<Uuid>, Code> {
        let mut count: c_int = 0;
        // SAFETY: takes room for an int.
        unsafe { self.invoke(c"cuDeviceGetCount", &raw mut count as usize, 0) }?;
        let uuid_of = |ordinal| {
            let (mut device, mut uuid): (c_int, Uuid) = (0, [0; 16]);
            // SAFETY: each takes room for its result, and an integer.
            unsafe {
                self.invoke(c"cuDeviceGet", &raw mut device as usize, ordinal as usize)?;
                self.invoke(c"cuDeviceGetUuid", uuid.as_mut_ptr() as usize, device as usize)?;
            }
            Ok(uuid)
        };
        (0..count).map(uuid_of).collect()
    }

    /// The driver's words in quotes, as NVIDIA's tool prints them, then what they tend to mean here.
    pub fn explain(&self, code: Code) -> String {
        let meaning = match code {
            HUNG => return "the driver made no progress in time; with NCCL, destroy the communicators first".into(),
            CRASHED => return "the driver crashed its caller".into(),
            NO_ROOM => {
                return "the GPU's state does not fit under the memory limit, or beside other GPU checkpoints; \
                        raise the limit, or try again when they have ended"
                    .into();
            }
            NO_DEVICE_MAP => {
                return "this driver cannot restore onto another GPU; use the same GPU, or driver 580 or later".into();
            }
            NOT_LOADED => return "the GPU's state could not be loaded from the snapshot; verify it".into(),
            NOT_TRACED => return "its threads cannot be stopped; detach any debugger from it".into(),
            NOT_RETURNED => {
                return "its GPU memory was handed to runsnap on the host, which has not given it back; \
                        see runsnap's log; after a suspend, resume again, and otherwise restore a snapshot"
                    .into();
            }
            1 => "a device map must name every GPU, and imported GPU memory cannot be restored",
            2 => "the GPU or the host has too little free memory; free some",
            NO_CUDA_STATE => "the process has no CUDA state, or is in another PID namespace",
            304 => "the process is dead, or we may not trace it",
            WRONG_STATE => "the order is lock, checkpoint, restore, unlock",
            NOT_READY => "GPU work did not end in time; let it finish or raise the lock's timeout",
            801 => "managed memory and NCCL's cuMem allocations cannot be checkpointed",
            999 => "GPU memory imported from another process cannot be restored",
            _ => "see the kernel log",
        };
        let mut text: *const c_char = core::ptr::null();
        // SAFETY: takes a code and room for a pointer, which it sets to a static string.
        let text = unsafe {
            self.invoke(c"cuGetErrorString", code as usize, &raw mut text as usize)
                .ok()
                .and_then(|()| os::text_at(text))
        };
        format!("\"{}\" (code {code}: {meaning})", text.as_deref().unwrap_or("unknown error"))
    }
}
