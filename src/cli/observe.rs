//! The progress line on a terminal, and `--timeline`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::sync::CancellationToken;

use super::output::print_error;
use crate::context::meter::{self, timeline::Recording};
use crate::sys::threads::{self, Background};

const REFRESH: Duration = Duration::from_millis(100);
const WITH_BYTES: &str =
    "{msg:<18} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const WITHOUT_BYTES: &str = "{msg:<18} {elapsed}";

#[derive(clap::Args)]
pub struct Timeline {
    /// Write a trace of the run, which opens in Perfetto
    #[arg(long = "timeline", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

impl Timeline {
    /// The trace is written after a failure too, and its own failure does not undo the work.
    pub fn record<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(path) = &self.path else { return work() };
        let hint = || format!("cannot write the timeline {}; choose another file", path.display());
        let (mut file, recording) = (std::fs::File::create(path).with_context(hint)?, Recording::start()?);
        let outcome = work();
        let write = || anyhow::Ok(std::io::Write::write_all(&mut file, recording.finish()?.to_string().as_bytes())?);
        if let Err(error) = { write }().with_context(hint) {
            print_error(&format!("runsnap: warning: {error:#}"));
        }
        outcome
    }
}

/// As a runtime, or on a pipe, we print no more than runsc would.
pub fn is_watched() -> bool {
    std::io::stderr().is_terminal()
}

pub fn with_progress<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _painter = is_watched().then(|| Background::spawn("progress", paint)).transpose()?;
    work()
}

fn paint(stop: &CancellationToken) {
    let mut shown: Option<(&str, ProgressBar)> = None;
    while !threads::sleep(stop, REFRESH) {
        let Some((name, done, expected)) = meter::phase() else { continue };
        // A bar for each phase, so that its speed is its own. Dropping one clears it.
        let current = shown.take().filter(|(shown, bar)| *shown == name && (bar.length() > Some(0)) == (expected > 0));
        let (_, bar) = shown.insert(current.unwrap_or_else(|| (name, new_bar(name, done, expected))));
        bar.update(|state| {
            state.set_len(if expected > 0 { expected.max(done) } else { 0 });
            state.set_pos(done);
        });
    }
}

fn new_bar(name: &'static str, done: u64, expected: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(if expected > 0 { WITH_BYTES } else { WITHOUT_BYTES });
    let bar = ProgressBar::new(expected).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(name).with_position(done).with_finish(ProgressFinish::AndClear)
}
