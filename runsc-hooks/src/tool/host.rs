//! runsnap on the host, as the drop-in sees it through the control file.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use super::calls::Outcome;
use super::device_map::{Pair, Uuid};
use super::library::Library;
use super::os;
use crate::channel::Word;
use crate::control::{self, ALL_READY_BYTES, EXCHANGE_DIRECTORY, Fallback, FileName, Header, MAX_PROCESSES};
use crate::control::{Slot, Step, TOKEN_FILE};
use crate::hand_over::{self, Reply, Request};
use crate::sys::{self, File, O_RDWR, O_TRUNC, SharedWords};

pub struct Host {
    pub token: u64,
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
        (self.is_announced() && self.control.word(Header::Claimed.word()).swap(1, SeqCst) == 0).then_some(self.token)
    }

    pub fn is_announced(&self) -> bool {
        self.control.get(Header::Announced.word()) != 0
    }

    /// Whether a keeper waits for this checkpoint's pieces.
    pub fn takes_pieces(&self) -> bool {
        self.is_announced()
            && self.control.get(Header::Claimed.word()) == 0
            && self.control.get(Header::Keeper.word()) != 0
    }

    /// Whether the keeper has done it.
    pub fn ask_keeper(&self, request: Request) -> bool {
        hand_over::ask(&self.control, request, 0, || ()) == Reply::Done
    }

    /// Counts a process whose pieces go away, or have come back.
    pub fn count_away(&self, change: i64) {
        let word = Header::ProcessesAway.word();
        self.control.set(word, self.control.get(word).saturating_add_signed(change));
    }

    /// `handed_bytes` have gone one way or the other since `began`.
    pub fn record_pieces(&self, slot: usize, step: Step, began: u64, handed_bytes: u64) {
        if slot < MAX_PROCESSES {
            self.control.set(step.word(slot), began);
            self.control.set(step.word(slot) + 1, sys::nanoseconds().saturating_sub(began));
            self.control.set(Slot::HandedBytes.word(slot), handed_bytes);
        }
    }

    pub fn note_pinned_bytes(&self, bytes: u64) {
        self.control.set(Header::PinnedBytes.word(), bytes);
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

    /// The memory that a buffer's file has now. gVisor itself counts holes as data.
    pub fn committed_bytes(&self, slot: usize) -> Option<u64> {
        // The first update may have been measured before we came.
        let wanted = self.control.get(Header::Updates.word()) + 2;
        let is_fresh = |_| {
            sys::sleep(core::time::Duration::from_micros(250));
            self.control.get(Header::Updates.word()) >= wanted
        };
        (slot < MAX_PROCESSES && (0..1000).any(is_fresh)).then(|| self.control.get(Slot::Committed.word(slot)))
    }

    /// Returns once the driver may begin on a library's buffer. False if that will never be loaded.
    pub fn await_buffer(library: &Library) -> bool {
        let slot = library.get(Word::Slot) as usize;
        let Some(control) = SharedWords::control(library.get(Word::Token)).filter(|_| slot < MAX_PROCESSES) else {
            return false;
        };
        if control::ready_bytes(control.get(Slot::Ready.word(slot))) == ALL_READY_BYTES {
            return true;
        }
        // A system call cannot wait at the guard, and a driver that avoids `memcpy` may well use one.
        if control.get(Header::LoadFirst.word()) == 0 && library.uses_memcpy() {
            if library.raise_guard() {
                return true;
            }
            library.set(Word::Fallback, Fallback::NoGuard as u64);
        }
        control.await_ready(slot, ALL_READY_BYTES, || ())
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
        self.control.set(Slot::Fallback.word(slot), library.map_or(Fallback::NoLibrary as u64, Library::fallback));
        let Some(library) = library else { return };
        match step {
            Step::Checkpoint => {
                note(Step::Allocate, library.get(Word::AllocateNanoseconds));
                note(Step::Copy, library.get(Word::CopyNanoseconds));
            }
            Step::Restore => note(Step::Wait, library.get(Word::WaitNanoseconds)),
            _ => return,
        }
        self.control.set(Slot::Placement.word(slot), library.placement());
        for (field, word) in [
            (Slot::BufferBytes, Word::BufferBytes),
            (Slot::ZeroBytes, Word::ZeroBytes),
            (Slot::PieceBytes, Word::PieceBytes),
        ] {
            self.control.set(field.word(slot), library.get(word));
        }
    }

    /// Gives the buffers' memory back from here, since a plain `runsc resume` involves no runsnap.
    pub fn finish(&self, keep: bool) {
        let granted = |slot: &usize| self.control.get(Slot::Answer.word(*slot)) != 0;
        for slot in (0..MAX_PROCESSES).filter(granted).filter(|slot| !keep && !self.is_held(*slot)) {
            self.free(slot);
        }
        self.control.set(Header::Finished.word(), 1);
    }

    fn is_held(&self, slot: usize) -> bool {
        self.control.get(Slot::Held.word(slot)) != 0
    }

    fn file_name(&self, slot: usize) -> FileName {
        FileName { token: self.token, slot: Some(slot) }
    }

    fn free(&self, slot: usize) {
        // The loader must be done with the file before it shrinks.
        if self.control.await_ready(slot, ALL_READY_BYTES, || ()) {
            let _ = File::in_exchange(self.file_name(slot), O_RDWR | O_TRUNC);
        }
    }

    /// Frees the buffers and the pieces whose process could not say that it was done, having died. This must run
    /// where all the container's processes can be seen, which a toggle in a nested namespace cannot.
    pub fn release_unmapped_buffers(&self) {
        let mut unmapped: Vec<usize> = (0..MAX_PROCESSES).filter(|slot| self.is_held(*slot)).collect();
        let (mut has_seen_itself, own) = (false, sys::pid());
        let (is_counted_away, mut has_pieces_away) = (self.control.get(Header::ProcessesAway.word()) != 0, false);
        for pid in os::process_ids() {
            has_seen_itself |= pid == own;
            has_pieces_away |= is_counted_away && Library::find(pid).is_some_and(|library| library.has_pieces_away());
            match os::read_text(format_args!("/proc/{pid}/maps")) {
                Some(maps) => unmapped.retain(|slot| {
                    let name = alloc::format!("/{}", self.file_name(*slot));
                    !maps.split_whitespace().any(|word| word.ends_with(&name))
                }),
                None if os::ends_soon(pid) => {}
                None => return,
            }
        }
        if has_seen_itself && is_counted_away && !has_pieces_away {
            self.control.set(Header::ProcessesAway.word(), 0);
            self.control.set(Header::Finished.word(), 1);
        }
        for slot in unmapped.into_iter().filter(|_| has_seen_itself) {
            self.free(slot);
            self.control.set(Slot::Held.word(slot), 0);
        }
    }
}
