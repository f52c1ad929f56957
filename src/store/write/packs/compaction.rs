//! Which inherited packs a child gives up, and copies its chunks from.
//!
//! While other snapshots link a pack, a copy only takes more room. So it is made when snapshots are being removed,
//! and otherwise only when it is tiny, or the packs have become too many to link at every step.

use crate::sys::MIB;

/// Unused bytes in linked packs, as a share of the used bytes, that a child may carry after a removal.
const MAX_UNUSED_SHARE: f64 = 0.2;
/// A pack of which less than one part in this many is used is never kept.
const NEARLY_UNUSED: u64 = 16;
const SMALL_PACK: u64 = 8 * MIB as u64;
pub const MAX_SMALL_PACKS: usize = 256;

#[derive(Clone, Copy)]
pub struct Usage {
    pub pack: usize,
    pub len: u64,
    pub used: u64,
}

/// `total_used` counts the child's own packs too.
pub fn packs_to_rewrite(mut inherited: Vec<Usage>, total_used: u64, follows_removal: bool) -> Vec<usize> {
    inherited.retain(|usage| usage.used > 0);
    inherited.sort_by(|a, b| (a.used * b.len).cmp(&(b.used * a.len)));
    let are_too_many = inherited.iter().filter(|usage| usage.len < SMALL_PACK).count() > MAX_SMALL_PACKS;
    // Enough that the pack which they go into is not small again.
    let mut to_merge = if are_too_many { 2 * SMALL_PACK } else { 0 };
    let mut unused: u64 = inherited.iter().map(|usage| usage.len - usage.used).sum();
    let is_due = |Usage { len, used, .. }: &Usage| {
        let frees_much = 2 * used < *len || unused as f64 > MAX_UNUSED_SHARE * total_used as f64;
        let due = NEARLY_UNUSED * used < *len || (follows_removal && frees_much) || (to_merge > 0 && *len < SMALL_PACK);
        if due {
            (unused, to_merge) = (unused - (len - used), to_merge.saturating_sub(*used));
        }
        due
    };
    inherited.into_iter().filter(is_due).map(|usage| usage.pack).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(len_mib: u64, used_percent: &[u64], follows_removal: bool) -> Vec<usize> {
        let len = len_mib * MIB as u64;
        let usage = |(pack, percent)| Usage { pack, len, used: len * percent / 100 };
        let packs: Vec<_> = used_percent.iter().enumerate().map(usage).collect();
        packs_to_rewrite(packs.clone(), packs.iter().map(|usage| usage.used).sum(), follows_removal)
    }

    #[test]
    fn after_a_removal_the_emptiest_packs_go_until_little_is_unused() {
        assert_eq!(rewritten(256, &[99, 90, 100, 0], true), [0; 0]);
        assert_eq!(rewritten(256, &[100, 100, 100, 100, 100, 40], true), [5]);
        assert_eq!(rewritten(256, &[80, 70, 75, 85], true), [1]);
    }

    #[test]
    fn without_a_removal_only_a_nearly_unused_pack_goes() {
        assert_eq!(rewritten(256, &[80, 10, 5, 40], false), [2]);
    }

    #[test]
    fn of_too_many_small_packs_a_few_are_merged() {
        assert!(rewritten(1, &[100; MAX_SMALL_PACKS], false).is_empty());
        assert_eq!(rewritten(1, &[100; MAX_SMALL_PACKS + 1], false).len(), 16);
    }
}
