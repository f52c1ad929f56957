//! Surviving a mapped file that is truncated, or cannot be allocated, in the middle of a copy.
//!
//! The kernel answers such an access with SIGBUS. The handler puts scratch memory under the copy,
//! which lets it run to its end, and notes that it went nowhere.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, compiler_fence};

use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::PAGE;

thread_local! {
    /// The start and end of this thread's copy, and its flag. Constant, so a handler may read it.
    static GUARDED: Cell<(usize, usize, *const AtomicBool)> = const { Cell::new((0, 0, std::ptr::null())) };
}

static INSTALLED: Once = Once::new();

pub fn install() {
    INSTALLED.call_once(|| {
        let action = SigAction::new(SigHandler::SigAction(handle), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler only reads a constant thread-local, and makes system calls.
        let _ = unsafe { sigaction(Signal::SIGBUS, &action) };
    });
}

/// It never is in a program that embeds the library.
pub fn is_installed() -> bool {
    INSTALLED.is_completed()
}

/// Runs `access`, and sets `broken` before any page of the span is replaced.
///
/// # Safety
/// The span must lie in a mapping that the caller owns, and that nothing refers to as plain bytes.
pub(super) unsafe fn guard(start: *mut u8, len: usize, broken: &AtomicBool, access: impl FnOnce()) {
    install();
    GUARDED.set((start.addr(), start.addr() + len, broken));
    compiler_fence(SeqCst);
    access();
    compiler_fence(SeqCst);
    GUARDED.set((0, 0, std::ptr::null()));
}

extern "C" fn handle(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let (start, end, broken) = GUARDED.get();
    // SAFETY: the kernel passes a valid `info`. A fault inside the span comes from `access`, during
    // which `broken` is borrowed and the pages are the caller's to replace. Any other fault is
    // repeated with the default action, and ends the process.
    unsafe {
        let address = (*info).si_addr().addr();
        if (start..end).contains(&address) {
            (*broken).store(true, SeqCst);
            let (page, flags) = (address - address % PAGE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
            if libc::mmap(page as _, end - page, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
    }
}
