//! runsc runs the hook and brings the GPU back after its `restore` or `checkpoint` has returned,
//! and a save that meets either fails.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::context::watchdog::Wait;
use crate::operation::recovery::RESUME_TIMEOUT;
use crate::runsc::messages::Complaint;
use crate::runsc::{Runsc, State, Status};

/// A state is read again if it is older than this.
const STATE_LIFETIME: Duration = Duration::from_millis(100);

/// The container's state, once any restore of it has ended.
pub async fn state_after_restore(runsc: &Runsc, id: &str) -> Result<State> {
    let runsc = &runsc.cancellable();
    // Started beside `state`, since it seldom has anything to wait for.
    let mut command = runsc.without_log().wait_for_restore(id);
    crate::sys::process::die_with_parent(&mut command);
    let restore = runsc.start(command, Duration::ZERO).await?;
    let state = match runsc.state(id).await {
        Ok(state) if state.status == Status::Running => state,
        // In a paused container the hook would never end.
        other => {
            restore.kill().await;
            return other;
        }
    };
    let (read, _wait) = (Instant::now(), Wait::for_command(&runsc.context, "the container's restore", RESUME_TIMEOUT));
    let outcome = restore.finish().await;
    runsc.context.check()?;
    match outcome {
        Err(error) if Complaint::RestoreFailed.is_in(&error) => {
            Err(error.context(format!("the restore of {id:?} has failed; delete the container, and restore it again")))
        }
        _ if read.elapsed() > STATE_LIFETIME => runsc.state(id).await,
        _ => Ok(state),
    }
}
