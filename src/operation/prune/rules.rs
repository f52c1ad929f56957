//! Which snapshots the user's rules give up.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

use super::PruneOptions;
use crate::operation::facts::unix_milliseconds;
use crate::operation::labels::Selector;
use crate::operation::listing::ListedSnapshot;

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Keep,
    RemoveForRoom,
    Remove,
}

pub struct Rules<'a> {
    options: &'a PruneOptions,
    wanted: Vec<Selector<'a>>,
    spared: Vec<Selector<'a>>,
    now_ms: u64,
}

/// What has been met of a group, from its newest snapshot on.
#[derive(Default)]
struct Tally {
    counted: usize,
    /// The rules have kept a snapshot, and none that is whole.
    lacks_whole_one: bool,
}

impl<'a> Rules<'a> {
    pub fn of(options: &'a PruneOptions) -> Result<Self> {
        let [wanted, spared] = [&options.labels, &options.keep_labels]
            .map(|texts| texts.iter().map(|text| Selector::parse(text)).collect::<Result<Vec<_>>>());
        let rules = Self { options, wanted: wanted?, spared: spared?, now_ms: unix_milliseconds(SystemTime::now()) };
        ensure!(
            rules.has_age_rule() || options.max_bytes.is_some() || !rules.wanted.is_empty(),
            "prune needs a rule; give --keep-last, --older-than, --max-size or --label"
        );
        Ok(rules)
    }

    fn has_age_rule(&self) -> bool {
        self.options.keep_last.is_some() || self.options.older_than.is_some()
    }

    /// The snapshots of one group are counted together.
    pub fn group_of<'b>(&self, snapshot: &'b ListedSnapshot) -> &'b str {
        if self.options.per_container { &snapshot.subject } else { "" }
    }

    /// For the snapshots from the oldest on. `is_whole` is asked of those that are kept in the place of others, and
    /// hears whether that one would be its group's newest.
    pub fn verdicts<'b>(
        &self,
        snapshots: &'b [ListedSnapshot],
        mut is_whole: impl FnMut(&'b ListedSnapshot, bool) -> bool,
    ) -> Vec<Verdict> {
        let (mut tallies, counted_most) = (HashMap::<_, Tally>::new(), self.options.keep_last.unwrap_or(0).max(1));
        let judge = |snapshot: &'b ListedSnapshot| {
            if !self.wanted.iter().all(|label| label.matches(&snapshot.labels)) {
                return Verdict::Keep;
            }
            let Tally { counted, lacks_whole_one } = tallies.entry(self.group_of(snapshot)).or_default();
            let verdict = self.by_rank(snapshot, *counted);
            let stands_in = *counted < counted_most && (verdict == Verdict::Keep || *lacks_whole_one);
            if stands_in && !is_whole(snapshot, *counted == 0) {
                *lacks_whole_one = *counted == 0;
                return Verdict::Keep;
            }
            (*counted, *lacks_whole_one) = (*counted + 1, false);
            if stands_in { Verdict::Keep } else { verdict }
        };
        let mut verdicts: Vec<_> = snapshots.iter().rev().map(judge).collect();
        verdicts.reverse();
        verdicts
    }

    /// `rank` counts the newer ones of its group.
    fn by_rank(&self, ListedSnapshot { labels, order_ms, .. }: &ListedSnapshot, rank: usize) -> Verdict {
        let PruneOptions { keep_last, older_than, max_bytes, .. } = *self.options;
        let is_young = older_than.is_some_and(|age| Duration::from_millis(self.now_ms.saturating_sub(*order_ms)) < age);
        match () {
            () if rank < keep_last.unwrap_or(0) || self.spared.iter().any(|label| label.matches(labels)) => {
                Verdict::Keep
            }
            () if !is_young && (self.has_age_rule() || max_bytes.is_none()) => Verdict::Remove,
            () if rank == 0 || max_bytes.is_none() => Verdict::Keep,
            () => Verdict::RemoveForRoom,
        }
    }
}
