use std::path::PathBuf;

use anyhow::Result;

use super::output::{self, ReportFlags, TimelineFlag, is_watched, size};
use super::{Invocation, Show, boolean};
use crate::RestoreOptions;
use crate::operation::restore::loads_first;
use crate::remote::parse_size;
use crate::runsc::flags::Flags;
use crate::runsc::wrapper;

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
    timeline: TimelineFlag,
    #[command(flatten)]
    report: ReportFlags,
}

pub fn run(
    invocation: &Invocation,
    Arguments { id, image_path: directory, cache_dir, cache_size, timeline, report }: Arguments,
    flags: Flags,
) -> Result<u8> {
    let format = report.open()?;
    let (attached, wait) = (!flags.is_set("detach"), format.json || timeline.path.is_some());
    let options = RestoreOptions {
        wait,
        cache_directory: cache_dir,
        cache_bytes: cache_size,
        runsc_flags: flags.words().collect(),
        as_command: Some(output::warn_of),
        ..RestoreOptions::new(&id, directory, "")
    };
    // The terminal of an attached restore is the container's.
    let show = Show { container: &id, progress_bar: !attached, timeline: Some(&timeline) };
    let report = invocation.observe(show, |context| Ok(crate::restore(context, options)?))?;
    let status = report.status;
    if let Some(error) = report.failure().filter(|_| !attached) {
        output::report_failure(&error, format.json);
    } else if format.json {
        output::print_outcome(&report);
    } else if is_watched() && !attached {
        let rest = match report.loaded_bytes {
            0 => String::new(),
            bytes if wait || loads_first(&flags) => format!("; loaded and verified {}", size(bytes)),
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
