//! What a program without `std` must bring itself, and the drop-in's entry.

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    crate::sys::write_all(2, b"runsnap: internal error in the code that it adds to a container\n");
    crate::sys::exit(1)
}

// The precompiled `core` and `alloc` name these, although nothing here unwinds. They are hidden,
// so that a preloaded copy never stands in for an application's.
core::arch::global_asm!(
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
    "ud2",
);

// The linker would ask for glibc 2.14's version of this function.
#[cfg(program = "clones")]
core::arch::global_asm!(".globl memcpy", ".hidden memcpy", "memcpy:", "jmp memmove@PLT");

#[cfg(program = "tool")]
mod tool {
    use alloc::vec::Vec;
    use core::alloc::{GlobalAlloc, Layout};
    use core::ffi::{CStr, c_char, c_int};

    unsafe extern "C" {
        fn aligned_alloc(alignment: usize, size: usize) -> *mut u8;
        fn free(pointer: *mut u8);
        #[link_name = "__libc_start_main@GLIBC_2.2.5"]
        fn old_start_main();
    }

    // The start-up code would ask for glibc 2.34's version of this function.
    core::arch::global_asm!(".globl __wrap___libc_start_main", "__wrap___libc_start_main:", "jmp {}", sym start_main);

    #[unsafe(naked)]
    extern "C" fn start_main() {
        core::arch::naked_asm!("jmp qword ptr [rip + {}]", sym OLD_START_MAIN);
    }

    static OLD_START_MAIN: unsafe extern "C" fn() = old_start_main;

    struct Malloc;

    // SAFETY: `aligned_alloc` gives memory of the asked size and alignment, or null.
    unsafe impl GlobalAlloc for Malloc {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            let alignment = layout.align().max(16);
            // SAFETY: the alignment is a power of two, and the size a multiple of it.
            unsafe { aligned_alloc(alignment, layout.size().next_multiple_of(alignment)) }
        }

        unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
            // SAFETY: the pointer came from `alloc`.
            unsafe { free(pointer) }
        }
    }

    #[global_allocator]
    static ALLOCATOR: Malloc = Malloc;

    #[unsafe(no_mangle)]
    unsafe extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
        // SAFETY: libc passes `count` NUL-terminated strings.
        let word = |index| unsafe { CStr::from_ptr(*words.add(index)) };
        crate::tool::main(&(1..count as usize).map(word).collect::<Vec<_>>()).into()
    }
}
