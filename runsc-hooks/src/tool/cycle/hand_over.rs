//! Handing the processes' pieces to the host before the driver's checkpoint, and taking them back after its restore.
//!
//! The driver's lock would stop the agent too. So a process is locked, parked, and unlocked for the agent alone.

use alloc::format;
use alloc::vec::Vec;
use core::cell::Cell;
use core::time::Duration;

use super::{Cycle, Failure, Member, TIMEOUT_MS, ask, timeout};
use crate::channel::{Command, Word};
use crate::control::Step;
use crate::hand_over::Request;
use crate::sys;
use crate::tool::broker::Broker;
use crate::tool::calls::call_each;
use crate::tool::driver::{CRASHED, Call, Code, HUNG, LOCKED, NOT_RETURNED, NOT_TRACED, RUNNING};
use crate::tool::host::Host;
use crate::tool::library::Library;
use crate::tool::parking::Parked;

/// For a process that has no work on the GPU.
const IDLE_LOCK_TIMEOUT_MS: u32 = 5000;
/// About 20 ms of a call's polling.
const POLLS_BEFORE_NUDGE: u32 = 20;
const WAIT_FOR_IMPORTS: Duration = Duration::from_secs(10);

fn command(library: &Library, command: Command, token: u64) -> Result<(), Code> {
    library.command(command, token, timeout(TIMEOUT_MS), &mut || ())
}

/// Leaves them frozen. All are that before any exports, so that the keeper sees no export of the application's.
fn offer(host: &Host, libraries: &[&Library]) -> bool {
    [Command::Freeze, Command::Offer]
        .into_iter()
        .all(|step| libraries.iter().all(|library| command(library, step, host.token).is_ok()))
}

pub fn lend(host: &Host, libraries: &[&Library]) {
    let is_offered = offer(host, libraries);
    libraries.iter().for_each(|library| _ = command(library, Command::Thaw, 0));
    if !libraries.is_empty() {
        host.ask_keeper(if is_offered { Request::Precopy } else { Request::Cancel });
    }
}

