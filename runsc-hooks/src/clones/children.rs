//! Getting into the programs that the application starts, whatever it has done to `LD_PRELOAD`.
//!
//! The library's path is added behind a space, and taken out again when the new program starts.
//! So that program sees the value that its parent chose, and some use it as the name of a file.

use core::ffi::{CStr, c_char};
use core::mem::{MaybeUninit, transmute};

use super::objects::{self, Next};
use crate::control::{self, NO_PRELOAD};
use crate::sys::{self, MAP_ANONYMOUS, MAP_PRIVATE, Mapping, PROT_READ_WRITE};

const LIBRARY_PATH: &CStr = if cfg!(program = "clones") { control::CLONES_LIBRARY_PATH } else { control::LIBRARY_PATH };
const VARIABLE: &[u8] = b"LD_PRELOAD=";
/// Stands for a variable that was not set at all.
const UNSET: &[u8] = b"LD_PRELOAD=:";
const STACK_WORDS: usize = 1024;

/// A list of strings that ends with a null.
pub type Strings = *const *const c_char;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

pub static EXECVE: Next = Next::new(c"execve");
pub static EXECVPE: Next = Next::new(c"execvpe");
pub static EXECVEAT: Next = Next::new(c"execveat");
pub static FEXECVE: Next = Next::new(c"fexecve");
pub static POSIX_SPAWN: Next = Next::new(c"posix_spawn");
pub static POSIX_SPAWNP: Next = Next::new(c"posix_spawnp");
pub static SYSTEM: Next = Next::new(c"system");
pub static POPEN: Next = Next::new(c"popen");

pub fn start() {
    // Now, since the child of a `fork` may not call the loader.
    for next in [&EXECVE, &EXECVPE, &EXECVEAT, &FEXECVE, &POSIX_SPAWN, &POSIX_SPAWNP, &SYSTEM, &POPEN] {
        next.find();
    }
    // Go starts programs past libc, so they get the library only from the variable.
    if objects::find_map(Some).is_some_and(|program| program.function(c"crosscall2").is_none()) {
        // SAFETY: constructors run before the program has threads, and the initial environment is writable.
        unsafe { undo_addition() };
    }
}

pub fn own_environment() -> Strings {
    // SAFETY: reading the pointer is what libc's own `execv` does.
    unsafe { environ as Strings }
}

/// # Safety
/// `list` must be null or valid, and stay so.
pub unsafe fn entries<'a>(list: Strings) -> impl Iterator<Item = &'a [u8]> + Clone {
    // SAFETY: the caller's promise, and nothing past the null is read.
    (0..).map_while(move |at| unsafe {
        (!list.is_null() && !(*list.add(at)).is_null()).then(|| CStr::from_ptr(*list.add(at)).to_bytes())
    })
}

/// The loader goes by the last entry.
fn preload_entry<'a>(entries: impl Iterator<Item = &'a [u8]>) -> Option<(usize, &'a [u8])> {
    entries.enumerate().filter(|(_, entry)| entry.starts_with(VARIABLE)).last()
}

/// # Safety
/// Nothing else may be using the environment, and it must be writable.
unsafe fn undo_addition() {
    // SAFETY: the caller's promise. Both changes stay within the list and its string.
    unsafe {
        let (list, entries) = (environ, entries(own_environment()));
        let Some((at, entry)) = preload_entry(entries) else { return };
        match entry.strip_suffix(LIBRARY_PATH.to_bytes()).and_then(|rest| rest.strip_suffix(b" ")) {
            // The list's end stays in its place, since programs look for the auxiliary vector behind that.
            Some(UNSET) => {
                core::ptr::copy(list, list.add(1), at);
                environ = list.add(1);
            }
            Some(chosen) => *(*list.add(at)).add(chosen.len()) = 0,
            None => {}
        }
    }
}

/// The variable without the library, if a `chroot` has taken that away. The loader would complain of it.
fn without_lost_library(entry: &[u8]) -> Option<&[u8]> {
    let rest = entry.strip_suffix(LIBRARY_PATH.to_bytes()).filter(|_| !sys::is_readable(LIBRARY_PATH))?;
    Some(rest.strip_suffix(b":").unwrap_or(rest))
}

