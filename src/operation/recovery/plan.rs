//! What to undo, as a function of the journal.

use crate::operation::journal::{Pending, PendingUndo};
use crate::runsc::Status;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Undo {
    /// Let the sandbox's packets through again.
    Reconnect,
    /// Only so that there can be a resume, which runs the other half of a hook.
    Pause,
    Resume,
    /// The pause never happened, is over, or has become somebody else's.
    Forget,
    /// A resume has failed, and a second one could crash the sandbox.
    GiveUp,
}

/// The container as recovery finds it, once nothing of the checkpoint is going on.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub status: Status,
    /// Whether somebody else has paused or resumed it since the checkpoint did.
    pub is_superseded: bool,
}

/// Whether the plan depends on the container, which costs a command to ask.
pub fn needs_container(Pending { undo, .. }: Pending) -> bool {
    !matches!(undo, PendingUndo::Nothing | PendingUndo::BrokenHook)
}

/// Without `found`, it is only what does not depend on that.
pub fn plan(pending: Pending, found: Option<Found>) -> Vec<Undo> {
    let of_pause: &[Undo] = match found.filter(|_| needs_container(pending)) {
        None => &[],
        Some(Found { is_superseded: true, .. }) => &[Undo::Forget],
        Some(Found { status, .. }) => match (pending.undo, status) {
            (PendingUndo::HookResume, Status::Running) => &[Undo::Pause, Undo::Resume],
            (PendingUndo::HookResume | PendingUndo::Resume, Status::Paused) => &[Undo::Resume],
            (PendingUndo::Resuming, Status::Paused) => &[Undo::GiveUp],
            _ => &[Undo::Forget],
        },
    };
    pending.reconnect.then_some(Undo::Reconnect).into_iter().chain(of_pause.iter().copied()).collect()
}
