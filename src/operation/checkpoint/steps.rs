//! An order of runsc calls that the workload survives.
//!
//! A plain `runsc checkpoint` kills the sandbox even if the save fails. So we pause, save with
//! `--leave-running`, and end the container only once the snapshot is durable.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::pausing::Pause;
use super::preflight::Container;
use super::report::{Phases, Preparations, Report};
use super::survey::{self, Findings, Survey};
use super::{Checkpoint, Request, recovery};
use crate::context::meter::timeline::Span;
use crate::context::meter::{self, Counter};
use crate::error::WorkloadStuck;
use crate::gofer::Kind;
use crate::gpu;
use crate::gpu::bundle::Bundle;
use crate::operation::facts::Facts;
use crate::operation::journal::PendingUndo;
use crate::runsc::Status;
use crate::runsc::control::Control;
use crate::runsc::flags::Flags;
use crate::runsc::host_files::HostFiles;
use crate::runsc::network;
use crate::runsc::sandbox_settings::SandboxSettings;
use crate::store::Totals;

/// As long as runsc itself waits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

async fn timed<T>(seconds: &mut f64, work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let outcome = work.await;
    *seconds = began.elapsed().as_secs_f64();
    outcome
}

impl Checkpoint<'_> {
    pub(super) async fn take(&self, began: Instant) -> Result<Report> {
        let (mut phases, mut preparations) = (Phases::default(), Preparations::default());
        let Survey { work: survey, go_on, answered } = survey::start(&self.runsc, self.request.kind, &self.container)?;
        timed(&mut preparations.precopy, self.shorten_pause()).await?;
        tokio::task::spawn_blocking(move || answered.recv().ok()).await?;
        let hook_began = Instant::now();
        let Pause { began: mut paused, span: pause } = self.pause_and_save(go_on).await?;
        let Findings { host_files, exec_processes } = survey.finish()?;
        if self.container.has_hook {
            // The GPU's checkpoint has come between the hook and the pause.
            let on_gpu = self.overlap.record().iter().map(gpu::record::Process::suspend_seconds).fold(0.0, f64::max);
            if let (true, Ok(on_gpu)) =
                (self.container.spec.has_gpus(&self.runsc.globals), Duration::try_from_secs_f64(on_gpu))
            {
                paused -= on_gpu.min(paused - hook_began);
            }
            preparations.hook = (paused - hook_began).as_secs_f64();
        }
        let memory_final = self.overlap.paused_at().unwrap_or(paused);
        phases.prepare = (paused - began).as_secs_f64();
        phases.suspend = (memory_final - paused).as_secs_f64();
        phases.save = memory_final.elapsed().as_secs_f64();

        meter::begin_phase("publish", 0);
        let (totals, released) = self.publish_and_release(host_files, &mut phases, pause).await?;
        let snapshot = std::path::absolute(&self.request.directory)?;
        released.map_err(|error| {
            WorkloadStuck(format!("the snapshot in {} is whole, but {error:#}", snapshot.display()))
        })?;
        let (gpu, leave_running) = (self.overlap.record(), self.request.leave_running);
        Ok(Report {
            snapshot,
            container: self.container.state.id.clone(),
            status: if self.stays_paused.get() {
                Status::Paused
            } else if leave_running {
                Status::Running
            } else {
                Status::Stopped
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
            fallbacks: self.fallbacks().into_iter().chain(exec_processes).collect(),
            gpu,
        })
    }

    /// The inner result is that of resuming or ending the container, which a whole snapshot outlives.
    async fn publish_and_release(
        &self,
        files: HostFiles,
        phases: &mut Phases,
        pause: Span,
    ) -> Result<(Totals, Result<()>)> {
        if !self.request.leave_running {
            let totals = timed(&mut phases.publish, self.publish(files)).await?;
            drop(pause);
            meter::begin_phase("end", 0);
            return Ok((totals, timed(&mut phases.release, self.end()).await));
        }
        let resume = async { (self.resume().await, drop(pause), self.gate.open()).0 };
        match tokio::join!(timed(&mut phases.publish, self.publish(files)), timed(&mut phases.release, resume)) {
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
        if leave_running && kind == Kind::Sandbox && !self.container.is_paused() && !self.container.has_hook {
            meter::begin_phase("pre-copy", self.overlap.memory_bytes());
            // This makes the sentry learn which pages are resident, and so skip them in its scan.
            // It asks about every page of the file, holes too.
            let (flags, id) = (Flags::default().with("full", "true"), &self.container.state.id);
            let usage = async {
                if !self.overlap.is_sparse() {
                    let _ = self.runsc.run(self.runsc.without_log().command("usage", &flags, id)).await;
                }
            };
            let overlap = self.overlap.clone();
            let ((), caught_up) = tokio::join!(usage, tokio::task::spawn_blocking(move || overlap.catch_up()));
            caught_up?;
        }
        Ok(())
    }

    async fn publish(&self, host_files: HostFiles) -> Result<Totals> {
        let Container { state, spec, bundle, runsc_version, sandbox_flags, .. } = &self.container;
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
            contested_network: self.connections.contested.clone(),
            memory_bytes: self.memory_bytes.load(Relaxed),
            sandbox_settings: sandbox_flags.as_ref().map(|flags| SandboxSettings::new(spec, flags)),
            host_files,
            ..Facts::of_this_run()
        };
        let (writer, facts) = (self.writer.clone(), facts.for_store()?);
        tokio::task::spawn_blocking(move || writer.publish(facts)).await?
    }

    /// Unless the container was found paused.
    async fn resume(&self) -> Result<()> {
        if self.journal.pending_undo() == PendingUndo::Nothing {
            return Ok(());
        }
        recovery::resume(&self.runsc, &self.journal, &self.container.state.id).await
    }

    /// runsc refuses to kill a paused container. A save that fails kills its tasks as a successful
    /// one would, and they exit when they are resumed, without another instruction.
    async fn end(&self) -> Result<()> {
        let (exit, kind) = (crate::sys::process::ExitWatch::new(self.container.state.pid), self.request.kind);
        let flags = if kind == Kind::Sandbox {
            Flags::default().with("compression", "none")
        } else {
            self.container.flags.clone()
        };
        let ended = self.saver.retry_failing_save(kind, &flags).await;
        ended.context("the container could not be ended and is still paused; `runsnap resume` lets it go on")?;
        // What its sockets would say as they close is not in the snapshot.
        if self.connections.packet_sockets.is_some() || self.connections.loss.is_some() {
            let _ = Control::connect(&self.runsc, &self.container.state.id)
                .and_then(|control| network::disconnect(&control));
            let _ = self.journal.set_reconnect_pending(false);
        }
        self.resume().await?;
        let exited = self.stays_paused.get() || exit.map_or(true, |exit| exit.exits_within(EXIT_TIMEOUT));
        ensure!(exited, "the sandbox has not exited; delete the container");
        Ok(())
    }
}
