//! The one real `runsc checkpoint`, with or without a hook.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail, ensure};
use crossbeam_channel::Sender;
use futures_util::future::LocalBoxFuture;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::events::Events;
use super::{Checkpoint, hook};
use crate::error::{ErrorKind, Fallback, Incompatible};
use crate::gofer::Kind;
use crate::gofer::save::Save;
use crate::gpu::programs;
use crate::operation::dependencies::{OVERRULE, Usage};
use crate::operation::journal::PendingUndo;
use crate::runsc::call::Killed;
use crate::runsc::messages::{self, Complaint};
use crate::runsc::sandbox_settings::is_validated;
use crate::sys::confine::Needs;

#[derive(Debug, thiserror::Error)]
#[error("a process began to use the GPU during the checkpoint, or uses it without CUDA")]
pub struct GpuInUse;

/// A save whose hook has run. The gofer holds it at its header until it has the answer that the sandbox is paused.
pub struct HeldSave {
    save: LocalBoxFuture<'static, Result<()>>,
    answer: Sender<Result<()>>,
}

impl Checkpoint<'_> {
    pub(super) async fn run_hook(&mut self) -> Result<()> {
        self.runsc.context.begin_phase("hook", 0);
        // The inbox ends here. After a failure, the gofer asks again for each write that is in flight.
        let (requests, mut inbox) = unbounded_channel();
        let mut save = self.start_save(Some(requests))?;
        tokio::select! {
            Some(answer) = inbox.recv() => {
                self.held_save = Some(HeldSave { save, answer });
                Ok(())
            }
            outcome = &mut save => {
                self.judge_save(outcome).await?;
                Err(anyhow!("runsc has saved the sandbox without waiting for its pause"))
            }
        }
    }

    pub(super) async fn save(&mut self) -> Result<()> {
        let outcome = match self.held_save.take() {
            Some(held) => held.go_on(Ok(())).await,
            None => self.start_save(None)?.await,
        };
        // Only now, since a write before the pause would wait for other restores.
        let has_libraries = outcome.is_ok() && self.request.kind == Kind::Sandbox;
        let stored =
            has_libraries.then(|| programs::store_libraries(&self.runsc, &self.container.state.id, &self.writer));
        self.judge_save(outcome).await.and(stored.transpose())?;
        self.findings = self.survey.finish()?;
        if let Some(path) = self.findings.dated_file.as_ref().map(|path| path.display()) {
            bail!("the pod has {path} in use, whose directory no other pod will have; have the application close it");
        }
        if let Some(path) = self.findings.files.first_with(Usage::Replaced) {
            let cause = format!(
                "the workload has {path} open, which has been replaced or removed on the host, so that no restore can give it the same file"
            );
            let remedy = "have it close that file or open it again";
            ensure!(!self.must_restore(), Incompatible(format!("{cause}; {remedy}, {OVERRULE}")));
            self.findings.fallbacks.push(Fallback::new("file_replaced", cause, remedy).warning());
        }
        self.request.after_save.iter().try_for_each(|judge| judge(self.findings.files.first_with(Usage::Data)))
    }

    /// Whether the snapshot will be the workload's only copy, and its restore will be checked.
    pub(super) fn must_restore(&self) -> bool {
        !self.request.leave_running && is_validated(&self.container.spec, &self.runsc.globals)
    }

    /// For when a step between the hook and the save has failed.
    pub(super) async fn abandon_held_save(&mut self, cause: &Error) {
        if let Some(held) = self.held_save.take() {
            let outcome = held.go_on(Err(anyhow!("{cause:#}"))).await;
            let _ = self.judge_save(outcome).await;
        }
    }

    fn start_save(
        &mut self,
        pause_requests: Option<UnboundedSender<Sender<Result<()>>>>,
    ) -> Result<LocalBoxFuture<'static, Result<()>>> {
        let flags = self.container.flags.with("leave-running", "true");
        let bundle = self.container.bundle.iter().map(|bundle| bundle.path.clone());
        let needs = Needs {
            directories: bundle.chain(self.writer.directory().map(|directory| directory.path.clone())).collect(),
            ..Needs::default()
        };
        let events = Events {
            overlap: self.overlap.clone(),
            pause_requests,
            survey: self.survey.go_on.take().into(),
            pause_timeout: self.runsc.context.stall_limit()?,
            packet_sockets: self.connections.packet_sockets.clone(),
            memory_bytes: self.memory_bytes.clone(),
        };
        let image = Save { kind: self.request.kind, writer: self.writer.clone(), observer: Arc::new(events) };
        let (saver, overlap) = (self.saver.clone(), self.overlap.clone());
        Ok(Box::pin(async move {
            tokio::select! {
                outcome = saver.save(&flags, image, needs) => outcome,
                never = overlap.watch_growth() => match never {},
            }
        }))
    }

    /// Ends the work beside the save, and says why the save has failed, if it has.
    async fn judge_save(&self, outcome: Result<()>) -> Result<()> {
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
        outcome.map_err(explain)?;
        ensure!(self.request.kind.is_whole(|name| self.writer.has_stream(name)), "runsc did not write a whole image");
        Ok(())
    }
}

fn explain(error: Error) -> Error {
    if Complaint::HookUnfinished.is_in(&error) {
        let text = "the hook or GPU restore of an earlier command has not ended; let the container run, and try again";
        ErrorKind::Busy.error(text)
    } else if Complaint::GpuInUse.is_in(&error) {
        tracing::debug!("{error:#}");
        ErrorKind::Busy.error("let it finish starting, or end it, and checkpoint again").context(GpuInUse)
    } else {
        messages::explain_cuda(error, "cannot checkpoint the GPU")
    }
}

impl HeldSave {
    async fn go_on(self, paused: Result<()>) -> Result<()> {
        let _ = self.answer.send(paused);
        self.save.await
    }
}
