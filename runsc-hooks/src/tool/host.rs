//! runsnap on the host, as the drop-in sees it through the control file.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use super::calls::Outcome;
use super::device_map::{Pair, Uuid};
use super::library::Library;
use super::os;
use crate::channel::Word;
use crate::control::{self, EXCHANGE_DIRECTORY, FileName, Header, MAX_PROCESSES, Slot, Step, TOKEN_FILE};
use crate::sys::{File, O_RDWR, O_TRUNC, SharedWords};

pub struct Host {
    token: u64,
    control: SharedWords,
}

impl Host {
    /// None unless runsnap is behind this checkpoint or restore.
    pub fn find() -> Option<Self> {
        let token = os::read_text(format_args!("{EXCHANGE_DIRECTORY}/{TOKEN_FILE}"))?;
        let token = u64::from_str_radix(&token, 16).ok()?;
        Some(Self { token, control: SharedWords::control(token)? })
    }

    /// An announcement serves one checkpoint. Returns the token for the libraries.
    pub fn claim_announcement(&self) -> Option<u64> {
        let announced = self.control.get(Header::Announced.word()) != 0;
        (announced && self.control.word(Header::Claimed.word()).swap(1, SeqCst) == 0).then_some(self.token)
    }

    pub fn cores(&self) -> Option<u64> {
        Some(self.control.get(Header::Cores.word())).filter(|cores| *cores > 0)
    }

    pub fn wants_buffers_kept(&self) -> bool {
        self.control.get(Header::Keep.word()) != 0
    }

    /// The map holds for the restore that the host began, and not for a later cycle.
    pub fn device_map(&self) -> Vec<Pair> {
        let uuid = |number: usize| -> Uuid {
            let word = |half| u128::from(self.control.get(Header::FirstDevicePair.word() + 2 * number + half));
            (word(0) | word(1) << 64).to_le_bytes()
        };
        let spent = self.control.get(Header::Finished.word()) != 0;
        let count =
            if spent { 0 } else { control::MAX_GPUS.min(self.control.get(Header::DevicePairs.word()) as usize) };
        (0..count).map(|pair| [uuid(2 * pair), uuid(2 * pair + 1)]).collect()
    }

    /// Waits until all of a library's buffer is loaded.
    pub fn await_buffer(library: &Library) -> bool {
        let (slot, bytes) = (library.get(Word::Slot) as usize, library.get(Word::BufferBytes));
        let control = SharedWords::control(library.get(Word::Token)).filter(|_| slot < MAX_PROCESSES);
        control.is_some_and(|control| control.await_ready(slot, bytes, || ()))
    }

    pub fn record(&self, slot: usize, pid: u64, step: Step, outcome: &Outcome, library: Option<&Library>) {
        if slot >= MAX_PROCESSES {
            return;
        }
        let note = |step: Step, nanoseconds| {
            self.control.set(step.word(slot), outcome.began);
            self.control.set(step.word(slot) + 1, nanoseconds);
        };
        self.control.set(Slot::Pid.word(slot), pid);
        note(step, outcome.nanoseconds);
        let Some(library) = library else { return };
        match step {
            Step::Checkpoint => {
                note(Step::Allocate, library.get(Word::AllocateNanoseconds));
                note(Step::Copy, library.get(Word::CopyNanoseconds));
            }
            Step::Restore => note(Step::Wait, library.get(Word::WaitNanoseconds)),
            _ => return,
        }
        for (field, word) in [
            (Slot::Placement, Word::Placement),
            (Slot::BufferBytes, Word::BufferBytes),
            (Slot::ZeroBytes, Word::ZeroBytes),
        ] {
            self.control.set(field.word(slot), library.get(word));
        }
    }

    /// Gives the buffers' memory back from here, since a plain `runsc resume` involves no runsnap.
    pub fn finish(&self, keep: bool) {
        let granted = |slot: &usize| self.control.get(Slot::Answer.word(*slot)) != 0;
        let released = |slot: &usize| self.control.get(Slot::Held.word(*slot)) == 0;
        for slot in (0..MAX_PROCESSES).filter(granted).filter(released).filter(|_| !keep) {
            // The loader must be done with the file before it shrinks.
            if self.control.await_ready(slot, u64::from(control::ALL_READY) * control::READY_UNIT, || ()) {
                let _ = File::in_exchange(FileName { token: self.token, slot: Some(slot) }, O_RDWR | O_TRUNC);
            }
        }
        self.control.set(Header::Finished.word(), 1);
    }
}
