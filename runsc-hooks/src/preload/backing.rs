//! The memory behind a lent buffer: a file that the host grants, or the process's own.
//!
//! It is real memory at the driver's address, so the driver may use it in any way. A note for each
//! block says what we have done with it.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use super::{channel, pool};
use crate::channel::Word;
use crate::control::{self, Answer, FileName, Slot};
use crate::sys::{self, File, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED};
use crate::sys::{Mapping, PAGE, PROT_READ_WRITE, SharedWords, number};

/// A huge page, and the unit in which use is noted.
pub const BLOCK: usize = 2 << 20;
const PRIVATE: usize = MAP_PRIVATE | MAP_ANONYMOUS;
const POLL: Duration = Duration::from_micros(250);
/// An announcement whose author does not answer for two seconds has lapsed.
const POLLS_FOR_AN_ANSWER: u32 = 8000;

/// We have taken none of the block's pages.
pub const UNTOUCHED: u8 = 0;
/// We have taken all of them, and copied only zeros there.
pub const FAULTED: u8 = 1;
pub const WRITTEN: u8 = 2;

pub struct NoRoom;

pub struct Backing {
    pub memory: Mapping,
    /// A byte for each block.
    notes: Mapping,
    pub host: Option<HostLink>,
}

pub struct HostLink {
    pub control: SharedWords,
    pub slot: usize,
    pub file: File,
    /// During a suspend. runsc shows a process to the drop-in only if it has such a device open, and the drop-in then
    /// refuses a save that would lack the GPU's state.
    _device: Option<File>,
}

impl HostLink {
    /// `bytes` is what the file must hold.
    fn ask(bytes: usize) -> Result<Option<(Self, Answer)>, NoRoom> {
        let (token, slot) = (channel(Word::Token).load(SeqCst), channel(Word::Slot).load(SeqCst) as usize);
        let Some(control) = (token != 0).then(|| SharedWords::control(token)).flatten() else { return Ok(None) };
        control.set(Slot::Wanted.word(slot), bytes as u64);
        let mut answers = (0..POLLS_FOR_AN_ANSWER).map(|_| {
            sys::sleep(POLL);
            control.get(Slot::Answer.word(slot))
        });
        let answer = answers.find(|answer| *answer != 0).unwrap_or(0);
        if answer == Answer::NoRoom as u64 {
            return Err(NoRoom);
        }
        let open = |answer| {
            let file = File::in_exchange(FileName { token, slot: Some(slot) }, sys::O_RDWR).ok()?;
            let is_suspend = channel(Word::Suspended).load(SeqCst) != 0;
            let _device = is_suspend.then(|| File::open(format_args!("/dev/nvidiactl"), sys::O_RDWR).ok()).flatten();
            file.holds_at_least(bytes).then_some((Self { control, slot, file, _device }, answer))
        };
        Ok([Answer::NewFile, Answer::KeptFile].into_iter().find(|granted| *granted as u64 == answer).and_then(open))
    }

    pub fn ready_bytes(&self) -> u64 {
        control::ready_bytes(self.control.get(Slot::Ready.word(self.slot)))
    }
}

/// # Safety
/// The range must be mapped, and its contents not needed.
unsafe fn discard(range: Range<usize>) -> bool {
    // SAFETY: the caller's promise.
    unsafe { sys::call(number::MADVISE, [range.start, range.len(), sys::MADV_DONTNEED]) }.is_ok()
}

impl Backing {
    /// Puts memory behind `place`, which has whole pages. Gives `place` back if none can be had.
    pub fn obtain(place: Mapping, kept: Option<Self>) -> Result<Self, (Mapping, Option<NoRoom>)> {
        let bytes = place.address % BLOCK + place.len;
        let Ok(notes) = Mapping::new(bytes.div_ceil(BLOCK), PROT_READ_WRITE, PRIVATE, None) else {
            return Err((place, None));
        };
        let (host, answer) = match HostLink::ask(bytes) {
            Ok(granted) => granted.unzip(),
            Err(NoRoom) => return Err((place, Some(NoRoom))),
        };
        let mut backing = Self { memory: place, notes, host };
        if backing.host.is_some() && !backing.map(backing.range()) {
            backing.host = None;
        }
        match &backing.host {
            Some(host) => host.control.set(Slot::Held.word(host.slot), 1),
            None if backing.map(backing.range()) => {}
            None => return Err((backing.memory, None)),
        }
        if answer == Some(Answer::KeptFile) {
            (0..backing.notes.len).for_each(|block| backing.note(block).store(WRITTEN, Relaxed));
        }
        if let Some(unfit) = kept.and_then(|kept| backing.take_over(kept)) {
            unfit.drop_in_background();
        }
        // A huge page of the file reaches beyond the buffer's ends, and small ones must count the same.
        for block in [0, backing.notes.len - 1] {
            backing.host.iter().for_each(|host| host.file.allocate(block * BLOCK, BLOCK));
            backing.claim(block, FAULTED);
        }
        Ok(backing)
    }

    pub fn range(&self) -> Range<usize> {
        self.memory.address..self.memory.address + self.memory.len
    }

    /// Where an address lies in the file. Offsets and addresses are aligned alike, or there would be no huge pages.
    pub fn offset_of(&self, address: usize) -> usize {
        address - self.memory.address / BLOCK * BLOCK
    }

