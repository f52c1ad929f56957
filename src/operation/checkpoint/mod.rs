//! Taking a snapshot: setting it up, and giving the container back if it fails. `steps` has the order.

mod connections;
mod destination;
mod events;
mod execution;
mod fallbacks;
pub(super) mod hook;
pub(super) mod keeping;
mod overlap;
mod preflight;
mod publishing;
mod report;
pub(super) mod saver;
mod saving;
pub(super) mod settle;
pub mod standalone;
pub(super) mod steps;
pub mod stock;
mod survey;
mod timing;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::task::JoinHandle;

use super::gate::{self, Gate};
use super::journal::{Journal, PendingUndo};
use super::labels::Labels;
use super::{pod, recovery};
use crate::error::{Damage, Fallback, WorkloadStuck};
use crate::gofer::Kind;
use crate::gofer::memory::Memory;
use crate::gpu;
use crate::gpu::bundle::Bundle;
use crate::host::huge_pages;
use crate::runsc::call::Killed;
use crate::runsc::flags::Flags;
use crate::runsc::{Runsc, Status};
use crate::store::{Compression, ParentCheck, Totals, Writer};
use crate::sys::process::ExitWatch;
use crate::sys::threads::block_on;
use connections::Connections;
use destination::Destination;
use overlap::Overlap;
use preflight::Container;
pub use report::CheckpointReport;
use saver::Saver;
use saving::{GpuInUse, HeldSave};
use survey::{Findings, Survey};
use timing::Times;

const HOOK_FLAGS: [&str; 2] = ["save-restore-exec-argv", "save-restore-exec-timeout"];
const CUDA_FLAGS: [&str; 2] = ["cuda-checkpoint-path", "cuda-checkpoint-sequential"];
const ATTEMPTS: usize = 3;

pub struct Request {
    pub kind: Kind,
    pub id: String,
    /// Or a URL.
    pub directory: PathBuf,
    pub shares_packs: bool,
    pub leave_running: bool,
    pub parent: Option<PathBuf>,
    pub verify_parent: bool,
    pub labels: Labels,
    pub compression: Compression,
    pub gpu_buffer_on_host: bool,
    pub keep_gpu_buffer: bool,
    /// runsc's own flags.
    pub flags: Flags,
    pub after_save: Option<Judge>,
}

/// It is called before the sandbox goes on, with a file that the workload changes in place if there is one. If it
/// fails, so does the checkpoint.
pub type Judge = Box<dyn Fn(Option<&str>) -> Result<()> + Send + Sync>;

impl Request {
    /// With the user's settings.
    pub fn left_running(context: &crate::context::Context, id: String, directory: PathBuf) -> Result<Self> {
        Ok(Self {
            kind: Kind::Sandbox,
            id,
            directory,
            shares_packs: false,
            leave_running: true,
            parent: None,
            verify_parent: false,
            labels: Labels::new(),
            compression: Compression::or_setting(context, None)?,
            gpu_buffer_on_host: Self::wants_gpu_buffer_on_host(context)?,
            keep_gpu_buffer: false,
            flags: Flags::default(),
            after_save: None,
        })
    }

    pub fn wants_gpu_buffer_on_host(context: &crate::context::Context) -> Result<bool> {
        let parse = |text: &str| match text {
            "host" => Ok(true),
            "sandbox" => Ok(false),
            _ => Err("use host or sandbox"),
        };
        Ok(context.settings().value("gpu_buffer", parse)?.unwrap_or(true))
    }
}

struct Checkpoint<'a> {
    /// Its commands hold the journal's call lock.
    runsc: Runsc,
    request: &'a Request,
    container: Container,
    pod: Option<pod::Shape>,
    writer: Arc<Writer>,
    overlap: Arc<Overlap>,
    saver: Arc<Saver>,
    journal: Arc<Journal>,
    gate: Arc<Gate>,
    connections: Connections,
    missed_huge_bytes: u64,

    // What the steps leave for one another.
    held_save: Option<HeldSave>,
    survey: Survey,
    findings: Findings,
    pause_span: Option<tracing::Span>,
    /// Whether its user has paused the container, before the checkpoint or during it.
    stays_paused: bool,
    memory_bytes: Arc<AtomicU64>,
    /// It gives the time at which it has ended.
    publishing: Option<JoinHandle<Result<(Totals, Instant)>>>,
    totals: Option<Totals>,
    exit: Option<ExitWatch>,
    times: Times,
}

/// Begins again after a process has started on the GPU, as a worker of `torch.compile` may do at any time, and after
/// finding that it has inherited damage.
pub async fn run(runsc: &Runsc, request: &Request) -> Result<CheckpointReport> {
    let (began, mut repeated) = (Instant::now(), Vec::new());
    let mut check =
        if request.verify_parent || !request.leave_running { ParentCheck::Whole } else { ParentCheck::Rolling };
    loop {
        match attempt(runsc, request, check, began).await {
            Err(error) if error.is::<WorkloadStuck>() => return Err(error),
            Err(error) if error.is::<GpuInUse>() && repeated.len() + 1 < ATTEMPTS => {
                let cause = format!("{GpuInUse}, so the checkpoint began again");
                repeated.push(Fallback::new("repeated", cause, "checkpoint once all processes have started").slow());
            }
            Err(error) if error.is::<Damage>() && request.parent.is_some() && check != ParentCheck::Whole => {
                tracing::warn!("beginning again, and reading the whole parent: {error:#}");
                check = ParentCheck::Whole;
            }
            outcome => {
                let mut report = outcome?;
                report.fallbacks.append(&mut repeated);
                return Ok(report);
            }
        }
    }
}

