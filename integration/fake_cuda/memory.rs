//! Virtual memory calls. Physical memory is a file, and a GPU address is an ordinary one.
//!
//! In a sandbox the files lie in the directory that `FAKE_CUDA_MEMORY` names, and the host's variable names the same.
//! An export is a small file with that file's name, so that the sentry gets a new descriptor as it does from nvproxy.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use nix::libc::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};

use crate::{fault, gate, sharing};

const INVALID_VALUE: c_int = 1;
const NOT_SUPPORTED: c_int = 801;
const UNKNOWN: c_int = 999;
const EXPORT_MAGIC: &str = "fake-cuda-export";
const UNMAPPED: c_int = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
    rest: [u64; 2],
}

struct Physical {
    name: String,
    /// The contents instead, while the process is checkpointed.
    file: Result<File, Vec<u8>>,
    len: usize,
    device: u32,
    references: usize,
    is_exported: bool,
    is_imported: bool,
}

struct Mapping {
    handle: u64,
    /// By device.
    access: [u32; 3],
}

pub struct State {
    physical: BTreeMap<u64, Physical>,
    mappings: BTreeMap<usize, Mapping>,
}

pub fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State { physical: BTreeMap::new(), mappings: BTreeMap::new() });
    STATE.lock().unwrap()
}

fn directory() -> PathBuf {
    std::env::var_os("FAKE_CUDA_MEMORY").unwrap_or("/dev/shm".into()).into()
}

fn new_file() -> (File, String) {
    let (file, path) = tempfile::Builder::new().rand_bytes(16).tempfile_in(directory()).unwrap().keep().unwrap();
    (file, path.file_name().unwrap().to_str().unwrap().into())
}

/// # Safety
/// The range must be the fake's own.
unsafe fn place(address: usize, len: usize, file: Option<&File>) {
    let (access, flags) =
        if file.is_some() { (libc::PROT_READ | libc::PROT_WRITE, MAP_SHARED) } else { (PROT_NONE, UNMAPPED) };
    // SAFETY: the caller's promise.
    let placed =
        unsafe { libc::mmap(address as _, len, access, flags | MAP_FIXED, file.map_or(-1, File::as_raw_fd), 0) };
    assert_eq!(placed as usize, address);
}

impl Drop for Physical {
    fn drop(&mut self) {
        if !self.is_exported {
            let _ = std::fs::remove_file(directory().join(&self.name));
        }
    }
}

impl State {
    fn add(&mut self, handle: &mut u64, physical: Physical) -> c_int {
        sharing::make(handle);
        self.physical.insert(*handle, physical);
        0
    }

    fn release(&mut self, handle: u64) {
        let physical = self.physical.get_mut(&handle).unwrap();
        physical.references -= 1;
        if physical.references == 0 {
            self.physical.remove(&handle);
        }
    }

    /// With its start and its length.
    fn mapping_at(&mut self, address: usize) -> Option<(usize, usize, &mut Mapping)> {
        let (start, mapping) = self.mappings.range_mut(..=address).next_back()?;
        let len = self.physical[&mapping.handle].len;
        (address < start + len).then_some((*start, len, mapping))
    }

    pub fn has_imports(&self) -> bool {
        self.physical.values().any(|physical| physical.is_imported)
    }

    pub fn range_at(&mut self, address: usize) -> Option<(usize, usize)> {
        self.mapping_at(address).map(|(start, len, _)| (start, len))
    }

    /// Whether a device may use the whole range.
    pub fn allows(&mut self, address: usize, len: usize, device: u32, access: u32) -> bool {
        let Some((start, mapped, mapping)) = self.mapping_at(address) else { return false };
        let (is_allowed, end) = (mapping.access[device as usize] & access == access, start + mapped);
        is_allowed && (address + len <= end || self.allows(end, address + len - end, device, access))
    }

    fn place_all(&self) {
        for (address, Mapping { handle, .. }) in &self.mappings {
            // SAFETY: the range is one that `map` was given.
            unsafe { place(*address, self.physical[handle].len, self.physical[handle].file.as_ref().ok()) };
        }
    }

    pub fn checkpoint(&mut self) {
        for physical in self.physical.values_mut() {
            let mut contents = vec![0; physical.len];
            physical.file.as_ref().unwrap().read_exact_at(&mut contents, 0).unwrap();
            physical.file = Err(contents);
        }
        self.place_all();
    }

    pub fn restore(&mut self) {
        for physical in self.physical.values_mut() {
            let (mut file, name) = new_file();
            file.write_all(physical.file.as_ref().unwrap_err()).unwrap();
            (physical.file, physical.name, physical.is_exported) = (Ok(file), name, false);
        }
        self.place_all();
    }
}

/// New memory is not zeros.
pub extern "C" fn create(handle: &mut u64, len: usize, properties: Option<&Properties>) -> c_int {
    let Some(properties) = properties else { return sharing::make(handle) };
    fault("create").unwrap_or_else(|| {
        gate::pass(|| {
            let (file, name) = new_file();
            file.set_len(len as u64).unwrap();
            (0..len as u64).step_by(1 << 18).for_each(|offset| file.write_all_at(b"stale", offset).unwrap());
            let device = properties.location[1];
            state().add(
                handle,
                Physical { name, file: Ok(file), len, device, references: 1, is_exported: false, is_imported: false },
            )
        })
    })
}

