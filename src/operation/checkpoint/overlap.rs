//! The work that goes on while runsc runs the hook and the GPU checkpoint.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;

use super::keeping::KeeperProcess;
use super::preflight::Container;
use super::{CUDA_FLAGS, Request};
use crate::context::Context;
use crate::error::Fallback;
use crate::gofer::memory::Memory;
use crate::gofer::{Kind, precopy};
use crate::gpu::bundle::Bundle;
use crate::gpu::exchange::Exchange;
use crate::gpu::hand_over::HandOver;
use crate::gpu::hand_over::receiving::Receiver;
use crate::gpu::programs;
use crate::gpu::saving::{Announcement, Settings};
use crate::gpu::{Buffers, record};
use crate::runsc::Runsc;
use crate::runsc::additions::Programs;
use crate::store::Writer;
use crate::sys::threads::Background;

pub struct Overlap {
    context: Context,
    precopy: Mutex<Option<Background<()>>>,
    catching_up: crossbeam_channel::Receiver<()>,
    gpu: Option<Announcement>,
    exchange: Option<Exchange>,
    memory: Mutex<Option<Arc<Memory>>>,
    paused_at: OnceLock<Instant>,
    pub missing_precopy: Option<Fallback>,
    pub keeper: KeeperProcess,
}

impl Overlap {
    pub fn start(
        runsc: &Runsc,
        writer: &Arc<Writer>,
        container: &Container,
        request: &Request,
        memory: Option<Arc<Memory>>,
    ) -> Result<Self> {
        // With nothing to wait for and no pause to shorten, a pre-copy only hashes everything twice.
        let has_time =
            container.has_hook || container.has_cuda_phase || (request.leave_running && !container.is_paused());
        let (caught_up, catching_up) = crossbeam_channel::bounded(0);
        let precopy = match &memory {
            Some(memory) if has_time && writer.may_write_early() => {
                Some(precopy::start(writer.clone(), memory.clone(), caught_up)?)
            }
            _ => None,
        };
        let (cause, remedy) = match memory {
            None => {
                ("the sandbox's memory cannot be opened, so nothing is stored before the pause", "run runsnap as root")
            }
            Some(_) if writer.directory().is_none() => (
                "what a hook wipes must not stay in a bucket, so nothing is stored before the pause",
                "use a local disk, and `push`",
            ),
            Some(_) => {
                ("this storage can only append, so nothing is stored before the pause", "use a local disk, and `push`")
            }
        };
        let is_missing = has_time && precopy.is_none() && request.kind == Kind::Sandbox;
        let missing_precopy = is_missing.then(|| Fallback::new("no_precopy", cause, remedy));
        let (mut gpu, keeper) = (None, KeeperProcess::default());
        if let Some(bundle) = &container.bundle {
            // A GPU that is still suspended comes back as it went.
            if container.has_cuda_phase {
                bundle.set_sequential(container.flags.is_set(CUDA_FLAGS[1]) || container.spec.toggles_in_turn())?;
            }
            programs::store(Programs::Gpu, None, &bundle.programs(), writer)?;
            writer.end_open_packs();
            if bundle.exchange().is_mounted() {
                let settings = Settings {
                    on_host: request.gpu_buffer_on_host,
                    keep: request.keep_gpu_buffer,
                    paused: container.is_paused(),
                    // After a hook we start `runsc pause`, and any child of ours ends the files that can only be appended to.
                    writes_early: writer.may_write_early() || !container.has_hook,
                    sentry_pid: container.state.pid,
                    stores_buffers: true,
                    suspended_copy: container.suspended_copy.clone(),
                };
                let announcement = gpu.insert(Announcement::make(bundle.exchange(), writer.clone(), settings)?);
                keeper.start(runsc, (container, bundle), request, announcement);
            }
        }
        let exchange = container.bundle.as_ref().map(Bundle::exchange);
        let (precopy, memory) = (Mutex::new(precopy), Mutex::new(memory));
        Ok(Self {
            context: writer.context().clone(),
            precopy,
            catching_up,
            gpu,
            exchange,
            memory,
            paused_at: OnceLock::new(),
            missing_precopy,
            keeper,
        })
    }

    fn receiver(&self) -> Option<&Receiver> {
        self.gpu.as_ref()?.receiver.as_ref()
    }

    pub fn takes_pieces(&self) -> bool {
        self.receiver().is_some()
    }

    /// Blocks until the pieces that the sandbox has lent are stored.
    pub fn await_lent_pieces(&self) {
        self.receiver().into_iter().for_each(Receiver::await_pass);
    }

    /// For a container that its user has paused meanwhile.
    pub fn refuse_pieces(&self) {
        self.keeper.note_pause();
        self.receiver().into_iter().for_each(Receiver::withdraw);
    }

    /// Why pieces would not have been handed over.
    pub fn obstacle_to_hand_over(&self) -> String {
        self.keeper.obstacle(self.gpu.as_ref())
    }

    pub fn hand_over(&self) -> Option<HandOver> {
        self.gpu.as_ref()?.hand_over()
    }

    /// Blocks until more pre-copying would not shorten the pause.
    pub fn catch_up(&self) {
        let _ = self.catching_up.recv();
    }

    /// About what a pass over the sandbox has to read.
    pub fn memory_bytes(&self) -> u64 {
        let on_host = self.memory.lock().iter().flat_map(|memory| memory.committed_bytes()).sum::<u64>();
        on_host + self.gpu.as_ref().map_or(0, Announcement::buffer_bytes)
    }

    /// Whether its memory file is vast and nearly empty.
    pub fn is_sparse(&self) -> bool {
        let len = self
            .memory
            .lock()
            .iter()
            .flat_map(|memory| memory.main().metadata())
            .map(|metadata| metadata.len())
            .sum::<u64>();
        len / 8 > self.memory_bytes() + (1 << 30)
    }

    /// A sandbox that is still being restored loads the rest before it saves, which is progress too.
    pub async fn watch_growth(&self) -> std::convert::Infallible {
        let mut largest = self.memory_bytes();
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            let now = self.memory_bytes();
            if now > largest {
                largest = now;
                self.context.note_progress();
            }
        }
    }

    pub fn paused_at(&self) -> Option<Instant> {
        self.paused_at.get().copied()
    }

    pub fn stop(&self) {
        self.precopy.lock().take();
        // Whoever closes the memory file last frees its pages. At our exit, the report would miss that time.
        self.memory.lock().take();
        if let Some(gpu) = &self.gpu {
            gpu.withdraw();
        }
    }

    pub fn gpu_buffers(&self) -> Option<Buffers> {
        self.gpu.as_ref().map(Announcement::buffers)
    }

    pub fn pinned_bytes(&self) -> Option<u64> {
        self.gpu.as_ref().map(Announcement::pinned_bytes).filter(|bytes| *bytes > 0)
    }

    pub fn record(&self) -> Vec<record::Process> {
        self.exchange.iter().flat_map(record::read).collect()
    }

    pub fn paused(&self) -> Result<()> {
        self.paused_at.get_or_init(Instant::now);
        self.precopy.lock().take();
        self.context.begin_phase("save", self.memory_bytes() + self.receiver().map_or(0, Receiver::pending_bytes));
        self.gpu.as_ref().map_or(Ok(()), Announcement::paused)
    }

    pub fn before_release(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), Announcement::before_release)
    }
}
