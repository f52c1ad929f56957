//! What a checkpoint had to do without.

use runsc_hooks::control::{DROP_IN, PROGRAMS_DIRECTORY};

use super::{CUDA_FLAGS, Checkpoint};
use crate::error::Fallback;
use crate::gpu::fallbacks as gpu;
use crate::sys::confine::missing_landlock;

impl Checkpoint<'_> {
    /// Those that the snapshot's restores will share.
    pub(super) fn gpu_fallbacks(&self) -> Vec<Fallback> {
        let (container, processes) = (&self.container, self.overlap.record());
        let tool = container.flags.value(CUDA_FLAGS[0]).filter(|_| container.has_cuda_phase);
        let lacks_exchange = container.bundle.as_ref().is_some_and(|bundle| !bundle.exchange().is_mounted());
        let general = if tool.is_some_and(|tool| !std::path::Path::new(tool).starts_with(PROGRAMS_DIRECTORY)) {
            container.spec.has_gpus(&self.runsc.globals).then(gpu::other_tool)
        } else if !self.request.gpu_buffer_on_host && (lacks_exchange || !processes.is_empty()) {
            Some(gpu::sandbox_buffer_was_chosen())
        } else if lacks_exchange {
            let cause = container.spec.obstacle_to_exchange(&self.runsc.globals);
            Some(gpu::no_exchange(cause.unwrap_or("no tmpfs was mounted for it when the container started")))
        } else {
            tool.is_some_and(|tool| tool.as_encoded_bytes().ends_with(DROP_IN.as_bytes())).then(gpu::plain_drop_in)
        };
        let each = gpu::of_processes(&processes, general.is_some());
        let pieces = gpu::no_hand_over(&processes, &self.overlap.obstacle_to_hand_over()).filter(|_| general.is_none());
        general.into_iter().chain(each).chain(pieces).collect()
    }

    pub(super) fn fallbacks(&self) -> Vec<Fallback> {
        let on_host = self.overlap.record().into_iter().filter(|process| process.buffer == "host");
        let bytes = on_host.map(|process| process.buffer_bytes.saturating_sub(process.zero_bytes));
        let huge_pages = gpu::of_huge_pages(bytes.fold(0, u64::saturating_add), self.missed_huge_bytes);
        let others =
            [huge_pages, self.overlap.missing_precopy.clone(), missing_landlock(), self.connections.loss.clone()]
                .into_iter()
                .flatten();
        self.gpu_fallbacks()
            .into_iter()
            .chain(self.writer.fallbacks())
            .chain(others)
            .chain(self.saver.unconfined.lock().clone())
            .collect()
    }
}
