//! The preload library in another process, as the drop-in sees it.

use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::driver::{CRASHED, Code, HUNG, NOT_RETURNED};
use super::os;
use crate::channel::{self, AGENT_SIGNAL, Command, Guard, KEEPER_REFUSED, Special, Word};
use crate::control::{Fallback, Placement};
use crate::sys;

pub struct Library {
    pid: u64,
    channel: usize,
    /// Where libcuda is loaded.
    pub driver: Range<u64>,
    pub libc: Range<u64>,
    pub own: Range<u64>,
}

/// The addresses in a line of a process's map.
fn range_of(line: &str) -> Option<Range<u64>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Whether a process has loaded the driver at all.
pub fn maps_driver(pid: u64) -> bool {
    os::read_text(format_args!("/proc/{pid}/maps")).is_some_and(|maps| maps.contains("/libcuda.so"))
}

impl Library {
    pub fn find(pid: u64) -> Option<Self> {
        let maps = os::read_text(format_args!("/proc/{pid}/maps"))?;
        let extent = |names: &[&str]| {
            let ranges = maps.lines().filter(|line| names.iter().any(|name| line.contains(name))).filter_map(range_of);
            ranges.reduce(|first, last| first.start..last.end).unwrap_or(0..0)
        };
        let (driver, libc) = (extent(&["/libcuda.so"]), extent(&["/libc.so", "/libc-2.", "/libpthread", "/ld-musl"]));
        let search = |line: &str| {
            let Range { start, end } = range_of(line).filter(|_| line.contains(" rw"))?;
            let mut words = alloc::vec![0; (end - start).min(1 << 20) as usize / 8];
            os::read_remote(pid, start as usize, &mut words).then_some(())?;
            Some(start as usize + 8 * words.iter().position(|word| *word == channel::MAGIC)?)
        };
        let channel = maps.lines().filter(|line| line.contains(crate::control::LIBRARY)).find_map(search)?;
        Some(Self { pid, channel, driver, libc, own: extent(&[crate::control::LIBRARY]) })
    }

    pub fn special_memory(&self) -> Vec<Special> {
        let mut counts = [0; Special::ALL.len()];
        os::read_remote(self.pid, self.channel + 8 * Word::FirstSpecial as usize, &mut counts);
        Special::ALL.into_iter().filter(|kind| counts[*kind as usize] > 0).collect()
    }

    pub fn is_on_host(&self) -> bool {
        self.get(Word::Placement) == Placement::Host as u64
    }

    /// The memory that the process's own buffer has.
    pub fn resident_bytes(&self) -> Option<u64> {
        let start = self.get(Word::BufferStart);
        let (buffer, mut is_inside, mut total) = (start..start + self.get(Word::BufferBytes), false, 0);
        for line in os::read_text(format_args!("/proc/{}/smaps", self.pid))?.lines() {
            match (range_of(line), line.strip_prefix("Rss:").or(line.strip_prefix("Swap:"))) {
                (Some(range), _) => is_inside = range.start < buffer.end && buffer.start < range.end,
                (None, Some(size)) if is_inside => total += size.split_whitespace().next()?.parse::<u64>().ok()? << 10,
                _ => {}
            }
        }
        Some(total)
    }

    /// After a checkpoint: lets the restore take untouched blocks for zeros, if the buffer has no
    /// other memory than the library took. Workers may still be taking some, hence several tries.
    pub fn certify_zeros(&self, resident_bytes: impl Fn() -> Option<u64>) {
        let is_all_ours = |_| {
            let taken = self.get(Word::TakenBytes);
            resident_bytes() == Some(taken) || {
                sys::sleep(Duration::from_millis(2));
                false
            }
        };
        if (0..8).any(is_all_ours) {
            self.set(Word::UntouchedIsZero, 1);
        }
    }

