//! Taking a snapshot: setting it up, and giving the container back if it fails.

mod connections;
mod events;
mod fallbacks;
pub(super) mod hook;
mod overlap;
mod pausing;
mod preflight;
mod report;
pub(super) mod saver;
mod settle;
pub mod standalone;
mod steps;
pub mod stock;
mod survey;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;

use super::gate::{self, Gate};
use super::journal::{Journal, PendingUndo};
use super::recovery;
use crate::context::meter;
use crate::context::watchdog;
use crate::error::WorkloadStuck;
use crate::gofer::{Kind, memory};
use crate::gpu;
use crate::gpu::bundle::Bundle;
use crate::host::huge_pages;
use crate::runsc::call::Killed;
use crate::runsc::flags::Flags;
use crate::runsc::{Runsc, Status};
use crate::store::{Compression, Options, Writer};
use crate::sys::signals::Signals;
use connections::Connections;
use overlap::Overlap;
use preflight::Container;
pub use report::Report;
use saver::Saver;

const HOOK_FLAGS: [&str; 2] = ["save-restore-exec-argv", "save-restore-exec-timeout"];
const CUDA_FLAGS: [&str; 2] = ["cuda-checkpoint-path", "cuda-checkpoint-sequential"];
/// Dying of these would leave the container paused, so they fail the save instead.
const INTERRUPTIONS: [Signal; 5] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGXFSZ];
const INTERRUPTED: &str = "the checkpoint was interrupted";

pub struct Request {
    pub kind: Kind,
    pub id: String,
    pub directory: PathBuf,
    pub leave_running: bool,
    pub parent: Option<PathBuf>,
    pub verify_parent: bool,
    pub compression: Compression,
    pub gpu_buffer_on_host: bool,
    pub keep_gpu_buffer: bool,
    /// runsc's own flags.
    pub flags: Flags,
}

struct Checkpoint<'a> {
    /// Its commands hold the journal's call lock.
    runsc: Runsc,
    request: &'a Request,
    container: Container,
    writer: Arc<Writer>,
    overlap: Arc<Overlap>,
    saver: Saver,
    journal: Arc<Journal>,
    gate: Arc<Gate>,
    connections: Connections,
    /// Whether its user has paused the container, before the checkpoint or during it.
    stays_paused: Cell<bool>,
    memory_bytes: Arc<AtomicU64>,
    missed_huge_bytes: u64,
}

pub async fn run(runsc: &Runsc, request: &Request) -> Result<Report> {
    let began = Instant::now();
    meter::begin_phase("prepare", 0);
    let mut interruptions = Signals::listen(&INTERRUPTIONS)?;
    let checkpoint = Checkpoint::prepare(runsc, request, &mut interruptions).await?;
    let writer = checkpoint.writer.clone();
    tokio::spawn(async move {
        interruptions.recv().await;
        writer.fail(INTERRUPTED.into());
    });
    checkpoint.install_stall_handler(runsc);
    let outcome = checkpoint.take(began).await;
    checkpoint.overlap.stop();
    let outcome = match outcome {
        Err(error) => Err(checkpoint.recover(error).await),
        report => report,
    };
    checkpoint.gate.open();
    gpu::record::add_to_timeline(&checkpoint.overlap.record());
    match (&checkpoint.container.bundle, &outcome) {
        (None, _) => {}
        (Some(bundle), Ok(report)) if report.status != Status::Running || !bundle.exchange().holds_buffers() => {
            let _ = bundle.exchange().tidy(report.status);
        }
        (Some(_), _) => Bundle::tidy_exchange(runsc, &checkpoint.container.state.id).await,
    }
    watchdog::clear_stall_handler();
    outcome
}

