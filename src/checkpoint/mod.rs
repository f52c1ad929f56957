//! Taking a snapshot, in an order of runsc calls that the workload survives.
//!
//! A plain `runsc checkpoint` kills the sandbox even if the save fails. So we pause, save with
//! `--leave-running`, and end the container only once the snapshot is durable.

mod overlap;
mod preflight;
mod saver;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::disk::IoMethod;
use crate::error::WorkloadStuck;
use crate::facts::Facts;
use crate::gofer::IMAGE_FILES;
use crate::gofer::save::{Refusal, Save};
use crate::gpu::{self, record};
use crate::runsc::flags::Flags;
use crate::runsc::{Runsc, run_quietly};
use crate::store::{self, Compression, Parent, Sizes, Totals, Writer};
use overlap::Overlap;
use preflight::Subject;
pub use preflight::cuda_flags;
use saver::Saver;

const HOOK_FLAGS: [&str; 2] = ["save-restore-exec-argv", "save-restore-exec-timeout"];
const CUDA_FLAGS: [&str; 2] = ["cuda-checkpoint-path", "cuda-checkpoint-sequential"];
/// As long as runsc itself waits.
const EXIT_PATIENCE: Duration = Duration::from_secs(120);

pub struct Request {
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

#[derive(Serialize)]
pub struct Report {
    pub snapshot: PathBuf,
    pub container: String,
    pub status: &'static str,
    pub seconds: f64,
    pub phases: Phases,
    #[serde(flatten)]
    pub sizes: Sizes,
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

struct Checkpoint<'a> {
    runsc: &'a Runsc,
    request: &'a Request,
    subject: Subject,
    writer: Arc<Writer>,
    overlap: Arc<Overlap>,
    saver: Saver<'a>,
    /// Set while the container is owed a `resume`.
    paused_by_us: bool,
}

pub async fn run(runsc: &Runsc, request: &Request) -> Result<Report> {
    let began = Instant::now();
    let subject = preflight::check(runsc, request).await?;
    let saver = Saver::new(runsc, &subject.state.id)?;
    let restrictions = crate::disk::Restrictions::from_environment()?;
    let parent = request.parent.as_ref().map(|path| Parent::open(path, request.verify_parent, restrictions));
    let parent = parent.transpose().context("cannot use the parent")?;
    let writer = Arc::new(Writer::create(
        &request.directory,
        store::Options { restrictions, compression: request.compression, parent },
    )?);
    fail_on_signals(&writer)?;
    let overlap = Arc::new(Overlap::start(&writer, &subject, request)?);
    let mut checkpoint = Checkpoint { runsc, request, subject, writer, overlap, saver, paused_by_us: false };

    let outcome = checkpoint.take(began).await;
    checkpoint.overlap.stop();
    let outcome = match outcome {
        Err(error) => Err(checkpoint.recover(error).await),
        report => report,
    };
    if let Some(bundle) = &checkpoint.subject.bundle {
        let _ =
            bundle.exchange().tidy(outcome.as_ref().map_or(&checkpoint.subject.state.status, |report| report.status));
    }
    outcome
}

/// Dying here would leave the container paused, so a signal fails the save instead.
fn fail_on_signals(writer: &Arc<Writer>) -> Result<()> {
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut listener, writer) = (signal(kind)?, writer.clone());
        tokio::spawn(async move {
            listener.recv().await;
            writer.fail("the checkpoint was interrupted".into());
        });
    }
    Ok(())
}

async fn timed<T>(seconds: &mut f64, work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let outcome = work.await;
    *seconds = began.elapsed().as_secs_f64();
    outcome
}

