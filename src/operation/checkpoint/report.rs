//! What a checkpoint says about itself.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Checkpoint;
use super::timing::Phases;
use crate::context::meter::Counter;
use crate::disk::IoMethod;
use crate::error::Fallback;
use crate::gpu::record;
use crate::runsc::Status;
use crate::store::Sizes;

/// What a checkpoint has done. It serializes to the report of `runsnap checkpoint --json`, which has more.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct CheckpointReport {
    /// The snapshot's directory or URL.
    pub snapshot: PathBuf,
    /// The snapshot's own id.
    pub id: String,
    /// That of its parent.
    pub parent_id: Option<String>,
    /// The container's whole id.
    pub container: String,
    /// The container's, afterwards.
    pub status: Status,
    /// From the start to the end.
    pub seconds: f64,
    /// Until the container ran again, or else until its snapshot was durable.
    pub pause_seconds: f64,
    pub(crate) phases: Phases,
    pub(crate) bottleneck: &'static str,
    /// The snapshot's.
    #[serde(flatten)]
    pub sizes: Sizes,
    /// By all passes together, as are the next two.
    pub(crate) scanned_bytes: u64,
    pub(crate) scanned_zero_bytes: u64,
    pub(crate) reused_bytes: u64,
    pub(crate) written_bytes: u64,
    pub(crate) precopied_bytes: u64,
    pub(crate) io: IoMethod,
    pub(crate) gpu: Vec<record::Process>,
    /// What it had to do without.
    pub fallbacks: Vec<Fallback>,
}

impl Checkpoint<'_> {
    pub(super) fn report(&self) -> Result<CheckpointReport> {
        let totals = self.totals.clone().context("nothing was published")?;
        let (gpu, meter, leaves_running) =
            (self.overlap.record(), self.runsc.context.meter(), self.request.leave_running);
        let follows_hook = self.container.has_hook && self.container.spec.has_gpus(&self.runsc.globals);
        let after_hook = gpu.iter().filter(|_| follows_hook).map(record::Process::suspend_seconds).fold(0.0, f64::max);
        let (phases, preparations) =
            self.times.phases(self.overlap.paused_at(), Duration::try_from_secs_f64(after_hook).unwrap_or_default());
        Ok(CheckpointReport {
            snapshot: self.writer.location().into(),
            id: totals.id,
            parent_id: totals.parent_id,
            container: self.container.state.id.clone(),
            status: match (self.stays_paused, leaves_running) {
                (true, _) => Status::Paused,
                (false, true) => Status::Running,
                (false, false) => Status::Stopped,
            },
            seconds: self.times.began.elapsed().as_secs_f64(),
            pause_seconds: phases.suspend + phases.save + if leaves_running { phases.release } else { phases.publish },
            bottleneck: phases.bottleneck(&preparations, &gpu, meter.waiting_share()),
            phases,
            sizes: totals.sizes,
            scanned_bytes: meter.get(Counter::Scanned),
            scanned_zero_bytes: meter.get(Counter::Zero),
            reused_bytes: meter.get(Counter::Reused),
            written_bytes: totals.written_bytes,
            precopied_bytes: totals.early_bytes,
            io: totals.io,
            fallbacks: self.fallbacks().into_iter().chain(self.findings.fallbacks.clone()).collect(),
            gpu,
        })
    }
}
