//! A stand-in for libcuda, for error paths and for CI. It is no evidence about a real GPU.
//!
//! It replays what driver 580 was seen to do: a thread in the target maps one populated buffer,
//! fills it by `memcpy` in nearly ascending order, reads it back the same way and unmaps it.
//!
//! In the target, `FAKE_CUDA_FAULT=<call>:<code or hang>` spoils a call, `FAKE_CUDA_DIRECT` also
//! uses the buffer without `memcpy`, and `FAKE_CUDA_LOG` names a file for the order of calls.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use nix::libc;

const MIB: usize = 1 << 20;
const STAGING: usize = 2 * MIB;
/// The real buffer's length is not a round number either.
const TRAILER: usize = 68_752;
const CALLS: [&str; 6] = ["state", "thread", "lock", "checkpoint", "restore", "unlock"];

struct Gpu {
    state: i32,
    /// Empty while checkpointed, so that a restore can only come from the buffer.
    memory: Vec<u8>,
    buffer: (usize, usize),
}

static GPU: Mutex<Gpu> = Mutex::new(Gpu { state: 0, memory: Vec::new(), buffer: (0, 0) });

fn address(pid: u32) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("fake-cuda-{pid}")).unwrap()
}

fn log(line: &str) {
    if let Ok(path) = std::env::var("FAKE_CUDA_LOG") {
        let mut file = std::fs::OpenOptions::new().create(true).append(true).open(path).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// Takes over the contents of the "GPU".
///
/// # Safety
/// `bytes` must point to `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_start(bytes: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    GPU.lock().unwrap().memory = unsafe { std::slice::from_raw_parts(bytes, len) }.to_vec();
    let listener = UnixListener::bind_addr(&address(std::process::id())).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut call = [0];
            if client.read_exact(&mut call).is_ok() {
                let _ = client.write_all(serve(CALLS[call[0] as usize]).map(i32::to_ne_bytes).as_flattened());
            }
        }
    });
}

