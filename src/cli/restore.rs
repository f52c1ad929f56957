use std::path::PathBuf;

use anyhow::Result;

use super::observe::{Timeline, is_watched, with_progress};
use super::output::{self, Format, size};
use super::{Invocation, boolean};
use crate::context::meter::Counter;
use crate::operation::restore::{self, Request, VALIDATION_FLAG};
use crate::remote::{CacheSettings, parse_size};
use crate::runsc::flags::Flags;
use crate::runsc::wrapper;
use crate::sys::threads::block_on;

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The id for the restored container
    id: String,
    /// A snapshot's directory or URL, or an image that runsc wrote
    #[arg(long, value_name = "DIR")]
    image_path: PathBuf,
    /// Keep what is downloaded here, for the next restore
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// That cache's limit [default: 50GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    #[command(flatten)]
    timeline: Timeline,
    #[command(flatten)]
    format: Format,
}

pub fn run(
    invocation: &Invocation,
    Arguments { id, image_path: directory, cache_dir, cache_size, timeline, format }: Arguments,
    flags: Flags,
) -> Result<u8> {
    let (runsc, attached, _watchdog) = (invocation.runsc()?, !flags.is_set("detach"), invocation.watch()?);
    // runsc takes it only before the verb.
    let runsc =
        flags.value(VALIDATION_FLAG).into_iter().fold(runsc, |runsc, mode| runsc.with_global(VALIDATION_FLAG, mode));
    let flags = flags.without(&[VALIDATION_FLAG]);
    let request = Request {
        id,
        directory,
        cache: CacheSettings::choose(cache_dir, cache_size)?,
        wait: format.json || timeline.path.is_some(),
        flags,
    };
    let restore = || block_on(restore::run(&runsc, &request, &output::warn_of));
    // The terminal of an attached restore is the container's.
    let (status, report) = timeline.record(|| if attached { restore() } else { with_progress(restore) })?;
    if format.json && (attached || status.success()) {
        output::print_outcome(&report);
    } else if is_watched() && !attached && status.success() {
        let rest = match Counter::Loaded.get() {
            0 => String::new(),
            bytes if request.wait || request.loads_first() => format!("; loaded and verified {}", size(bytes)),
            _ => "; its pages load in the background".into(),
        };
        output::print_error(&format!(
            "Restored {} from {} in {:.2} s{rest}.",
            report.container,
            report.snapshot.display(),
            report.seconds
        ));
    }
    Ok(wrapper::mirror(status))
}
