//! Where the time of a checkpoint went.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::steps::Step;
use crate::gpu::record;

pub struct Times {
    pub began: Instant,
    pub steps: Vec<(Step, Range<Instant>)>,
    pub published: Option<Instant>,
}

impl Times {
    pub fn since(began: Instant) -> Self {
        Self { began, steps: Vec::new(), published: None }
    }

    /// A step that was not taken took no time.
    fn of(&self, wanted: Step) -> Range<Instant> {
        self.steps.iter().find(|(step, _)| *step == wanted).map_or(self.began..self.began, |(_, time)| time.clone())
    }

    fn seconds(&self, steps: &[Step]) -> f64 {
        steps.iter().map(|step| (self.of(*step).end - self.of(*step).start).as_secs_f64()).sum()
    }

    /// `memory_final` is when the sentry began on the pages. `gpu_after_hook` is the GPU's checkpoint,
    /// if that has come between a hook and the pause.
    pub fn phases(&self, memory_final: Option<Instant>, gpu_after_hook: Duration) -> (Phases, Preparations) {
        let (save, surveyed, publishing) =
            (self.of(Step::Save), self.of(Step::Survey).end, self.of(Step::StartPublishing));
        let paused = save.start - gpu_after_hook.min(save.start - surveyed);
        let memory_final = memory_final.unwrap_or(paused);
        let phases = Phases {
            prepare: (paused - self.began).as_secs_f64(),
            suspend: (memory_final - paused).as_secs_f64(),
            save: (save.end - memory_final).as_secs_f64(),
            publish: (self.published.unwrap_or(publishing.end) - publishing.start).as_secs_f64(),
            release: self.seconds(&[Step::KillTasks, Step::DisableInterfaces, Step::Resume, Step::AwaitExit]),
        };
        let hook = if self.seconds(&[Step::RunHook]) > 0.0 { (paused - surveyed).as_secs_f64() } else { 0.0 };
        (phases, Preparations { precopy: self.seconds(&[Step::PrecopyGpu, Step::Precopy]), hook })
    }
}

/// In seconds. With `--leave-running`, `publish` and `release` run at the same time.
#[derive(Debug, Serialize)]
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
            let process = record::Process { pid: 1, buffer: "host", steps, ..Default::default() };
            phases.bottleneck(&Preparations::default(), &[process], 0.7)
        };
        assert_eq!(with_driver(0.8), "storage");
        assert_eq!(with_driver(7.8), "gpu");
        assert_eq!(phases.bottleneck(&Preparations::default(), &[], 0.7), "runsc");
    }
}
