//! One thread of another process, stopped through ptrace. It goes on when this is dropped, or when we exit.

use crate::sys::{self, number};

const CONTINUE: usize = 7;
const SINGLE_STEP: usize = 9;
const GET_REGISTERS: usize = 12;
const DETACH: usize = 17;
const SEIZE: usize = 0x4206;
const INTERRUPT: usize = 0x4207;
const SIGTRAP: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It runs no instruction of its own before it stops.
    Stopping,
    Stepping,
    Stopped,
    /// It has stopped on its way to this signal's handler.
    Signalled(u32),
    Ended,
}

pub struct Thread {
    pub id: u64,
    state: State,
}

pub struct Registers {
    pub instruction: u64,
    /// A system call's number before it, and its result afterwards.
    pub accumulator: u64,
    pub second_argument: u64,
}

fn request(kind: usize, thread: u64, data: usize) -> bool {
    // SAFETY: of the requests that we make, only the one for registers touches our memory, and it has room.
    unsafe { sys::call(number::PTRACE, [kind, thread as usize, 0, data]) }.is_ok()
}

impl Thread {
    /// None if it is gone, or another process traces it.
    pub fn interrupt(id: u64) -> Option<Self> {
        // It is ours already if it had not stopped when we last let go of it.
        request(SEIZE, id, 0);
        request(INTERRUPT, id, 0).then(|| Self { id, state: State::Stopping })
    }

    /// Takes note of a stop that has come.
    pub fn has_stopped(&mut self) -> bool {
        const ANY_THREAD_WITHOUT_WAITING: usize = 0x4000_0001;
        if matches!(self.state, State::Stopping | State::Stepping) {
            let mut status = 0u32;
            // SAFETY: the kernel writes an int.
            let waited = unsafe {
                sys::call(number::WAIT4, [self.id as usize, &raw mut status as usize, ANY_THREAD_WITHOUT_WAITING, 0])
            };
            let (is_stop, signal, is_event) = (status & 0xff == 0x7f, status >> 8 & 0xff, status >> 16 != 0);
            self.state = match waited {
                Ok(0) => return false,
                Ok(_) if is_stop && (is_event || (self.state == State::Stepping && signal == SIGTRAP)) => {
                    State::Stopped
                }
                Ok(_) if is_stop => State::Signalled(signal),
                _ => State::Ended,
            };
        }
        true
    }

    /// None unless it can be stepped.
    pub fn registers(&mut self) -> Option<Registers> {
        let mut all = [0u64; 27];
        (self.has_stopped()
            && self.state == State::Stopped
            && request(GET_REGISTERS, self.id, all.as_mut_ptr() as usize))
        .then(|| Registers { instruction: all[16], accumulator: all[10], second_argument: all[13] })
    }

    /// Lets a stopped thread run for a moment.
    pub fn run_briefly(&mut self) {
        if request(CONTINUE, self.id, 0) {
            sys::sleep(core::time::Duration::from_micros(100));
            self.state = if request(INTERRUPT, self.id, 0) { State::Stopping } else { State::Ended };
        }
    }

    /// Lets it run one instruction.
    pub fn step(&mut self) {
        if request(SINGLE_STEP, self.id, 0) {
            self.state = State::Stepping;
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // The trap of a step would kill a process that nobody traces.
        if self.state == State::Stepping {
            sys::poll_until(core::time::Duration::from_secs(60), || self.has_stopped());
        }
        self.has_stopped();
        request(DETACH, self.id, if let State::Signalled(signal) = self.state { signal as usize } else { 0 });
    }
}
