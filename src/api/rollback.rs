use std::fs::File;
use std::path::PathBuf;

use crate::operation::rollback::{self, Request};
use crate::runsc::Runsc;
use crate::runsc::wrapper::Streams;
use crate::sys::threads::block_on;
use crate::{Context, Error, RollbackReport};

/// The flags of `runsnap rollback`.
#[derive(Debug)]
#[non_exhaustive]
pub struct RollbackOptions {
    /// The container's whole id.
    pub container: String,
    /// The directory of the snapshot to go back to.
    pub snapshot: PathBuf,
    /// Its bundle from now on, or else the one that it has. With this, the container need not exist.
    pub bundle: Option<PathBuf>,
    /// Its standard input, or else `/dev/null`.
    pub stdin: Option<File>,
    /// The same for its standard output.
    pub stdout: Option<File>,
    /// The same for its standard error.
    pub stderr: Option<File>,
}

impl RollbackOptions {
    /// With the container's own bundle, and no streams.
    pub fn new(container: impl Into<String>, snapshot: impl Into<PathBuf>) -> Self {
        Self {
            container: container.into(),
            snapshot: snapshot.into(),
            bundle: None,
            stdin: None,
            stdout: None,
            stderr: None,
        }
    }
}

/// Replaces a container by one with the same id that is restored from a snapshot.
///
/// It returns when the new container runs with all its memory. If it fails or is cancelled, the container is as it was,
/// unless the error's kind is [`WorkloadStuck`](crate::ErrorKind::WorkloadStuck). It cannot be cancelled once it has begun
/// to end the old container.
pub fn rollback(context: &Context, options: RollbackOptions) -> Result<RollbackReport, Error> {
    Ok(context.run("rollback", options.container.clone(), move |context| {
        super::sweep(context);
        let RollbackOptions { container, snapshot, bundle, stdin, stdout, stderr } = options;
        let request =
            Request { id: container, directory: snapshot, bundle, streams: Streams::given([stdin, stdout, stderr]) };
        let report = block_on(rollback::run(&Runsc::find(context)?, request))?;
        tracing::info!("rolled back to {}", report.snapshot.display());
        context.note_for_metrics(|notes| notes.add_fallbacks(&report.fallbacks));
        Ok(report)
    })?)
}
