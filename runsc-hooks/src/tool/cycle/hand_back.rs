//! Taking the processes' pieces back from the host, after the driver's restore.

use alloc::vec::Vec;
use core::time::Duration;

use super::hand_over::command;
use super::{Cycle, Failure, Member};
use crate::channel::{Command, Word};
use crate::control::Step;
use crate::hand_over::Request;
use crate::sys;
use crate::tool::broker::Broker;
use crate::tool::driver::{CRASHED, Call, Code, LOCKED, NOT_RETURNED, RUNNING};
use crate::tool::host::Host;

impl Cycle<'_> {
    /// Leaves each process running, or failing that, locked for another try.
    pub(super) fn take_back(&mut self) -> Result<(), Failure> {
        let away = self.libraries_where(Member::has_pieces_away).map(|(member, _)| (member.slot, member.away_bytes()));
        let (away, began): (Vec<_>, _) = (away.collect(), sys::nanoseconds());
        let Some(&(first, _)) = away.first() else { return Ok(()) };
        let host = Host::find().filter(|host| host.ask_keeper(Request::AwaitLoading));
        let numbers: Vec<_> = away.iter().map(|(number, _)| *number).collect();
        let outcome = host.as_ref().map_or(Err((first, NOT_RETURNED)), |host| self.take_back_all(&numbers, host));
        for (number, bytes) in away.into_iter().filter(|(number, _)| !self.members[*number].has_pieces_away()) {
            host.iter()
                .for_each(|host| (host.count_away(-1), host.record_pieces(number, Step::HandBack, began, bytes)).0);
        }
        self.unpark_all();
        outcome.map_err(|(number, code)| Failure::Call {
            action: "give back GPU memory",
            pid: self.members[number].pid,
            code,
        })
    }

    /// A failure comes with its member's number. No process imports before all have made their own pieces, since it
    /// would take a missing one for a dead process's.
    fn take_back_all(&mut self, numbers: &[usize], host: &Host) -> Result<(), (usize, Code)> {
        let _broker = self.start_broker(host)?;
        let (mut outcome, mut can_import) = (Ok(()), true);
        for &number in numbers {
            let is_restored =
                self.members[number].state == Some(LOCKED) || self.members[number].parked.borrow().is_some();
            let taken = is_restored.then(|| self.take_back_own(number, host));
            can_import &= taken == Some(Ok(())) || !self.members[number].shares_pieces();
            outcome = outcome.and(taken.unwrap_or(Ok(())).map_err(|code| (number, code)));
        }
        let is_due = |number: &&usize| {
            can_import && self.members[**number].shares_pieces() && self.members[**number].has_pieces_away()
        };
        let import = |number: &usize| {
            self.command_parked(*number, Command::TakeBackImported, host).map_err(|code| (*number, code))
        };
        outcome.and(numbers.iter().filter(is_due).try_for_each(import))
    }

    /// None if nothing is shared. After an earlier try, some processes have their pieces already.
    fn start_broker(&self, host: &Host) -> Result<Option<Broker>, (usize, Code)> {
        let sharers: Vec<_> = self.libraries_where(Member::shares_pieces).collect();
        let Some((first, _)) = sharers.first() else { return Ok(None) };
        let broker = Broker::start(host.token).ok_or((first.slot, CRASHED))?;
        sharers.iter().for_each(|(_, library)| library.set(Word::Broker, broker.name));
        for (member, library) in sharers.iter().filter(|(member, _)| !member.has_pieces_away()) {
            let deposit =
                [Command::Freeze, Command::Deposit].into_iter().try_for_each(|step| command(library, step, host.token));
            deposit.map_err(|code| (member.slot, code))?;
        }
        Ok(Some(broker))
    }

    fn take_back_own(&mut self, number: usize, host: &Host) -> Result<(), Code> {
        if self.members[number].parked.borrow().is_none() {
            self.park(number)?;
        }
        if self.members[number].state != Some(RUNNING) {
            self.call_parked(number, Call::Unlock, RUNNING)?;
        }
        self.command_parked(number, Command::TakeBack, host)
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
}
