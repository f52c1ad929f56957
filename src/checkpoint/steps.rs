//! An order of runsc calls that the workload survives.
//!
//! A plain `runsc checkpoint` kills the sandbox even if the save fails. So we pause, save with
//! `--leave-running`, and end the container only once the snapshot is durable.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::journal::Debt;
use super::preflight::Subject;
use super::report::{Phases, Preparations, Report};
use super::settle::explain_unfinished_hook;
use super::{CUDA_FLAGS, Checkpoint, HOOK_FLAGS, Request, recovery};
use crate::error::WorkloadStuck;
use crate::facts::Facts;
use crate::gofer::Kind;
use crate::gofer::save::Save;
use crate::gpu;
use crate::meter::timeline::Span;
use crate::meter::{self, Counter};
use crate::runsc::bundle::Bundle;
use crate::runsc::call::Killed;
use crate::runsc::cuda_errors;
use crate::runsc::flags::Flags;
use crate::store::Totals;
use crate::sys::confine::Needs;

/// As long as runsc itself waits.
const EXIT_PATIENCE: Duration = Duration::from_secs(120);

async fn timed<T>(seconds: &mut f64, work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let outcome = work.await;
    *seconds = began.elapsed().as_secs_f64();
    outcome
}

impl Checkpoint<'_> {
    pub(super) async fn take(&self, began: Instant) -> Result<Report> {
        let (mut phases, mut preparations) = (Phases::default(), Preparations::default());
        timed(&mut preparations.precopy, self.shorten_pause()).await?;
        timed(&mut preparations.hook, self.run_hook()).await?;
        if self.request.leave_running {
            self.writer.hurry();
        }
        meter::begin_phase(if self.subject.has_cuda_phase { "suspend GPU" } else { "pause" }, 0);
        let pause = Span::begin("workload", "paused");
        self.pause().await?;
        let paused = Instant::now();
        self.save().await?;
        let memory_final = self.overlap.paused_at().unwrap_or(paused);
        phases.prepare = (paused - began).as_secs_f64();
        phases.suspend = (memory_final - paused).as_secs_f64();
        phases.save = memory_final.elapsed().as_secs_f64();

        meter::begin_phase("publish", 0);
        let (totals, released) = self.publish_and_release(&mut phases, pause).await?;
        let snapshot = std::path::absolute(&self.request.directory)?;
        released.map_err(|error| {
            WorkloadStuck(format!("the snapshot in {} is whole, but {error:#}", snapshot.display()))
        })?;
        let (gpu, leave_running) = (self.overlap.record(), self.request.leave_running);
        Ok(Report {
            snapshot,
            container: self.subject.state.id.clone(),
            status: if self.subject.is_paused() {
                "paused"
            } else if leave_running {
                "running"
            } else {
                "stopped"
            },
            seconds: began.elapsed().as_secs_f64(),
            pause_seconds: phases.suspend + phases.save + if leave_running { phases.release } else { phases.publish },
            bottleneck: phases.bottleneck(&preparations, &gpu, meter::waiting_share()),
            phases,
            sizes: totals.sizes,
            scanned_bytes: Counter::Scanned.get(),
            scanned_zero_bytes: Counter::Zero.get(),
            reused_bytes: Counter::Reused.get(),
            written_bytes: totals.written_bytes,
            precopied_bytes: totals.early_bytes,
            io: totals.io,
            fallbacks: self.fallbacks(),
            gpu,
        })
    }

    /// The inner result is that of resuming or ending the container, which a whole snapshot outlives.
    async fn publish_and_release(&self, phases: &mut Phases, pause: Span) -> Result<(Totals, Result<()>)> {
        if !self.request.leave_running {
            let totals = timed(&mut phases.publish, self.publish()).await?;
            drop(pause);
            meter::begin_phase("end", 0);
            return Ok((totals, timed(&mut phases.release, self.end()).await));
        }
        let resume = async { (self.resume().await, drop(pause)).0 };
        match tokio::join!(timed(&mut phases.publish, self.publish()), timed(&mut phases.release, resume)) {
            (Err(error), Err(stuck)) => {
                Err(error.context(WorkloadStuck(format!("{stuck:#}; and there is no snapshot"))))
            }
            (totals, released) => Ok((totals?, released)),
        }
    }

    /// For a workload that goes on, the pause counts for more than the total time. With a hook,
    /// the pre-copy has that time instead.
    async fn shorten_pause(&self) -> Result<()> {
        let Request { leave_running, kind, .. } = *self.request;
        if leave_running && kind == Kind::Sandbox && !self.subject.is_paused() && !self.subject.has_hook {
            meter::begin_phase("pre-copy", self.overlap.memory_bytes());
            // This makes the sentry learn which pages are resident, and so skip them in its scan.
            let usage = self.runsc.without_log().command(
                "usage",
                &Flags::default().with("full", "true"),
                &self.subject.state.id,
            );
            let overlap = self.overlap.clone();
            let (_, caught_up) =
                tokio::join!(self.runsc.run(usage), tokio::task::spawn_blocking(move || overlap.catch_up()));
            caught_up?;
        }
        Ok(())
    }

    /// A hook cannot run in a paused sandbox, so it gets a save of its own that goes no further.
    async fn run_hook(&self) -> Result<()> {
        if !self.subject.has_hook {
            return Ok(());
        }
        meter::begin_phase("hook", 0);
        self.journal.owe(Debt::HookResume)?;
        let flags = self.subject.flags.without(&CUDA_FLAGS).with("leave-running", "true");
        let outcome = self.saver.save_in_vain(Kind::Sandbox, &flags).await;
        if outcome.as_ref().is_err_and(|error| error.to_string().contains("save/restore binary")) {
            self.journal.owe(Debt::Nothing)?;
        }
        outcome.context("the save hook failed")
    }

    async fn pause(&self) -> Result<()> {
        // A signal that came while we were not listening is seen here.
        tokio::task::yield_now().await;
        self.writer.check()?;
        // runsc saves file systems safely by itself, and a resume would run a hook that is not due.
        let needs_pause = self.request.kind == Kind::Sandbox || !self.request.leave_running;
        if needs_pause && !self.subject.is_paused() {
            self.journal.owe(if self.subject.has_hook { Debt::HookResume } else { Debt::Resume })?;
            // runsc pauses the sandbox first, and then notes that. It has no way to undo only the first.
            let is_half_done =
                |error: &anyhow::Error| error.is::<Killed>() || error.to_string().contains("saving container metadata");
            let stuck = || {
                WorkloadStuck(
                    "the sandbox may be paused while runsc lists it as running; if its workload is silent, restart it"
                        .into(),
                )
            };
            self.runsc
                .call("pause", &self.subject.state.id)
                .await
                .map_err(|error| if is_half_done(&error) { error.context(stuck()) } else { error })?;
        }
        Ok(())
    }

    async fn save(&self) -> Result<()> {
        let (kind, flags) = (self.request.kind, self.subject.flags.without(&HOOK_FLAGS).with("leave-running", "true"));
        let bundle = self.subject.bundle.iter().map(|bundle| bundle.path.clone());
        let needs =
            Needs { directories: bundle.chain([self.writer.directory().path.clone()]).collect(), network: false };
        let image = Save { kind, writer: self.writer.clone(), companion: self.overlap.clone() };
        let outcome = tokio::select! {
            outcome = self.saver.save(&flags, image, needs) => outcome,
            never = self.overlap.watch_growth() => match never {},
        };
        self.overlap.stop();
        self.writer.end_open_packs();
        // Our own failure explains more than the errno that runsc saw. Only runsc's exit status
        // tells whether the files that it finalized are complete.
        if !outcome.as_ref().is_err_and(|error| error.is::<Killed>()) {
            self.writer.check()?;
        }
        outcome.map_err(|error| cuda_errors::explain(explain_unfinished_hook(error), "cannot checkpoint the GPU"))?;
        ensure!(kind.is_whole(|name| self.writer.has_stream(name)), "runsc did not write a whole image");
        Ok(())
    }

    async fn publish(&self) -> Result<Totals> {
        let Subject { state, spec, bundle, runsc_version, .. } = &self.subject;
        let gpus = gpu::topology::of(spec);
        let facts = Facts {
            kind: self.request.kind,
            runsc_version: runsc_version.clone(),
            host_digest: self.runsc.host_digest(),
            spec_digest: Some(crate::runsc::spec_difference::digest(spec)),
            container_id: state.id.clone(),
            container_name: spec.container_name().map(String::from),
            gpu_hooks: bundle.is_some(),
            driver_version: gpus.first().and_then(|_| gpu::driver::version(Path::new("/"))),
            gpus,
            gpu_buffers: self.overlap.gpu_buffers(),
            cuda_sequential: bundle.as_ref().is_some_and(Bundle::is_sequential),
            gpu_fallbacks: self.gpu_fallbacks(),
            ..Facts::of_this_run()
        };
        let (writer, facts) = (self.writer.clone(), facts.for_store()?);
        tokio::task::spawn_blocking(move || writer.publish(facts)).await?
    }

    /// Unless the container was found paused.
    async fn resume(&self) -> Result<()> {
        if self.journal.debt() == Debt::Nothing {
            return Ok(());
        }
        recovery::resume(&self.runsc, &self.journal, &self.subject.state.id).await
    }

    /// runsc refuses to kill a paused container. A save that fails kills its tasks as a successful
    /// one would, and they exit when they are resumed, without another instruction.
    async fn end(&self) -> Result<()> {
        let (exit, kind) = (crate::sys::process::ExitWatch::new(self.subject.state.pid), self.request.kind);
        let flags = if kind == Kind::Sandbox {
            Flags::default().with("compression", "none")
        } else {
            self.subject.flags.clone()
        };
        let ended = self.saver.insist_in_vain(kind, &flags).await;
        ended.context("the container could not be ended and is still paused; resume or delete it")?;
        self.resume().await?;
        let exited = self.subject.is_paused() || exit.map_or(true, |exit| exit.exits_within(EXIT_PATIENCE));
        ensure!(exited, "the sandbox has not exited; delete the container");
        Ok(())
    }
}
