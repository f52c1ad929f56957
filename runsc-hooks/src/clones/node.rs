//! Having Node run `node.js` first, which takes `randomUUID` and `randomInt` off their caches.

use core::ffi::{CStr, c_char, c_int};

use super::children::{entries, own_environment, with_text};
use super::objects;
use crate::control::{NODE_SCRIPT, PROGRAMS_DIRECTORY};
use crate::sys::{self, File, O_RDONLY, number};

const VARIABLE: &CStr = c"NODE_OPTIONS";
/// Under these options Node may refuse the script, or would build it into a file.
const OBSTACLES: [&[u8]; 7] = [
    b"--permission",
    b"--experimental-permission",
    b"--experimental-policy",
    b"--build-snapshot",
    b"--snapshot-blob",
    b"--experimental-config-file",
    b"--experimental-default-config-file",
];

unsafe extern "C" {
    fn setenv(name: *const c_char, value: *const c_char, replaces: c_int) -> c_int;
}

pub fn start() {
    if objects::find_map(|object| object.function(c"_ZN4node5StartEiPPc")).is_some() {
        add_option();
    }
}

fn start_of<'a>(path: core::fmt::Arguments, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    const O_NONBLOCK: usize = 0o4000;
    let file = File::open(path, O_RDONLY | O_NONBLOCK).ok()?;
    // At a position, which takes nothing out of a pipe.
    // SAFETY: the kernel writes within the buffer.
    let len = unsafe { sys::call(number::PREAD, [file.0, buffer.as_mut_ptr() as usize, buffer.len(), 0]) }.ok()?;
    Some(&buffer[..len])
}

/// Whether a file from `--env-file` sets the variable, which Node takes from there only if it is not set.
fn is_in_env_file(line: &[u8]) -> bool {
    let mut words = line.split(|byte| b"\0=".contains(byte));
    let mut paths =
        core::iter::from_fn(|| words.find(|word| word.starts_with(b"--env-file")).and_then(|_| words.next()));
    paths.any(|path| {
        let (mut buffer, name) = ([0; 1 << 16], VARIABLE.to_bytes());
        let text = str::from_utf8(path).ok().and_then(|path| start_of(format_args!("{path}"), &mut buffer));
        text.is_some_and(|text| text.windows(name.len()).any(|part| part == name))
    })
}

fn add_option() -> Option<()> {
    File::open(format_args!("{PROGRAMS_DIRECTORY}/{NODE_SCRIPT}"), O_RDONLY).ok()?;
    let mut buffer = [0; 8192];
    let line = start_of(format_args!("/proc/self/cmdline"), &mut buffer)?;
    // SAFETY: constructors run before the program has threads.
    let mut variables = unsafe { entries(own_environment()) };
    let chosen = variables.find_map(|entry| entry.strip_prefix(VARIABLE.to_bytes())?.strip_prefix(b"="));
    let chosen = chosen.or_else(|| (!is_in_env_file(line)).then_some(b""))?;
    let mut words = [line, chosen].into_iter().flat_map(|text| text.split(|byte| b"\0 \"=".contains(byte)));
    (!words.any(|word| OBSTACLES.contains(&word))).then_some(())?;
    // First, so that the user's own scripts get the new functions. It takes itself out again.
    let text = [b"--require ", PROGRAMS_DIRECTORY.as_bytes(), b"/", NODE_SCRIPT.as_bytes(), b" ", chosen];
    // SAFETY: both strings are NUL-terminated, and libc copies them.
    with_text(0, &text, |room| room.map(|(_, value)| _ = unsafe { setenv(VARIABLE.as_ptr(), value as _, 1) }))
}
