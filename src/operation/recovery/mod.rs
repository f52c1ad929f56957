//! Giving a container back after a checkpoint that failed, stalled or was killed.

mod plan;
mod resuming;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};

use super::checkpoint::hook;
use super::journal::{Entry, Journal, PendingUndo};
use super::rollback;
use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::error::WorkloadStuck;
use crate::gpu::bundle::Bundle;
use crate::runsc::network::PacketSockets;
use crate::runsc::{Runsc, State, Status};
use plan::{Found, Undo};
use resuming::{AFTER_FAILED_RESUME, saver};
pub use resuming::{RESUME_TIMEOUT, resume};

const POLL: Duration = Duration::from_millis(5);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// Undoes what the journal has pending. No save may be going on in the sandbox. Says whether it resumed the container.
pub async fn recover(runsc: &Runsc, journal: &Journal, id: &str) -> Result<bool> {
    let find = async || {
        let status = runsc.state(id).await?.status;
        anyhow::Ok(Found { status, is_superseded: journal.is_superseded(runsc, id, status) })
    };
    let pending = journal.pending();
    let found = if plan::needs_container(pending) { Some(find().await) } else { None };
    let plan = plan::plan(pending, found.as_ref().and_then(|found| found.as_ref().ok().copied()));
    // The container is resumed even if its network cannot be given back.
    let mut reconnected = Ok(());
    for undo in &plan {
        tracing::warn!(container = id, journal = ?pending.undo, "recovery: {undo:?}");
        match undo {
            Undo::Reconnect => reconnected = reconnect(journal),
            Undo::Pause => journal.pause(runsc, id).await?,
            Undo::Resume => resume(runsc, journal, id).await?,
            Undo::Forget => journal.set_pending_undo(PendingUndo::Nothing)?,
            Undo::GiveUp => bail!("resuming {id:?} after its last checkpoint failed; {AFTER_FAILED_RESUME}"),
        }
    }
    found.transpose().and(reconnected).map(|()| plan.contains(&Undo::Resume))
}

fn reconnect(journal: &Journal) -> Result<()> {
    let outcome = PacketSockets::of(journal.sandbox).and_then(|packet_sockets| packet_sockets.set_closed(false));
    outcome.context("the sandbox's network is still cut off; run `runsnap resume`")?;
    Ok(journal.set_reconnect_pending(false)?)
}

/// For a checkpoint that has stalled or died: waits for what it has left going, in runsc and in the sandbox, and recovers.
pub async fn take_over(runsc: &Runsc, journal: &Journal, Entry { container, timeout, .. }: &Entry) -> Result<bool> {
    if !journal.sandbox_lives() {
        return Ok(false);
    }
    let runsc = &runsc.with_call_lock(journal.call_lock.clone());
    let resuming = if journal.pending_undo() == PendingUndo::Resuming { RESUME_TIMEOUT } else { Duration::ZERO };
    journal.await_calls(runsc, timeout.saturating_add(resuming)).await;
    if journal.pending_undo() != PendingUndo::Resuming {
        saver(runsc, journal, container, *timeout)?.wait_for_saves().await;
    }
    let resumed = match recover(runsc, journal, container).await {
        Err(error) if error.is::<hook::ResumeFailed>() => true,
        outcome => outcome?,
    };
    Bundle::tidy_exchange(runsc, container).await;
    Ok(resumed)
}

/// Finishes what an earlier runsnap left in this journal. Says whether it resumed the container.
pub async fn recover_interrupted(runsc: &Runsc, journal: &Journal) -> Result<bool> {
    rollback::aside::recover(runsc, journal)
        .await
        .map_err(|error| WorkloadStuck(format!("cannot finish a rollback that was killed: {error:#}")))?;
    let Some(entry) = journal.entry().filter(|_| journal.pending_undo() != PendingUndo::BrokenHook) else {
        return Ok(false);
    };
    tracing::warn!(container = entry.container, "a checkpoint into {} was left unfinished", entry.snapshot.display());
    let outcome = take_over(runsc, journal, &entry).await;
    if outcome.is_ok() {
        journal.forget();
    }
    remove_data(&runsc.context, entry);
    outcome.map_err(|error| WorkloadStuck(format!("{error:#}")).into())
}

