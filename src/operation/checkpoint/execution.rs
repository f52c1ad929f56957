//! Taking the steps of a checkpoint, one after another.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runsc_hooks::hand_over::LEND_FLAG;

use super::Checkpoint;
use super::steps::{Shape, Step};
use crate::error::WorkloadStuck;
use crate::gofer::Kind;
use crate::gpu::bundle::Bundle;
use crate::operation::journal::PendingUndo;
use crate::operation::{gate, recovery};
use crate::runsc::call::Killed;
use crate::runsc::control::Control;
use crate::runsc::flags::Flags;
use crate::runsc::messages::Complaint;
use crate::runsc::{fifos, network};
use crate::sys::process::ExitWatch;

/// As long as runsc itself waits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

impl Checkpoint<'_> {
    fn shape(&self) -> Shape {
        let (leaves_running, has_hook) = (self.request.leave_running, self.container.has_hook);
        let (is_sandbox, is_running) = (self.request.kind == Kind::Sandbox, !self.container.is_paused());
        Shape {
            // For a workload that goes on, the pause counts for more than the total time. With a hook,
            // the pre-copy has that time instead.
            precopies: leaves_running && is_sandbox && is_running && !has_hook,
            precopies_gpu: leaves_running && self.overlap.takes_pieces() && self.writer.may_write_early(),
            has_hook,
            // runsc saves file systems safely by itself, and a resume would run a hook that is not due.
            pauses: is_running && (is_sandbox || !leaves_running),
            cuts_off_network: self.connections.packet_sockets.is_some(),
            leaves_running,
        }
    }

    pub(super) async fn take_steps(&mut self) -> Result<()> {
        let shape = self.shape();
        for step in shape.steps() {
            tracing::debug!("step: {step:?}");
            let began = Instant::now();
            let outcome = async {
                step.note_undo(shape, &self.journal)?;
                self.take(step).await
            };
            if let Err(error) = outcome.await {
                self.abandon_held_save(&error).await;
                return Err(self.say_whether_published(error).await);
            }
            self.times.steps.push((step, began..Instant::now()));
        }
        Ok(())
    }

    async fn take(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Precopy => self.await_precopy().await,
            Step::PrecopyGpu => self.precopy_gpu().await,
            Step::Survey => self.survey.await_answers().await,
            Step::UnblockFifos => fifos::unblock_if_any(self.container.state.pid),
            Step::RunHook => self.run_hook().await,
            Step::HoldCommands => self.hold_commands().await,
            Step::Pause => self.pause().await,
            Step::Save => self.save().await,
            Step::StartPublishing => self.start_publishing(),
            Step::AwaitPublishing => self.await_publishing().await,
            Step::KillTasks => self.kill_tasks().await,
            Step::DisableInterfaces => self.disable_interfaces(),
            Step::Resume => self.resume().await,
            Step::ReleaseCommands => self.release_commands(),
            Step::AwaitExit => self.await_exit().await,
        }
    }

    async fn await_precopy(&self) -> Result<()> {
        self.runsc.context.begin_phase("pre-copy", self.overlap.memory_bytes());
        let overlap = self.overlap.clone();
        Ok(tokio::task::spawn_blocking(move || overlap.catch_up()).await?)
    }

    async fn precopy_gpu(&self) -> Result<()> {
        self.runsc.context.begin_phase("pre-copy GPU", 0);
        // So that the survey does not list the drop-in among the processes that `exec` has started.
        self.survey.await_answers().await?;
        Bundle::run_drop_in(&self.runsc, &self.container.state.id, LEND_FLAG).await;
        let overlap = self.overlap.clone();
        Ok(tokio::task::spawn_blocking(move || overlap.await_lent_pieces()).await?)
    }

    async fn hold_commands(&mut self) -> Result<()> {
        let context = &self.runsc.context;
        self.writer.stop_yielding();
        if self.request.leave_running {
            self.writer.defer_sync();
        }
        let has_gpu_to_come = self.container.has_cuda_phase && !self.container.has_hook;
        context.begin_phase(if has_gpu_to_come { "suspend GPU" } else { "pause" }, 0);
        self.gate.close(context, &gate::STATUS, || self.writer.check()).await?;
        self.writer.check()?;
        self.pause_span = Some(context.timeline_span("workload", "paused"));
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        match self.journal.pause(&self.runsc, &self.container.state.id).await {
            Err(error) if Complaint::AlreadyPaused.is_in(&error) => {
                self.stays_paused = true;
                self.overlap.refuse_pieces();
                Ok(self.journal.set_pending_undo(PendingUndo::Nothing)?)
            }
            // runsc pauses the sandbox first, and then notes that. It has no way to undo only the first.
            Err(error) if error.is::<Killed>() || Complaint::RecordNotSaved.is_in(&error) => {
                let doubt = "the sandbox may be paused while runsc lists it as running; if its workload is silent, \
                             `runsc checkpoint` can still save it for a restore";
                Err(error.context(WorkloadStuck(doubt.into())))
            }
            outcome => outcome,
        }
    }

    async fn kill_tasks(&mut self) -> Result<()> {
        self.pause_span = None;
        self.runsc.context.begin_phase("end", 0);
        self.exit = ExitWatch::new(self.container.state.pid).ok();
        let flags = match self.request.kind {
            Kind::Sandbox => Flags::default().with("compression", "none"),
            Kind::Filesystem => self.container.flags.clone(),
        };
        let ended = self.saver.retry_failing_save(self.request.kind, &flags).await;
        ended.context("the container could not be ended and is still paused; `runsnap resume` lets it go on")?;
        self.overlap.keeper.start_killing();
        Ok(())
    }

    fn disable_interfaces(&self) -> Result<()> {
        if self.connections.packet_sockets.is_some() || self.connections.loss.is_some() {
            let _ = Control::connect(&self.runsc, &self.container.state.id)
                .and_then(|control| network::disconnect(&control));
            let _ = self.journal.set_reconnect_pending(false);
        }
        Ok(())
    }

    /// Unless its user has paused the container meanwhile.
    async fn resume(&self) -> Result<()> {
        if self.journal.pending_undo() == PendingUndo::Nothing {
            return Ok(());
        }
        recovery::resume(&self.runsc, &self.journal, &self.container.state.id).await
    }

    fn release_commands(&mut self) -> Result<()> {
        self.pause_span = None;
        self.gate.open();
        Ok(())
    }

    async fn await_exit(&self) -> Result<()> {
        // The GPU is free only once the keeper has ended too.
        self.overlap.keeper.wait_at_most(EXIT_TIMEOUT).await;
        let exited = self.stays_paused || self.exit.as_ref().is_none_or(|exit| exit.exits_within(EXIT_TIMEOUT));
        ensure!(exited, "the sandbox has not exited; delete the container");
        Ok(())
    }
}
