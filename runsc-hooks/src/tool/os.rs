//! The system services that only the drop-in needs.

use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_ulong};
use core::fmt::Arguments;

use crate::channel::CPU_WORDS;
use crate::sys::{self, EINTR, File, O_RDONLY, Path, call, number};

unsafe extern "C" {
    fn fork() -> c_int;
    fn execvp(name: *const c_char, words: *const *const c_char) -> c_int;
    safe fn __errno_location() -> *mut c_int;
    fn strerror(errno: c_int) -> *const c_char;
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn getauxval(kind: c_ulong) -> c_ulong;
}

/// # Safety
/// `pointer` must be null or a NUL-terminated string.
pub unsafe fn text_at(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

pub fn variable(name: &CStr) -> Option<String> {
    // SAFETY: the drop-in has one thread, and never changes its environment.
    unsafe { text_at(getenv(name.as_ptr())) }
}

/// The path that was executed. runsc's `argv[0]` is the same whatever it runs.
pub fn program_path() -> Option<String> {
    const AT_EXECFN: c_ulong = 31;
    // SAFETY: that entry is null or a string on the initial stack.
    unsafe { text_at(getauxval(AT_EXECFN) as *const c_char) }
}

/// Becomes the command, which is not empty. Returns only if that fails, with the reason.
pub fn execute(command: &[&CStr]) -> String {
    let words: Vec<_> = command.iter().map(|word| word.as_ptr()).chain([core::ptr::null()]).collect();
    // SAFETY: the list and its strings are terminated, and `strerror` gives a string for any number.
    let reason = unsafe {
        execvp(words[0], words.as_ptr());
        text_at(strerror(*__errno_location()))
    };
    alloc::format!("cannot run {:?}: {}", command[0], reason.unwrap_or_default())
}

pub fn process_ids() -> impl Iterator<Item = u64> {
    list(format_args!("/proc")).into_iter().filter_map(|name| name.parse().ok())
}

/// Whether a process is dead, or dies within a few seconds.
pub fn ends_soon(pid: u64) -> bool {
    (0..500).any(|_| {
        let status = read_text(format_args!("/proc/{pid}/status"));
        let has_ended = status.is_none_or(|status| status.contains("State:\tZ"));
        if !has_ended {
            sys::sleep(core::time::Duration::from_millis(10));
        }
        has_ended
    })
}

fn read_with(number: usize, path: Arguments, mut take: impl FnMut(&[u8])) -> Option<()> {
    let file = File::open(path, O_RDONLY).ok()?;
    let mut block = alloc::vec![0u8; 64 << 10];
    loop {
        // SAFETY: both `read` and `getdents64` write within the block.
        match unsafe { call(number, [file.0, block.as_mut_ptr() as usize, block.len()]) } {
            Ok(0) => return Some(()),
            Ok(count) => take(&block[..count]),
            Err(EINTR) => {}
            Err(_) => return None,
        }
    }
}

pub fn read_text(path: Arguments) -> Option<String> {
    let mut bytes = Vec::new();
    read_with(number::READ, path, |block| bytes.extend_from_slice(block))?;
    Some(String::from_utf8_lossy(&bytes).into())
}

pub fn list(directory: Arguments) -> Vec<String> {
    const NAME_OFFSET: usize = 19;
    let mut names = Vec::new();
    read_with(number::GETDENTS64, directory, |mut entries| {
        while !entries.is_empty() {
            let entry;
            (entry, entries) = entries.split_at(u16::from_ne_bytes([entries[16], entries[17]]).into());
            names.extend(CStr::from_bytes_until_nul(&entry[NAME_OFFSET..]).map(|name| name.to_string_lossy().into()));
        }
    });
    names
}

pub fn read_link(path: Arguments) -> Option<String> {
    let (path, mut target) = (Path::new(path).ok()?, [0u8; 256]);
    // SAFETY: the path is NUL-terminated, and the kernel writes within `target`.
    let len = unsafe { call(number::READLINK, [path.address(), target.as_mut_ptr() as usize, target.len()]) }.ok()?;
    Some(String::from_utf8_lossy(&target[..len]).into())
}

/// Whether there was such a file.
pub fn remove(path: Arguments) -> bool {
    // SAFETY: the path is NUL-terminated.
    Path::new(path).is_ok_and(|path| unsafe { call(number::UNLINK, [path.address()]) }.is_ok())
}

/// Held until the file is closed.
pub fn lock_exclusively(file: &File) -> bool {
    loop {
        // SAFETY: takes only integers.
        match unsafe { call(number::FLOCK, [file.0, 2]) } {
            Err(EINTR) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

pub fn allowed_cpus(pid: u64) -> [u64; CPU_WORDS] {
    let mut mask = [0; CPU_WORDS];
    // SAFETY: the kernel writes within the mask.
    let _ = unsafe { call(number::SCHED_GETAFFINITY, [pid as usize, 8 * CPU_WORDS, mask.as_mut_ptr() as usize]) };
    mask
}

pub fn read_remote(pid: u64, address: usize, words: &mut [u64]) -> bool {
    let (local, remote) = ([words.as_mut_ptr() as usize, size_of_val(words)], [address, size_of_val(words)]);
    let arguments = [pid as usize, local.as_ptr() as usize, 1, remote.as_ptr() as usize, 1, 0];
    // SAFETY: the kernel writes within `words`.
    (unsafe { call(number::PROCESS_VM_READV, arguments) }) == Ok(remote[1])
}

pub fn write_remote(pid: u64, address: usize, words: &[u64]) -> bool {
    let (local, remote) = ([words.as_ptr() as usize, size_of_val(words)], [address, size_of_val(words)]);
    let arguments = [pid as usize, local.as_ptr() as usize, 1, remote.as_ptr() as usize, 1, 0];
    // SAFETY: the kernel reads within `words`, and writes only to another process.
    pid != sys::pid() && unsafe { call(number::PROCESS_VM_WRITEV, arguments) } == Ok(remote[1])
}

pub fn end_with_parent() {
    const SET_PARENT_DEATH_SIGNAL: usize = 1;
    // SAFETY: takes only integers.
    let _ = unsafe { call(number::PRCTL, [SET_PARENT_DEATH_SIGNAL, 9]) };
}

pub fn raise_open_file_limit() {
    const OPEN_FILES: usize = 7;
    let mut limits = [0u64; 2];
    // SAFETY: the kernel writes, and then reads, a pair of limits.
    unsafe {
        if call(number::PRLIMIT, [0, OPEN_FILES, 0, limits.as_mut_ptr() as usize]).is_ok() {
            let _ = call(number::PRLIMIT, [0, OPEN_FILES, [limits[1]; 2].as_ptr() as usize, 0]);
        }
    }
}

/// A forked process, killed and reaped when this is dropped.
pub struct Child(Option<u64>);

impl Child {
    pub fn run(work: impl FnOnce()) -> Option<Self> {
        // SAFETY: the drop-in has one thread, so the child may do whatever the parent could.
        match unsafe { fork() } {
            0 => {
                work();
                sys::exit(0)
            }
            pid => u64::try_from(pid).ok().map(|pid| Self(Some(pid))),
        }
    }

    pub fn has_ended(&mut self) -> bool {
        const NO_HANG: usize = 1;
        // SAFETY: with null pointers the kernel writes nothing.
        self.0 = self.0.filter(|pid| unsafe { call(number::WAIT4, [*pid as usize, 0, NO_HANG, 0]) } == Ok(0));
        self.0.is_none()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.into_iter().for_each(sys::kill);
        // Not for ever: a process that is stuck in the driver may not die.
        for _ in 0..2000 {
            if self.has_ended() {
                break;
            }
            sys::sleep(core::time::Duration::from_micros(500));
        }
    }
}
