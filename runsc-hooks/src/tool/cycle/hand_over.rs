//! Handing the processes' pieces to the host, before the driver's checkpoint.

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use super::{Cycle, Failure, Member, TIMEOUT_MS, timeout};
use crate::channel::{Command, Word};
use crate::control::Step;
use crate::hand_over::Request;
use crate::sys;
use crate::tool::driver::{Call, Code, RUNNING};
use crate::tool::host::Host;
use crate::tool::library::Library;
use crate::tool::{os, refusal};

const WAIT_FOR_IMPORTS: Duration = Duration::from_secs(10);

pub(super) fn command(library: &Library, command: Command, token: u64) -> Result<(), Code> {
    library.command(command, token, timeout(TIMEOUT_MS), &mut || ())
}

/// Leaves them frozen. All are that before any exports, so that the keeper sees no export of the application's.
fn offer(host: &Host, libraries: &[&Library]) -> bool {
    [Command::Freeze, Command::Offer]
        .into_iter()
        .all(|step| libraries.iter().all(|library| command(library, step, host.token).is_ok()))
}

/// It fails for a piece whose maker no longer has it, since no other process can export it.
fn find_imported(host: &Host, libraries: &[&Library]) -> bool {
    let mut sharers = libraries.iter().filter(|library| library.shares_pieces());
    sharers.all(|library| command(library, Command::FindImported, host.token).is_ok())
}

pub fn lend(host: &Host, libraries: &[&Library]) {
    let is_offered = offer(host, libraries);
    libraries.iter().for_each(|library| _ = command(library, Command::Thaw, 0));
    if !libraries.is_empty() {
        host.ask_keeper(if is_offered { Request::Precopy } else { Request::Cancel });
    }
}

impl Cycle<'_> {
    /// Only the checkpoint that has taken the pieces can save them, and only runsnap's knows a suspend's copy.
    pub(super) fn refuse_pieces_away(&self) -> Result<(), Failure> {
        let is_ours = self.host.as_ref().is_some_and(Host::is_announced);
        if let Some((member, _)) = self.libraries_where(|_| !is_ours).find(|(_, library)| library.is_suspended()) {
            return Err(Failure::Refused(refusal::of_suspended(member.pid)));
        }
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
        let is_offered = self.can_sharers_meet() && offer(&host, &libraries) && find_imported(&host, &libraries);
        let locked = self.refuse_special_memory(is_offered).and_then(|()| self.lock_unchecked());
        let locked = locked.and_then(|()| self.refuse_special_memory(is_offered));
        let is_accepted = is_offered && locked.is_ok() && host.ask_keeper(Request::Accept);
        // No process lets go unless all can, since those that share a piece would otherwise come apart.
        let is_open = is_accepted
            && givers.iter().all(|number| self.park(*number).is_ok())
            && givers.iter().all(|number| self.call_parked(*number, Call::Unlock, RUNNING).is_ok());
        if !is_open {
            self.unpark_all();
            host.ask_keeper(Request::Cancel);
            self.resolve_doubts();
            self.thaw();
            return locked.and_then(|()| self.lock());
        }
        let Err(failure) = self.release_all(&host, &givers, began) else {
            self.unpark_all();
            return Ok(());
        };
        self.resolve_doubts();
        let taken_back = self.take_back();
        self.unpark_all();
        taken_back?;
        if self.members.iter().any(Member::has_pieces_away) {
            return Err(failure);
        }
        givers.iter().for_each(|number| host.record_pieces(*number, Step::HandOver, began, 0));
        self.thaw();
        self.lock()
    }

    /// Whether they could reach a broker.
    fn can_sharers_meet(&self) -> bool {
        let network = |pid: u64| os::read_link(format_args!("/proc/{pid}/ns/net"));
        self.libraries_where(Member::shares_pieces).all(|(member, _)| network(member.pid) == network(sys::pid()))
    }

    /// They are parked and unlocked, and are to be locked again.
    fn release_all(&mut self, host: &Host, givers: &[usize], began: u64) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for &number in givers {
            host.count_away(1);
            outcome = outcome.and(self.command_parked(number, Command::Release, host).map_err(|code| (number, code)));
            if !self.members[number].has_pieces_away() {
                host.count_away(-1);
            }
        }
        for &number in givers {
            outcome = outcome.and_then(|()| self.lock_parked(number).map_err(|code| (number, code)));
            host.record_pieces(number, Step::HandOver, began, self.members[number].away_bytes());
        }
        outcome.map_err(|(number, code)| Failure::Call {
            action: "hand over GPU memory",
            pid: self.members[number].pid,
            code,
        })
    }
}
