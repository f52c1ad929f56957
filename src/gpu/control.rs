//! The host's access to the control file. The sandbox can truncate it, so it is never mapped.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use runsc_hooks::control::{BYTES, Header, MAX_PROCESSES, Slot};

use crate::sys::files::read_up_to;

pub struct Control(pub(super) File);

impl Control {
    pub fn set(&self, word: usize, value: u64) -> io::Result<()> {
        self.0.write_all_at(&value.to_ne_bytes(), 8 * word as u64)
    }

    /// A word that has been cut off reads as zero.
    pub fn get(&self, word: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        read_up_to(&self.0, &mut bytes, 8 * word as u64).map(|_| u64::from_ne_bytes(bytes))
    }

    /// How many processes have pieces that exist only on the host.
    pub fn processes_away(&self) -> u64 {
        self.get(Header::ProcessesAway.word()).unwrap_or(0)
    }

    /// A copy of all the words. Whatever has been cut off reads as zero.
    pub fn read(&self) -> io::Result<Vec<u64>> {
        let mut bytes = vec![0; BYTES];
        read_up_to(&self.0, &mut bytes, 0)?;
        Ok(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
    }

    /// Whether a buffer is mapped, pieces are away, or a paused container has yet to be toggled back.
    pub fn is_in_use(&self, paused: bool) -> bool {
        let is_set = |words: &[u64], word: usize| words[word] != 0;
        self.read().is_ok_and(|words| {
            let is_pending = is_set(&words, Header::Claimed.word()) && !is_set(&words, Header::Finished.word());
            (paused && is_pending)
                || is_set(&words, Header::ProcessesAway.word())
                || (0..MAX_PROCESSES).any(|slot| is_set(&words, Slot::Held.word(slot)))
        })
    }

    /// The slots whose buffer a process has mapped, and so whose GPU state exists nowhere else.
    pub fn held_slots(&self) -> io::Result<Vec<usize>> {
        let words = self.read()?;
        Ok((0..MAX_PROCESSES).filter(|&slot| words[Slot::Held.word(slot)] != 0).collect())
    }
}
