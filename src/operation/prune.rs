//! Choosing snapshots by the user's rules, and removing them.

use std::collections::HashMap;
use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;

use super::facts::unix_milliseconds;
use super::labels::Selector;
use super::listing::{self, ListedSnapshot, SharedFile};
use crate::context::Context;
use crate::remote::{self, Access, Address};
use crate::store::peek_manifest;
use crate::store::removal::Removal;

/// The flags of `runsnap prune`. At least one of `keep_last`, `older_than`, `max_bytes` and `labels` must be set.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// A directory or a URL. The snapshots under it are considered, at any depth.
    pub directory: PathBuf,
    /// Remove all but this many of the newest. No other rule removes those.
    pub keep_last: Option<usize>,
    /// Count `keep_last` for each container.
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
        Self { directory: directory.into(), ..Self::default() }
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
    /// The room that those take which stay.
    pub total_bytes: u64,
    /// As in a [`Listing`](crate::Listing).
    pub problems: Vec<String>,
    /// Whether nothing was really removed.
    pub dry_run: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Keep,
    RemoveForRoom,
    Remove,
}

/// For the snapshots from the oldest on.
fn verdicts(snapshots: &[ListedSnapshot], options: &PruneOptions) -> Result<Vec<Verdict>> {
    let PruneOptions { keep_last, older_than, max_bytes, .. } = *options;
    let [wanted, spared] = [&options.labels, &options.keep_labels]
        .map(|texts| texts.iter().map(|text| Selector::parse(text)).collect::<Result<Vec<_>>>());
    let (wanted, spared, has_age_rule) = (wanted?, spared?, keep_last.is_some() || older_than.is_some());
    ensure!(
        has_age_rule || max_bytes.is_some() || !wanted.is_empty(),
        "prune needs a rule; give --keep-last, --older-than, --max-size or --label"
    );
    let (now, mut newer) = (unix_milliseconds(SystemTime::now()), HashMap::<&str, usize>::new());
    let mut verdicts = Vec::new();
    for ListedSnapshot { labels, container, created_ms, .. } in snapshots.iter().rev() {
        if !wanted.iter().all(|label| label.matches(labels)) {
            verdicts.push(Verdict::Keep);
            continue;
        }
        let rank = newer.entry(if options.per_container { container } else { "" }).or_default();
        let is_young = older_than.is_some_and(|age| Duration::from_millis(now.saturating_sub(*created_ms)) < age);
        verdicts.push(match () {
            () if *rank < keep_last.unwrap_or(0) || spared.iter().any(|label| label.matches(labels)) => Verdict::Keep,
            () if !is_young && (has_age_rule || max_bytes.is_none()) => Verdict::Remove,
            () if *rank == 0 => Verdict::Keep,
            () => Verdict::RemoveForRoom,
        });
        *rank += 1;
    }
    Ok(verdicts.into_iter().rev().collect())
}

pub fn run(context: &Context, options: &PruneOptions) -> Result<PruneReport> {
    let listing::Listing { snapshots, total_bytes, problems, remains } = listing::list(context, &options.directory)?;
    let verdicts = verdicts(&snapshots, options)?;
    let mut report = PruneReport { total_bytes, problems, dry_run: options.dry_run, ..PruneReport::default() };
    let connect = |address| remote::Removal::connect(context, address, &Access::from_environment(context)?);
    // A dry run takes no lock, which would turn a reader away.
    let mut bucket = Address::parse(&options.directory)?.filter(|_| !options.dry_run).map(connect).transpose()?;
    for path in remains.iter().filter(|_| !options.dry_run) {
        match &mut bucket {
            Some(bucket) => report.problems.extend(bucket.remove_remains(path).err().map(|error| format!("{error:#}"))),
            None => drop(Removal::of_remains(path).ok().flatten().map(Removal::finish)),
        }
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
            let failure = || format!("cannot remove {}; check its permissions and its storage", path.display());
            let is_gone = match &mut bucket {
                _ if options.dry_run => true,
                Some(bucket) => bucket.remove(path, &snapshot.id)?,
                None => remove(context, snapshot).with_context(failure)?,
            };
            if !is_gone {
                report.in_use.push(path.clone());
                continue;
            }
            report.removed.push(path.clone());
            for SharedFile { identity, bytes, links } in &snapshot.files {
                let (listed, gone) = holders.entry(*identity).or_default();
                *gone += 1;
                report.total_bytes = report.total_bytes.saturating_sub(if gone == listed { *bytes } else { 0 });
                report.freed_bytes += if gone == links { *bytes } else { 0 };
            }
        }
    }
    bucket.map(remote::Removal::sweep).transpose()?;
    Ok(PruneReport { kept: snapshots.len() - report.removed.len(), ..report })
}

/// False if it is in use.
fn remove(context: &Context, snapshot: &ListedSnapshot) -> Result<bool> {
    match Removal::of_snapshot(&snapshot.snapshot) {
        // Another prune was faster, and the directory may hold a new snapshot by now.
        Err(error) if error.kind() == NotFound => Ok(true),
        Ok(Some(_)) if peek_manifest(context, &snapshot.snapshot)?.id() != snapshot.id => Ok(false),
        removal => Ok(removal?.map(Removal::finish).transpose()?.is_some()),
    }
}
