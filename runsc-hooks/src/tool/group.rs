//! The protocol with runsc, which runs `--get-state` for every candidate before a save and then
//! one `--toggle` for each, at once or in turn, without saying how many or in which direction.
//!
//! `--get-state` leaves a mark, and a toggle that finds its mark belongs to a save. Each toggle
//! then brings *all* processes to the state of its direction, so the first does the work and the
//! others find it done. None waits for another to start.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::cycle::{self, Cycle, ask};
use super::driver::{Call, Driver};
use super::host::Host;
use super::library::Library;
use super::{describe, library, os};
use crate::control::{EXCHANGE_DIRECTORY as DIRECTORY, PROGRAMS_DIRECTORY, SEQUENTIAL_FILE};
use crate::sys::{self, File, O_CREAT, O_RDONLY, O_RDWR};

const SAVING: &str = "saving.";
const FAILED: &str = "failed.";
const TIME_TO_START_WAITING: Duration = Duration::from_millis(500);

fn mark(kind: &str, pid: u64) -> bool {
    File::open(format_args!("{DIRECTORY}/{kind}{pid}"), O_RDWR | O_CREAT).is_ok()
}

fn unmark(kind: &str, pid: u64) -> bool {
    os::remove(format_args!("{DIRECTORY}/{kind}{pid}"))
}

/// Keeps the other toggles out until it is dropped.
fn take_turn() -> Result<File, String> {
    let directory = File::open(format_args!("{DIRECTORY}"), O_RDONLY).ok().filter(os::lock_exclusively);
    directory.ok_or_else(|| format!("cannot lock {DIRECTORY}; start the container with runsnap"))
}

/// Runs before a state is asked for, so that a restore still under way ends first.
pub fn before_state(pid: u64) {
    let _turn = take_turn();
    unmark(FAILED, pid);
    unmark(SAVING, pid);
}

/// Runs for each process that has CUDA state.
pub fn enrol(pid: u64) -> Result<(), String> {
    mark(SAVING, pid)
        .then_some(())
        .ok_or_else(|| format!("cannot write to {DIRECTORY}; start the container with runsnap"))
}

/// In its turn, so that no new buffer takes the name of one that it is about to free.
pub fn release_dead_buffers() -> Result<(), String> {
    let _turn = take_turn()?;
    Host::find().iter().for_each(Host::release_unmapped_buffers);
    Ok(())
}

/// Shows all pieces to the host, which stores them while the processes run on.
pub fn lend_pieces() -> Result<(), String> {
    let _turn = take_turn()?;
    if let Some(host) = Host::find().filter(Host::takes_pieces) {
        let libraries: Vec<_> = os::process_ids().filter_map(Library::find).filter(Library::has_pieces).collect();
        cycle::lend(&host, &libraries.iter().collect::<Vec<_>>());
    }
    Ok(())
}

/// Those that may have CUDA state, in the order in which every cycle takes them.
fn with_driver() -> Vec<u64> {
    let mut pids: Vec<_> = os::process_ids().filter(|pid| *pid != sys::pid() && library::maps_driver(*pid)).collect();
    pids.sort_unstable();
    pids
}

fn cycle_for_host<'a>(driver: &'a Driver, states: impl IntoIterator<Item = (u64, u32)>) -> Cycle<'a> {
    let mut cycle = Cycle::new(driver, states);
    (cycle.host, cycle.needs_library) = (Host::find(), true);
    cycle.sequential = File::open(format_args!("{PROGRAMS_DIRECTORY}/{SEQUENTIAL_FILE}"), O_RDONLY).is_ok();
    cycle.keep_buffer = cycle.host.as_ref().is_some_and(Host::wants_buffers_kept);
    cycle.device_map = cycle.host.as_ref().map(Host::device_map).unwrap_or_default();
    cycle
}

fn cycle_of_all(driver: &Driver) -> Cycle<'_> {
    cycle_for_host(driver, with_driver().into_iter().filter_map(|pid| Some((pid, ask(driver, Call::State, pid).ok()?))))
}

pub fn suspend_all(driver: &Driver) -> Result<(), String> {
    let _turn = take_turn()?;
    let mut cycle = cycle_of_all(driver);
    // The command may have died, and another have found nothing to undo.
    cycle.host.as_ref().filter(|host| host.is_announced()).ok_or("runsnap has withdrawn this suspend")?;
    cycle.is_suspend = true;
    cycle.suspend().map_err(|failure| describe(driver, failure))
}

pub fn resume_all(driver: &Driver) -> Result<(), String> {
    let _turn = take_turn()?;
    cycle_of_all(driver).resume().map_err(|failure| describe(driver, failure))
}

pub fn toggle(driver: &Driver, pid: u64) -> Result<(), String> {
    let _turn = take_turn()?;
    if unmark(FAILED, pid) {
        return Err(format!(
            "Process ID {pid} was left running, because another CUDA process could not be checkpointed"
        ));
    }
    let marks = os::list(format_args!("{DIRECTORY}"));
    let marked: Vec<u64> = marks.iter().filter_map(|name| name.strip_prefix(SAVING)?.parse().ok()).collect();
    let saving = unmark(SAVING, pid);
    let mut pids = if saving { marked.clone() } else { [with_driver(), alloc::vec![pid]].concat() };
    pids.sort_unstable();
    pids.dedup();

    let mut states = Vec::new();
    for other in pids {
        match ask(driver, Call::State, other) {
            Ok(state) => states.push((other, state)),
            // A failure would kill the sandbox, and a restore itself kills what `runsc exec` had started.
            Err(_) if other == pid && !saving && os::ends_soon(pid) => {}
            Err(code) if other == pid => return Err(super::toggle_error(driver, pid, code)),
            Err(_) => {}
        }
    }
    let mut cycle = cycle_for_host(driver, states);
    let outcome = if saving { cycle.suspend() } else { cycle.resume() };
    if saving && outcome.is_err() {
        for other in marked.into_iter().filter(|other| unmark(SAVING, *other)) {
            mark(FAILED, other);
        }
    }
    if !saving && outcome.is_err() {
        // runsc kills the sandbox when we exit, and tells the cause only to those who are waiting by then.
        sys::sleep(TIME_TO_START_WAITING);
    }
    outcome.map_err(|failure| describe(driver, failure))
}
