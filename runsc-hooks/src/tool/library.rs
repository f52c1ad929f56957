//! The preload library in another process, as the drop-in sees it.

use super::os;
use crate::channel::{self, Word};

/// Drivers that were run with their buffer inaccessible to everything but `memcpy`, and came
/// through. Only with these are zeros skipped, and a buffer read while it is still loading.
const KNOWN_DRIVERS: [&str; 1] = ["580.178.04"];

pub struct Library {
    pid: u64,
    channel: usize,
    pub known_driver: bool,
}

/// Whether a process has loaded the driver at all.
pub fn maps_driver(pid: u64) -> bool {
    os::read_text(format_args!("/proc/{pid}/maps")).is_some_and(|maps| maps.contains("/libcuda.so"))
}

impl Library {
    pub fn find(pid: u64) -> Option<Self> {
        let maps = os::read_text(format_args!("/proc/{pid}/maps"))?;
        let driver = maps.lines().find_map(|line| line.split_once("/libcuda.so.")).map(|(_, version)| version);
        let search = |line: &str| {
            let mut fields = line.split(' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
            fields.next()?.starts_with("rw").then_some(())?;
            let mut words = alloc::vec![0; (end - start).min(1 << 20) / 8];
            os::read_remote(pid, start, &mut words).then_some(())?;
            Some(start + 8 * words.iter().position(|word| *word == channel::MAGIC)?)
        };
        let channel = maps.lines().filter(|line| line.contains(crate::control::LIBRARY)).find_map(search)?;
        Some(Self { pid, channel, known_driver: driver.is_some_and(|version| KNOWN_DRIVERS.contains(&version)) })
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
