//! A stand-in for libcuda, for error paths and for CI. It is no evidence about a real GPU.
//!
//! It replays what real drivers were seen to do: a thread in the target moves the GPU's memory
//! into one buffer, and back. It acts as the version that its file is named for.
//!
//! In the target, `FAKE_CUDA_FAULT=<call>:<code or hang>` spoils a call, `FAKE_CUDA_HABIT` chooses a
//! way of using the buffer, and `FAKE_CUDA_LOG` names a file for the order of calls. While the file
//! that `FAKE_CUDA_HOLD` names exists, a checkpoint waits between making its buffer and filling it.
//! `FAKE_CUDA_PACE` slows each transition, and logs when it begins and ends. On the host too, a fault can
//! spoil `init`, `context`, `create`, `export`, `read`, `copy` or `peer`, or be `lose-a-byte`.

#![allow(unsafe_code)]

mod buffer;
mod gate;
mod memory;
mod sharing;
mod streams;
mod symbols;
mod work;

use std::ffi::{c_char, c_int};
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use buffer::Buffer;

const CALLS: [&str; 6] = ["state", "thread", "lock", "checkpoint", "restore", "unlock"];

struct Gpu {
    state: i32,
    /// Empty while checkpointed, so that a restore can only come from the buffer.
    memory: Vec<u8>,
    buffer: Option<Buffer>,
}

static GPU: Mutex<Gpu> = Mutex::new(Gpu { state: 0, memory: Vec::new(), buffer: None });

/// Of the file's name, such as 580.
fn major_version() -> u32 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_once("/libcuda.so.").unwrap().1.split('.').next().unwrap().parse().unwrap()
}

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

/// Overwrites the first half of the contents with zeros.
#[unsafe(no_mangle)]
pub extern "C" fn fake_clear_half() {
    let memory = &mut GPU.lock().unwrap().memory;
    let half = memory.len() / 2;
    memory[..half].fill(0);
}

/// Shows the contents once the GPU runs, as a CUDA call blocks until then.
#[unsafe(no_mangle)]
pub extern "C" fn fake_inspect(show: extern "C" fn(*const u8, usize) -> u64) -> u64 {
    gate::pass(|| {
        let memory = &GPU.lock().unwrap().memory;
        show(memory.as_ptr(), memory.len())
    })
}

/// The code that a call is to fail with.
fn fault(call: &str) -> Option<c_int> {
    match std::env::var("FAKE_CUDA_FAULT").ok()?.strip_prefix(call)?.strip_prefix(':')? {
        "hang" => loop {
            std::thread::park();
        },
        code => code.parse().ok(),
    }
}

fn serve(call: &str) -> [i32; 2] {
    if let Some(code) = fault(call) {
        return [code, 0];
    }
    if std::env::var_os("FAKE_CUDA_PACE").is_some() && CALLS[2..].contains(&call) {
        log("call begins");
        std::thread::sleep(Duration::from_millis(300));
        log("call ends");
    }
    if call == "lock" {
        static LOCKS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        // The first process is spared, so that its pieces are away when another fails.
        let is_spoiled = LOCKS.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 1 && std::process::id() > 1;
        if let Some(code) = fault("second-lock").filter(|_| is_spoiled) {
            return [code, 0];
        }
        // Not under `GPU`'s own lock, which a call that has passed may wait for.
        let is_running = GPU.lock().unwrap().state == 0;
        if is_running && !gate::close() {
            return [600, 0];
        }
    }
    let mut gpu = GPU.lock().unwrap();
    gpu.state = match (call, gpu.state) {
        ("state", state) => return [0, state],
        ("thread", _) => return [0, nix::unistd::gettid().as_raw()],
        ("lock", 0) => 1,
        ("checkpoint", 1) if sharing::has_managed_memory() => return [801, 0],
        ("restore", 2) if sharing::has_imports() || memory::state().has_imports() => return [999, 0],
        ("checkpoint", 1) if gpu.copy_out() => 2,
        ("checkpoint", 1) => return [2, 0],
        ("restore", 2) if gpu.copy_in() => 1,
        ("unlock", 1) => 0,
        _ => return [401, 0],
    };
    log(call);
    if call == "unlock" {
        gate::open();
    }
    [0, 0]
}

impl Gpu {
    fn copy_out(&mut self) -> bool {
        let Some(mut buffer) = Buffer::map(self.memory.len()) else { return false };
        log("mapped");
        while std::env::var_os("FAKE_CUDA_HOLD").is_some_and(|path| std::path::Path::new(&path).exists()) {
            std::thread::sleep(Duration::from_millis(5));
        }
        buffer.fill(&std::mem::take(&mut self.memory));
        memory::state().checkpoint();
        self.buffer = Some(buffer);
        true
    }

    fn copy_in(&mut self) -> bool {
        let contents = self.buffer.take().and_then(Buffer::drain).inspect(|_| memory::state().restore());
        contents.map(|contents| self.memory = contents).is_some()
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
    fault("init").unwrap_or(0)
}

#[unsafe(export_name = "cuDriverGetVersion")]
pub extern "C" fn version(version: &mut c_int) -> c_int {
    *version = match major_version() {
        ..580 => 12_080,
        580..590 => 13_000,
        590..595 => 13_010,
        _ => 13_020,
    };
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
