//! A program that prints its sandbox's tables of sockets, which gVisor fills in only for a process. It needs no libc,
//! so it runs in any image. runsnap's `build.rs` builds it.

#![no_std]
#![no_main]

use core::arch::{asm, naked_asm};
use core::mem::MaybeUninit;

const READ: usize = 0;
const WRITE: usize = 1;
const OPEN: usize = 2;
const EXIT: usize = 60;

/// # Safety
/// The arguments must be valid for that system call.
unsafe fn call(number: usize, [a, b, c]: [usize; 3]) -> isize {
    let result;
    // SAFETY: this is the kernel's calling convention; the rest is the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
             lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn _start() {
    naked_asm!("call {}", sym main)
}

extern "C" fn main() -> ! {
    let mut bytes = MaybeUninit::<[u8; 4096]>::uninit();
    let buffer = bytes.as_mut_ptr() as usize;
    for table in [c"/proc/net/tcp", c"/proc/net/tcp6", c"/proc/net/udp", c"/proc/net/udp6"] {
        // SAFETY: the path is NUL-terminated, and the kernel stays within the buffer.
        unsafe {
            let file = call(OPEN, [table.as_ptr() as usize, 0, 0]) as usize;
            while let count @ 1.. = call(READ, [file, buffer, size_of_val(&bytes)]) {
                call(WRITE, [1, buffer, count as usize]);
            }
        }
    }
    exit(0)
}

fn exit(status: usize) -> ! {
    loop {
        // SAFETY: takes only an integer.
        unsafe { call(EXIT, [status, 0, 0]) };
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}
