//! The memory behind a lent buffer: a file that the host grants, or the process's own.

use core::arch::asm;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use super::{channel, pool};
use crate::channel::Word;
use crate::control::{self, Answer, FileName, Slot};
use crate::sys::{self, File, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use crate::sys::{Mapping, PROT_READ_WRITE, SharedWords, number};

/// A huge page, and the unit in which zeros are noted.
pub const BLOCK: usize = 2 << 20;
const POLL: Duration = Duration::from_micros(250);
/// An announcement whose author does not answer for two seconds has lapsed.
const POLLS_FOR_AN_ANSWER: u32 = 8000;

pub struct NoRoom;

pub struct Backing {
    /// Aligned to a block within the reservation, since gVisor does not align file mappings.
    pub start: usize,
    capacity: usize,
    reservation: Mapping,
    /// A byte for each block, set once it may hold anything but zeros.
    notes: Mapping,
    /// Notes see only `memcpy`, so they are believed only with a driver that uses nothing else.
    pub notes_are_reliable: bool,
    /// Last, so that the buffer is unmapped before the host hears of it.
    pub host: Option<HostLink>,
}

pub struct HostLink {
    pub control: SharedWords,
    pub slot: usize,
}

impl Drop for HostLink {
    fn drop(&mut self) {
        self.control.set(Slot::Held.word(self.slot), 0);
    }
}

impl Backing {
    /// None if no memory can be had.
    pub fn obtain(len: usize, kept: Option<Self>) -> Result<Option<Self>, NoRoom> {
        let from_host = Self::ask_host(len)?;
        match kept {
            Some(kept) if from_host.is_none() && kept.capacity >= len => return Ok(Some(kept)),
            Some(unfit) => unfit.drop_in_background(),
            None => {}
        }
        Ok(from_host.or_else(|| Self::map(len, None)))
    }

    fn ask_host(len: usize) -> Result<Option<Self>, NoRoom> {
        let (token, slot) = (channel(Word::Token).load(SeqCst), channel(Word::Slot).load(SeqCst) as usize);
        let Some(control) = (token != 0).then(|| SharedWords::control(token)).flatten() else { return Ok(None) };
        control.set(Slot::Wanted.word(slot), len as u64);
        let answers = (0..POLLS_FOR_AN_ANSWER).map(|_| {
            sys::sleep(POLL);
            control.get(Slot::Answer.word(slot))
        });
        let answer = { answers }.find(|answer| *answer != 0).unwrap_or(Answer::UseOwnMemory as u64);
        if answer == Answer::NoRoom as u64 {
            return Err(NoRoom);
        }
        if answer != Answer::NewFile as u64 && answer != Answer::KeptFile as u64 {
            return Ok(None);
        }
        let file = File::in_exchange(FileName { token, slot: Some(slot) }, sys::O_RDWR).ok();
        let Some(mut backing) = file.and_then(|file| Self::map(len, Some(&file))) else { return Ok(None) };
        if answer == Answer::KeptFile as u64 {
            (0..backing.capacity / BLOCK).for_each(|block| backing.note_written(block));
        }
        control.set(Slot::Held.word(slot), 1);
        backing.host = Some(HostLink { control, slot });
        Ok(Some(backing))
    }

    fn map(len: usize, file: Option<&File>) -> Option<Self> {
        let capacity = len.checked_next_multiple_of(BLOCK)?;
        file.is_none_or(|file| file.holds_at_least(capacity)).then_some(())?;
        let private = MAP_PRIVATE | MAP_ANONYMOUS;
        let notes = Mapping::new(capacity / BLOCK, PROT_READ_WRITE, private, None).ok()?;
        let reservation = Mapping::new(capacity.checked_add(BLOCK)?, 0, private | MAP_NORESERVE, None).ok()?;
        let start = reservation.address.next_multiple_of(BLOCK);
        let (flags, descriptor) = file.map_or((private, usize::MAX), |file| (MAP_SHARED, file.0));
        let node = channel(Word::Node).load(SeqCst).checked_sub(1).filter(|node| *node < 63);
        // SAFETY: all three calls apply to a range inside our own reservation.
        unsafe {
            sys::call(number::MMAP, [start, capacity, PROT_READ_WRITE, flags | MAP_FIXED, descriptor, 0]).ok()?;
            let _ = sys::call(number::MADVISE, [start, capacity, sys::MADV_HUGEPAGE]);
            if let Some(nodes) = node.map(|node| 1u64 << node) {
                const PREFERRED: usize = 1;
                let _ = sys::call(number::MBIND, [start, capacity, PREFERRED, &raw const nodes as usize, 64]);
            }
        }
        reservation.keep_from_children();
        let notes_are_reliable = channel(Word::KnownDriver).load(SeqCst) != 0;
        Some(Self { start, capacity, reservation, notes, notes_are_reliable, host: None })
    }

    fn note(&self, block: usize) -> &AtomicU8 {
        assert!(block < self.notes.len);
        // SAFETY: the byte is inside a writable mapping that lives as long as `self`.
        unsafe { AtomicU8::from_ptr((self.notes.address + block) as *mut u8) }
    }

    pub fn is_known_zero(&self, block: usize) -> bool {
        self.notes_are_reliable && self.note(block).load(Relaxed) == 0
    }

    pub fn note_written(&self, block: usize) {
        self.note(block).store(1, Relaxed);
    }

    /// Takes a block's page faults now, without changing it.
    pub fn touch(&self, block: usize, for_writing: bool) {
        let end = (block + 1) * BLOCK;
        let loaded =
            |host: &HostLink| control::ready_bytes(host.control.get(Slot::Ready.word(host.slot))) >= end as u64;
        if end > self.capacity || !(for_writing || !self.is_known_zero(block) && self.host.as_ref().is_none_or(loaded))
        {
            return;
        }
        for page in (self.start + end - BLOCK..self.start + end).step_by(4096) {
            // SAFETY: the page is mapped. Adding zero atomically cannot undo a concurrent store,
            // and in assembly the compiler cannot weaken it to a load.
            unsafe {
                if for_writing {
                    asm!("lock add byte ptr [{}], 0", in(reg) page, options(nostack));
                } else {
                    asm!("cmp byte ptr [{}], 0", in(reg) page, options(nostack, readonly));
                }
            }
        }
    }

    /// Freeing gigabytes takes time that the driver's caller need not wait for.
    pub fn drop_in_background(self) {
        extern "C" fn unmap(address: usize) -> usize {
            // SAFETY: the first word of the reservation's buffer was set to its length below.
            let len = unsafe { *(address.next_multiple_of(BLOCK) as *const usize) };
            // In steps, so that the application's own faults get the address space in between.
            const DONTNEED: usize = 4;
            for step in (address..address + len).step_by(32 * BLOCK) {
                // SAFETY: the range is ours, and its contents are not needed.
                let _ = unsafe { sys::call(number::MADVISE, [step, (32 * BLOCK).min(address + len - step), DONTNEED]) };
            }
            drop(Mapping { address, len });
            0
        }
        // SAFETY: the buffer is ours again, and writable.
        unsafe { *(self.start as *mut usize) = self.reservation.len };
        if pool::spawn(unmap, self.reservation.address) {
            core::mem::forget(self.reservation);
        }
    }

    /// The driver is unmapping the buffer in pieces: from now on it is the driver's alone.
    pub fn hand_over(self) {
        core::mem::forget(self.reservation);
    }
}
