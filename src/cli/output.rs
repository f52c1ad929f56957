//! What the verbs print.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::error::Fallback;
use crate::error::{printable, printable_json};
pub use crate::sys::units::size;

/// Where the JSON goes instead of standard output.
static REPORT_FILE: OnceLock<File> = OnceLock::new();
/// A command prints one object, even if it fails after that.
static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

/// For the verbs that start containers, which may have standard output as their own.
#[derive(clap::Args)]
pub struct ReportFlags {
    #[command(flatten)]
    format: Format,
    /// Write that object to this file instead, such as /dev/fd/3
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl ReportFlags {
    pub fn open(&self) -> Result<Format> {
        if let Some(path) = &self.report {
            let file = File::create(path);
            let file =
                file.with_context(|| format!("cannot write the report {}; choose another file", path.display()))?;
            REPORT_FILE.get_or_init(|| file);
        }
        Ok(Format { json: self.format.json || self.report.is_some() })
    }
}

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
    let line = printable_json(&serde_json::to_string(report)?);
    HAS_REPORTED.store(true, Relaxed);
    let Some(mut file) = REPORT_FILE.get() else { return write_line(&line) };
    writeln!(file, "{line}").context("cannot write the report").map(|()| 0)
}

/// Without the usage that clap adds to its own.
pub fn message_of(error: &anyhow::Error) -> String {
    match error.downcast_ref::<clap::Error>() {
        Some(usage) => usage.to_string().lines().take_while(|line| !line.is_empty()).collect(),
        None => format!("{error:#}"),
    }
}

/// The value of a report's `error`.
pub fn describe(error: &anyhow::Error) -> serde_json::Value {
    let kind = crate::ErrorKind::of(error);
    let name = if error.is::<clap::Error>() { "usage" } else { kind.name() };
    serde_json::json!({"kind": name, "message": message_of(error), "retryable": kind.is_retryable()})
}

/// `has_json_flag` is from the raw words, since those may be what has failed.
pub fn report_failure(error: &anyhow::Error, has_json_flag: bool) {
    if (has_json_flag || REPORT_FILE.get().is_some()) && !HAS_REPORTED.load(Relaxed) {
        let _ = print_json(&serde_json::json!({"error": describe(error)}));
    }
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
