//! Pausing the container and saving it, with or without a hook.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use crossbeam_channel::Sender;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::events::Events;
use super::{Checkpoint, gate, hook};
use crate::context::meter;
use crate::context::meter::timeline::Span;
use crate::error::WorkloadStuck;
use crate::gofer::Kind;
use crate::gofer::save::Save;
use crate::operation::journal::PendingUndo;
use crate::runsc::call::Killed;
use crate::runsc::fifos;
use crate::runsc::messages::{self, Complaint};
use crate::sys::confine::Needs;

pub struct Pause {
    pub began: Instant,
    pub span: Span,
}

impl Checkpoint<'_> {
    /// A hook cannot run in a paused sandbox. So then the save comes first, and waits for the pause after the hook.
    pub(super) async fn pause_and_save(&self, survey: Sender<()>) -> Result<Pause> {
        if !self.container.has_hook {
            let pause = self.pause().await?;
            return self.save(survey, None).await.map(|()| pause);
        }
        meter::begin_phase("hook", 0);
        self.unblock_fifos()?;
        self.journal.set_pending_undo(PendingUndo::HookResume)?;
        let (requests, mut inbox) = unbounded_channel();
        let pause_on_request = async {
            let answer: Sender<_> = inbox.recv().await?;
            // After a failure, the gofer asks again for each write that is in flight.
            drop(inbox);
            let pause = self.pause().await;
            let _ = answer.send(pause.as_ref().map(drop).map_err(|error| anyhow!("{error:#}")));
            Some(pause)
        };
        match tokio::join!(self.save(survey, Some(requests)), pause_on_request) {
            (_, Some(Err(error))) => Err(error),
            (saved, Some(pause)) => saved.and(pause),
            (saved, None) => saved.and(Err(anyhow!("runsc has saved the sandbox without waiting for its pause"))),
        }
    }

    fn unblock_fifos(&self) -> Result<()> {
        let may_have_any =
            self.container.sandbox_flags.iter().any(|flags| flags.value("host-fifo") == Some("open".as_ref()));
        if may_have_any { fifos::unblock(self.container.state.pid) } else { Ok(()) }
    }

    async fn pause(&self) -> Result<Pause> {
        self.writer.stop_yielding();
        if self.request.leave_running {
            self.writer.defer_sync();
        }
        let has_gpu_to_come = self.container.has_cuda_phase && !self.container.has_hook;
        meter::begin_phase(if has_gpu_to_come { "suspend GPU" } else { "pause" }, 0);
        // A signal that came while we were not listening is seen here.
        tokio::task::yield_now().await;
        self.gate.close(&gate::STATUS, || self.writer.check()).await?;
        self.writer.check()?;
        self.unblock_fifos()?;
        let span = Span::begin("workload", "paused");
        // runsc saves file systems safely by itself, and a resume would run a hook that is not due.
        let needs_pause = self.request.kind == Kind::Sandbox || !self.request.leave_running;
        if needs_pause && !self.stays_paused.get() {
            self.journal.set_pending_undo(if self.container.has_hook {
                PendingUndo::HookResume
            } else {
                PendingUndo::Resume
            })?;
            match self.journal.pause(&self.runsc, &self.container.state.id).await {
                Err(error) if Complaint::AlreadyPaused.is_in(&error) => {
                    self.stays_paused.set(true);
                    self.journal.set_pending_undo(PendingUndo::Nothing)?;
                }
                // runsc pauses the sandbox first, and then notes that. It has no way to undo only the first.
                Err(error) if error.is::<Killed>() || Complaint::RecordNotSaved.is_in(&error) => {
                    let doubt = "the sandbox may be paused while runsc lists it as running; if its workload is silent, \
                                 `runsc checkpoint` can still save it for a restore";
                    return Err(error.context(WorkloadStuck(doubt.into())));
                }
                outcome => outcome?,
            }
        }
        Ok(Pause { began: Instant::now(), span })
    }

    async fn save(
        &self,
        survey: Sender<()>,
        pause_requests: Option<UnboundedSender<Sender<Result<()>>>>,
    ) -> Result<()> {
        let (kind, flags) = (self.request.kind, self.container.flags.with("leave-running", "true"));
        let bundle = self.container.bundle.iter().map(|bundle| bundle.path.clone());
        let needs =
            Needs { directories: bundle.chain([self.writer.directory().path.clone()]).collect(), ..Needs::default() };
        if self.connections.packet_sockets.is_some() {
            self.journal.set_reconnect_pending(true)?;
        }
        let events = Events {
            overlap: self.overlap.clone(),
            pause_requests,
            survey: Some(survey).into(),
            pause_timeout: crate::context::watchdog::limit()?,
            packet_sockets: self.connections.packet_sockets.clone(),
            memory_bytes: self.memory_bytes.clone(),
        };
        let image = Save { kind, writer: self.writer.clone(), observer: Arc::new(events) };
        let outcome = tokio::select! {
            outcome = self.saver.save(&flags, image, needs) => outcome,
            never = self.overlap.watch_growth() => match never {},
        };
        self.overlap.stop();
        self.writer.end_open_packs();
        let outcome = match outcome {
            Err(error) if self.container.has_hook && Complaint::HookFailed.is_in(&error) => {
                self.journal.set_pending_undo(if hook::replace(&self.saver).await {
                    PendingUndo::Nothing
                } else {
                    PendingUndo::BrokenHook
                })?;
                return Err(messages::explain_hook(error));
            }
            outcome => outcome,
        };
        // Our own failure explains more than the errno that runsc saw. Only runsc's exit status
        // tells whether the files that it finalized are complete.
        if !outcome.as_ref().is_err_and(|error| error.is::<Killed>()) {
            self.writer.check()?;
        }
        outcome.map_err(|error| match Complaint::HookUnfinished.is_in(&error) {
            true => anyhow!(
                "the hook or GPU restore of an earlier command has not ended; let the container run, and try again"
            ),
            false => messages::explain_cuda(error, "cannot checkpoint the GPU"),
        })?;
        ensure!(kind.is_whole(|name| self.writer.has_stream(name)), "runsc did not write a whole image");
        Ok(())
    }
}
