//! The `cuda-checkpoint` drop-in: NVIDIA's flags and output, over the driver's API.

mod arguments;
mod broker;
mod calls;
mod cycle;
pub mod device_map;
#[allow(unsafe_code)]
mod driver;
mod group;
mod host;
mod job;
mod library;
#[allow(unsafe_code)]
mod os;
mod parking;
pub mod placement;
mod refusal;
#[allow(unsafe_code)]
mod tracing;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;

use crate::sys;
use arguments::{Arguments, Operation};
use cycle::{Cycle, Failure, ask};
use driver::{CHECKPOINTED, Call, Code, Driver, LOCKED, RUNNING, WRONG_STATE};

/// Returns the exit status.
pub fn main(words: &[&CStr]) -> u8 {
    let texts: Vec<String> = words.iter().map(|word| word.to_string_lossy().into()).collect();
    let parsed = arguments::parse(&texts).map_err(|mistake| format!("{mistake}; see --help"));
    let outcome = parsed.and_then(|arguments| run(arguments, words));
    match outcome {
        Ok(ref output) => sys::write_all(1, output.as_bytes()),
        Err(ref line) => sys::write_all(2, format!("{line}\n").as_bytes()),
    }
    u8::from(outcome.is_err())
}

fn describe(driver: &Driver, failure: Failure) -> String {
    match failure {
        Failure::Call { action, pid, code } => {
            format!("Could not {action} on process ID {pid}: {}", driver.explain(code))
        }
        Failure::Refused(reason) => reason,
    }
}

fn toggle_error(driver: &Driver, pid: u64, code: Code) -> String {
    format!("Error toggling CUDA in process ID {pid}: {}", driver.explain(code))
}

fn run(arguments: Arguments, words: &[&CStr]) -> Result<String, String> {
    let Arguments { operation, pid, .. } = arguments;
    match operation {
        Operation::Help => return Ok(arguments::HELP.into()),
        Operation::LaunchJob(first) => return Err(job::launch(&words[first..])),
        Operation::ReleaseDeadBuffers => return group::release_dead_buffers().map(|()| String::new()),
        Operation::LendPieces => return group::lend_pieces().map(|()| String::new()),
        _ => {}
    }
    let driver = &Driver::load()?;
    let for_runsc = os::program_path().is_some_and(|path| path.ends_with(crate::control::GROUP_TOGGLE));
    match operation {
        Operation::SuspendAll => group::suspend_all(driver).map(|()| String::new()),
        Operation::ResumeAll => group::resume_all(driver).map(|()| String::new()),
        Operation::GetThread => ask(driver, Call::Thread, pid)
            .map(|thread| format!("{thread}\n"))
            .map_err(|_| format!("Could not find restore thread for process ID {pid}")),
        Operation::GetState => {
            if for_runsc {
                group::before_state(pid);
            }
            let failed = |code| format!("Error getting process state for process ID {pid}: {}", driver.explain(code));
            let state = ask(driver, Call::State, pid).map_err(failed)?;
            if for_runsc {
                group::enrol(pid)?;
            }
            let name = ["running", "locked", "checkpointed", "failed"].get(state as usize);
            Ok(name.map_or_else(|| format!("state {state}\n"), |name| format!("{name}\n")))
        }
        Operation::Toggle if for_runsc => group::toggle(driver, pid).map(|()| String::new()),
        _ => change_state(driver, arguments).map(|()| String::new()),
    }
}

fn change_state(driver: &Driver, arguments: Arguments) -> Result<(), String> {
    let Arguments { operation, pid, timeout_ms, device_map, keep_buffer } = arguments;
    if library::Library::find(pid).is_some_and(|library| library.is_suspended()) {
        return Err(refusal::of_suspended(pid));
    }
    // An action is simply tried, and the driver judges whether it is in order.
    let state = match operation {
        Operation::Toggle => ask(driver, Call::State, pid).map_err(|code| toggle_error(driver, pid, code))?,
        Operation::Lock => RUNNING,
        Operation::Restore => CHECKPOINTED,
        _ => LOCKED,
    };
    let mut cycle = Cycle::new(driver, [(pid, state)]);
    (cycle.device_map, cycle.keep_buffer) = (device_map, keep_buffer);
    cycle.lock_timeout_ms = timeout_ms.unwrap_or(if operation == Operation::Lock { 0 } else { cycle.lock_timeout_ms });
    let outcome = match (operation, state) {
        (Operation::Toggle, RUNNING) => cycle.suspend(),
        (Operation::Toggle, CHECKPOINTED) => cycle.resume(),
        (Operation::Toggle, _) => return Err(toggle_error(driver, pid, WRONG_STATE)),
        (Operation::Lock, _) => cycle.lock(),
        (Operation::Checkpoint, _) => cycle.checkpoint(),
        (Operation::Restore, _) => cycle.restore(),
        _ => cycle.unlock(),
    };
    outcome.map_err(|failure| describe(driver, failure))
}