/// The same for sandboxes that have ended since, and for rollbacks.
pub async fn sweep(runsc: &Runsc) {
    for journal in Journal::orphans(runsc) {
        if let Err(error) = recover_interrupted(runsc, &journal).await {
            tracing::warn!("{error:#}");
        }
    }
}

/// While a rollback has the container out of runsc's sight, a command would miss it, or take its id.
pub async fn await_rollback(runsc: &Runsc, id: &str) -> Result<()> {
    let _wait = Wait::for_command(&runsc.context, "the container's rollback", RESUME_TIMEOUT);
    while Journal::has_set_aside(runsc, id) {
        match Journal::orphans(runsc).find(|journal| journal.entry().is_some_and(|entry| entry.container == id)) {
            Some(journal) => drop(recover_interrupted(runsc, &journal).await?),
            None => tokio::time::sleep(POLL).await,
        }
        runsc.context.check()?;
    }
    Ok(())
}

/// For `delete`, which needs the container to do nothing more.
pub fn before_delete(context: &Context, journal: &Journal) {
    journal.entry().into_iter().for_each(|entry| remove_data(context, entry));
}

/// For `resume`. Says whether that has been done here.
pub async fn before_resume(runsc: &Runsc, id: &str) -> Result<bool> {
    if !Journal::any_exists(runsc) {
        return Ok(false);
    }
    let was_set_aside = Journal::has_set_aside(runsc, id);
    await_rollback(runsc, id).await?;
    sweep(runsc).await;
    if was_set_aside && runsc.state(id).await?.status != Status::Paused {
        return Ok(true);
    }
    let Ok(state @ State { pid: 1.., .. }) = runsc.state(id).await else { return Ok(false) };
    let (mut journal, mut has_waited) = (Journal::lock(runsc, &state), false);
    // It may be paused by its user, and then a checkpoint leaves it so.
    let wait = Wait::for_command(&runsc.context, "the container's checkpoint", RESUME_TIMEOUT);
    while journal.as_ref().is_err_and(|error| crate::error::ErrorKind::of(error) == crate::error::ErrorKind::Busy)
        && state.status == Status::Paused
    {
        tokio::time::sleep(POLL).await;
        (journal, has_waited) = (Journal::lock(runsc, &state), true);
    }
    drop(wait);
    let journal = journal?;
    let was_unfinished = has_waited || (journal.entry().is_some() && journal.pending_undo() != PendingUndo::BrokenHook);
    Ok(recover_interrupted(runsc, &journal).await?
        || (was_unfinished && runsc.state(id).await?.status != Status::Paused))
}

/// For another verb, given the journal of a checkpoint that has died.
pub async fn before_command(runsc: &Runsc, journal: &Journal, verb: &str) -> Result<()> {
    ensure!(verb != "pause" || journal.pending_undo() != PendingUndo::BrokenHook, hook::STUCK);
    recover_interrupted(runsc, journal).await.map(drop)
}

/// Frees the GPU buffers, unless a checkpoint has begun since and may be filling them.
pub async fn after_resume(runsc: &Runsc, id: &str) {
    if let Ok(state) = runsc.state(id).await
        && let Ok(Some(_)) = Bundle::of(&state)
        && let Ok(_lock) = Journal::lock(runsc, &state)
    {
        Bundle::tidy_exchange(runsc, id).await;
    }
}

/// That storage may be why the checkpoint was killed, so it cannot hold us for long.
fn remove_data(context: &Context, Entry { snapshot, token, .. }: Entry) {
    // Its own, which no watchdog looks at.
    let unwatched = Context::new(context.settings().clone());
    let (done, ended) = crossbeam_channel::bounded::<()>(0);
    let _ = std::thread::Builder::new().spawn(move || {
        match token {
            // Without credentials, it is left to a prune.
            Some(token) => drop(crate::remote::remove_unfinished(&unwatched, &snapshot, token)),
            None => crate::store::remove_unfinished(&unwatched, &snapshot),
        }
        drop(done);
    });
    let _ = ended.recv_timeout(REMOVAL_TIMEOUT);
}
