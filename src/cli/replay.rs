use anyhow::Result;

use super::output::{SnapshotArguments, TimelineFlag, speed};
use super::{Invocation, Show};
use crate::operation::replay::{self, Cache};
use crate::remote;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    snapshot: SnapshotArguments,
    /// How many copies to load at once
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    clones: u16,
    /// The state to start from; by default, whatever it is
    #[arg(long, value_enum, value_name = "STATE")]
    cache: Option<Cache>,
    #[command(flatten)]
    timeline: TimelineFlag,
}

pub fn run(invocation: &Invocation, Arguments { snapshot, clones, cache, timeline }: Arguments) -> Result<u8> {
    let SnapshotArguments { directory, format } = snapshot;
    let report = invocation.observe(Show { timeline: Some(&timeline), ..Show::progress_bar() }, |context| {
        context
            .run("replay", remote::describe(&directory), move |context| replay::run(context, &directory, clones, cache))
    })?;
    format.print(&report, &format!("Loaded and verified {} with {}", speed(report.bytes, report.seconds), report.io))
}
