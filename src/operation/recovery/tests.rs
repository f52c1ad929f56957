//! Every kind of checkpoint is killed at every step, on a real journal and a model of the container.

use std::time::Duration;

use super::plan::{Found, Undo, plan};
use crate::operation::checkpoint::steps::{Shape, Step};
use crate::operation::journal::{Journal, Pending, PendingUndo};
use crate::runsc::Status;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Container {
    status: Status,
    is_connected: bool,
    /// Whether the hook has run with `save`, and not yet with `resume`.
    is_prepared: bool,
    has_tasks: bool,
}

impl Container {
    fn new(status: Status) -> Self {
        Self { status, is_connected: true, is_prepared: false, has_tasks: true }
    }

    fn pause(&mut self) {
        assert_eq!(self.status, Status::Running);
        self.status = Status::Paused;
    }

    fn resume(&mut self) {
        assert_eq!(self.status, Status::Paused, "a second resume crashes the sandbox");
        (self.status, self.is_prepared) = (if self.has_tasks { Status::Running } else { Status::Stopped }, false);
    }

    fn take(&mut self, step: Step, shape: Shape) {
        match step {
            Step::RunHook => self.is_prepared = true,
            Step::Pause => self.pause(),
            Step::Save => self.is_connected = !shape.cuts_off_network,
            Step::KillTasks => self.has_tasks = false,
            Step::Resume => self.resume(),
            _ => {}
        }
    }

    fn recover(&mut self, journal: &Journal) {
        for undo in plan(journal.pending(), Some(Found { status: self.status, is_superseded: false })) {
            match undo {
                Undo::Reconnect => self.is_connected = true,
                Undo::Pause => self.pause(),
                Undo::Resume => self.resume(),
                Undo::Forget => {}
                Undo::GiveUp => panic!("no resume has failed"),
            }
        }
    }
}

/// This process stands for the sandbox.
fn open(directory: &tempfile::TempDir) -> Option<Journal> {
    Journal::try_lock(&directory.path().join("journal"), std::process::id() as i32).unwrap()
}

fn begin(directory: &tempfile::TempDir) -> Journal {
    let journal = open(directory).unwrap();
    journal.begin("a", ("/snapshot".as_ref(), None), Duration::ZERO).unwrap();
    journal
}

fn shapes() -> impl Iterator<Item = Shape> {
    let shape = |bits: u32| {
        let [has_hook, pauses, precopies, cuts_off_network, leaves_running] =
            [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
        Shape { has_hook, pauses, precopies, precopies_gpu: precopies, cuts_off_network, leaves_running }
    };
    // A hook is refused for a container that is found paused, and only one that ends is cut off.
    (0..32)
        .map(shape)
        .filter(|shape| (shape.pauses || !shape.has_hook) && !(shape.cuts_off_network && shape.leaves_running))
}

#[test]
fn a_kill_at_any_step_leaves_the_container_as_it_was_or_a_whole_snapshot() {
    for shape in shapes() {
        let (steps, before) =
            (shape.steps(), Container::new(if shape.pauses { Status::Running } else { Status::Paused }));
        for (last, has_taken_effect) in (0..steps.len()).flat_map(|last| [(last, false), (last, true)]) {
            let (directory, mut container) = (tempfile::tempdir().unwrap(), before);
            let journal = begin(&directory);
            for (number, step) in steps[..=last].iter().enumerate() {
                step.note_undo(shape, &journal).unwrap();
                if number < last || has_taken_effect {
                    container.take(*step, shape);
                }
            }
            drop(journal);
            container.recover(&open(&directory).unwrap());
            let case = format!("{shape:?} at {:?}, {has_taken_effect}", steps[last]);
            if container.has_tasks {
                assert_eq!(container, before, "{case}");
            } else {
                assert!(!shape.leaves_running && steps[..last].contains(&Step::AwaitPublishing), "{case}");
                assert_eq!(container.status, if shape.pauses { Status::Stopped } else { Status::Paused }, "{case}");
            }
        }
    }
}

#[test]
fn a_resume_is_not_repeated_and_the_pause_of_another_is_left_alone() {
    let plan =
        |undo, status, is_superseded| plan(Pending { undo, reconnect: false }, Some(Found { status, is_superseded }));
    assert_eq!(plan(PendingUndo::Resuming, Status::Paused, false), [Undo::GiveUp]);
    assert_eq!(plan(PendingUndo::Resuming, Status::Running, false), [Undo::Forget]);
    assert_eq!(plan(PendingUndo::BrokenHook, Status::Paused, false), []);
    for undo in [PendingUndo::Resume, PendingUndo::HookResume, PendingUndo::Resuming] {
        assert_eq!([plan(undo, Status::Paused, true), plan(undo, Status::Stopped, false)], [[Undo::Forget]; 2]);
    }
}

#[test]
fn the_network_is_given_back_even_if_runsc_does_not_answer() {
    assert_eq!(plan(Pending { undo: PendingUndo::Resume, reconnect: true }, None), [Undo::Reconnect]);
}

#[test]
fn a_checkpoint_that_was_taken_over_can_neither_block_nor_disturb_the_next() {
    let directory = tempfile::tempdir().unwrap();
    let stalled = begin(&directory);
    let successor = stalled.take_over().unwrap();
    assert!(open(&directory).is_none());
    drop(successor);
    let next = begin(&directory);
    assert!(stalled.set_pending_undo(PendingUndo::Resume).is_err() && stalled.set_reconnect_pending(true).is_err());
    drop(stalled);
    assert!(next.entry().is_some() && open(&directory).is_none());
}

#[test]
fn a_lock_that_outlasts_its_killed_holder_is_waited_for() {
    let directory = tempfile::tempdir().unwrap();
    // The `sleep` stands for a child that has yet to start its program.
    let script = "mkdir journal; exec 9<journal; flock 9; printf $$ >journal/holder; sleep 0.3 &";
    assert!(std::process::Command::new("sh").args(["-ec", script]).current_dir(&directory).status().unwrap().success());
    let journal = open(&directory);
    assert!(journal.is_some() && open(&directory).is_none());
}