/// Whether it has to be added, and can be.
fn lacks_library<'a>(mut entries: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
    let value = preload_entry(entries.clone()).map_or(&[][..], |(_, entry)| &entry[VARIABLE.len()..]);
    value.split(|byte| b": ".contains(byte)).all(|path| path != LIBRARY_PATH.to_bytes())
        && entries.all(|entry| entry != NO_PRELOAD.as_bytes())
        && sys::is_readable(LIBRARY_PATH)
}

/// Calls `run` with `words` of room and then the joined `text`, or with None. It does not
/// allocate, since the caller may be the child of a `vfork`.
#[inline(never)]
pub fn with_text<T>(words: usize, text: &[&[u8]], run: impl FnOnce(Option<(*mut usize, usize)>) -> T) -> T {
    let bytes = 8 * words + text.iter().map(|part| part.len()).sum::<usize>() + 1;
    let mut stack = [const { MaybeUninit::<usize>::uninit() }; STACK_WORDS];
    let mapping =
        (bytes > size_of_val(&stack)).then(|| Mapping::new(bytes, PROT_READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, None));
    let room: *mut usize = match &mapping {
        None => stack.as_mut_ptr().cast(),
        Some(Ok(mapping)) => mapping.address as _,
        Some(Err(_)) => return run(None),
    };
    let joined = room.wrapping_add(words).cast::<u8>();
    for (at, byte) in text.iter().copied().flatten().chain(&[0]).enumerate() {
        // SAFETY: the room was sized for the words, the text and its NUL.
        unsafe { joined.add(at).write(*byte) };
    }
    run(Some((room, joined as usize)))
}

/// # Safety
/// `next` must be a function that takes these arguments.
unsafe fn pass_on(next: &Next, [a, b, c, d, e, f]: [usize; 6]) -> usize {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;
    match next.find() {
        // An old libc lacks `execveat`, and a program can only have found ours with `dlsym`.
        0 => super::fail(sys::ENOSYS),
        // SAFETY: the caller's promise; spare argument registers are ignored.
        next => unsafe { transmute::<usize, Function>(next)(a, b, c, d, e, f) },
    }
}

/// Calls a function that starts a program, with the library in the environment at `position`.
///
/// # Safety
/// The arguments must be valid for that function.
pub unsafe fn start_program(next: &Next, mut arguments: [usize; 6], position: usize) -> usize {
    // SAFETY: the caller's promise. The new list has room for one more entry and the null.
    unsafe {
        let entries = entries(arguments[position] as Strings);
        let count = entries.clone().count();
        let (at, chosen) = preload_entry(entries.clone()).unwrap_or((count, UNSET));
        let text: &[&[u8]] = match without_lost_library(chosen) {
            Some(rest) => &[rest],
            None if lacks_library(entries.clone()) => &[chosen, b" ", LIBRARY_PATH.to_bytes()],
            None => return pass_on(next, arguments),
        };
        with_text(count + 2, text, |room| {
            if let Some((list, added)) = room {
                let old = entries.map(|entry| entry.as_ptr() as usize).chain([0, 0]);
                old.enumerate().for_each(|(number, entry)| list.add(number).write(entry));
                list.add(at).write(added);
                arguments[position] = list as usize;
            }
            pass_on(next, arguments)
        })
    }
}

/// The same for `system` and `popen`, which take no environment: their shell is told to add it.
///
/// # Safety
/// The arguments must be valid for that function.
pub unsafe fn start_shell(next: &Next, command: *const c_char, mode: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        let run = |command| pass_on(next, [command, mode, 0, 0, 0, 0]);
        if command.is_null() || !lacks_library(entries(own_environment())) {
            return run(command as usize);
        }
        let script = [
            b"export LD_PRELOAD=\"${LD_PRELOAD-:} ",
            LIBRARY_PATH.to_bytes(),
            b"\"; ",
            CStr::from_ptr(command).to_bytes(),
        ];
        with_text(0, &script, |room| run(room.map_or(command as usize, |(_, script)| script)))
    }
}
