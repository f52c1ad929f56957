use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::Result;

use super::output::{self, ReportFlags, TimelineFlag, is_watched};
use super::{Invocation, boolean};
use crate::{ForkCopy, ForkOptions};

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The container to copy, which goes on
    id: String,
    /// The id of each copy, or ID=BUNDLE for one with a bundle of its own
    #[arg(required = true, value_name = "NEW")]
    copies: Vec<String>,
    /// A recent snapshot of the container, whose data is linked instead of written again
    #[arg(long, value_name = "DIR")]
    parent: Option<PathBuf>,
    #[command(flatten)]
    streams: StreamsFlag,
    #[command(flatten)]
    timeline: TimelineFlag,
    #[command(flatten)]
    report: ReportFlags,
}

#[derive(clap::Args)]
pub struct StreamsFlag {
    /// Pass this command's standard streams on, instead of /dev/null
    #[arg(long)]
    pass_streams: bool,
}

impl StreamsFlag {
    pub fn files(&self) -> [Option<File>; 3] {
        let copy =
            |stream: &dyn AsFd| self.pass_streams.then(|| stream.as_fd().try_clone_to_owned().ok())?.map(File::from);
        [copy(&std::io::stdin()), copy(&std::io::stdout()), copy(&std::io::stderr())]
    }
}

pub fn run(
    invocation: &Invocation,
    Arguments { id, copies, parent, streams, timeline, report }: Arguments,
) -> Result<u8> {
    let format = report.open()?;
    let parse = |text: &String| {
        let (id, bundle) = text.split_once('=').map_or((&**text, None), |(id, bundle)| (id, Some(bundle.into())));
        let [stdin, stdout, stderr] = streams.files();
        ForkCopy { container: id.into(), bundle, stdin, stdout, stderr }
    };
    let options = ForkOptions { container: id.clone(), copies: copies.iter().map(parse).collect(), parent };
    let report = invocation.observe_cancellable(&id, &timeline, |context| crate::fork(context, options))?;
    report.fallbacks.iter().for_each(output::warn_of);
    if format.json {
        output::print_outcome(&report);
    } else if is_watched() {
        let (copies, seconds, pause) = (report.copies.join(", "), report.seconds, report.pause_seconds);
        output::print_error(&format!("Forked {id} into {copies} in {seconds:.2} s, with a pause of {pause:.2} s."));
    }
    Ok(0)
}
