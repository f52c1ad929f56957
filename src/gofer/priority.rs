//! Telling the reads that somebody waits for, which the wire does not mark. The sentry's other
//! reads go through the file in order, and skip what is loaded or has been freed.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::store::Priority;

/// How much freed memory the background reads may skip and still be known.
const GAP: u64 = 16 << 20;

#[derive(Default)]
pub struct Prioritizer {
    /// How far the background reads have come.
    cursor: u64,
    /// The end of each read beyond that, by its start.
    ahead: BTreeMap<u64, u64>,
}

impl Prioritizer {
    pub fn of(&mut self, read: &Range<u64>) -> Priority {
        let is_near = read.start <= self.cursor + GAP;
        self.ahead.insert(read.start, read.end);
        while let Some(first) = self.ahead.first_entry().filter(|first| *first.key() <= self.cursor + GAP) {
            self.cursor = self.cursor.max(first.remove());
        }
        if is_near { Priority::Background } else { Priority::Awaited }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ahead_of_the_sweep_are_awaited() {
        let mut prioritizer = Prioritizer::default();
        let reads = [(0, 8), (100, 132), (132, 164), (8, 16), (20, 100), (164, 172), (400, 408)];
        let awaited = reads.map(|(start, end)| prioritizer.of(&(start << 20..end << 20)) == Priority::Awaited);
        assert_eq!(awaited, [false, true, true, false, false, false, true]);
    }
}
