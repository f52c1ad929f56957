//! Seeing a restore to its end. runsc loads pages and brings the GPU back after its `restore` has returned,
//! and if that fails it kills the sandbox and tells the cause only to `runsc wait --restore`.

use std::ffi::OsString;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::gpu::bundle::Bundle;
use crate::operation::{helper, suspend};
use crate::runsc::messages::{self, Complaint};
use crate::runsc::{Runsc, Status};

/// Our `argv[0]` in that role.
pub const NAME: &str = "runsnap-restore-watcher";
const LAST_WORDS: Duration = Duration::from_secs(5);
const START_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("the restore of {0:?} has failed, and its sandbox was killed")]
struct RestoreFailed(String);

/// Returns once the GPU is back and the last page loaded. The gofer and the drop-in have the deadlines.
pub async fn wait(runsc: &Runsc, id: &str) -> Result<()> {
    let runsc = &runsc.without_log();
    let outcome = runsc.start(runsc.wait_for_restore(id), Duration::MAX).await?.finish().await;
    // A restore kills what `runsc exec` had started, buffer or not.
    if let Ok(state) = runsc.state(id).await {
        if outcome.is_ok() {
            let resumed = suspend::resume_if_due(runsc, &state).await;
            resumed.context("its GPU did not come back").map_err(|error| error.context(RestoreFailed(id.into())))?;
        }
        Bundle::release_dead_buffers(runsc, &state).await;
    }
    outcome.map(drop).map_err(|error| {
        if Complaint::RestoreFailed.is_in(&error) {
            messages::explain_cuda(error, "its GPU did not come back").context(RestoreFailed(id.into()))
        } else {
            error.context(format!(
                "the sandbox of {id:?} has ended before its restore was confirmed, \
                 as it does if its gofer is killed or its memory limit is too low"
            ))
        }
    })
}

/// Starts a process that waits, and that outlives us. It reports as a gofer does.
pub fn spawn(runsc: &Runsc, id: &str, stderr: Option<File>) -> Result<helper::Helper> {
    helper::spawn(NAME, runsc, id, stderr).context("cannot start the process that watches the restore")
}

/// Watches while `restore` runs, which lasts as long as the container does.
pub async fn beside<T>(runsc: &Runsc, id: &str, stderr: Option<File>, restore: impl Future<Output = T>) -> T {
    let running = async {
        loop {
            tokio::time::sleep(START_POLL).await;
            // With no deadline, since runsc may answer only when the restore has got that far.
            let state = runsc.state_within(id, Duration::MAX).await;
            if state.is_ok_and(|state| !matches!(state.status, Status::Creating | Status::Created)) {
                break;
            }
        }
    };
    let mut restore = std::pin::pin!(restore);
    let watcher = tokio::select! {
        outcome = &mut restore => return outcome,
        () = running => spawn(runsc, id, stderr),
    };
    let outcome = restore.await;
    if let Ok(watcher) = watcher {
        // It may be about to say why the container has ended.
        watcher.wait_at_most(LAST_WORDS).await;
    }
    outcome
}

/// The body of that process.
pub fn run(words: &[OsString]) -> Result<()> {
    let (runsc, id) = helper::arguments(words)?;
    crate::sys::threads::block_on(async {
        let Err(error) = wait(&runsc, &id).await else { return Ok(()) };
        // Whoever has deleted the container does not need to hear that it has ended.
        if error.is::<RestoreFailed>() || runsc.existing(&id).await.is_some() {
            helper::alarm(&runsc, None).raise(error);
        }
        Ok(())
    })
}
