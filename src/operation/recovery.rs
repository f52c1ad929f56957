//! Giving a container back after a checkpoint that failed, stalled or was killed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::checkpoint::hook;
use super::checkpoint::saver::Saver;
use super::journal::{Entry, Journal, PendingUndo, UnderWay};
use crate::context::watchdog::Wait;
use crate::error::WorkloadStuck;
use crate::gpu::bundle::Bundle;
use crate::runsc::control::Control;
use crate::runsc::flags::Flags;
use crate::runsc::messages::Complaint;
use crate::runsc::network::PacketSockets;
use crate::runsc::{Runsc, State, Status};

/// runsc's default for a hook, which sticks to the sandbox, and the drop-in's longest wait.
pub(super) const RESUME_TIMEOUT: Duration = Duration::from_secs(1200);
const AFTER_FAILED_RESUME: &str = "if its workload is silent, run plain `runsc resume`. If it answers, leave it be: \
                                   runsc lists it as paused, and another resume would crash it";
const POLL: Duration = Duration::from_millis(5);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns once the GPU is back and the hook has run.
pub async fn resume(runsc: &Runsc, journal: &Journal, id: &str) -> Result<()> {
    let timeout = RESUME_TIMEOUT.saturating_add(journal.entry().map_or(Duration::ZERO, |entry| entry.timeout));
    let call = runsc.start(runsc.command("resume", &Flags::default(), id), timeout).await?;
    let _ = journal.set_pending_undo(PendingUndo::Resuming);
    let outcome = match call.finish().await {
        Err(error) if Complaint::HookFailed.is_in(&error) && resume_without_hook(runsc, journal, id).await.is_ok() => {
            Err(error.context(hook::ResumeFailed))
        }
        Err(error) => return Err(error.context(format!("the container did not resume; {AFTER_FAILED_RESUME}"))),
        Ok(_) => Ok(()),
    };
    let _ = journal.set_pending_undo(PendingUndo::Nothing);
    outcome
}

/// After a failed hook the sandbox runs while runsc lists it as paused, and another `resume` would crash it.
async fn resume_without_hook(runsc: &Runsc, journal: &Journal, id: &str) -> Result<()> {
    ensure!(hook::replace(&saver(runsc, journal, id, Duration::ZERO)?).await, hook::STUCK);
    Control::connect(runsc, id)?.invoke("containerManager.Pause")?;
    runsc.call("resume", id).await.map(drop)
}

fn saver(runsc: &Runsc, journal: &Journal, id: &str, timeout: Duration) -> Result<Saver> {
    // runsc's root may be full.
    let saver = |scratch: &Path| Saver::new(runsc, id, scratch, timeout);
    saver(&journal.path).or_else(|_| saver(&std::env::temp_dir()))
}

/// No save may be going on in the sandbox. Says whether the container had to be resumed.
pub async fn run_pending_undo(runsc: &Runsc, journal: &Journal, id: &str) -> Result<bool> {
    let reconnect = || {
        let outcome = PacketSockets::of(journal.sandbox).and_then(|packet_sockets| packet_sockets.set_closed(false));
        outcome.context("the sandbox's network is still cut off; run `runsnap resume`")?;
        anyhow::Ok(journal.set_reconnect_pending(false)?)
    };
    let reconnected = journal.is_reconnect_pending().then(reconnect).transpose();
    let resumed = resume_if_pending(runsc, journal, id).await?;
    reconnected.map(|_| resumed)
}

async fn resume_if_pending(runsc: &Runsc, journal: &Journal, id: &str) -> Result<bool> {
    let pending_undo = journal.pending_undo();
    if matches!(pending_undo, PendingUndo::Nothing | PendingUndo::BrokenHook) {
        return Ok(false);
    }
    let status = runsc.state(id).await?.status;
    let is_ours = !journal.is_superseded(runsc, id, status);
    match (pending_undo, status) {
        (PendingUndo::HookResume, Status::Running) if is_ours => journal.pause(runsc, id).await?,
        (PendingUndo::HookResume | PendingUndo::Resume, Status::Paused) if is_ours => {}
        (PendingUndo::Resuming, Status::Paused) if is_ours => {
            bail!("resuming {id:?} after its last checkpoint failed; {AFTER_FAILED_RESUME}")
        }
        _ => return Ok(journal.set_pending_undo(PendingUndo::Nothing).map(|()| false)?),
    }
    resume(runsc, journal, id).await.map(|()| true)
}

/// Waits for what a checkpoint has left going, in runsc and in the sandbox, and then runs its pending undo.
pub async fn take_over(runsc: &Runsc, journal: &Journal, Entry { container, timeout, .. }: &Entry) -> Result<bool> {
    if !journal.sandbox_lives() {
        return Ok(false);
    }
    let resuming = if journal.pending_undo() == PendingUndo::Resuming { RESUME_TIMEOUT } else { Duration::ZERO };
    let wait = Wait::for_command("a runsc command of the last checkpoint", timeout.saturating_add(resuming));
    while !journal.call_lock.is_idle() {
        tokio::time::sleep(POLL).await;
    }
    drop(wait);
    if journal.pending_undo() != PendingUndo::Resuming {
        saver(runsc, journal, container, *timeout)?.wait_for_saves().await;
    }
    let resumed = match run_pending_undo(runsc, journal, container).await {
        Err(error) if error.is::<hook::ResumeFailed>() => true,
        outcome => outcome?,
    };
    Bundle::tidy_exchange(runsc, container).await;
    Ok(resumed)
}

/// Finishes what an earlier runsnap left in this journal. Says whether it resumed the container.
pub async fn recover_interrupted(runsc: &Runsc, journal: &Journal) -> Result<bool> {
    let Some(entry) = journal.entry().filter(|_| journal.pending_undo() != PendingUndo::BrokenHook) else {
        return Ok(false);
    };
    let outcome = take_over(&runsc.with_call_lock(journal.call_lock.clone()), journal, &entry).await;
    if outcome.is_ok() {
        journal.forget();
    }
    remove_data(entry.snapshot);
    outcome.map_err(|error| WorkloadStuck(format!("{error:#}")).into())
}

/// The same for sandboxes that have ended since.
pub async fn sweep(runsc: &Runsc) {
    for journal in Journal::orphans(runsc) {
        let _ = recover_interrupted(runsc, &journal).await;
    }
}

/// For `resume`. Says whether that has been done here.
pub async fn before_resume(runsc: &Runsc, id: &str) -> Result<bool> {
    if !Journal::any_exists(runsc) {
        return Ok(false);
    }
    sweep(runsc).await;
    let Ok(state @ State { pid: 1.., .. }) = runsc.state(id).await else { return Ok(false) };
    let (mut journal, mut has_waited) = (Journal::lock(runsc, &state), false);
    // It may be paused by its user, and then a checkpoint leaves it so.
    let wait = Wait::for_command("the container's checkpoint", RESUME_TIMEOUT);
    while journal.as_ref().is_err_and(anyhow::Error::is::<UnderWay>) && state.status == Status::Paused {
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
fn remove_data(snapshot: PathBuf) {
    let (done, ended) = crossbeam_channel::bounded::<()>(0);
    let _ = std::thread::Builder::new().spawn(move || {
        crate::context::watchdog::ignore_this_thread();
        crate::store::remove_unfinished(&snapshot);
        drop(done);
    });
    let _ = ended.recv_timeout(REMOVAL_TIMEOUT);
}
