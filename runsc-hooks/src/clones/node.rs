//! Having Node run `node.js` first, which takes `randomUUID` and `randomInt` off their caches.

use core::ffi::{CStr, c_char, c_int};

use super::children::{entries, own_environment, with_text};
use super::objects;
use crate::control::{NODE_SCRIPT, PROGRAMS_DIRECTORY};
use crate::sys::{self, File, O_RDONLY, number};

const VARIABLE: &CStr = c"NODE_OPTIONS";
/// Under options with these words Node may refuse the script, or would build it into a file.
const OBSTACLES: [&[u8]; 4] = [b"permission", b"-policy", b"-snapshot", b"-config-file"];

unsafe extern "C" {
    fn setenv(name: *const c_char, value: *const c_char, replaces: c_int) -> c_int;
}

pub fn start() {
    if objects::find_map(|object| object.function(c"_ZN4node5StartEiPPc")).is_some() {
        add_option();
    }
}

fn add_option() -> Option<()> {
    File::open(format_args!("{PROGRAMS_DIRECTORY}/{NODE_SCRIPT}"), O_RDONLY).ok()?;
    let (file, mut line) = (File::open(format_args!("/proc/self/cmdline"), O_RDONLY).ok()?, [0u8; 8192]);
    // SAFETY: the kernel writes within `line`.
    let len = unsafe { sys::call(number::READ, [file.0, line.as_mut_ptr() as usize, line.len()]) }.ok()?;
    // SAFETY: constructors run before the program has threads.
    let mut variables = unsafe { entries(own_environment()) };
    let chosen = variables.find_map(|entry| entry.strip_prefix(VARIABLE.to_bytes())?.strip_prefix(b"="));
    let chosen = chosen.unwrap_or_default();
    let is_obstacle = |word: &[u8]| {
        OBSTACLES
            .iter()
            .any(|obstacle| word.starts_with(b"--") && word.windows(obstacle.len()).any(|part| part == *obstacle))
    };
    let mut words = line[..len].split(|byte| *byte == 0).chain(chosen.split(|byte| b" \"".contains(byte)));
    (len < line.len() && !words.any(is_obstacle)).then_some(())?;
    // First, so that the user's own scripts get the new functions. It takes itself out again.
    let text = [b"--require ", PROGRAMS_DIRECTORY.as_bytes(), b"/", NODE_SCRIPT.as_bytes(), b" ", chosen];
    // SAFETY: both strings are NUL-terminated, and libc copies them.
    with_text(0, &text, |room| room.map(|(_, value)| _ = unsafe { setenv(VARIABLE.as_ptr(), value as _, 1) }))
}
