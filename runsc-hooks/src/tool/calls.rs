//! Driver calls on several processes at once, with a deadline.
//!
//! Each call runs in a forked child. A call can hang for ever, and only a process can be taken
//! out of one; the others must then still be unlocked.

use alloc::vec::Vec;
use core::time::Duration;

use super::driver::{CRASHED, Call, Code, Driver, HUNG};
use super::os::Child;
use crate::sys::{self, SharedWords};

const FIRST_POLL: Duration = Duration::from_micros(200);
const LAST_POLL: Duration = Duration::from_millis(2);

pub struct Outcome {
    pub result: Result<u32, Code>,
    pub began: u64,
    pub nanoseconds: u64,
}

/// A call is given up when `progress` has not changed for `timeout`.
pub fn call_each(
    driver: &Driver,
    call: Call,
    pids: &[u64],
    timeout: Option<Duration>,
    progress: &dyn Fn() -> u64,
) -> Vec<Outcome> {
    let began = sys::nanoseconds();
    // Three words for each child: the code, the value, and its end, which is written last.
    let results = SharedWords::anonymous(3 * pids.len().max(1));
    let Ok(results) = results else {
        return pids.iter().map(|_| Outcome { result: Err(CRASHED), began, nanoseconds: 0 }).collect();
    };
    let start = |(number, &pid): (usize, &u64)| {
        let perform = || {
            match driver.call(call, pid) {
                Ok(value) => results.set(3 * number + 1, value.into()),
                Err(code) => results.set(3 * number, code as u64),
            }
            results.set(3 * number + 2, sys::nanoseconds());
        };
        // At the process limit, a call without a deadline is better than none.
        Child::run(perform).or_else(|| {
            perform();
            None
        })
    };
    let mut children: Vec<Option<Child>> = pids.iter().enumerate().map(start).collect();

    let (mut poll, mut stalled, mut last_progress) = (FIRST_POLL, Duration::ZERO, progress());
    let mut is_busy = |number: usize| {
        results.get(3 * number + 2) == 0 && children[number].as_mut().is_some_and(|child| !child.has_ended())
    };
    while (0..pids.len()).any(&mut is_busy) && timeout.is_none_or(|timeout| stalled < timeout) {
        sys::sleep(poll);
        let now = progress();
        stalled = if now == last_progress { stalled + poll } else { Duration::ZERO };
        (last_progress, poll) = (now, LAST_POLL.min(poll * 5 / 4));
    }
    let outcome = |number: usize| {
        let hung = is_busy(number);
        let ended = results.get(3 * number + 2);
        let result = match results.get(3 * number) {
            _ if ended == 0 => Err(if hung { HUNG } else { CRASHED }),
            0 => Ok(results.get(3 * number + 1) as u32),
            code => Err(code as Code),
        };
        Outcome { result, began, nanoseconds: ended.saturating_sub(began) }
    };
    (0..pids.len()).map(outcome).collect()
}
