use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;

use crate::operation::restore::{self, Request};
use crate::remote::{self, CacheSettings};
use crate::runsc::Runsc;
use crate::runsc::sandbox_settings::VALIDATION_FLAG;
use crate::runsc::wrapper::Streams;
use crate::sys::threads::block_on;
use crate::{Context, Error, Fallback, RestoreReport};

/// The flags of `runsnap restore --detach`. Each that is `None` comes from the settings.
#[derive(Debug)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// The id for the restored container.
    pub container: String,
    /// A snapshot's directory or URL, or an image that runsc wrote.
    pub snapshot: PathBuf,
    /// The directory with the container's `config.json`.
    pub bundle: PathBuf,
    /// Return only when the GPU is back and the last page is loaded, so that a failure there is this call's.
    /// Otherwise it returns when the container runs, and such a failure goes to `stderr` and the system log.
    pub wait: bool,
    /// Keep what is downloaded here, for the next restore.
    pub cache_directory: Option<PathBuf>,
    /// That cache's limit.
    pub cache_bytes: Option<u64>,
    /// The container's standard input, or else `/dev/null`.
    pub stdin: Option<File>,
    /// The same for its standard output.
    pub stdout: Option<File>,
    /// The same for its standard error.
    pub stderr: Option<File>,
    /// More flags for `runsc restore`, such as `--background=false`.
    pub runsc_flags: Vec<OsString>,
    /// For the command, which gives runsc its own streams, signals and flags, and passes its exit status on.
    /// This is called with each fallback as soon as that is known.
    pub(crate) as_command: Option<fn(&Fallback)>,
}

impl RestoreOptions {
    /// For a restore that waits for its last page.
    pub fn new(container: impl Into<String>, snapshot: impl Into<PathBuf>, bundle: impl Into<PathBuf>) -> Self {
        Self {
            container: container.into(),
            snapshot: snapshot.into(),
            bundle: bundle.into(),
            wait: true,
            cache_directory: None,
            cache_bytes: None,
            stdin: None,
            stdout: None,
            stderr: None,
            runsc_flags: Vec::new(),
            as_command: None,
        }
    }

    fn into_request(self, context: &Context) -> Result<Request> {
        let flags = super::parse_flags(&self.runsc_flags)?;
        let (flags, streams) = match self.as_command {
            Some(_) => (flags, Streams::Ours),
            None => (
                flags.with("bundle", self.bundle).with("detach", "true"),
                Streams::given([self.stdin, self.stdout, self.stderr]),
            ),
        };
        let cache = CacheSettings::choose(context, self.cache_directory, self.cache_bytes)?;
        Ok(Request { id: self.container, directory: self.snapshot, cache, wait: self.wait, flags, streams })
    }
}

/// Starts a container from a snapshot. The container outlives the call and this process.
///
/// A cancelled restore deletes its container. One into a container that `create` has made cannot be cancelled
/// once runsc has begun on it.
pub fn restore(context: &Context, options: RestoreOptions) -> Result<RestoreReport, Error> {
    Ok(context.run("restore", options.container.clone(), move |context| {
        super::sweep(context);
        let (mut runsc, as_command) = (Runsc::find(context)?, options.as_command);
        let mut request = options.into_request(context)?;
        // runsc takes it only before the verb.
        if let Some(mode) = request.flags.value(VALIDATION_FLAG) {
            runsc = runsc.with_global(VALIDATION_FLAG, mode);
            request.flags = request.flags.without(&[VALIDATION_FLAG]);
        }
        tracing::info!("from {}", remote::describe(&request.directory));
        let is_detached = request.flags.is_set("detach");
        let tell = |fallback: &Fallback| {
            fallback.log();
            as_command.inspect(|on_fallback| on_fallback(fallback));
        };
        block_on(crate::operation::recovery::await_rollback(&runsc, &request.id))?;
        let report = match as_command {
            None => block_on(restore::run_or_explain(&runsc, &request)),
            Some(_) if is_detached && request.wait => block_on(restore::run_with_complaint(&runsc, &request, &tell)),
            Some(_) => block_on(restore::run(&runsc, &request, &tell)),
        }?;
        if !report.status.success() {
            tracing::warn!("runsc restore has ended with {}", report.status);
        }
        context.note_for_metrics(|notes| {
            // An attached restore lasts as long as its container, and has that one's exit status.
            (notes.is_untimed, notes.has_failed) = (!is_detached, is_detached && !report.status.success());
            notes.add_fallbacks(&report.fallbacks);
        });
        Ok(report)
    })?)
}
