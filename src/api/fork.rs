use std::fs::File;
use std::path::PathBuf;

use crate::operation::fork::{self, NewCopy, Request};
use crate::runsc::Runsc;
use crate::runsc::wrapper::Streams;
use crate::sys::threads::block_on;
use crate::{Context, Error, ForkReport};

/// The flags of `runsnap fork`.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForkOptions {
    /// The original's id.
    pub container: String,
    /// The containers to make.
    pub copies: Vec<ForkCopy>,
    /// A recent snapshot of the original, whose data is linked instead of written again.
    pub parent: Option<PathBuf>,
}

/// One container that a fork makes.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForkCopy {
    /// Its id.
    pub container: String,
    /// Its bundle, or else the original's.
    pub bundle: Option<PathBuf>,
    /// Its standard input, or else `/dev/null`.
    pub stdin: Option<File>,
    /// The same for its standard output.
    pub stdout: Option<File>,
    /// The same for its standard error.
    pub stderr: Option<File>,
}

impl ForkOptions {
    /// For copies with these ids and the original's bundle.
    pub fn new(container: impl Into<String>, copies: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { container: container.into(), copies: copies.into_iter().map(ForkCopy::new).collect(), parent: None }
    }
}

impl ForkCopy {
    /// With the original's bundle, and no streams.
    pub fn new(container: impl Into<String>) -> Self {
        Self { container: container.into(), bundle: None, stdin: None, stdout: None, stderr: None }
    }
}

/// Starts copies of a running or paused container, and returns when all of them run with all their memory.
///
/// If it fails or is cancelled, no copy is left, and the original is as after a [`checkpoint`](crate::checkpoint).
pub fn fork(context: &Context, options: ForkOptions) -> Result<ForkReport, Error> {
    Ok(context.run("fork", options.container.clone(), move |context| {
        super::sweep(context);
        let convert = |ForkCopy { container, bundle, stdin, stdout, stderr }| NewCopy {
            id: container,
            bundle,
            streams: Streams::given([stdin, stdout, stderr]),
        };
        let copies = options.copies.into_iter().map(convert).collect();
        let request = Request { id: options.container, copies, parent: options.parent };
        let report = block_on(fork::run(&Runsc::find(context)?, &request))?;
        tracing::info!("forked into {}", report.copies.join(", "));
        context.note_for_metrics(|notes| notes.add_checkpoint(report.pause_seconds, &report.fallbacks));
        Ok(report)
    })?)
}
