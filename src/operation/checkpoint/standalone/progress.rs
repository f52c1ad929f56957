//! What the files of one save share.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;

use crate::gofer::save::SaveObserver;
use crate::runsc::completeness::Sample;
use crate::sys::threads::{Background, spawn_pool};

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Progress {
    tasks: Mutex<Option<Sender<Task>>>,
    pub sandbox: OnceLock<i32>,
    pub precopy: Mutex<Option<Background<()>>>,
    /// Each file that was opened, and once it is finalized, what is needed to check it.
    pub files: Mutex<BTreeMap<&'static str, Option<Sample>>>,
}

impl Progress {
    /// Before the process is confined. The sandbox's pid is known only after it has spoken, so one
    /// thread keeps its rights until the pause.
    pub fn start() -> Result<Self> {
        let (tasks, inbox) = bounded::<Task>(0);
        spawn_pool("privileged", 1, move || inbox.into_iter().for_each(|task| task()))?;
        Ok(Self { tasks: Mutex::new(Some(tasks)), ..Self::default() })
    }

    pub fn with_rights<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, outcome) = bounded(1);
        let tasks = self.tasks.lock().clone().context("a file was opened after the pause")?;
        tasks.send(Box::new(move || drop(sender.send(work())))).ok().context("a thread of the gofer has crashed")?;
        Ok(outcome.recv()?)
    }
}

impl SaveObserver for Progress {
    fn paused(&self) -> Result<()> {
        self.tasks.lock().take();
        self.precopy.lock().take();
        Ok(())
    }
}