/// Shows the contents once the GPU runs, as a CUDA call blocks until then.
#[unsafe(no_mangle)]
pub extern "C" fn fake_inspect(show: extern "C" fn(*const u8, usize) -> u64) -> u64 {
    loop {
        if let Gpu { state: 0, memory, .. } = &*GPU.lock().unwrap() {
            return show(memory.as_ptr(), memory.len());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn serve(call: &str) -> [i32; 2] {
    let fault = std::env::var("FAKE_CUDA_FAULT").unwrap_or_default();
    match fault.strip_prefix(call).and_then(|rest| rest.strip_prefix(':')) {
        Some("hang") => loop {
            std::thread::park();
        },
        Some(code) => return [code.parse().unwrap(), 0],
        None => {}
    }
    let mut gpu = GPU.lock().unwrap();
    gpu.state = match (call, gpu.state) {
        ("state", state) => return [0, state],
        ("thread", _) => return [0, nix::unistd::gettid().as_raw()],
        ("lock", 0) => 1,
        ("checkpoint", 1) if gpu.copy_out() => 2,
        ("checkpoint", 1) => return [2, 0],
        ("restore", 2) if gpu.copy_in() => 1,
        ("unlock", 1) => 0,
        _ => return [401, 0],
    };
    log(call);
    [0, 0]
}

/// Ascending pieces, but for two near the end that change places.
fn pieces(len: usize) -> Vec<(usize, usize)> {
    let mut pieces: Vec<_> = (0..len).step_by(STAGING).map(|start| (start, STAGING.min(len - start))).collect();
    let count = pieces.len();
    pieces.swap(count - 2, count - 3);
    pieces
}

fn memcpy(target: usize, source: usize, len: usize) {
    // SAFETY: both callers pass pieces of the buffer and of the memory, which are equally long.
    unsafe { libc::memcpy(target as *mut c_void, source as *const c_void, black_box(len)) };
}

impl Gpu {
    /// The word that an unusual driver stores and loads by itself, in a block otherwise zero.
    fn direct_word(&self) -> Option<*mut u64> {
        std::env::var_os("FAKE_CUDA_DIRECT").map(|_| (self.buffer.0 + self.buffer.1 - 8) as *mut u64)
    }

    fn copy_out(&mut self) -> bool {
        let (len, flags) = (self.memory.len() + TRAILER, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE);
        // SAFETY: a new mapping disturbs nothing.
        let buffer = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if buffer == libc::MAP_FAILED {
            return false;
        }
        self.buffer = (buffer as usize, len);
        let memory = std::mem::take(&mut self.memory);
        // The offset keeps the pieces off the buffer's block boundaries.
        pieces(memory.len())
            .into_iter()
            .for_each(|(at, len)| memcpy(self.buffer.0 + 64 + at, memory.as_ptr() as usize + at, len));
        // SAFETY: the word is the last of the buffer.
        self.direct_word().into_iter().for_each(|word| unsafe { word.write_volatile(0x5eed) });
        true
    }

    fn copy_in(&mut self) -> bool {
        // SAFETY: the word is the last of the buffer.
        if self.direct_word().is_some_and(|word| unsafe { word.read_volatile() } != 0x5eed) {
            return false;
        }
        self.memory = vec![0xee; self.buffer.1 - TRAILER];
        let memory = self.memory.as_mut_ptr() as usize;
        pieces(self.memory.len()).into_iter().for_each(|(at, len)| memcpy(memory + at, self.buffer.0 + 64 + at, len));
        // SAFETY: this is the mapping that `copy_out` made.
        unsafe { libc::munmap(self.buffer.0 as *mut c_void, self.buffer.1) == 0 }
    }
}

fn send(name: &str, pid: c_int, result: Option<&mut c_int>) -> c_int {
    let Ok(mut target) = UnixStream::connect_addr(&address(pid as u32)) else { return 3 };
    let (call, mut reply) = (CALLS.iter().position(|call| *call == name).unwrap() as u8, [[0; 4]; 2]);
    if target.write_all(&[call]).and_then(|()| target.read_exact(reply.as_flattened_mut())).is_err() {
        return 304;
    }
    result.into_iter().for_each(|result| *result = i32::from_ne_bytes(reply[1]));
    i32::from_ne_bytes(reply[0])
}

#[repr(C)]
pub struct RestoreArguments {
    pairs: *const [[u8; 16]; 2],
    count: u32,
}

#[unsafe(export_name = "cuCheckpointProcessGetState")]
pub extern "C" fn get_state(pid: c_int, state: &mut c_int) -> c_int {
    send("state", pid, Some(state))
}

#[unsafe(export_name = "cuCheckpointProcessGetRestoreThreadId")]
pub extern "C" fn get_thread(pid: c_int, thread: &mut c_int) -> c_int {
    send("thread", pid, Some(thread))
}

#[unsafe(export_name = "cuCheckpointProcessLock")]
pub extern "C" fn lock(pid: c_int, timeout_ms: &u32) -> c_int {
    log(&format!("timeout {timeout_ms}"));
    send("lock", pid, None)
}

#[unsafe(export_name = "cuCheckpointProcessCheckpoint")]
pub extern "C" fn checkpoint(pid: c_int) -> c_int {
    send("checkpoint", pid, None)
}

#[unsafe(export_name = "cuCheckpointProcessRestore")]
pub extern "C" fn restore(pid: c_int, arguments: &RestoreArguments) -> c_int {
    for number in 0..arguments.count as usize {
        // SAFETY: the API promises that many pairs.
        let [old, new] = unsafe { *arguments.pairs.add(number) };
        log(&format!("map {:02x} {:02x}", old[0], new[0]));
    }
    send("restore", pid, None)
}

#[unsafe(export_name = "cuCheckpointProcessUnlock")]
pub extern "C" fn unlock(pid: c_int) -> c_int {
    send("unlock", pid, None)
}

#[unsafe(export_name = "cuInit")]
pub extern "C" fn initialize() -> c_int {
    log("init");
    0
}

/// Three GPUs, whose UUIDs are all `aa`, `bb` and `cc`.
#[unsafe(export_name = "cuDeviceGetCount")]
pub extern "C" fn device_count(count: &mut c_int) -> c_int {
    *count = 3;
    0
}

#[unsafe(export_name = "cuDeviceGet")]
pub extern "C" fn device(device: &mut c_int, ordinal: c_int) -> c_int {
    *device = ordinal;
    0
}

#[unsafe(export_name = "cuDeviceGetUuid")]
pub extern "C" fn device_uuid(uuid: &mut [u8; 16], device: c_int) -> c_int {
    uuid.fill(0xaa + 0x11 * device as u8);
    0
}

#[unsafe(export_name = "cuGetErrorString")]
pub extern "C" fn error_string(_: c_int, text: &mut *const c_char) -> c_int {
    *text = c"fake error".as_ptr();
    0
}
