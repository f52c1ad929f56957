//! The `runsnap` program's subscribers to `tracing`: the log, the progress bar and the timeline.
//! A program that embeds the library installs its own.

pub mod alarm;
mod debug_log;
mod destination;
mod fields;
mod progress_bar;
mod timeline;

use std::fs::File;

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

use crate::context::events::{PROGRESS, TIMELINE};
use crate::context::settings::Settings;
use crate::runsc::flags::Flags;
pub use debug_log::open as open_debug_log;
use destination::Destination;
use progress_bar::ProgressBars;
pub use timeline::Timeline;

const SYSTEM_SOCKET: &str = "/dev/log";

/// What this process has besides the system log.
#[derive(Default)]
pub struct Outputs {
    pub stderr: Option<File>,
    /// runsc's `--debug-log`.
    pub debug_log: Option<File>,
    pub has_progress_bar: bool,
    pub timeline: Option<Timeline>,
}

/// The first call of a process counts. `globals` are runsc's flags.
pub fn install(settings: &Settings, globals: &Flags, outputs: Outputs) -> Result<()> {
    let Outputs { stderr, debug_log, has_progress_bar, timeline } = outputs;
    let parse = |text: &str| text.parse::<LevelFilter>().map_err(|_| "use off, error, warn, info, debug or trace");
    let of_flags = if globals.is_set("debug") { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let on_stderr = if globals.is_set("alsologtostderr") { of_flags } else { LevelFilter::OFF };
    let (on_stderr, in_system) =
        (settings.value("log", parse)?.unwrap_or(on_stderr), settings.value("system_log", parse)?);
    let logs = [
        (Destination::system(SYSTEM_SOCKET).ok(), in_system.unwrap_or(of_flags)),
        (stderr.map(Destination::Text), on_stderr),
        (debug_log.map(|file| debug_log::destination(file, globals)), of_flags),
    ];
    let mut layers: Vec<Box<dyn Layer<Registry> + Send + Sync>> = Vec::new();
    for (destination, level) in logs {
        let Some(destination) = destination.filter(|_| level != LevelFilter::OFF) else { continue };
        let layer = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false);
        // Ours alone, since the HTTP libraries may log credentials. A sandbox decides how many spans a timeline has.
        let filter = Targets::new().with_target("runsnap", level).with_target(TIMELINE, LevelFilter::OFF);
        layers.push(layer.with_writer(destination).with_filter(filter).boxed());
    }
    let only = |targets: &[&str]| Targets::from_iter(targets.iter().map(|target| (*target, LevelFilter::TRACE)));
    layers.extend(has_progress_bar.then(|| ProgressBars::default().with_filter(only(&[PROGRESS])).boxed()));
    layers.extend(timeline.map(|timeline| timeline.with_filter(only(&[TIMELINE, PROGRESS])).boxed()));
    if !layers.is_empty() && !tracing::dispatcher::has_been_set() {
        tracing::subscriber::set_global_default(Registry::default().with(layers))?;
    }
    Ok(())
}
