use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::output::{Format, size};
use super::{Invocation, Show, boolean};
use crate::PruneOptions;
use crate::context::settings::parse_boolean;
use crate::remote::parse_size;

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The directory or URL that they are under, at any depth
    directory: PathBuf,
    /// Remove all but the newest N of each container; no other rule removes those
    #[arg(long, value_name = "N", required_unless_present_any = ["older_than", "max_size", "label"])]
    keep_last: Option<usize>,
    /// Count for each container, which is the default; with =false, count across them
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = parse_boolean)]
    per_container: Option<bool>,
    /// Remove only those that are older, such as 90m or 7d
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Also remove the oldest until all take no more than this; each container's newest stays
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Consider only those with this label; with no other rule, remove them all
    #[arg(long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Never remove those with this label
    #[arg(long, value_name = "KEY[=VALUE]")]
    keep_label: Vec<String>,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, arguments: Arguments) -> Result<u8> {
    let Arguments { directory, keep_last, per_container, older_than, max_size, label, keep_label, dry_run, format } =
        arguments;
    let options = PruneOptions {
        directory,
        keep_last,
        per_container: per_container.unwrap_or(true),
        older_than,
        max_bytes: max_size,
        labels: label,
        keep_labels: keep_label,
        dry_run,
    };
    let report = invocation.observe(Show::default(), |context| Ok(crate::prune(context, options)?))?;
    super::snapshots::warn_of(&report.problems);
    let [removed, freed] = if dry_run { ["Would remove", "Would free"] } else { ["Removed", "Freed"] };
    let mut text: String = report.removed.iter().map(|path| format!("{removed} {}\n", path.display())).collect();
    text.extend(report.in_use.iter().map(|path| format!("Left {}, which is in use\n", path.display())));
    if report.pending_bytes > 0 {
        let pending = size(report.pending_bytes);
        text += &format!("{pending} of removed data is for a later prune to free, since restores may be reading it.\n");
    }
    text += &format!(
        "{freed} {}; {} snapshots stay, and take {}.",
        size(report.freed_bytes),
        report.kept,
        size(report.total_bytes)
    );
    format.print(&report, &text)
}
