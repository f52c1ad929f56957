//! `checkpoint` and `fscheckpoint`.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};

use super::output::{self, Format, TimelineFlag, is_watched};
use super::{Invocation, boolean, summary};
use crate::error::WorkloadStuck;
use crate::gofer::Kind;
use crate::operation::checkpoint::{Request, stock};
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::wrapper::{self, Streams};
use crate::sys::paths::is_url;
use crate::sys::threads::block_on;
use crate::{CheckpointOptions, Compression, Fallback, GpuBuffer};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GpuBufferChoice {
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
pub struct Arguments {
    /// The container, or a kubelet's pod as NAMESPACE/POD
    id: String,
    /// Where to write the snapshot: a directory, which is created if need be, or a URL
    #[arg(long, value_name = "DIR|URL")]
    image_path: PathBuf,
    /// For a URL: keep the data beside it, where snapshots under the same prefix share it
    #[arg(long)]
    shared_packs: bool,
    /// Resume the container afterwards, instead of ending it
    #[arg(long)]
    leave_running: bool,
    /// An earlier snapshot, whose chunks are not written again
    #[arg(long, value_name = "DIR|URL")]
    parent: Option<PathBuf>,
    /// Read the whole parent first with --leave-running too, and write afresh what is damaged
    #[arg(long, requires = "parent")]
    verify_parent: bool,
    /// A label to keep in the snapshot; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// When to compress [default: auto]
    #[arg(long, value_enum, value_name = "WHEN")]
    compression: Option<CompressionChoice>,
    /// Where the driver copies the GPU's state to [default: host]
    #[arg(long, value_enum, value_name = "PLACE")]
    gpu_buffer: Option<GpuBufferChoice>,
    /// Keep that buffer's memory after the GPU is back, for the next checkpoint
    #[arg(long)]
    keep_gpu_buffer: bool,
    #[command(flatten)]
    timeline: TimelineFlag,
    #[command(flatten)]
    format: Format,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into())).ok_or("write it as KEY=VALUE")
}

pub fn run(invocation: &Invocation, kind: Kind, arguments: Arguments, flags: Flags) -> Result<u8> {
    let (runsc, format) = (invocation.runsc()?, &arguments.format);
    // containerd asks for what gVisor always does, with a flag that runsc rejects.
    let flags = flags.without(&["file-locks"]);
    let (compression, flags) = match arguments.compression {
        None => (None, flags),
        Some(CompressionChoice::Auto) => (Some(Compression::Auto), flags),
        Some(CompressionChoice::None) => (Some(Compression::None), flags),
        Some(CompressionChoice::Zstd) => (Some(Compression::Zstd), flags),
        Some(CompressionChoice::FlateBestSpeed) => (None, flags.with("compression", "flate-best-speed")),
    };
    let options = CheckpointOptions {
        kind,
        shared_packs: arguments.shared_packs,
        leave_running: arguments.leave_running,
        parent: arguments.parent,
        verify_parent: arguments.verify_parent,
        labels: arguments.label.into_iter().collect(),
        compression,
        gpu_buffer: arguments.gpu_buffer.map(|choice| match choice {
            GpuBufferChoice::Host => GpuBuffer::Host,
            GpuBufferChoice::Sandbox => GpuBuffer::Sandbox,
        }),
        keep_gpu_buffer: arguments.keep_gpu_buffer,
        runsc_flags: flags.words().collect(),
        ..CheckpointOptions::new(arguments.id, arguments.image_path)
    };
    let request = options.to_request(&invocation.context)?;
    if let Some(reason) = stock::reason(&request) {
        ensure!(
            request.parent.is_none() && request.labels.is_empty() && compression != Some(Compression::Zstd),
            "{reason} gives a stock image, which has no parent, labels or zstd; drop one of the two"
        );
        ensure!(
            !is_url(&request.directory) && !request.shares_packs,
            "{reason} gives a stock image, which cannot go to a URL; drop one of the two"
        );
        return block_on(write_stock_image(&runsc, &request, reason, format));
    }
    let report = invocation
        .observe_cancellable(&request.id, &arguments.timeline, |context| crate::checkpoint(context, options))?;
    mark_for_podman(&request)?;
    report.fallbacks.iter().for_each(output::warn_of);
    if format.json {
        output::print_outcome(&report);
    } else if is_watched() {
        output::print_error(&summary::of(&report));
    }
    Ok(0)
}

/// podman restores only from a directory that has CRIU's `inventory.img`, which it never reads.
fn mark_for_podman(Request { directory, flags, .. }: &Request) -> Result<()> {
    if directory.ends_with("userdata/checkpoint") && flags.value("work-path").is_some() {
        let mark = || {
            std::fs::File::options()
                .append(true)
                .create(true)
                .open(directory.join("inventory.img"))
                .and_then(|_| std::fs::File::open(directory)?.sync_all())
        };
        mark().with_context(|| {
            let shown = directory.display();
            WorkloadStuck(format!("the snapshot is whole, but podman needs an empty inventory.img in {shown}"))
        })?;
    }
    Ok(())
}

async fn write_stock_image(runsc: &Runsc, request: &Request, reason: &str, format: &Format) -> Result<u8> {
    let (container, flags, _journal) = stock::prepare(runsc, request).await?;
    let cause = format!("with {reason}, runsc writes a stock image, which is neither hashed nor synced");
    let fallback = Fallback::new("stock_image", cause, "do without that, if you can").slow();
    output::warn_of(&fallback);
    let status = wrapper::run(runsc.command(request.kind.verb(), &flags, &request.id), &Streams::Ours).await?;
    if format.json && status.success() {
        output::print_outcome(
            &serde_json::json!({"stock_image": std::path::absolute(&request.directory)?.to_string_lossy(), "container": container, "fallbacks": [fallback]}),
        );
    }
    Ok(wrapper::mirror(status))
}
