//! Making OpenSSL take a restore for a fork.
//!
//! Its generator asks for the pid at every draw, and seeds itself from the kernel when that has changed. So in a
//! clone that one caller gets another number. It is known by the texts of its error messages, which even a stripped
//! and statically linked copy has.

use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::objects::{self, Next, Object};
use crate::control::{CLONE_FILE, PROGRAMS_DIRECTORY};
use crate::sys::{self, File, MAP_SHARED, Mapping, O_RDONLY};

/// The generator's functions in OpenSSL 3, and their file in 3 and in 1.1.1.
const FUNCTIONS: [&[u8]; 2] = [b"ossl_prov_drbg_generate", b"ossl_rand_drbg_new"];
const FILES: [&[u8]; 2] = [b"/rands/drbg.c", b"/rand/drbg_lib.c"];
const LONGEST_TEXT: usize = 512;
const LONGEST_FUNCTION: usize = 16 << 10;
const IS_GENERATOR: usize = 1 << 63;

static GETPID: Next = Next::new(c"getpid");
/// Where this sandbox's own number is mapped. A restore maps another file there.
static NUMBER: AtomicUsize = AtomicUsize::new(0);
static NUMBER_AT_START: AtomicU32 = AtomicU32::new(0);
/// The callers that have been judged, each with its verdict.
static CALLERS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

pub fn start() {
    const PROT_READ: usize = 1;
    GETPID.find();
    objects::note_program();
    let file = File::open(format_args!("{PROGRAMS_DIRECTORY}/{CLONE_FILE}"), O_RDONLY);
    if let Ok(mapping) = file.and_then(|file| Mapping::new(4, PROT_READ, MAP_SHARED, Some(&file))) {
        let address = mapping.leak();
        NUMBER_AT_START.store(number_at(address), Relaxed);
        NUMBER.store(address, Relaxed);
    }
}

fn number_at(address: usize) -> u32 {
    // SAFETY: `start` has mapped it for good, and the host never shortens the file.
    unsafe { (address as *const u32).read_volatile() }
}

/// `getpid`, for the code that it returns to. Until its process has been restored, every caller gets the truth.
pub extern "C" fn pid_for(caller: usize) -> u32 {
    let pid = match GETPID.known() {
        0 => sys::pid() as u32,
        // SAFETY: that is its type.
        next => unsafe { transmute::<usize, extern "C" fn() -> u32>(next)() },
    };
    let change = match NUMBER.load(Relaxed) {
        0 => 0,
        address => (number_at(address) ^ NUMBER_AT_START.load(Relaxed)) >> 1,
    };
    if change != 0 && is_generator(caller) { pid ^ change } else { pid }
}

fn is_generator(caller: usize) -> bool {
    // With the code there, since another library may come to lie at the address of one that was unloaded.
    // SAFETY: the caller's own call ends with these bytes.
    let call = unsafe { ((caller - 2) as *const u16).read_unaligned() } as usize;
    let (key, known) = (caller | (call << 47), &CALLERS[(caller >> 2) % CALLERS.len()]);
    let verdict = known.load(Relaxed);
    if verdict & !IS_GENERATOR == key {
        return verdict != key;
    }
    let found = objects::running_at(caller).is_some_and(|object| names_generator(object, caller));
    known.store(if found { key | IS_GENERATOR } else { key }, Relaxed);
    found
}

/// Whether the function at that address takes the address of one of the generator's texts.
fn names_generator(object: Object, caller: usize) -> bool {
    let Some(code) = object.code_around(caller).filter(|code| code.len() <= LONGEST_FUNCTION) else { return false };
    let target = |bytes: &[u8]| match *bytes {
        // lea, relative to the next instruction
        [0x48 | 0x4c, 0x8d, mode, a, b, c, d] if mode & 0xc7 == 5 => {
            Some((bytes.as_ptr_range().end as usize).wrapping_add(i32::from_le_bytes([a, b, c, d]) as usize))
        }
        // mov, in a program with fixed addresses
        [0xb8..=0xbf, a, b, c, d, ..] => Some(u32::from_le_bytes([a, b, c, d]) as usize),
        _ => None,
    };
    code.windows(7).filter_map(|bytes| object.bytes_from(target(bytes)?)).any(|rest| {
        let text = &rest[..rest.iter().take(LONGEST_TEXT).position(|byte| *byte == 0).unwrap_or(0)];
        FUNCTIONS.iter().any(|name| text.starts_with(name)) || FILES.iter().any(|name| text.ends_with(name))
    })
}
