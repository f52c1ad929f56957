//! `suspend` and `suspended`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::{self, Format, TimelineFlag, is_watched, size};
use super::{Invocation, Show, boolean};
use crate::operation::suspend::{self, Report, Request};

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The container
    id: String,
    /// Keep the GPU's state under this directory, instead of in host memory
    #[arg(long, value_name = "DIR")]
    image_path: Option<PathBuf>,
    /// Keep the state in host memory after the resume too, so that the next suspend moves only what has changed
    #[arg(long)]
    keep_gpu_buffer: bool,
    #[command(flatten)]
    timeline: TimelineFlag,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Listing {
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, arguments: Arguments) -> Result<u8> {
    let (runsc, Arguments { id, image_path, keep_gpu_buffer, timeline, format }) = (invocation.runsc()?, arguments);
    anyhow::ensure!(
        !image_path.as_deref().is_some_and(crate::sys::paths::is_url),
        "--image-path is a URL; name a directory"
    );
    let request = Request { id: id.clone(), storage: image_path, keeps_copy: keep_gpu_buffer };
    let report =
        invocation.observe(Show { container: &id, progress_bar: true, timeline: Some(&timeline) }, |context| {
            super::invocation::cancel_on_signals(context)?;
            context.run("suspend", &id, move |_| crate::sys::threads::block_on(suspend::suspend(&runsc, &request)))
        })?;
    tell("Suspended", &report);
    if format.json {
        output::print_outcome(&report);
    }
    Ok(0)
}

pub fn tell(done: &str, Report { container, seconds, holdings, fallbacks, .. }: &Report) {
    fallbacks.iter().for_each(output::warn_of);
    if is_watched() {
        output::print_error(&format!(
            "{done} {container}: {} of GPU memory in {seconds:.2} s",
            size(holdings.gpu_bytes)
        ));
    }
}

pub fn list(invocation: &Invocation, arguments: &Listing) -> Result<u8> {
    let entries = suspend::list(&invocation.context);
    let width = entries.iter().map(|entry| entry.container.len()).fold("ID".len(), usize::max);
    let line = |[id, status, since, gpu, memory, storage]: [&str; 6]| {
        format!("{id:<width$}  {status:<10}  {since:<20}  {gpu:>10}  {memory:>11}  {storage:>10}\n")
    };
    let mut text = line(["ID", "STATUS", "SINCE", "GPU", "HOST MEMORY", "STORAGE"]);
    for entry in &entries {
        let held = &entry.holdings;
        let [gpu, memory, storage] = [held.gpu_bytes, held.host_memory_bytes, held.storage_bytes].map(size);
        text += &line([&entry.container, entry.status, &entry.since, &gpu, &memory, &storage]);
    }
    arguments.format.print(&serde_json::json!({"suspended": entries}), &text)
}