impl Cycle<'_> {
    /// Only the checkpoint that has taken the pieces can save them.
    pub(super) fn refuse_pieces_away(&self) -> Result<(), Failure> {
        let is_ours = self.host.as_ref().is_some_and(Host::is_announced);
        self.members.iter().find(|member| !is_ours && member.has_pieces_away()).map_or(
            Ok(()),
            |Member { pid, .. }| {
                Err(Failure::Refused(format!(
                    "The GPU memory of process ID {pid} is still with an earlier checkpoint; resume the container first"
                )))
            },
        )
    }

    /// The numbers of the members in that state for whose library `is_wanted` holds.
    fn numbers(&self, state: u32, is_wanted: fn(&Library) -> bool) -> Vec<usize> {
        self.libraries(state).filter(|(_, library)| is_wanted(library)).map(|(member, _)| member.slot).collect()
    }

    /// Whatever goes wrong with the pieces only leaves the memory to the driver.
    pub(super) fn lock_and_hand_over(&mut self) -> Result<(), Failure> {
        let began = sys::nanoseconds();
        let has_pieces = !self.numbers(RUNNING, Library::has_pieces).is_empty();
        let Some(host) = Host::find().filter(|host| self.host.is_some() && host.takes_pieces() && has_pieces) else {
            return self.lock();
        };
        self.refuse_special_memory(true)?;
        // Early, so that the calls that are under way end before the lock.
        self.libraries(RUNNING).for_each(|(_, library)| library.set(Word::Gate, 1));
        let has_no_imports = || self.libraries(RUNNING).all(|(_, library)| library.get(Word::Imports) == 0);
        if !sys::poll_until(WAIT_FOR_IMPORTS, has_no_imports) {
            return Err(Failure::Refused("A process is waiting for another's GPU memory; try again".into()));
        }
        let givers = self.numbers(RUNNING, Library::has_pieces);
        let libraries: Vec<_> = givers.iter().flat_map(|number| &self.members[*number].library).collect();
        let is_offered = offer(&host, &libraries) && self.deposit_shared_pieces(&host).is_ok();
        let locked = self.refuse_special_memory(is_offered).and_then(|()| self.lock_unchecked());
        let locked = locked.and_then(|()| self.refuse_special_memory(is_offered));
        let is_accepted = is_offered && locked.is_ok() && host.ask_keeper(Request::Accept);
        if !(is_accepted && givers.iter().all(|number| self.park(*number).is_ok())) {
            self.members.iter().for_each(|member| drop(member.parked.take()));
            host.ask_keeper(Request::Cancel);
            self.thaw();
            return locked;
        }
        let released = givers.iter().try_for_each(|number| self.release(&host, *number, began));
        self.members.iter().for_each(|member| drop(member.parked.take()));
        if released.is_err() {
            self.resolve_doubts();
            self.take_back()?;
            if self.members.iter().any(Member::has_pieces_away) {
                return released;
            }
            givers.iter().for_each(|number| host.record_pieces(*number, Step::HandOver, began, 0));
            self.thaw();
            return self.lock();
        }
        Ok(())
    }

    /// Those of the processes that run. The broker is started if any process shares pieces.
    fn deposit_shared_pieces(&mut self, host: &Host) -> Result<(), Code> {
        if self.broker.is_none() && self.members.iter().any(Member::shares_pieces) {
            let name = self.broker.insert(Broker::start(host.token).ok_or(CRASHED)?).name;
            for (member, library) in self.libraries_where(Member::shares_pieces) {
                library.set(Word::Broker, name);
                member.has_deposited.set(false);
            }
        }
        let is_due = |member: &Member| member.state == Some(RUNNING) && !member.has_deposited.replace(true);
        self.libraries_where(|member| member.shares_pieces() && is_due(member)).try_for_each(|(_, library)| {
            [Command::Freeze, Command::Deposit].into_iter().try_for_each(|step| command(library, step, host.token))
        })
    }

    fn release(&mut self, host: &Host, number: usize, began: u64) -> Result<(), Failure> {
        host.count_away(1);
        let released = self
            .call_parked(number, Call::Unlock, RUNNING)
            .and_then(|()| self.command_parked(number, Command::Release, host));
        let outcome = released.and_then(|()| self.lock_parked(number));
        if outcome.is_err()
            && released != Err(HUNG)
            && self.members[number].has_pieces_away()
            && host.ask_keeper(Request::AwaitLoading)
        {
            let _ = self.command_parked(number, Command::TakeBack, host);
        }
        let member = &self.members[number];
        let (pid, handed_bytes) = (member.pid, member.away_bytes());
        match handed_bytes {
            0 => host.count_away(-1),
            _ => host.record_pieces(number, Step::HandOver, began, handed_bytes),
        }
        self.keep_from_gpu(number, released == Err(HUNG));
        outcome.map_err(|code| Failure::Call { action: "hand over GPU memory", pid, code })
    }

    /// Leaves each process running, or failing that, locked for another try.
    pub(super) fn take_back(&mut self) -> Result<(), Failure> {
        let (began, mut first_failure) = (sys::nanoseconds(), None);
        // So at most one has only some of its shared pieces, and it comes before those that have none.
        let mut has_sharer_failed = false;
        for number in self.libraries_where(Member::has_pieces_away).map(|(member, _)| member.slot).collect::<Vec<_>>() {
            let Member { pid, state, .. } = self.members[number];
            let shares = self.members[number].shares_pieces();
            let is_due = state == Some(LOCKED) && !(shares && has_sharer_failed);
            let outcome = is_due.then(|| self.take_back_one(number, began));
            has_sharer_failed |= shares && outcome != Some(Ok(()));
            if let Some(Err(code)) = outcome {
                first_failure.get_or_insert(Failure::Call { action: "give back GPU memory", pid, code });
            }
        }
        first_failure.map_or(Ok(()), Err)
    }

    fn take_back_one(&mut self, number: usize, began: u64) -> Result<(), Code> {
        let host = Host::find().filter(|host| host.ask_keeper(Request::AwaitLoading)).ok_or(NOT_RETURNED)?;
        let handed_bytes = self.members[number].away_bytes();
        self.members[number].shares_pieces().then(|| self.deposit_shared_pieces(&host)).transpose()?;
        self.park(number)?;
        let outcome = self
            .call_parked(number, Call::Unlock, RUNNING)
            .and_then(|()| self.command_parked(number, Command::TakeBack, &host));
        if outcome.is_ok() {
            host.count_away(-1);
            host.record_pieces(number, Step::HandBack, began, handed_bytes);
        }
        self.keep_from_gpu(number, outcome == Err(HUNG));
        self.members[number].parked.take();
        outcome
    }

    /// Before a process is unparked. It must never reach the GPU without its memory, nor while its agent may go on.
    fn keep_from_gpu(&mut self, number: usize, has_hung: bool) {
        let member = &self.members[number];
        let (pid, is_exposed) = (member.pid, member.has_pieces_away() && member.state != Some(LOCKED));
        let is_agent_busy = has_hung
            && member
                .library
                .as_ref()
                .is_some_and(|library| library.get(Word::Completed) != library.get(Word::Commanded));
        if is_agent_busy
            || (is_exposed && ask(self.driver, Call::State, pid) != Ok(LOCKED) && self.lock_parked(number).is_err())
        {
            sys::kill(pid);
        }
    }

    /// Lets the processes that have their pieces call the driver again. Those that share pieces go on together.
    pub(super) fn thaw(&self) {
        let is_sharer_away = self.members.iter().any(|member| member.shares_pieces() && member.has_pieces_away());
        let is_held = |member: &Member| member.has_pieces_away() || (is_sharer_away && member.shares_pieces());
        for (_, library) in self.libraries_where(|member| !is_held(member)) {
            library.set(Word::Gate, 0);
            if library.get(Word::Commanded) != 0 && library.get(Word::Command) != Command::Thaw as u64 {
                // An agent that is stuck finds the command when it comes loose.
                let _ = library.command(Command::Thaw, 0, Duration::from_millis(100), &mut || ());
            }
        }
    }

    fn park(&self, number: usize) -> Result<(), Code> {
        let Member { pid, library, parked, .. } = &self.members[number];
        let library = library.as_ref().ok_or(NOT_TRACED)?;
        let spared = [ask(self.driver, Call::Thread, *pid)?.into(), library.get(Word::Agent)];
        parked.replace(Some(
            Parked::all_of(*pid, &spared, [library.driver.clone(), library.own.clone()], library.libc.clone())
                .ok_or(NOT_TRACED)?,
        ));
        Ok(())
    }

    fn lock_parked(&mut self, number: usize) -> Result<(), Code> {
        self.call_parked(number, Call::Lock { timeout_ms: IDLE_LOCK_TIMEOUT_MS }, LOCKED)
    }

    fn call_parked(&mut self, number: usize, call: Call, to: u32) -> Result<(), Code> {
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

    fn command_parked(&self, number: usize, command: Command, host: &Host) -> Result<(), Code> {
        let member = &self.members[number];
        member
            .library
            .as_ref()
            .ok_or(NOT_TRACED)?
            .command(command, host.token, timeout(TIMEOUT_MS), &mut || member.nudge())
    }
}