async fn attempt(runsc: &Runsc, request: &Request, check: ParentCheck, began: Instant) -> Result<CheckpointReport> {
    let mut checkpoint = Checkpoint::prepare(runsc, request, check, began).await?;
    checkpoint.install_stall_handler();
    let outcome = checkpoint.take_steps().await.and_then(|()| checkpoint.report());
    checkpoint.overlap.stop();
    let outcome = match outcome {
        _ if checkpoint.journal.is_taken_over() => return outcome,
        Err(error) => Err(checkpoint.recover(error).await),
        report => report,
    };
    checkpoint.gate.open();
    gpu::record::add_to_timeline(&runsc.context, &checkpoint.overlap.record());
    match (&checkpoint.container.bundle, &outcome) {
        (None, _) => {}
        (Some(bundle), Ok(report)) if report.status != Status::Running || !bundle.exchange().holds_buffers() => {
            let _ = bundle.exchange().tidy(report.status);
        }
        (Some(_), _) => Bundle::tidy_exchange(&checkpoint.runsc, &checkpoint.container.state.id).await,
    }
    outcome
}

impl<'a> Checkpoint<'a> {
    /// Everything that can be refused before the workload is touched.
    async fn prepare(runsc: &Runsc, request: &'a Request, check: ParentCheck, began: Instant) -> Result<Self> {
        let (context, times) = (&runsc.context, Times::since(began));
        context.begin_phase("prepare", 0);
        let destination = Destination::of(context, request)?;
        let runsc = &runsc.hiding(destination.secret_names());
        recovery::await_rollback(runsc, &request.id).await?;
        recovery::sweep(runsc).await;
        let (runsc_version, state) = tokio::join!(runsc.version(), settle::state_after_restore(runsc, &request.id));
        let (runsc_version, mut state) = (runsc_version?, state?);
        preflight::check_status(&state)?;
        let journal = Arc::new(Journal::lock(runsc, &state)?);
        let (gate, has_hook) = (Arc::new(Gate::of(runsc, &state.id)), request.flags.has(HOOK_FLAGS[0]));
        if has_hook {
            gate.close(context, &gate::HOOK, || context.check()).await?;
        }
        // It may be paused by a checkpoint that has died, or that has ended just now.
        if recovery::recover_interrupted(runsc, &journal).await? || state.status == Status::Paused || has_hook {
            state = runsc.state(&request.id).await?;
        }
        Bundle::release_dead_buffers(runsc, &state).await;
        let container = preflight::check(runsc, request, state, runsc_version)?;
        ensure!(container.has_hook || journal.pending_undo() != PendingUndo::BrokenHook, hook::STUCK);
        let pod = if request.kind == Kind::Sandbox {
            pod::check_for_snapshot(runsc, &container.state, &container.spec).await?
        } else {
            None
        };
        let connections = Connections::plan(runsc, request, &container);
        journal.begin(&container.state.id, (&request.directory, destination.token()), container.timeout)?;
        let runsc = runsc.with_call_lock(journal.call_lock.clone());
        let saver = Arc::new(Saver::new(&runsc, &container.state.id, &journal.path, container.timeout)?);

        let writer = Arc::new(destination.create_writer(context, request, check, container.has_hook)?);
        // Tags pay where pages are met again, in a pause or by a child. Beside a GPU's state they would gain little.
        if !container.has_cuda_phase && (request.leave_running || container.has_hook || writer.has_parent()) {
            writer.tag_pages()?;
        }
        if container.has_hook {
            writer.keep_no_wiped_pages();
        }
        let memory = if request.kind == Kind::Sandbox { Memory::open(container.state.pid).map(Arc::new) } else { None };
        // A hook may be there to free memory.
        if let (Some(memory), false) = (&memory, container.has_hook) {
            preflight::check_space(&writer, memory)?;
        }
        let overlap = Arc::new(Overlap::start(&runsc, &writer, &container, request, memory)?);
        Ok(Self {
            survey: survey::start(&runsc, request, &container, !overlap.is_sparse())?,
            runsc,
            request,
            gate,
            connections,
            stays_paused: container.is_paused(),
            memory_bytes: Arc::default(),
            container,
            pod,
            writer,
            overlap,
            saver,
            journal,
            missed_huge_bytes: huge_pages::missed_bytes(),
            held_save: None,
            findings: Findings::default(),
            pause_span: None,
            publishing: None,
            totals: None,
            exit: None,
            times,
        })
    }

    /// After a stall any of our threads may be stuck for good, so the watchdog does what the next
    /// runsnap would do had this one been killed. The journal stays, for that one to remove the data.
    fn install_stall_handler(&self) {
        let (runsc, journal, gate) = (self.runsc.clone(), Arc::downgrade(&self.journal), self.gate.clone());
        let (writer, line) = (Arc::downgrade(&self.writer), self.saver.line.clone());
        // Weak, so that the handler does not put off their end.
        self.runsc.context.set_stall_handler(move |cause| {
            let Some(journal) = journal.upgrade().map(|journal| journal.take_over()) else { return cause };
            writer.upgrade().inspect(|writer| writer.fail(&cause));
            line.hang_up();
            let outcome = block_on(async {
                let journal = journal?;
                recovery::take_over(&runsc, &journal, &journal.entry().context("no journal")?).await
            });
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
            recovery::recover(&self.runsc, &self.journal, &self.container.state.id).await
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
