//! Resuming a container, which runs its hook and brings its GPU back.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::operation::checkpoint::hook;
use crate::operation::checkpoint::saver::Saver;
use crate::operation::journal::{Journal, PendingUndo};
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::flags::Flags;
use crate::runsc::messages::Complaint;

/// runsc's default for a hook, which sticks to the sandbox, and the drop-in's longest wait.
pub const RESUME_TIMEOUT: Duration = Duration::from_secs(1200);
pub const AFTER_FAILED_RESUME: &str = "if its workload is silent, run plain `runsc resume`. If it answers, leave it be: \
                                   runsc lists it as paused, and another resume would crash it";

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

pub fn saver(runsc: &Runsc, journal: &Journal, id: &str, timeout: Duration) -> Result<Saver> {
    // runsc's root may be full.
    let saver = |scratch: &Path| Saver::new(runsc, id, scratch, timeout);
    saver(&journal.path).or_else(|_| saver(&std::env::temp_dir()))
}
