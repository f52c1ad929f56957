use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::output::{self, Format, size};
use super::{Invocation, block_on, boolean};
use crate::checkpoint::{self, Report, Request};
use crate::runsc::flags::Flags;
use crate::runsc::{Runsc, stock_image, wrapper};
use crate::store::Compression;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GpuBuffer {
    /// A file on the host, which is much faster
    Host,
    /// The sandbox's own memory
    Sandbox,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CompressionChoice {
    /// While the storage is slower than the cores
    Auto,
    None,
    /// Every chunk that shrinks
    Zstd,
    /// runsc's own, which gives a stock image
    FlateBestSpeed,
}

#[derive(clap::Args)]
#[command(mut_args(boolean))]
#[command(after_help = "Every other flag of `runsc checkpoint` is accepted too, and keeps its meaning.")]
pub struct Arguments {
    /// The container
    id: String,
    /// Where to write the snapshot; created if need be
    #[arg(long, value_name = "DIR")]
    image_path: PathBuf,
    /// Resume the container afterwards, instead of ending it
    #[arg(long)]
    leave_running: bool,
    /// An earlier snapshot, whose chunks are linked instead of written again
    #[arg(long, value_name = "DIR")]
    parent: Option<PathBuf>,
    /// Read the parent first, and write afresh what is damaged
    #[arg(long, requires = "parent")]
    verify_parent: bool,
    /// When to compress
    #[arg(long, value_enum, default_value = "auto", value_name = "WHEN")]
    compression: CompressionChoice,
    /// Where the driver copies the GPU's state to
    #[arg(long, value_enum, default_value = "host", value_name = "PLACE")]
    gpu_buffer: GpuBuffer,
    /// Keep that buffer's memory after the GPU is back, for the next checkpoint
    #[arg(long)]
    keep_gpu_buffer: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, arguments: Arguments, flags: Flags) -> Result<u8> {
    let runsc = invocation.runsc()?;
    let Arguments { id, image_path: directory, leave_running, parent, verify_parent, keep_gpu_buffer, format, .. } =
        arguments;
    let (compression, flags) = match arguments.compression {
        CompressionChoice::Auto => (Compression::Auto, flags),
        CompressionChoice::None => (Compression::None, flags),
        CompressionChoice::Zstd => (Compression::Zstd, flags),
        CompressionChoice::FlateBestSpeed => (Compression::None, flags.with("compression", "flate-best-speed")),
    };
    let gpu_buffer_on_host = arguments.gpu_buffer == GpuBuffer::Host;
    let request = Request {
        id,
        directory,
        leave_running,
        parent,
        verify_parent,
        compression,
        gpu_buffer_on_host,
        keep_gpu_buffer,
        flags,
    };
    if let Some(reason) = reason_for_stock_image(&request) {
        return block_on(write_stock_image(&runsc, &request, reason, &format));
    }
    let report = block_on(checkpoint::run(&runsc, &request))?;
    if format.json {
        return output::print_json(&report);
    }
    // As a runtime, or on a pipe, print no more than runsc would.
    if std::io::stderr().is_terminal() {
        output::complain(&summary(&report));
    }
    Ok(0)
}

fn reason_for_stock_image(Request { flags, directory, .. }: &Request) -> Option<&'static str> {
    if flags.value("compression").is_some_and(|level| level == "flate-best-speed") {
        Some("--compression=flate-best-speed")
    } else if flags.value("fs-checkpoint-paths").is_some_and(|paths| !paths.is_empty()) {
        Some("--fs-checkpoint-paths")
    } else {
        stock_image::is_remote(directory).then_some("gcs_opts.json in the image directory")
    }
}

async fn write_stock_image(runsc: &Runsc, request: &Request, reason: &str, format: &Format) -> Result<u8> {
    let is_taken =
        request.directory.join(crate::store::MANIFEST_FILE).exists() || stock_image::exists(&request.directory);
    ensure!(
        !is_taken,
        "{} already holds a snapshot; choose another directory or remove it",
        request.directory.display()
    );
    let asks_for_ours = request.parent.is_some() || request.compression == Compression::Zstd;
    ensure!(!asks_for_ours, "{reason} gives a stock image, which has neither a parent nor zstd; drop one of the two");
    let state = runsc.state(&request.id).await?;
    let flags = checkpoint::cuda_flags(runsc, &state, &request.flags)?;
    let flags = flags.with("image-path", &request.directory).with("leave-running", request.leave_running.to_string());
    output::complain(&format!(
        "runsnap: warning: with {reason}, runsc writes a stock image, which is neither hashed nor synced"
    ));
    let status = wrapper::run(runsc.command("checkpoint", &flags, &request.id)).await?;
    if format.json && status.success() {
        output::print_json(
            &serde_json::json!({"stock_image": std::path::absolute(&request.directory)?.to_string_lossy(), "container": state.id}),
        )?;
    }
    Ok(wrapper::mirror(status))
}

fn summary(report: &Report) -> String {
    let Report { container, snapshot, seconds, status, sizes, precopied_bytes, io, gpu, .. } = report;
    let mut text = format!("Saved {container} to {} in {seconds:.2} s; it is {status}.\n", snapshot.display());
    text += &format!(
        "Image {}, stored {} ({} before the pause; {io}).",
        size(sizes.image_bytes),
        size(sizes.stored_bytes),
        size(*precopied_bytes)
    );
    if sizes.lineage.shared_bytes > 0 {
        let (new, unread) = (size(sizes.new_bytes), size(sizes.lineage.unread_bytes));
        text += &format!("\nNew {new}; the rest is shared with the parent, {unread} of it unread.");
    }
    for process in gpu {
        text += &match process.buffer {
            "driver" => format!(
                "\nCUDA process {}: took the slow path, as the preload library is not active in it.",
                process.pid
            ),
            place => format!(
                "\nCUDA process {}: {} through a buffer in the {place}'s memory.",
                process.pid,
                size(process.buffer_bytes)
            ),
        };
    }
    text
}