impl<'a> Checkpoint<'a> {
    /// Everything that can be refused before the workload is touched.
    async fn prepare(runsc: &Runsc, request: &'a Request, interruptions: &mut Signals) -> Result<Self> {
        let state = async {
            tokio::select! {
                state = settle::state_after_restore(runsc, &request.id) => state,
                _ = interruptions.recv() => bail!(INTERRUPTED),
            }
        };
        let (runsc_version, state, ()) = tokio::join!(runsc.version(), state, recovery::sweep(runsc));
        let (runsc_version, mut state) = (runsc_version?, state?);
        preflight::check_status(&state)?;
        let journal = Arc::new(Journal::lock(runsc, &state)?);
        let (gate, has_hook) = (Arc::new(Gate::of(runsc, &state.id)), request.flags.has(HOOK_FLAGS[0]));
        if has_hook {
            gate.close(&gate::HOOK, || Ok(())).await?;
        }
        // It may be paused by a checkpoint that has died, or that has ended just now.
        if recovery::recover_interrupted(runsc, &journal).await? || state.status == Status::Paused || has_hook {
            state = runsc.state(&request.id).await?;
        }
        Bundle::release_dead_buffers(runsc, &state).await;
        let container = preflight::check(runsc, request, state, runsc_version)?;
        ensure!(container.has_hook || journal.pending_undo() != PendingUndo::BrokenHook, hook::STUCK);
        let connections = Connections::plan(runsc, request, &container);
        journal.begin(&container.state.id, &request.directory, container.timeout)?;
        let runsc = runsc.with_call_lock(journal.call_lock.clone());
        let saver = Saver::new(&runsc, &container.state.id, &journal.path, container.timeout)?;

        let options = Options::on_this_host(request.compression, request.parent.as_deref(), request.verify_parent)?;
        let writer = Arc::new(Writer::create(&request.directory, options)?);
        let memory = if request.kind == Kind::Sandbox { memory::open_main_memory(container.state.pid) } else { None };
        // A hook may be there to free memory.
        if let (Some(memory), false) = (&memory, container.has_hook) {
            preflight::check_space(&writer, memory)?;
        }
        let overlap = Arc::new(Overlap::start(&writer, &container, request, memory)?);
        Ok(Self {
            runsc,
            request,
            gate,
            connections,
            stays_paused: Cell::new(container.is_paused()),
            memory_bytes: Arc::default(),
            container,
            writer,
            overlap,
            saver,
            journal,
            missed_huge_bytes: huge_pages::missed_bytes(),
        })
    }

    /// After a stall any of our threads may be stuck for good, so the watchdog does what the next
    /// runsnap would do had this one been killed. The journal stays, for that one to remove the data.
    fn install_stall_handler(&self, runsc: &Runsc) {
        let (runsc, journal, writer, line) =
            (runsc.clone(), self.journal.clone(), self.writer.clone(), self.saver.line.clone());
        let gate = self.gate.clone();
        watchdog::set_stall_handler(move |cause| {
            journal.call_lock.close();
            writer.fail(cause.to_string());
            line.hang_up();
            let take_over =
                async { recovery::take_over(&runsc, &journal, &journal.entry().context("no journal")?).await };
            let outcome = crate::sys::threads::block_on(take_over);
            gate.open();
            match outcome {
                Ok(_) => cause,
                Err(stuck) => cause.context(WorkloadStuck(format!("{stuck:#}; the checkpoint had failed"))),
            }
        });
    }

    async fn recover(&self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Killed>() {
            self.saver.wait_for_saves().await;
        }
        let is_stuck = error.is::<WorkloadStuck>();
        let undone = if is_stuck {
            Ok(false)
        } else {
            recovery::run_pending_undo(&self.runsc, &self.journal, &self.container.state.id).await
        };
        self.writer.discard();
        match undone {
            Err(stuck) => error.context(WorkloadStuck(format!("{stuck:#}; the checkpoint had failed"))),
            Ok(_) if !is_stuck && !self.journal.sandbox_lives() => {
                error.context(WorkloadStuck("the sandbox has ended during the checkpoint".into()))
            }
            Ok(_) => error,
        }
    }
}
