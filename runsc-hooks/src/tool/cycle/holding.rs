//! Holding a process while its agent works.
//!
//! The driver's lock would stop the agent too. So a process is locked, parked, and unlocked for the agent alone.

use core::cell::Cell;

use super::{Cycle, Member, TIMEOUT_MS, ask, timeout};
use crate::channel::{Command, Word};
use crate::sys;
use crate::tool::calls::call_each;
use crate::tool::driver::{Call, Code, LOCKED, NOT_TRACED};
use crate::tool::host::Host;
use crate::tool::parking::Parked;

/// For a process that has no work on the GPU.
const IDLE_LOCK_TIMEOUT_MS: u32 = 5000;
/// About 20 ms of a call's polling.
const POLLS_BEFORE_NUDGE: u32 = 20;

impl Cycle<'_> {
    /// A process must never reach the GPU without its memory, nor while its agent may go on.
    pub(super) fn unpark_all(&mut self) {
        for number in 0..self.members.len() {
            let member = &self.members[number];
            let Some(library) = member.library.as_ref().filter(|_| member.parked.borrow().is_some()) else { continue };
            let (pid, is_exposed) = (member.pid, member.has_pieces_away() && member.state != Some(LOCKED));
            let is_agent_busy = library.get(Word::Completed) != library.get(Word::Commanded);
            if is_agent_busy
                || (is_exposed && ask(self.driver, Call::State, pid) != Ok(LOCKED) && self.lock_parked(number).is_err())
            {
                sys::kill(pid);
            }
            self.members[number].parked.take();
        }
    }

    pub(super) fn park(&self, number: usize) -> Result<(), Code> {
        let Member { pid, library, parked, .. } = &self.members[number];
        let library = library.as_ref().ok_or(NOT_TRACED)?;
        let spared = [ask(self.driver, Call::Thread, *pid)?.into(), library.get(Word::Agent)];
        parked.replace(Some(
            Parked::all_of(*pid, &spared, [library.driver.clone(), library.own.clone()], library.libc.clone())
                .ok_or(NOT_TRACED)?,
        ));
        Ok(())
    }

    pub(super) fn lock_parked(&mut self, number: usize) -> Result<(), Code> {
        self.call_parked(number, Call::Lock { timeout_ms: IDLE_LOCK_TIMEOUT_MS }, LOCKED)
    }

    pub(super) fn call_parked(&mut self, number: usize, call: Call, to: u32) -> Result<(), Code> {
        let (member, polls) = (&self.members[number], Cell::new(0));
        let on_poll = || {
            if polls.replace(polls.get() + 1) % POLLS_BEFORE_NUDGE == POLLS_BEFORE_NUDGE - 1 {
                member.nudge();
            }
            0
        };
        let result = call_each(self.driver, call, &[member.pid], Some(timeout(TIMEOUT_MS)), &on_poll).remove(0).result;
        self.members[number].state = result.map(|_| to).ok();
        result.map(drop)
    }

    pub(super) fn command_parked(&self, number: usize, command: Command, host: &Host) -> Result<(), Code> {
        let member = &self.members[number];
        member
            .library
            .as_ref()
            .ok_or(NOT_TRACED)?
            .command(command, host.token, timeout(TIMEOUT_MS), &mut || member.nudge())
    }
}