pub extern "C" fn release(handle: u64) -> c_int {
    gate::pass(|| {
        let mut state = state();
        if state.physical.contains_key(&handle) { (state.release(handle), 0).1 } else { sharing::free(handle) }
    })
}

pub extern "C" fn retain(handle: &mut u64, address: usize) -> c_int {
    gate::pass(|| {
        let mut state = state();
        let Some((_, _, mapping)) = state.mapping_at(address) else { return INVALID_VALUE };
        *handle = mapping.handle;
        state.physical.get_mut(handle).unwrap().references += 1;
        0
    })
}

pub extern "C" fn describe(properties: &mut Properties, handle: u64) -> c_int {
    let Some(device) = gate::pass(|| state().physical.get(&handle).map(|physical| physical.device)) else {
        return INVALID_VALUE;
    };
    *properties = Properties { kind: 1, handle_types: 1, location: [1, device], rest: [0; 2] };
    0
}

pub extern "C" fn reserve(address: &mut usize, len: usize) -> c_int {
    // SAFETY: a new mapping disturbs nothing.
    *address = unsafe { libc::mmap(std::ptr::null_mut(), len, PROT_NONE, UNMAPPED, -1, 0) } as usize;
    c_int::from(*address == usize::MAX)
}

pub extern "C" fn free_addresses(address: usize, len: usize) -> c_int {
    // SAFETY: the API promises a range from `reserve`.
    unsafe { libc::munmap(address as _, len) }
}

pub extern "C" fn map(address: usize, len: usize, _offset: u64, handle: u64) -> c_int {
    gate::pass(|| {
        let mut state = state();
        let is_taken = state.mapping_at(address).is_some();
        let Some(physical) = state.physical.get_mut(&handle) else { return sharing::map(address as u64, handle) };
        if len != physical.len || is_taken {
            return NOT_SUPPORTED;
        }
        physical.references += 1;
        // SAFETY: the API promises a range from `reserve`.
        unsafe { place(address, len, physical.file.as_ref().ok()) };
        state.mappings.insert(address, Mapping { handle, access: [0; 3] });
        0
    })
}

pub extern "C" fn unmap(address: usize, len: usize) -> c_int {
    gate::pass(|| {
        let mut state = state();
        for start in state.mappings.range(address..address + len).map(|(start, _)| *start).collect::<Vec<_>>() {
            let handle = state.mappings.remove(&start).unwrap().handle;
            // SAFETY: the range is one that `map` was given.
            unsafe { place(start, state.physical[&handle].len, None) };
            state.release(handle);
        }
        sharing::free(address as u64)
    })
}

pub extern "C" fn set_access(address: usize, len: usize, [_, device, access]: &[u32; 3]) -> c_int {
    gate::pass(|| {
        state()
            .mappings
            .range_mut(address..address + len)
            .for_each(|(_, mapping)| mapping.access[*device as usize] = *access)
    });
    0
}

pub extern "C" fn get_access(access: &mut u64, [_, device]: &[u32; 2], address: usize) -> c_int {
    let found = gate::pass(|| state().mapping_at(address).map(|(_, _, mapping)| mapping.access[*device as usize]));
    found.map(|found| *access = found.into()).map_or(INVALID_VALUE, |()| 0)
}

pub unsafe extern "C" fn export(descriptor: *mut c_int, handle: u64) -> c_int {
    gate::pass(|| {
        let mut state = state();
        let Some(physical) = state.physical.get_mut(&handle) else {
            // SAFETY: the tests that export a mere name give room for a word.
            return sharing::make(unsafe { &mut *descriptor.cast() });
        };
        physical.is_imported.then_some(INVALID_VALUE).or_else(|| fault("export")).unwrap_or_else(|| {
            let (mut file, name) = new_file();
            write!(file, "{EXPORT_MAGIC} {} {} ", physical.name, physical.device).unwrap();
            std::fs::remove_file(directory().join(name)).unwrap();
            physical.is_exported = true;
            // SAFETY: the API promises room for a descriptor.
            unsafe { *descriptor = file.into_raw_fd() };
            0
        })
    })
}

pub extern "C" fn import(handle: &mut u64, descriptor: c_int, kind: u32) -> c_int {
    if kind == 0 {
        return sharing::import(handle);
    }
    // SAFETY: the API promises an open descriptor.
    let exported = File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().unwrap());
    // The sentry has further descriptors of a file, which it cannot write to.
    let is_writable =
        nix::fcntl::fcntl(&exported, nix::fcntl::FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_RDWR != 0);
    let (mut bytes, mut text) = ([0; 64], String::new());
    let count = if is_writable && exported.metadata().is_ok_and(|facts| facts.is_file()) {
        exported.read_at(&mut bytes, 0).unwrap_or(0)
    } else {
        0
    };
    let _ = (&bytes[..count]).read_to_string(&mut text);
    let [EXPORT_MAGIC, name, device, ..] = text.split(' ').collect::<Vec<_>>()[..] else { return UNKNOWN };
    let file = File::options().read(true).write(true).open(directory().join(name)).unwrap();
    let (len, device) = (file.metadata().unwrap().len() as usize, device.parse().unwrap());
    gate::pass(|| {
        state().add(
            handle,
            Physical {
                name: name.into(),
                file: Ok(file),
                len,
                device,
                references: 1,
                is_exported: true,
                is_imported: true,
            },
        )
    })
}

pub fn plain(device: u32) -> Properties {
    Properties { kind: 1, handle_types: 0, location: [1, device], rest: [0; 2] }
}
