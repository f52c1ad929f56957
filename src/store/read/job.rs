//! One buffer's worth of a load, and how a load reports its end.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use parking_lot::Mutex;

use super::plan::Plan;
use super::target::Target;

/// Loads of one priority are served in order.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Priority {
    Awaited,
    Background,
    /// For what is needed only once the rest is there.
    Last,
}

pub struct Job {
    pub plan: Plan,
    pub priority: Priority,
    pub load: Arc<Load>,
}

/// One call of `Loader::load`. It reports when its last job lets go of it.
pub struct Load {
    // Dropped first, so that the target is not touched after the report.
    pub target: Box<dyn Target>,
    report: Report,
}

struct Report {
    failure: Mutex<Option<Error>>,
    done: Mutex<Option<Done>>,
}

type Done = Box<dyn FnOnce(Result<()>) + Send>;

impl Load {
    pub fn new(target: impl Target + 'static, done: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        let report = Report { failure: Mutex::default(), done: Mutex::new(Some(Box::new(done))) };
        Self { target: Box::new(target), report }
    }

    /// The first failure is the one that is reported.
    pub fn note(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.report.failure.lock().get_or_insert(error);
        }
    }

    /// After a failure, the rest of a load is of no use.
    pub fn is_wanted(&self) -> bool {
        self.note(self.target.check_wanted());
        self.report.failure.lock().is_none()
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let outcome = match self.failure.get_mut().take() {
            Some(error) => Err(error),
            None if std::thread::panicking() => Err(anyhow!("a loading thread has crashed")),
            None => Ok(()),
        };
        if let Some(done) = self.done.get_mut().take() {
            done(outcome);
        }
    }
}
