//! The protocol with runsc, which runs `--get-state` for every candidate before a save and then
//! one `--toggle` for each, at once or in turn, without saying how many or in which direction.
//!
//! `--get-state` leaves a mark, and a toggle that finds its mark belongs to a save. Each toggle
//! then brings *all* processes to the state of its direction, so the first does the work and the
//! others find it done. None waits for another to start.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::cycle::{Cycle, ask};
use super::driver::{Call, Driver};
use super::host::Host;
use super::{describe, library, os};
use crate::control::EXCHANGE_DIRECTORY as DIRECTORY;
use crate::sys::{self, File, O_CREAT, O_RDONLY, O_RDWR};

const SAVING: &str = "saving.";
const FAILED: &str = "failed.";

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

pub fn toggle(driver: &Driver, pid: u64) -> Result<(), String> {
    let _turn = take_turn()?;
    if unmark(FAILED, pid) {
        return Err(format!(
            "Process ID {pid} was left running, because another CUDA process could not be checkpointed"
        ));
    }
    let numbered = |directory, prefix| -> Vec<u64> {
        let names = os::list(format_args!("{directory}"));
        names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
    };
    let marked = numbered(DIRECTORY, SAVING);
    let saving = unmark(SAVING, pid);
    let is_candidate = |other: &u64| *other == pid || (*other != sys::pid() && library::maps_driver(*other));
    let mut pids =
        if saving { marked.clone() } else { numbered("/proc", "").into_iter().filter(is_candidate).collect() };
    pids.sort_unstable();

    let mut states = Vec::new();
    for other in pids {
        match ask(driver, Call::State, other) {
            Ok(state) => states.push((other, state)),
            Err(code) if other == pid => return Err(super::toggle_error(driver, pid, code)),
            Err(_) => {}
        }
    }
    let mut cycle = Cycle::new(driver, states);
    cycle.host = Host::find();
    cycle.keep_buffer = cycle.host.as_ref().is_some_and(Host::wants_buffers_kept);
    let outcome = if saving {
        cycle.suspend()
    } else {
        cycle.device_map = cycle.host.as_ref().map(Host::device_map).unwrap_or_default();
        cycle.resume()
    };
    if saving && outcome.is_err() {
        for other in marked.into_iter().filter(|other| unmark(SAVING, *other)) {
            mark(FAILED, other);
        }
    }
    outcome.map_err(|failure| describe(driver, &failure))
}
