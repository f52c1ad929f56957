//! What a checkpoint says about itself.

use std::path::PathBuf;

use serde::Serialize;

use crate::disk::IoMethod;
use crate::gpu::record;
use crate::store::Sizes;

#[derive(Serialize)]
pub struct Report {
    pub snapshot: PathBuf,
    pub container: String,
    pub status: &'static str,
    pub seconds: f64,
    /// Until the container ran again, or else until its snapshot was durable.
    pub pause_seconds: f64,
    pub phases: Phases,
    pub bottleneck: &'static str,
    #[serde(flatten)]
    pub sizes: Sizes,
    /// By all passes together, as are the next two.
    pub scanned_bytes: u64,
    pub scanned_zero_bytes: u64,
    pub reused_bytes: u64,
    pub written_bytes: u64,
    pub precopied_bytes: u64,
    pub io: IoMethod,
    pub gpu: Vec<record::Process>,
}

/// In seconds. With `--leave-running`, `publish` and `release` run at the same time.
#[derive(Default, Serialize)]
pub struct Phases {
    /// From the start until the sandbox is paused, the hook included.
    pub prepare: f64,
    /// From then until the memory is final: the GPU's checkpoint.
    pub suspend: f64,
    /// Reading and hashing the paused sandbox.
    pub save: f64,
    /// The last writes, and the sync.
    pub publish: f64,
    /// Resuming the container, or ending it.
    pub release: f64,
}

/// The parts of `prepare` that are not runsc's, in seconds.
#[derive(Default)]
pub struct Preparations {
    pub precopy: f64,
    pub hook: f64,
}

impl Phases {
    /// What took the most time. `waiting_share` is how much of a pass went into waiting for the storage.
    pub fn bottleneck(
        &self,
        Preparations { precopy, hook }: &Preparations,
        has_gpu: bool,
        waiting_share: f64,
    ) -> &'static str {
        let (passes, around) = (self.save + precopy, self.suspend + self.release);
        let parts = [
            ("storage", self.publish + passes * waiting_share),
            ("cores", passes * (1.0 - waiting_share)),
            ("hook", *hook),
            ("gpu", if has_gpu { around } else { 0.0 }),
            ("runsc", self.prepare - precopy - hook + if has_gpu { 0.0 } else { around }),
        ];
        parts.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or("runsc", |(name, _)| name)
    }
}
