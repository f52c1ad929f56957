//! One command line, with the context that it runs under.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;

use anyhow::{Context as _, Result};
use nix::sys::signal::Signal;

use super::output::{TimelineFlag, is_watched, print_error};
use crate::context::Context;
use crate::log::{self, Outputs, Timeline};
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::wrapper::{self, Streams};

pub struct Invocation<'a> {
    pub context: Context,
    pub words: &'a [OsString],
    pub globals: &'a Flags,
    pub verb: &'a str,
}

/// What a verb shows of its work, besides the log.
#[derive(Default)]
pub struct Show<'a> {
    /// For the name of a debug log.
    pub container: &'a str,
    /// On a terminal.
    pub progress_bar: bool,
    pub timeline: Option<&'a TimelineFlag>,
}

impl Show<'_> {
    pub fn progress_bar() -> Self {
        Self { progress_bar: true, ..Self::default() }
    }
}

impl Invocation<'_> {
    pub fn runsc(&self) -> Result<Runsc> {
        Runsc::find(&self.context)
    }

    pub fn pass_on(&self) -> Result<u8> {
        self.pass_on_with(&Flags::default())
    }

    /// With more global flags.
    pub fn pass_on_with(&self, globals: &Flags) -> Result<u8> {
        Err(wrapper::hand_over(&self.runsc()?, &Vec::from_iter(globals.words().chain(self.words.to_vec()))))
    }

    /// Subscribes to what `work` tells. It is called once, before the first thread is started.
    /// A timeline is written after a failure too, and its own failure does not undo the work.
    pub fn observe<T>(&self, show: Show, work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        crate::sys::files::grow_descriptor_table();
        crate::sys::bus_errors::install();
        let path = show.timeline.and_then(|flag| flag.path.as_ref());
        let hint = || {
            format!("cannot write the timeline {}; choose another file", path.cloned().unwrap_or_default().display())
        };
        let (file, timeline) =
            (path.map(File::create).transpose().with_context(hint)?, path.map(|_| Timeline::start()));
        let outputs = Outputs {
            stderr: Streams::Ours.stderr(),
            debug_log: log::open_debug_log(self.globals, self.verb, show.container)?,
            has_progress_bar: show.progress_bar && is_watched(),
            timeline: timeline.clone(),
        };
        log::install(self.context.settings(), self.globals, outputs)?;
        let outcome = work(&self.context);
        let write = |(mut file, timeline): (File, Timeline)| file.write_all(timeline.finish().to_string().as_bytes());
        if let Err(error) = file.zip(timeline).map(write).transpose().with_context(hint) {
            print_error(&format!("runsnap: warning: {error:#}"));
        }
        outcome
    }

    /// The same for work that pauses or replaces a container, and that a signal therefore cancels.
    pub fn observe_cancellable<T>(
        &self,
        container: &str,
        timeline: &TimelineFlag,
        work: impl FnOnce(&Context) -> Result<T, crate::Error>,
    ) -> Result<T> {
        self.observe(Show { container, progress_bar: true, timeline: Some(timeline) }, |context| {
            cancel_on_signals(context)?;
            Ok(work(context)?)
        })
    }

    /// For work on a container that the library has no call for.
    pub fn run_on_container<T: Send + 'static>(
        &self,
        name: &'static str,
        container: &str,
        work: impl AsyncFnOnce(&str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_on_container_with(name, container, None, work)
    }

    pub fn run_on_container_with<T: Send + 'static>(
        &self,
        name: &'static str,
        container: &str,
        timeline: Option<&TimelineFlag>,
        work: impl AsyncFnOnce(&str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let id = container.to_owned();
        self.observe(Show { container, timeline, ..Show::default() }, |context| {
            context.run(name, container, move |_| crate::sys::threads::block_on(work(&id)))
        })
    }
}

/// Dying of these would leave the container paused or without its GPU, so they cancel the operation instead.
pub fn cancel_on_signals(context: &Context) -> Result<()> {
    const INTERRUPTIONS: [Signal; 5] =
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGXFSZ];
    let context = context.clone();
    Ok(crate::sys::signals::on_first(&INTERRUPTIONS, move || context.cancel())?)
}
