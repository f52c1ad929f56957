use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::gofer::Kind;
use crate::operation::checkpoint::{self, Request, stock};
use crate::runsc::Runsc;
use crate::sys::threads::block_on;
use crate::{CheckpointReport, Compression, Context, Error, Fallback};

/// Where the NVIDIA driver copies the GPU's state to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuBuffer {
    /// A file on the host, which is much faster.
    Host,
    /// The sandbox's own memory.
    Sandbox,
}

/// The flags of `runsnap checkpoint`. Each that is `None` comes from the settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointOptions {
    /// The container's id, or a kubelet's pod as `NAMESPACE/POD`.
    pub container: String,
    /// Where to write the snapshot: a directory, which is created if need be, or a URL.
    pub directory: PathBuf,
    /// For a URL: keep the data beside it, where a child under the same prefix shares it with its parent.
    pub shared_packs: bool,
    /// Resume the container afterwards, instead of ending it.
    pub leave_running: bool,
    /// An earlier snapshot, whose data is not written again. It is a URL if `directory` is.
    pub parent: Option<PathBuf>,
    /// Read the whole parent first, and write afresh what is damaged. Without `leave_running`, that is always done.
    pub verify_parent: bool,
    /// Kept in the snapshot, for [`snapshots`](crate::snapshots) and [`prune`](crate::prune).
    pub labels: BTreeMap<String, String>,
    /// When to compress.
    pub compression: Option<Compression>,
    /// Where the GPU's state goes on its way to the snapshot.
    pub gpu_buffer: Option<GpuBuffer>,
    /// Keep that buffer's memory after the GPU is back, for the next checkpoint.
    pub keep_gpu_buffer: bool,
    /// More flags for `runsc checkpoint`, such as `--save-restore-exec-argv=/hook`.
    pub runsc_flags: Vec<OsString>,
    pub(crate) kind: Kind,
}

impl CheckpointOptions {
    /// For a checkpoint that ends the container, as runsc's does.
    pub fn new(container: impl Into<String>, directory: impl Into<PathBuf>) -> Self {
        Self {
            container: container.into(),
            directory: directory.into(),
            shared_packs: false,
            leave_running: false,
            parent: None,
            verify_parent: false,
            labels: BTreeMap::new(),
            compression: None,
            gpu_buffer: None,
            keep_gpu_buffer: false,
            runsc_flags: Vec::new(),
            kind: Kind::Sandbox,
        }
    }

    pub(crate) fn to_request(&self, context: &Context) -> Result<Request> {
        crate::operation::labels::check(&self.labels)?;
        let on_host = self.gpu_buffer.map(|own| Ok(own == GpuBuffer::Host));
        Ok(Request {
            kind: self.kind,
            id: self.container.clone(),
            directory: self.directory.clone(),
            shares_packs: self.shared_packs,
            leave_running: self.leave_running,
            parent: self.parent.clone(),
            verify_parent: self.verify_parent,
            labels: self.labels.clone(),
            compression: Compression::or_setting(context, self.compression)?,
            gpu_buffer_on_host: on_host.unwrap_or_else(|| Request::wants_gpu_buffer_on_host(context))?,
            keep_gpu_buffer: self.keep_gpu_buffer,
            flags: super::parse_flags(&self.runsc_flags)?,
            after_save: None,
        })
    }
}

/// Takes a snapshot of a running or paused container, and returns when that is durable.
///
/// If it fails or is cancelled, the container is as it was and nothing is left in the directory, unless the error's
/// kind is [`WorkloadStuck`](crate::ErrorKind::WorkloadStuck). If this process is killed, the container's next
/// checkpoint, or `runsnap resume`, gives it back.
pub fn checkpoint(context: &Context, options: CheckpointOptions) -> Result<CheckpointReport, Error> {
    Ok(context.run("checkpoint", options.container.clone(), move |context| {
        super::sweep(context);
        let (mut runsc, mut request) = (Runsc::find(context)?, options.to_request(context)?);
        if request.kind == Kind::Sandbox {
            (runsc, request.id) = crate::operation::pod::container_to_save(runsc, &request.id)?;
        }
        if let Some(reason) = stock::reason(&request) {
            bail!("{reason} gives a stock image instead of a snapshot; do without that, or use the command");
        }
        let report = block_on(checkpoint::run(&runsc, &request))?;
        report.fallbacks.iter().for_each(Fallback::log);
        context.note_for_metrics(|notes| notes.add_checkpoint(report.pause_seconds, &report.fallbacks));
        tracing::info!(
            pause_seconds = %format_args!("{:.3}", report.pause_seconds),
            image_bytes = report.sizes.image_bytes,
            written_bytes = report.written_bytes,
            bottleneck = report.bottleneck,
            io = %report.io,
            "saved to {}; the container is {}",
            report.snapshot.display(),
            report.status
        );
        Ok(report)
    })?)
}