    pub fn address_of(&self, offset: usize) -> usize {
        self.memory.address / BLOCK * BLOCK + offset
    }

    /// Maps a part of the buffer: the file's, or new zeros.
    pub fn map(&self, part: Range<usize>) -> bool {
        self.map_from(part.clone(), self.offset_of(part.start))
    }

    pub fn map_from(&self, part: Range<usize>, offset: usize) -> bool {
        assert!(self.range().start <= part.start && part.end <= self.range().end);
        let (start, len) = (part.start, part.len());
        let (flags, descriptor, offset) =
            self.host.as_ref().map_or((PRIVATE, usize::MAX, 0), |host| (MAP_SHARED, host.file.0, offset));
        let node = channel(Word::Node).load(SeqCst).checked_sub(1).filter(|node| *node < 63);
        // SAFETY: all calls apply to a range inside the buffer, which is ours to back.
        unsafe {
            if sys::call(number::MMAP, [start, len, PROT_READ_WRITE, flags | MAP_FIXED, descriptor, offset]).is_err() {
                return false;
            }
            let _ = sys::call(number::MADVISE, [start, len, sys::MADV_DONTFORK]);
            let _ = sys::call(number::MADVISE, [start, len, sys::MADV_HUGEPAGE]);
            if let Some(nodes) = node.map(|node| 1u64 << node) {
                const PREFERRED: usize = 1;
                let _ = sys::call(number::MBIND, [start, len, PREFERRED, &raw const nodes as usize, 64]);
            }
        }
        true
    }

    /// Moves the pages of a kept buffer, which `clear` has zeroed, into this one. Returns what is left of it.
    fn take_over(&self, mut kept: Self) -> Option<Self> {
        const MOVE_TO: usize = 1 | 2;
        let (from, len) = (kept.memory.address, kept.memory.len.min(self.memory.len));
        // SAFETY: both ranges are ours, and both hold only zeros.
        let moved = || unsafe { sys::call(number::MREMAP, [from, len, len, MOVE_TO, self.memory.address]) }.is_ok();
        if self.host.is_none() && moved() {
            for block in 0..self.notes.len.min(kept.notes.len) {
                if kept.noted(block) != UNTOUCHED {
                    self.note(block).store(FAULTED, Relaxed);
                    self.count_as_taken(block);
                }
            }
            (kept.memory.address, kept.memory.len) = (from + len, kept.memory.len - len);
        }
        (kept.memory.len > 0).then_some(kept)
    }

    fn note(&self, block: usize) -> &AtomicU8 {
        assert!(block < self.notes.len);
        // SAFETY: the byte is inside a writable mapping that lives as long as `self`.
        unsafe { AtomicU8::from_ptr((self.notes.address + block) as *mut u8) }
    }

    pub fn noted(&self, block: usize) -> u8 {
        self.note(block).load(Relaxed)
    }

    pub fn blocks(&self) -> usize {
        self.notes.len
    }

    pub fn block(&self, block: usize) -> Range<usize> {
        self.address_of(block * BLOCK).max(self.range().start)
            ..self.address_of((block + 1) * BLOCK).min(self.range().end)
    }

    fn count_as_taken(&self, block: usize) {
        let bytes = if self.host.is_some() { BLOCK } else { self.block(block).len() };
        channel(Word::TakenBytes).fetch_add(bytes as u64, SeqCst);
    }

    /// Raises a block's note. All its pages are taken at once, so that the drop-in can tell from
    /// their total whether the driver has touched any other block.
    pub fn claim(&self, block: usize, note: u8) {
        if self.noted(block) < note && self.note(block).fetch_max(note, Relaxed) == UNTOUCHED {
            self.touch(block, true);
            self.count_as_taken(block);
        }
    }

    /// Takes a block's page faults now, without changing it.
    pub fn touch(&self, block: usize, for_writing: bool) {
        for page in self.block(block).step_by(PAGE) {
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

    /// Zeroes the process's own buffer and keeps its pages. The driver may count on a new mapping's zeros.
    pub fn clear(&self) {
        for block in 0..self.notes.len {
            let part = self.block(block);
            // SAFETY: the driver has given the buffer back.
            unsafe {
                if self.noted(block) != UNTOUCHED || !discard(part.clone()) {
                    core::ptr::write_bytes(part.start as *mut u8, 0, part.len());
                }
            }
        }
    }

    /// Unmaps the host's file, and tells the host.
    pub fn return_to_host(self) {
        drop(self.memory);
        if let Some(HostLink { control, slot, file, .. }) = self.host {
            drop(file);
            control.set(Slot::Held.word(slot), 0);
        }
    }

    /// Freeing gigabytes takes time that the driver's caller need not wait for.
    pub fn drop_in_background(self) {
        extern "C" fn unmap(address: usize) -> usize {
            // SAFETY: the buffer's first word was set to its length below.
            let len = unsafe { *(address as *const usize) };
            // In steps, so that the application's own faults get the address space in between.
            for step in (address..address + len).step_by(32 * BLOCK) {
                // SAFETY: the range is ours, and its contents are not needed.
                unsafe { discard(step..(step + 32 * BLOCK).min(address + len)) };
            }
            drop(Mapping { address, len });
            0
        }
        // SAFETY: the buffer is ours again, and writable.
        unsafe { *(self.memory.address as *mut usize) = self.memory.len };
        if pool::spawn(unmap, self.memory.address) {
            self.memory.leak();
        }
    }
}
