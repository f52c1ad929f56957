//! Holding an application's threads while the driver's lock is open for the agent.
//!
//! They are stopped while the driver is locked, so that none is inside a call that reaches the GPU.

use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::os;
use super::tracing::{Registers, Thread};
use crate::sys::{self, number};

/// A thread that takes longer is in the kernel, and stops when it comes out.
const TIME_TO_STOP: Duration = Duration::from_millis(200);
const TRIES_IN_DRIVER: usize = 200;
/// Fewer, since a thread that copies memory is in libc for good.
const TRIES_IN_LIBC: usize = 8;
const STEPS_PER_NUDGE: usize = 400;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

pub struct Parked {
    pid: u64,
    /// The code of libcuda, and of our library in front of it.
    driver: [Range<u64>; 2],
    threads: Vec<Thread>,
}

/// The driver's own threads serve the calls that are to come.
fn is_drivers(name: &str) -> bool {
    let is_numbered = |digits: &str| digits.len() == 11 && digits.bytes().all(|c| c.is_ascii_hexdigit());
    name == "cuda-EvtHandlr" || name.strip_prefix("cuda").is_some_and(is_numbered)
}

impl Parked {
    /// All threads but the driver's and those that are `spared`. None if one cannot be traced.
    pub fn all_of(pid: u64, spared: &[u64], driver: [Range<u64>; 2], libc: Range<u64>) -> Option<Self> {
        let (mut parked, mut seen) = (Self { pid, driver, threads: Vec::new() }, spared.to_vec());
        loop {
            let listed = os::list(format_args!("/proc/{pid}/task")).into_iter().filter_map(|name| name.parse().ok());
            let new: Vec<u64> = listed.filter(|thread| !seen.contains(thread)).collect();
            if new.is_empty() {
                return (seen.len() > spared.len()).then_some(parked);
            }
            for &id in &new {
                let status = || os::read_text(format_args!("/proc/{pid}/task/{id}/status"));
                let name =
                    status().and_then(|status| Some(status.lines().next()?.strip_prefix("Name:")?.trim().into()));
                if id != pid && name.is_some_and(|name: alloc::string::String| is_drivers(&name)) {
                    continue;
                }
                match Thread::interrupt(id) {
                    Some(thread) => parked.threads.push(thread),
                    None => status()
                        .is_none_or(|status| status.contains("State:\tZ") || status.contains("State:\tX"))
                        .then_some(())?,
                }
            }
            seen.extend(new);
            parked.settle(&libc);
        }
    }

    /// A thread that is on its way to the driver's lock may hold a part of that. It gets there, and sleeps, if it runs on.
    fn settle(&mut self, libc: &Range<u64>) {
        for round in 0..=TRIES_IN_DRIVER {
            sys::poll_until(TIME_TO_STOP, || self.threads.iter_mut().all(Thread::has_stopped));
            let is_unsettled = |at: Registers| {
                let tries = if self.driver.iter().any(|code| code.contains(&at.instruction)) {
                    TRIES_IN_DRIVER
                } else if libc.contains(&at.instruction) {
                    TRIES_IN_LIBC
                } else {
                    0
                };
                round < tries && !is_waiting(self.pid, &at)
            };
            let unsettled = self
                .threads
                .iter_mut()
                .filter_map(|thread| thread.registers().is_some_and(is_unsettled).then_some(thread));
            if unsettled.map(Thread::run_briefly).count() == 0 {
                return;
            }
        }
    }

    /// A thread may have been stopped with a lock of `malloc`'s or of the loader's, which the agent needs.
    /// This lets each go on a little, but never into the driver, and never into or out of a wait.
    pub fn nudge(&mut self) {
        for thread in &mut self.threads {
            for _ in 0..STEPS_PER_NUDGE {
                if !thread.registers().is_some_and(|at| {
                    !self.driver.iter().any(|code| code.contains(&at.instruction)) && !is_waiting(self.pid, &at)
                }) {
                    break;
                }
                thread.step();
                sys::poll_until(Duration::from_millis(10), || thread.has_stopped());
            }
        }
    }
}

/// Whether it was stopped in a system call that may block, or just before one.
fn is_waiting(pid: u64, at: &Registers) -> bool {
    const BRK: usize = 12;
    const FUTEX_WAKE: u64 = 1;
    const OF_ALLOCATORS: [usize; 6] =
        [number::MMAP, number::MPROTECT, number::MUNMAP, BRK, number::MREMAP, number::MADVISE];
    let mut code = [0];
    if !os::read_remote(pid, (at.instruction as usize).wrapping_sub(2), &mut code) {
        return true;
    }
    let (code, call) = (code[0].to_le_bytes(), at.accumulator as usize);
    let was_interrupted = code[..2] == SYSCALL && matches!(at.accumulator as i64, -4 | -516..=-512);
    let is_brief = OF_ALLOCATORS.contains(&call) || (call == number::FUTEX && at.second_argument & 0x7f == FUTEX_WAKE);
    was_interrupted || (code[2..4] == SYSCALL && !is_brief)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_application_that_is_named_like_the_driver_is_parked() {
        let names = ["cuda-EvtHandlr", "cuda00001400006", "cuda_server", "cudaface", "python"];
        assert_eq!(names.map(super::is_drivers), [true, true, false, false, false]);
    }
}
