//! `kill`, `pause`, `update` and `port-forward`, which runsc refuses while a checkpoint has the container paused.

use std::ffi::OsString;

use anyhow::Result;

use super::Invocation;
use crate::operation::gate::{self, Gate};
use crate::operation::journal::Journal;
use crate::operation::recovery;
use crate::runsc::Status;
use crate::runsc::flags::Flags;
use crate::sys::threads::block_on;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let verb = invocation.verb;
    let (_, arguments) = Flags::parse_verb(words, |name| name == "all");
    let Some(id) = arguments.first().map(|id| id.to_string_lossy()) else { return invocation.pass_on() };
    let runsc = invocation.runsc()?;
    let gate = Gate::of(&runsc, &id);
    let has_waited = gate.pass(if verb == "pause" { &gate::BOTH } else { &gate::STATUS });
    // The checkpoint has ended the container, which is all that a signal could have done.
    if has_waited && verb == "kill" && block_on(runsc.state(&id)).is_ok_and(|state| state.status == Status::Stopped) {
        return Ok(0);
    }
    finish_killed_checkpoint(invocation, &id)?;
    // That one may run for days.
    if verb != "port-forward" {
        gate.hold_through_exec();
    }
    invocation.pass_on()
}

/// Gives back a container that a killed checkpoint has left paused.
pub fn finish_killed_checkpoint(invocation: &Invocation, id: &str) -> Result<()> {
    let runsc = invocation.runsc()?;
    let Some(journal) = Journal::left_behind(&runsc, id) else { return Ok(()) };
    let verb = invocation.verb.to_owned();
    invocation.run_on_container("recovery", id, async move |_| recovery::before_command(&runsc, &journal, &verb).await)
}
