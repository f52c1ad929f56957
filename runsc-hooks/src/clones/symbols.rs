//! The functions that both libraries stand in front of. Each keeps the contract of its C namesake,
//! which is the safety argument of every block here.

use core::ffi::c_char;

use super::children::{self, Strings, own_environment, start_program};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = super::start;

/// AddressSanitizer otherwise refuses to start behind any preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

export! {
    fn execve(path: usize, words: usize, variables: usize) -> usize =
        start_program(&children::EXECVE, [path, words, variables, 0, 0, 0], 2);
    fn execvpe(name: usize, words: usize, variables: usize) -> usize =
        start_program(&children::EXECVPE, [name, words, variables, 0, 0, 0], 2);
    fn execv(path: usize, words: usize) -> usize = execve(path, words, own_environment() as usize);
    fn execvp(name: usize, words: usize) -> usize = execvpe(name, words, own_environment() as usize);
    fn fexecve(file: usize, words: usize, variables: usize) -> usize =
        start_program(&children::FEXECVE, [file, words, variables, 0, 0, 0], 2);
    fn execveat(directory: usize, path: usize, words: usize, variables: usize, flags: usize) -> usize =
        start_program(&children::EXECVEAT, [directory, path, words, variables, flags, 0], 3);
    fn posix_spawn(pid: usize, path: usize, actions: usize, options: usize, words: usize, variables: usize) -> usize =
        start_program(&children::POSIX_SPAWN, [pid, path, actions, options, words, variables], 5);
    fn posix_spawnp(pid: usize, name: usize, actions: usize, options: usize, words: usize, variables: usize) -> usize =
        start_program(&children::POSIX_SPAWNP, [pid, name, actions, options, words, variables], 5);
    fn system(command: *const c_char) -> usize = children::start_shell(&children::SYSTEM, command, 0);
    fn popen(command: *const c_char, mode: usize) -> usize = children::start_shell(&children::POPEN, command, mode);
}

// It passes its return address on.
export_in_assembly!(getpid, super::openssl::pid_for, "mov rdi, [rsp]", "jmp {}");

/// Puts the arguments that came in registers right before those on the stack, which makes them one list.
macro_rules! export_with_list {
    ($($name:ident = $target:path;)*) => {$(
        export_in_assembly!($name, $target,
            "pop rax; push r9; push r8; push rcx; push rdx; push rsi; mov rsi, rsp; push rax",
            ".cfi_def_cfa_offset 48", ".cfi_offset rip, -48",
            "call {}",
            "pop rcx; add rsp, 40; push rcx",
            ".cfi_def_cfa_offset 8", ".cfi_offset rip, -8",
            "ret");
    )*};
}
export_with_list! {
    execl = execv;
    execlp = execvp;
    execle = execute_with_trailing_environment;
}

unsafe extern "C" fn execute_with_trailing_environment(path: usize, words: Strings) -> usize {
    // SAFETY: the environment follows the null that ends the words.
    unsafe { execve(path, words as usize, *words.add(children::entries(words).count() + 1) as usize) }
}