impl Checkpoint<'_> {
    async fn take(&mut self, began: Instant) -> Result<Report> {
        let mut phases = Phases::default();
        self.shorten_pause().await?;
        self.run_hook().await?;
        if self.request.leave_running {
            self.writer.hurry();
        }
        self.pause().await?;
        let paused = Instant::now();
        self.save().await?;
        let memory_final = self.overlap.paused_at().unwrap_or(paused);
        phases.prepare = (paused - began).as_secs_f64();
        phases.suspend = (memory_final - paused).as_secs_f64();
        phases.save = memory_final.elapsed().as_secs_f64();

        let (totals, released, status) = if self.request.leave_running {
            let resuming = std::mem::take(&mut self.paused_by_us);
            let resume = async { if resuming { self.resume().await } else { Ok(()) } };
            let (totals, released) =
                tokio::join!(timed(&mut phases.publish, self.publish()), timed(&mut phases.release, resume));
            let totals = match (totals, &released) {
                (Err(error), Err(stuck)) => {
                    return Err(error.context(WorkloadStuck(format!("{stuck:#}; and there is no snapshot"))));
                }
                (totals, _) => totals?,
            };
            (totals, released, if resuming { "running" } else { "paused" })
        } else {
            let totals = timed(&mut phases.publish, self.publish()).await?;
            (
                totals,
                timed(&mut phases.release, self.end()).await,
                if self.subject.is_paused() { "paused" } else { "stopped" },
            )
        };
        let snapshot = std::path::absolute(&self.request.directory)?;
        released.map_err(|error| {
            WorkloadStuck(format!("the snapshot in {} is whole, but {error:#}", snapshot.display()))
        })?;
        let Totals { sizes, written_bytes, early_bytes: precopied_bytes, io } = totals;
        let (container, seconds) = (self.subject.state.id.clone(), began.elapsed().as_secs_f64());
        let gpu = self.overlap.record();
        Ok(Report { snapshot, container, status, seconds, phases, sizes, written_bytes, precopied_bytes, io, gpu })
    }

    /// For a workload that goes on, the pause counts for more than the total time. With a hook,
    /// the pre-copy has that time instead.
    async fn shorten_pause(&self) -> Result<()> {
        if self.request.leave_running && !self.subject.is_paused() && !self.subject.has_hook {
            // This makes the sentry learn which pages are resident, and so skip them in its scan.
            let usage = run_quietly(self.runsc.without_log().command(
                "usage",
                &Flags::default().with("full", "true"),
                &self.subject.state.id,
            ));
            let overlap = self.overlap.clone();
            let (_, caught_up) = tokio::join!(usage, tokio::task::spawn_blocking(move || overlap.catch_up()));
            caught_up?;
        }
        Ok(())
    }

    /// A hook cannot run in a paused sandbox, so it gets a save of its own that goes no further.
    async fn run_hook(&mut self) -> Result<()> {
        if self.subject.has_hook {
            let (refusal, flags) =
                (Refusal::default(), self.subject.flags.without(&CUDA_FLAGS).with("leave-running", "true"));
            let outcome = self.saver.save_in_vain(&flags, refusal.clone()).await;
            // A running GPU can make runsc give up after the hook but before it reaches us.
            let past_hook = |error: &anyhow::Error| error.to_string().contains("unsavable mappings");
            if !refusal.reached_pause() && !outcome.as_ref().is_err_and(past_hook) {
                outcome.context("the save hook failed")?;
            }
        }
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        // After the hook, even an interrupted checkpoint pauses: resuming runs the hook's other half.
        if !self.subject.has_hook {
            self.writer.check()?;
        }
        if !self.subject.is_paused() {
            self.runsc.call("pause", &self.subject.state.id).await?;
            self.paused_by_us = true;
        }
        Ok(())
    }

    async fn save(&mut self) -> Result<()> {
        let flags = self.subject.flags.without(&HOOK_FLAGS).with("leave-running", "true");
        let outcome =
            self.saver.save(&flags, Save { writer: self.writer.clone(), companion: self.overlap.clone() }).await;
        self.overlap.stop();
        // Our own failure explains more than the errno that runsc saw. Only runsc's exit status
        // tells whether the files that it finalized are complete.
        self.writer.check().and(outcome)?;
        ensure!(IMAGE_FILES.iter().all(|name| self.writer.has_stream(name)), "runsc did not write a whole image");
        Ok(())
    }

    async fn publish(&self) -> Result<Totals> {
        let Subject { state, spec, bundle, runsc_version, .. } = &self.subject;
        let facts = Facts {
            created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            runsnap_version: env!("CARGO_PKG_VERSION").into(),
            runsc_version: runsc_version.clone(),
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into(),
            container_id: state.id.clone(),
            container_name: spec.container_name().map(String::from),
            gpu_hooks: bundle.is_some(),
            gpus: gpu::topology::of(spec),
            gpu_buffers: self.overlap.gpu_buffers(),
        };
        let (writer, facts) = (self.writer.clone(), facts.for_store()?);
        tokio::task::spawn_blocking(move || writer.publish(facts)).await?
    }

    /// Returns once the GPU is back and the hook has run.
    async fn resume(&self) -> Result<()> {
        let resumed = self.runsc.call("resume", &self.subject.state.id).await;
        resumed.map(drop).context("the container did not resume; delete it, and restore it from a snapshot")
    }

    /// runsc refuses to kill a paused container. A save that fails kills its tasks as a successful
    /// one would, and they exit when they are resumed, without another instruction.
    async fn end(&mut self) -> Result<()> {
        let exit = crate::sys::process::ExitWatch::new(self.subject.state.pid);
        let resuming = std::mem::take(&mut self.paused_by_us);
        let refusal = Refusal::default();
        let outcome = self.saver.save_in_vain(&Flags::default().with("compression", "none"), refusal.clone()).await;
        if !refusal.reached_pause() {
            return outcome.context("the container could not be ended and is still paused; resume or delete it");
        }
        if resuming {
            self.resume().await?;
            let exited = exit.map_or(true, |exit| exit.exits_within(EXIT_PATIENCE));
            ensure!(exited, "the sandbox has not exited; delete the container");
        }
        Ok(())
    }

    async fn recover(&self, error: anyhow::Error) -> anyhow::Error {
        let resumed = if self.paused_by_us { self.resume().await } else { Ok(()) };
        self.writer.discard();
        match resumed {
            Err(stuck) => error.context(WorkloadStuck(format!("{stuck:#}; the checkpoint had failed"))),
            Ok(()) => error,
        }
    }
}
