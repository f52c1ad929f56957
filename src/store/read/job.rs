//! One buffer's worth of a load, and how a load reports its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Error, Result, anyhow};
use parking_lot::Mutex;

use super::plan::Plan;
use crate::context::Context;
use crate::store::sink::Sink;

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
    // Dropped first, so that the sink is not touched after the report.
    pub sink: Box<dyn Sink>,
    report: Report,
}

struct Report {
    failure: Mutex<Option<Error>>,
    /// A job that is dropped instead, as by a thread that crashes, fails the load.
    unfinished_jobs: AtomicUsize,
    done: Mutex<Option<Done>>,
}

type Done = Box<dyn FnOnce(Result<()>) + Send>;

impl Load {
    pub fn new(jobs: usize, sink: impl Sink + 'static, done: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        let done: Done = Box::new(done);
        let report = Report { failure: Mutex::default(), unfinished_jobs: jobs.into(), done: Some(done).into() };
        Self { sink: Box::new(sink), report }
    }

    /// After a failure, the rest of a load is of no use.
    pub fn is_wanted(&self, context: &Context) -> bool {
        self.note(context.check().and_then(|()| self.sink.check_wanted()));
        self.report.failure.lock().is_none()
    }

    /// The first failure is the one that is reported.
    fn note(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.report.failure.lock().get_or_insert(error);
        }
    }
}

impl Job {
    pub fn finish(self, outcome: Result<()>) {
        self.load.note(outcome);
        self.load.report.unfinished_jobs.fetch_sub(1, SeqCst);
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let outcome = match self.failure.get_mut().take() {
            Some(error) => Err(error),
            None if *self.unfinished_jobs.get_mut() > 0 => Err(anyhow!("a loading thread has crashed")),
            None => Ok(()),
        };
        if let Some(done) = self.done.get_mut().take() {
            done(outcome);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::sink::NewFile;

    #[test]
    fn a_load_succeeds_only_if_every_job_has_finished() {
        for finished in [1, 2] {
            let (sender, outcome) = crossbeam_channel::bounded(1);
            let sink = NewFile(tempfile::tempfile().unwrap());
            let load = Arc::new(Load::new(2, sink, move |outcome| sender.send(outcome).unwrap()));
            let jobs = [load.clone(), load].map(|load| Job { plan: Plan::default(), priority: Priority::Last, load });
            jobs.into_iter().take(finished).for_each(|job| job.finish(Ok(())));
            assert_eq!(outcome.try_recv().unwrap().is_ok(), finished == 2);
        }
    }
}
