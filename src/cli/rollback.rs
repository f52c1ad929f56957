use std::path::PathBuf;

use anyhow::Result;

use super::fork::StreamsFlag;
use super::output::{self, ReportFlags, TimelineFlag, is_watched};
use super::{Invocation, boolean};
use crate::RollbackOptions;

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The container, whose present state is lost
    id: String,
    /// The snapshot to go back to
    #[arg(long, value_name = "DIR")]
    image_path: PathBuf,
    /// The container's bundle; by default the one that it has
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    streams: StreamsFlag,
    #[command(flatten)]
    timeline: TimelineFlag,
    #[command(flatten)]
    report: ReportFlags,
}

pub fn run(
    invocation: &Invocation,
    Arguments { id, image_path, bundle, streams, timeline, report }: Arguments,
) -> Result<u8> {
    let (format, [stdin, stdout, stderr]) = (report.open()?, streams.files());
    let options = RollbackOptions { container: id.clone(), snapshot: image_path, bundle, stdin, stdout, stderr };
    let report = invocation.observe_cancellable(&id, &timeline, |context| crate::rollback(context, options))?;
    report.fallbacks.iter().for_each(output::warn_of);
    if format.json {
        output::print_outcome(&report);
    } else if is_watched() {
        output::print_error(&format!("Rolled {id} back to {} in {:.2} s.", report.snapshot.display(), report.seconds));
    }
    Ok(0)
}
