//! What the verbs print.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::error::Fallback;
use crate::error::{printable, printable_json};
pub use crate::sys::units::size;

#[derive(clap::Args)]
pub struct Format {
    /// Print one JSON object on standard output
    #[arg(long = "json")]
    pub json: bool,
}

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct SnapshotArguments {
    /// The snapshot's directory or URL
    pub directory: PathBuf,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct TimelineFlag {
    /// Write a trace of the run, which opens in Perfetto
    #[arg(long = "timeline", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

/// As a runtime, or on a pipe, we print no more than runsc would.
pub fn is_watched() -> bool {
    std::io::stderr().is_terminal()
}

impl Format {
    pub fn print(&self, report: &impl Serialize, text: &str) -> Result<u8> {
        if self.json { print_json(report) } else { print(text) }
    }
}

fn write_line(line: &str) -> Result<u8> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to standard output"),
        _ => Ok(0),
    }
}

pub fn print(text: &str) -> Result<u8> {
    write_line(&printable(text.trim_end()))
}

pub fn print_json(report: &impl Serialize) -> Result<u8> {
    write_line(&printable_json(&serde_json::to_string(report)?))
}

/// The report of what has been done. An error would say that it has not.
pub fn print_outcome(report: &impl Serialize) {
    if let Err(error) = print_json(report) {
        print_error(&format!("runsnap: warning: the command has succeeded, but its report is lost: {error:#}"));
    }
}

pub fn print_error(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

pub fn warn_of(fallback: &Fallback) {
    if fallback.warning {
        print_error(&format!("runsnap: warning: {fallback}"));
    }
}

pub fn speed(bytes: u64, seconds: f64) -> String {
    format!("{} in {seconds:.2} s ({:.2} GB/s)", size(bytes), bytes as f64 / 1e9 / seconds)
}
