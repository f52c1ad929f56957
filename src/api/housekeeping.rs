use std::path::Path;

use crate::operation::{listing, prune};
use crate::{Context, Error, Listing, PruneOptions, PruneReport};

/// Lists the snapshots under a directory or a URL, at any depth. It reads none of their data.
pub fn snapshots(context: &Context, directory: impl AsRef<Path>) -> Result<Listing, Error> {
    let directory = directory.as_ref().to_owned();
    Ok(context.run("snapshots", directory.display().to_string(), move |context| listing::list(context, &directory))?)
}

/// Removes snapshots by these rules. It leaves those that are in use, and every file that is not a snapshot's.
pub fn prune(context: &Context, options: PruneOptions) -> Result<PruneReport, Error> {
    Ok(context.run("prune", options.directory.display().to_string(), move |context| {
        let report = prune::run(context, &options)?;
        report.removed.iter().filter(|_| !report.dry_run).for_each(|path| tracing::info!("removed {}", path.display()));
        Ok(report)
    })?)
}
