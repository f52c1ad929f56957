//! Lists of byte ranges.

use std::ops::Range;

pub fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

pub fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(len).sum()
}

/// Pieces of `step`, and a shorter last one.
pub fn split(range: &Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = range.end;
    range.clone().step_by(step as usize).map(move |start| start..end.min(start + step))
}

/// Appends a range, extending the last one if this continues it.
pub fn push_merged(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// The fewest ascending ranges of whole `unit`s that cover all the given ones.
pub fn cover(ranges: impl Iterator<Item = Range<u64>>, unit: u64) -> Vec<Range<u64>> {
    let mut whole: Vec<_> = ranges.map(|range| range.start / unit * unit..range.end.next_multiple_of(unit)).collect();
    whole.sort_by_key(|range| range.start);
    whole.dedup_by(|next, last| {
        let joined = next.start <= last.end;
        if joined {
            last.end = last.end.max(next.end);
        }
        joined
    });
    whole
}
