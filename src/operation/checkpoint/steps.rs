//! The steps of a checkpoint in their order, and how each is undone. `execution` takes them.
//!
//! A plain `runsc checkpoint` kills the sandbox even if the save fails. So we pause, save with
//! `--leave-running`, and end the container only once the snapshot is durable.

use crate::operation::journal::{Journal, PendingUndo};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Have the running workload show its GPU memory to the host, and store that.
    PrecopyGpu,
    /// Wait until storing the running workload's memory has stopped paying.
    Precopy,
    /// Wait for the answers about the sandbox that a save would disturb.
    Survey,
    /// Keep a task that reads a host's FIFO from freezing the pause or the save.
    UnblockFifos,
    /// Begin the save, which runs the hook and is then held. A hook cannot run in a paused sandbox.
    RunHook,
    /// Close the gate, at which other commands wait.
    HoldCommands,
    Pause,
    /// Serve `runsc checkpoint --leave-running` to its end. The sandbox stays paused whatever happens.
    Save,
    /// Sync the packs and write the index and the manifest, on another thread.
    StartPublishing,
    AwaitPublishing,
    /// runsc refuses to kill a paused container. A save that fails kills its tasks as a successful
    /// one would, and they exit when they are resumed, without another instruction.
    KillTasks,
    /// What its sockets would say as they close is not in the snapshot.
    DisableInterfaces,
    /// It returns once the GPU is back and the hook has run.
    Resume,
    ReleaseCommands,
    AwaitExit,
}

/// What decides the steps of one checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub precopies: bool,
    pub precopies_gpu: bool,
    pub has_hook: bool,
    /// Not a container that was found paused, which stays so.
    pub pauses: bool,
    /// Whether the save drops the sandbox's incoming packets.
    pub cuts_off_network: bool,
    pub leaves_running: bool,
}

impl Shape {
    pub fn steps(self) -> Vec<Step> {
        let Self { precopies, has_hook, pauses, leaves_running, .. } = self;
        let (always, ends) = (true, !leaves_running);
        let all = [
            (Step::PrecopyGpu, self.precopies_gpu),
            (Step::Precopy, precopies),
            (Step::Survey, always),
            (Step::UnblockFifos, has_hook),
            (Step::RunHook, has_hook),
            (Step::HoldCommands, always),
            (Step::UnblockFifos, always),
            (Step::Pause, pauses),
            (Step::Save, always),
            (Step::StartPublishing, always),
            (Step::Resume, leaves_running && pauses),
            (Step::ReleaseCommands, leaves_running),
            (Step::AwaitPublishing, always),
            (Step::KillTasks, ends),
            (Step::DisableInterfaces, ends),
            (Step::Resume, ends && pauses),
            (Step::AwaitExit, ends && pauses),
        ];
        all.into_iter().filter_map(|(step, applies)| applies.then_some(step)).collect()
    }
}

impl Step {
    /// Before the step is taken. What has been written needs no note: without a manifest, recovery removes it.
    pub fn note_undo(self, shape: Shape, journal: &Journal) -> std::io::Result<()> {
        match self {
            Self::RunHook => journal.set_pending_undo(PendingUndo::HookResume),
            Self::Pause if !shape.has_hook => journal.set_pending_undo(PendingUndo::Resume),
            Self::Save if shape.cuts_off_network => journal.set_reconnect_pending(true),
            _ => Ok(()),
        }
    }
}
