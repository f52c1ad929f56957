use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::output::{self, Format, size};
use super::{Invocation, Show, boolean};
use crate::sys::paths::is_url;
use crate::{ListedSnapshot, Listing};

/// The last moment that has a year of four digits.
const LATEST_MS: u64 = 253_402_300_799_999;

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The directory or URL that they are under, at any depth
    directory: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, Arguments { directory, format }: &Arguments) -> Result<u8> {
    let listing = invocation.observe(Show::default(), |context| Ok(crate::snapshots(context, directory)?))?;
    warn_of(&listing.problems);
    let root = if is_url(directory) { directory.clone() } else { std::path::absolute(directory)? };
    format.print(&listing, &table(&listing, &root))
}

pub fn warn_of(problems: &[String]) {
    problems.iter().for_each(|problem| output::print_error(&format!("runsnap: warning: {problem}")));
}

fn table(Listing { snapshots, total_bytes, .. }: &Listing, root: &Path) -> String {
    let row = |(prefix, ListedSnapshot { snapshot, created_ms, labels, container, frees_bytes, .. }): (
        String,
        &ListedSnapshot,
    )| {
        let name = snapshot.strip_prefix(root).ok().filter(|name| *name != Path::new("")).unwrap_or(snapshot);
        let time = humantime::format_rfc3339_millis(
            SystemTime::UNIX_EPOCH + Duration::from_millis(LATEST_MS.min(*created_ms)),
        );
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        [
            format!("{prefix}{}", name.display()),
            time.to_string(),
            container.clone(),
            size(*frees_bytes),
            labels.join(" "),
        ]
    };
    let head = ["SNAPSHOT", "TAKEN", "CONTAINER", "FREES", "LABELS"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(tree(snapshots).into_iter().map(row)).collect();
    let widths =
        [0, 1, 2, 3, 4].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80));
    let line = |row: &[String; 5]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{:width$}  ", cell.replace('\n', "\\n")))
            .collect::<String>()
    };
    let lines: String = rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect();
    format!("{lines}{} snapshots take {}.", snapshots.len(), size(*total_bytes))
}

/// Each with what is drawn before it. A line of only children stays in its column, and each branch is indented.
fn tree(snapshots: &[ListedSnapshot]) -> Vec<(String, &ListedSnapshot)> {
    // A parent is an earlier one, so that no false id can make a circle.
    let (mut numbers, mut children, mut roots) = (HashMap::new(), vec![Vec::new(); snapshots.len()], Vec::new());
    for (number, snapshot) in snapshots.iter().enumerate() {
        let parent = snapshot.parent_id.as_ref().and_then(|id| numbers.get(id));
        parent.map_or(&mut roots, |parent: &usize| &mut children[*parent]).push(number);
        numbers.insert(&snapshot.id, number);
    }
    let mut stack: Vec<_> = roots.into_iter().rev().map(|root| (root, String::new(), "")).collect();
    let mut rows = Vec::new();
    while let Some((number, indent, twig)) = stack.pop() {
        rows.push((format!("{indent}{twig}"), &snapshots[number]));
        let indent = indent
            + match twig {
                "├ " => "│ ",
                "└ " => "  ",
                _ => "",
            };
        let twig_of = |rank| match (children[number].len(), rank) {
            (1, _) => "· ",
            (_, 0) => "└ ",
            _ => "├ ",
        };
        stack.extend(
            children[number].iter().rev().enumerate().map(|(rank, child)| (*child, indent.clone(), twig_of(rank))),
        );
    }
    rows
}
