//! What a checkpoint says about itself.

use std::path::PathBuf;

use serde::Serialize;

use crate::disk::IoMethod;
use crate::error::Fallback;
use crate::gpu::record;
use crate::runsc::Status;
use crate::store::Sizes;

#[derive(Serialize)]
pub struct Report {
    pub snapshot: PathBuf,
    pub container: String,
    pub status: Status,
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
    pub fallbacks: Vec<Fallback>,
}

/// In seconds. With `--leave-running`, `publish` and `release` run at the same time.
#[derive(Default, Serialize)]
pub struct Phases {
    /// From the start until the sandbox is paused, the hook included.
    pub prepare: f64,
    /// From then until the memory is final: the GPU's checkpoint, and runsc's sync of the open files.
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
        gpu: &[record::Process],
        waiting_share: f64,
    ) -> &'static str {
        let (passes, around) = (self.save + precopy, self.suspend + self.release);
        let (for_gpu, for_runsc, stalled) = if gpu.is_empty() {
            (0.0, around, 0.0)
        } else {
            // After the driver, runsc syncs each open file, and each sync waits behind our writes.
            let in_driver: f64 = gpu.iter().map(record::Process::suspend_seconds).sum();
            let stalled = (self.suspend - in_driver).max(0.0) * waiting_share;
            (around - stalled, 0.0, stalled)
        };
        let parts = [
            ("storage", self.publish + passes * waiting_share + stalled),
            ("cores", passes * (1.0 - waiting_share)),
            ("hook", *hook),
            ("gpu", for_gpu),
            ("runsc", self.prepare - precopy - hook + for_runsc),
        ];
        parts.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or("runsc", |(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_suspend_is_the_gpus_only_if_the_driver_took_the_time() {
        let phases = Phases { prepare: 0.02, suspend: 7.9, save: 0.4, publish: 0.02, release: 0.07 };
        let with_driver = |seconds| {
            let steps = vec![record::Timing { name: "checkpoint", start_unix_seconds: 1.0, seconds }];
            let process =
                record::Process { pid: 1, buffer: "host", buffer_bytes: 0, zero_bytes: 0, steps, fallback: None };
            phases.bottleneck(&Preparations::default(), &[process], 0.7)
        };
        assert_eq!(with_driver(0.8), "storage");
        assert_eq!(with_driver(7.8), "gpu");
        assert_eq!(phases.bottleneck(&Preparations::default(), &[], 0.7), "runsc");
    }
}
