//! Choosing snapshots by the user's rules, and removing them.

mod rules;
mod survivors;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::listing::{self, SharedFile};
use super::remover::Remover;
use crate::context::Context;
use crate::remote::Which;
use rules::{Rules, Verdict};
use survivors::Survivors;

/// The flags of `runsnap prune`. At least one of `keep_last`, `older_than`, `max_bytes` and `labels` must be set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PruneOptions {
    /// A directory or a URL. The snapshots under it are considered, at any depth.
    pub directory: PathBuf,
    /// Remove all but this many of the newest that are whole. No other rule removes those.
    pub keep_last: Option<usize>,
    /// Count `keep_last` for each container, and keep the newest of each under `max_bytes`. It is true by default.
    pub per_container: bool,
    /// Remove those that are older. With `keep_last`, a snapshot goes only if both rules say so.
    pub older_than: Option<Duration>,
    /// Also remove the oldest until all that are listed take no more room than this. The newest stays.
    pub max_bytes: Option<u64>,
    /// Consider only those with all of these, each `KEY=VALUE` or `KEY`. Without another rule, they all go.
    pub labels: Vec<String>,
    /// Leave alone those with any of these.
    pub keep_labels: Vec<String>,
    /// Only report what would be done.
    pub dry_run: bool,
}

impl PruneOptions {
    /// With no rule yet.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            keep_last: None,
            per_container: true,
            older_than: None,
            max_bytes: None,
            labels: Vec::new(),
            keep_labels: Vec::new(),
            dry_run: false,
        }
    }
}

impl Default for PruneOptions {
    fn default() -> Self {
        Self::new("")
    }
}

/// What a prune has done, or would do. It serializes to the report of `runsnap prune --json`.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PruneReport {
    /// The directories or URLs of the snapshots, the oldest first.
    pub removed: Vec<PathBuf>,
    /// Those that were due, and stay because a checkpoint, a restore or another reader has them.
    pub in_use: Vec<PathBuf>,
    /// How many stay.
    pub kept: usize,
    /// The room that has become free.
    pub freed_bytes: u64,
    /// In a bucket, the room that a prune will free once the setting `prune_grace` has passed.
    pub pending_bytes: u64,
    /// The room that those take which stay.
    pub total_bytes: u64,
    /// As in a [`Listing`](crate::Listing), and each snapshot that stays without counting, since it is not whole.
    pub problems: Vec<String>,
    /// Whether nothing was really removed.
    pub dry_run: bool,
}

pub fn run(context: &Context, options: &PruneOptions) -> Result<PruneReport> {
    let listing::Listing { snapshots, total_bytes, problems, remains } = listing::list(context, &options.directory)?;
    let rules = Rules::of(options)?;
    let lacks_room = options.max_bytes.is_some_and(|most| total_bytes > most);
    // They stay open until the end, so that no other prune takes them meanwhile.
    let mut survivors = Survivors::new(context, &snapshots, &rules, lacks_room);
    let verdicts = rules.verdicts(&snapshots, |snapshot, is_newest| survivors.is_whole(snapshot, is_newest));
    context.check()?;
    let problems = [problems, std::mem::take(&mut survivors.problems)].concat();
    let mut report = PruneReport { total_bytes, problems, dry_run: options.dry_run, ..PruneReport::default() };
    let mut remover = Remover::new(context, &options.directory)?;
    for path in remains.iter().filter(|_| !options.dry_run) {
        report.problems.extend(remover.remove_remains(path).err().map(|error| format!("{error:#}")));
    }
    // For each file, how many listed snapshots have it, and how many of those have gone.
    let mut holders = HashMap::<_, (u64, u64)>::new();
    snapshots
        .iter()
        .flat_map(|snapshot| &snapshot.files)
        .for_each(|file| holders.entry(file.identity).or_default().0 += 1);
    for due in [Verdict::Remove, Verdict::RemoveForRoom] {
        for (snapshot, _) in snapshots.iter().zip(&verdicts).filter(|(_, verdict)| **verdict == due) {
            if due == Verdict::RemoveForRoom && options.max_bytes.is_none_or(|most| report.total_bytes <= most) {
                break;
            }
            context.check()?;
            context.note_progress();
            let path = &snapshot.snapshot;
            // A dry run takes no lock, which would turn a reader away.
            if !options.dry_run && !remover.remove(path, Which::WithId(&snapshot.id))? {
                report.in_use.push(path.clone());
                continue;
            }
            report.removed.push(path.clone());
            for SharedFile { identity, bytes, links, .. } in &snapshot.files {
                let (listed, gone) = holders.entry(*identity).or_default();
                *gone += 1;
                report.total_bytes = report.total_bytes.saturating_sub(if gone == listed { *bytes } else { 0 });
                report.freed_bytes += if gone == links { *bytes } else { 0 };
            }
        }
    }
    let (has_grace, deleted_bytes) = (remover.has_grace(), remover.finish()?);
    if has_grace {
        report.pending_bytes = std::mem::replace(&mut report.freed_bytes, deleted_bytes);
    }
    Ok(PruneReport { kept: snapshots.len() - report.removed.len(), ..report })
}
