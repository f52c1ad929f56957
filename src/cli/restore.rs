use std::path::PathBuf;

use anyhow::Result;

use super::output::{self, Format};
use super::{Invocation, block_on, boolean};
use crate::restore::{self, Request};
use crate::runsc::flags::Flags;
use crate::runsc::wrapper;

const RUNSC_FLAGS: &str = "\
Every flag of `runsc restore` is accepted too, and keeps its meaning. Among them:
      --bundle <DIR>      The container's bundle; the current directory by default
      --detach            Return once the container runs, instead of when it exits
      --background=false  Load and verify every page before the container runs";

#[derive(clap::Args)]
#[command(mut_args(boolean), after_help = RUNSC_FLAGS)]
pub struct Arguments {
    /// The id for the restored container
    id: String,
    /// A snapshot, or an image that runsc wrote
    #[arg(long, value_name = "DIR")]
    image_path: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(
    invocation: &Invocation,
    Arguments { id, image_path: directory, format }: Arguments,
    flags: Flags,
) -> Result<u8> {
    let attached = !flags.is_set("detach");
    let (status, report) =
        block_on(restore::run(&invocation.runsc()?, &Request { id, directory, wait: format.json, flags }))?;
    if format.json && (attached || status.success()) {
        output::print_json(&report)?;
    }
    Ok(wrapper::mirror(status))
}
