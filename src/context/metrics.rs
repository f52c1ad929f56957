//! A host's counters, in a file of Prometheus's text format. Each operation adds its share to those that are there.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use super::Context;
use super::meter::Counter;
use crate::error::{ErrorKind, Fallback};
use crate::sys::locks;

/// The others are parts of these, or only look.
const OPERATIONS: [&str; 10] =
    ["checkpoint", "restore", "fork", "rollback", "prune", "push", "pull", "verify", "suspend", "resume"];
const BUCKETS: [f64; 12] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, f64::INFINITY];
const FAMILIES: [[&str; 3]; 6] = [
    ["runsnap_operations_total", "counter", "Operations that have ended, by their outcome."],
    ["runsnap_operation_seconds", "histogram", "The time of operations that have succeeded."],
    ["runsnap_pause_seconds", "histogram", "How long a checkpoint or a fork has held its workload."],
    ["runsnap_phase_seconds_total", "counter", "The time of each phase of those operations."],
    ["runsnap_bytes_total", "counter", "Bytes that were scanned, reused, written or loaded."],
    ["runsnap_fallbacks_total", "counter", "Fast paths and protections that operations did without."],
];
const LOCK_POLL: Duration = Duration::from_millis(2);
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LINKS: usize = 40;
const NULL_DEVICE: u64 = nix::sys::stat::makedev(1, 3);

/// What only the operation knows.
#[derive(Default)]
pub struct Notes {
    pause_seconds: Option<f64>,
    fallbacks: Vec<String>,
    /// Though it returns no error.
    pub has_failed: bool,
    pub is_untimed: bool,
}

impl Notes {
    pub fn add_fallbacks(&mut self, fallbacks: &[Fallback]) {
        // A snapshot can bring kinds of its own.
        let is_plain =
            |kind: &&String| kind.len() <= 64 && kind.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        self.fallbacks.extend(fallbacks.iter().map(|fallback| &fallback.kind).filter(is_plain).cloned());
    }

    pub fn add_checkpoint(&mut self, pause_seconds: f64, fallbacks: &[Fallback]) {
        self.pause_seconds = Some(pause_seconds);
        self.add_fallbacks(fallbacks);
    }
}

pub struct Run<'a> {
    pub name: &'static str,
    pub seconds: f64,
    pub phases: &'a [(&'static str, f64)],
    pub failure: Option<&'a anyhow::Error>,
    pub notes: Notes,
}

/// Does nothing without the setting. Its own failure is only logged.
pub fn record(context: &Context, run: Run) {
    if let Some(path) = context.settings().path("metrics_file").filter(|_| OPERATIONS.contains(&run.name))
        && let Err(error) = add_to_file(&path, samples(context, run))
    {
        tracing::warn!("cannot update {}: {error:#}; check the setting metrics_file", path.display());
    }
}

/// Each series, with what is to be added to it.
fn samples(context: &Context, Run { name, seconds, phases, failure, notes }: Run) -> Vec<(String, f64)> {
    let outcome =
        failure.map(ErrorKind::of).or(notes.has_failed.then_some(ErrorKind::Other)).map_or("ok", ErrorKind::name);
    let series =
        |family: &str, label: &str, value: &str| format!("runsnap_{family}{{operation={name:?},{label}={value:?}}}");
    let mut samples = vec![(series("operations_total", "outcome", outcome), 1.0)];
    let is_timed = outcome == "ok" && !notes.is_untimed;
    for (family, seconds) in
        [("operation_seconds", is_timed.then_some(seconds)), ("pause_seconds", notes.pause_seconds)]
    {
        let Some(seconds) = seconds else { continue };
        let bucket = |bound: f64| series(&format!("{family}_bucket"), "le", &bound.to_string().replace("inf", "+Inf"));
        samples.extend(BUCKETS.map(|bound| (bucket(bound), f64::from(u8::from(seconds <= bound)))));
        samples.extend(
            [("sum", seconds), ("count", 1.0)]
                .map(|(part, value)| (format!("runsnap_{family}_{part}{{operation={name:?}}}"), value)),
        );
    }
    samples.extend(
        phases
            .iter()
            .filter(|_| is_timed)
            .map(|(phase, seconds)| (series("phase_seconds_total", "phase", phase), *seconds)),
    );
    let counters = [
        ("scanned", Counter::Scanned),
        ("reused", Counter::Reused),
        ("written", Counter::Written),
        ("loaded", Counter::Loaded),
    ];
    let bytes =
        counters.map(|(kind, counter)| (series("bytes_total", "kind", kind), context.meter().get(counter) as f64));
    samples.extend(bytes.into_iter().filter(|(_, bytes)| *bytes > 0.0));
    samples.extend(notes.fallbacks.iter().map(|kind| (series("fallbacks_total", "kind", kind), 1.0)));
    samples
}

/// Where a path leads, whether or not there is a file yet. A rename would replace a link instead.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let next = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let end = std::iter::successors(Some(std::path::absolute(path)?), next).take(MAX_LINKS).last();
    end.filter(|end| !end.is_symlink()).context("its links lead in a circle")
}

fn is_ours(line: &str) -> bool {
    let rest = ["# HELP ", "# TYPE "].iter().find_map(|start| line.strip_prefix(start)).unwrap_or(line);
    line.is_empty() || FAMILIES.iter().any(|[name, ..]| rest.starts_with(name))
}

/// Under a lock on its directory, and in one step, so that a collector never reads half of it.
fn add_to_file(path: &Path, samples: Vec<(String, f64)>) -> Result<()> {
    if let Ok(found) = path.metadata() {
        if found.file_type().is_char_device() && found.rdev() == NULL_DEVICE {
            return Ok(());
        }
        ensure!(found.is_file(), "it is not a regular file");
    }
    let path = follow_links(path)?;
    let directory = path.parent().context("it is not a file")?;
    let (lock, began) = (fs::create_dir_all(directory).and_then(|()| File::open(directory))?, Instant::now());
    while !locks::try_lock_whole(&lock)? {
        ensure!(began.elapsed() < LOCK_TIMEOUT, "another process keeps its directory locked");
        std::thread::sleep(LOCK_POLL);
    }

    let old = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        old => old.context("it holds something else, or cannot be read")?,
    };
    ensure!(old.lines().all(is_ours), "it holds something else");
    let parse =
        |line: &str| line.rsplit_once(' ').and_then(|(series, value)| Some((series.to_owned(), value.parse().ok()?)));
    // In the order in which they came, since a histogram's lines belong together.
    let (mut numbers, mut totals) = (BTreeMap::new(), Vec::<(String, f64)>::new());
    for (series, value) in old.lines().filter(|line| !line.starts_with('#')).filter_map(parse).chain(samples) {
        let number = *numbers.entry(series.clone()).or_insert(totals.len());
        totals.extend((number == totals.len()).then_some((series, 0.0)));
        totals[number].1 += value;
    }
    let mut text = String::new();
    for [family, kind, help] in FAMILIES {
        text += &format!("# HELP {family} {help}\n# TYPE {family} {kind}\n");
        text.extend(
            totals
                .iter()
                .filter(|(series, _)| series.starts_with(family))
                .map(|(series, value)| format!("{series} {value}\n")),
        );
    }
    let mut draft = tempfile::Builder::new().prefix(".runsnap-").tempfile_in(directory)?;
    draft.write_all(text.as_bytes()).and_then(|()| draft.as_file().set_permissions(Permissions::from_mode(0o644)))?;
    Ok(draft.persist(&path).map(drop)?)
}
