//! `kill`, `pause`, `update` and `port-forward`, which runsc refuses while a checkpoint has the container paused.
//! They and `delete` first finish what a killed runsnap has left.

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
    finish_killed_operations(invocation, &id)?;
    // That one may run for days.
    if verb != "port-forward" {
        gate.hold_through_exec();
    }
    invocation.pass_on()
}

pub fn await_rollback(invocation: &Invocation, id: &str) -> Result<()> {
    let runsc = invocation.runsc()?;
    if !Journal::has_set_aside(&runsc, id) {
        return Ok(());
    }
    invocation.run_on_container("recovery", id, async move |id| recovery::await_rollback(&runsc, id).await)
}

/// Gives back a container that a killed checkpoint or rollback has left paused.
pub fn finish_killed_operations(invocation: &Invocation, id: &str) -> Result<()> {
    await_rollback(invocation, id)?;
    let runsc = invocation.runsc()?;
    let (has_orphans, journal) = (Journal::orphans(&runsc).next().is_some(), Journal::left_behind(&runsc, id));
    if !has_orphans && journal.is_none() {
        return Ok(());
    }
    let verb = invocation.verb.to_owned();
    invocation.run_on_container("recovery", id, async move |_| {
        let outcome = match journal {
            Some(journal) if verb == "delete" => {
                recovery::before_delete(&runsc.context, &journal);
                Ok(())
            }
            Some(journal) => recovery::before_command(&runsc, &journal, &verb).await,
            None => Ok(()),
        };
        recovery::sweep(&runsc).await;
        outcome
    })
}

pub fn delete(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (_, ids) = Flags::parse_verb(words, |name| name == "force");
    ids.first().map(|id| finish_killed_operations(invocation, &id.to_string_lossy())).transpose()?;
    invocation.pass_on()
}