    /// A `Placement`.
    pub fn placement(&self) -> u64 {
        let (noted, is_unused) = (self.get(Word::Placement), self.get(Word::HasUsedGpu) == 0);
        if noted == Placement::Driver as u64 && is_unused { Placement::NoBuffer as u64 } else { noted }
    }

    /// A `Fallback`, or 0.
    pub fn fallback(&self) -> u64 {
        let noted = self.get(Word::Fallback);
        if self.placement() == Placement::NoBuffer as u64 {
            0
        } else if self.placement() == Placement::Driver as u64 || noted == Fallback::NotRecognised as u64 {
            Fallback::NotRecognised as u64
        } else if !self.uses_memcpy() {
            Fallback::NoMemcpy as u64
        } else if self.get(Word::ZeroBytes) != 0 && self.get(Word::UntouchedIsZero) == 0 {
            Fallback::NoZeroSkipping as u64
        } else {
            noted
        }
    }

    /// Whether more than headers went through `memcpy`. A driver may leave zeros out.
    pub fn uses_memcpy(&self) -> bool {
        self.get(Word::CopiedBytes) >= self.get(Word::BufferBytes) / 8
    }

    /// Whether the driver may begin on a buffer that is still being loaded.
    pub fn raise_guard(&self) -> bool {
        const POLLS: u32 = 20_000;
        if self.get(Word::Guard) != Guard::Unavailable as u64 {
            self.set(Word::Guard, Guard::Asked as u64);
        }
        let mut answers = (0..POLLS).map(|_| {
            sys::sleep(Duration::from_micros(250));
            self.get(Word::Guard)
        });
        answers.find(|answer| *answer != Guard::Asked as u64) == Some(Guard::Raised as u64)
    }

    pub fn is_suspended(&self) -> bool {
        self.get(Word::Suspended) != 0
    }

    pub fn has_pieces(&self) -> bool {
        self.get(Word::PieceBytes) != 0 && self.get(Word::Agent) != 0
    }

    pub fn shares_pieces(&self) -> bool {
        self.get(Word::SharedPieces) != 0
    }

    pub fn has_pieces_away(&self) -> bool {
        self.get(Word::AwayBytes) != 0
    }

    /// Has the agent carry out a command. It is given up after `timeout` without progress, and until then
    /// `on_stall` is called every few milliseconds of that.
    pub fn command(
        &self,
        command: Command,
        token: u64,
        timeout: Duration,
        on_stall: &mut dyn FnMut(),
    ) -> Result<(), Code> {
        const STALL: Duration = Duration::from_millis(20);
        let (agent, serial) = (self.get(Word::Agent), self.get(Word::Commanded) + 1);
        self.set_from(Word::Command, &[command as u64, token]);
        self.set(Word::Commanded, serial);
        let (mut stalled, mut progress) = (Duration::ZERO, self.get(Word::Progress));
        sys::signal_thread(self.pid, agent, AGENT_SIGNAL);
        while stalled < timeout {
            // Only a living process can be read.
            (self.get(Word::Magic) == channel::MAGIC).then_some(()).ok_or(CRASHED)?;
            if sys::poll_until(STALL, || self.get(Word::Completed) == serial) {
                return match self.get(Word::Outcome) as u32 {
                    0 => Ok(()),
                    KEEPER_REFUSED => Err(NOT_RETURNED),
                    code => Err(code as Code),
                };
            }
            if core::mem::replace(&mut progress, self.get(Word::Progress)) == progress {
                stalled += STALL;
                on_stall();
            } else {
                stalled = Duration::ZERO;
            }
        }
        Err(HUNG)
    }

    pub fn get(&self, word: Word) -> u64 {
        let mut value = [0];
        os::read_remote(self.pid, self.channel + 8 * word as usize, &mut value);
        value[0]
    }

    pub fn set(&self, word: Word, value: u64) {
        self.set_from(word, &[value]);
    }

    pub fn set_from(&self, first: Word, values: &[u64]) {
        os::write_remote(self.pid, self.channel + 8 * first as usize, values);
    }
}
