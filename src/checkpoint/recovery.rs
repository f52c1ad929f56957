//! Giving a container back after a checkpoint that failed, stalled or was killed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::journal::{Debt, Entry, Journal};
use super::saver::Saver;
use crate::error::WorkloadStuck;
use crate::runsc::bundle::Bundle;
use crate::runsc::flags::Flags;
use crate::runsc::{Runsc, State};
use crate::watchdog::Wait;

/// runsc's default for a hook, which sticks to the sandbox, and the drop-in's longest wait.
pub(super) const RESUME_PATIENCE: Duration = Duration::from_secs(1200);
const REMOVAL_PATIENCE: Duration = Duration::from_secs(30);

/// Returns once the GPU is back and the hook has run.
pub async fn resume(runsc: &Runsc, journal: &Journal, id: &str) -> Result<()> {
    let patience = RESUME_PATIENCE.saturating_add(journal.entry().map_or(Duration::ZERO, |entry| entry.patience));
    let call = runsc.start(runsc.command("resume", &Flags::default(), id), patience).await?;
    let _ = journal.owe(Debt::Resuming);
    call.finish().await.context("the container did not resume; delete it, and restore it from a snapshot")?;
    let _ = journal.owe(Debt::Nothing);
    Ok(())
}

/// No save may be going on in the sandbox. Says whether the container had to be resumed.
pub async fn pay_debt(runsc: &Runsc, journal: &Journal, id: &str) -> Result<bool> {
    let debt = journal.debt();
    if debt == Debt::Nothing {
        return Ok(false);
    }
    match (debt, runsc.state(id).await?.status.as_str()) {
        (Debt::HookResume, "running") => drop(runsc.call("pause", id).await?),
        (Debt::HookResume | Debt::Resume, "paused") => {}
        (Debt::Resuming, "paused") => bail!(
            "resuming {id:?} after its last checkpoint failed, and another try can crash it; \
             if its workload is silent run plain `runsc resume`, and otherwise restore it from a snapshot"
        ),
        _ => return Ok(journal.owe(Debt::Nothing).map(|()| false)?),
    }
    resume(runsc, journal, id).await.map(|()| true)
}

/// Waits for what a checkpoint has left going, in runsc and in the sandbox, and then pays its debt.
pub async fn take_over(runsc: &Runsc, journal: &Journal, Entry { container, patience, .. }: &Entry) -> Result<bool> {
    if !journal.sandbox_lives() {
        return Ok(false);
    }
    let resuming = if journal.debt() == Debt::Resuming { RESUME_PATIENCE } else { Duration::ZERO };
    let wait = Wait::for_command("a runsc command of the last checkpoint", patience.saturating_add(resuming));
    while !journal.tether.is_slack() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drop(wait);
    if journal.debt() != Debt::Resuming {
        // runsc's root may be full.
        let saver = |scratch: &Path| Saver::new(runsc, container, scratch, *patience);
        saver(&journal.path).or_else(|_| saver(&std::env::temp_dir()))?.outwait_saves().await;
    }
    let resumed = pay_debt(runsc, journal, container).await?;
    Bundle::tidy_exchange(runsc, container).await;
    Ok(resumed)
}

/// Finishes what an earlier runsnap left in this journal. Says whether it resumed the container.
pub async fn put_right(runsc: &Runsc, journal: &Journal) -> Result<bool> {
    let Some(entry) = journal.entry() else { return Ok(false) };
    let outcome = take_over(&runsc.tethered(journal.tether.clone()), journal, &entry).await;
    if outcome.is_ok() {
        journal.forget();
    }
    remove_data(entry.snapshot);
    outcome.map_err(|error| WorkloadStuck(format!("{error:#}")).into())
}

/// The same for sandboxes that have ended since.
pub async fn sweep(runsc: &Runsc) {
    for journal in Journal::orphans(runsc) {
        let _ = put_right(runsc, &journal).await;
    }
}

/// For `resume`. Says whether that has been done here.
pub async fn before_resume(runsc: &Runsc, id: &str) -> Result<bool> {
    if !Journal::any_exists(runsc) {
        return Ok(false);
    }
    sweep(runsc).await;
    let Ok(state @ State { pid: 1.., .. }) = runsc.state(id).await else { return Ok(false) };
    let journal = Journal::lock(runsc, &state)?;
    let was_unfinished = journal.entry().is_some();
    Ok(put_right(runsc, &journal).await? || (was_unfinished && runsc.state(id).await?.status != "paused"))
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
        crate::watchdog::ignore_this_thread();
        crate::store::remove_unfinished(&snapshot);
        drop(done);
    });
    let _ = ended.recv_timeout(REMOVAL_PATIENCE);
}
