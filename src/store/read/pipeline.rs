//! The loader's threads. One picks jobs and starts their reads; the others verify and deliver. A chunk
//! goes into a private buffer, is checked against its hash, and only then is copied to its target.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::Builder;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, select_biased, unbounded};

use super::fetcher::Fetcher;
use super::job::{Job, Priority};
use super::pack_files::Files;
use super::plan::Read;
use super::snapshot::Snapshot;
use crate::disk::{Buffer, Pool, TransferError};
use crate::error::Damage;
use crate::host::{Role, Seat};
use crate::meter::Counter;

/// What a restore keeps, however many others there are.
const MIN_BUFFERS: usize = 8;
const HOLD_BACK: Duration = Duration::from_millis(2);

pub enum Source {
    Files(Files),
    Elsewhere(Fetcher),
}

pub struct Pipeline {
    pub snapshot: Arc<Snapshot>,
    pub source: Source,
    pub pool: Pool,
    pub seat: OnceLock<Seat>,
}

enum Step {
    /// The worker reads too: from memory, or from elsewhere.
    Read(Job),
    Deliver(Job, Buffer, Result<(), TransferError>),
}

impl Pipeline {
    /// Returns a queue for each priority. The threads end when those are dropped and done.
    pub fn start(self: &Arc<Self>, workers: usize) -> Result<[Sender<Job>; 3]> {
        // Where the workers read, a job is picked only when one of them is free for it.
        let is_in_memory = matches!(&self.source, Source::Files(files) if files.in_memory);
        let (steps, ready) = if is_in_memory { bounded(workers / 2) } else { unbounded() };
        for _ in 0..workers {
            let (pipeline, ready) = (self.clone(), ready.clone());
            Builder::new().name("verify".into()).spawn(move || ready.iter().for_each(|step| pipeline.work(step)))?;
        }
        let channels = [(); 3].map(|()| unbounded());
        let (pipeline, inboxes) = (self.clone(), channels.clone().map(|(_, inbox)| inbox));
        Builder::new().name("dispatch".into()).spawn(move || pipeline.dispatch(&inboxes, &steps))?;
        Ok(channels.map(|(queue, _)| queue))
    }

    /// Waits for room before it picks a job, so that an awaited one can overtake until the last moment.
    fn dispatch(&self, queues: &[Receiver<Job>; 3], steps: &Sender<Step>) {
        loop {
            if let Some(seat) = self.seat.get() {
                self.pool.share_with(seat.others(Role::Restore), MIN_BUFFERS);
            }
            match &self.source {
                Source::Files(files) if files.in_memory => {
                    let Some(job) = next_wanted(queues, || true) else { return };
                    let _ = steps.send(Step::Read(job));
                }
                Source::Files(files) => {
                    let buffer = self.pool.take();
                    let Some(job) = next_wanted(queues, || true) else { return };
                    let (reads, steps) = (self.reads(&job), steps.clone());
                    let done = move |buffer, outcome| drop(steps.send(Step::Deliver(job, buffer, outcome)));
                    files.submit(buffer, reads, Box::new(done));
                }
                Source::Elsewhere(Fetcher { window, .. }) => {
                    window.await_room();
                    let Some(job) = next_wanted(queues, || window.admits_background()) else { return };
                    window.enter(job.plan.buffer_used, job.priority == Priority::Awaited);
                    let _ = steps.send(Step::Read(job));
                }
            }
        }
    }

    fn reads(&self, job: &Job) -> Vec<Read> {
        job.plan.reads(&self.snapshot.index.chunks, |_| true)
    }

    fn work(&self, step: Step) {
        match step {
            Step::Deliver(job, buffer, read) => {
                job.load.note(read.map_err(read_failure).and_then(|()| self.deliver(&job, &buffer)));
            }
            // Taken only now, the buffer is the one that this core has just used.
            Step::Read(job) => job.load.note(self.read_and_deliver(&job, self.pool.take())),
        }
    }

    fn read_and_deliver(&self, job: &Job, mut buffer: Buffer) -> Result<()> {
        let fetcher = match &self.source {
            Source::Files(files) => {
                files.read_now(&mut buffer, self.reads(job)).map_err(read_failure)?;
                return self.deliver(job, &buffer);
            }
            Source::Elsewhere(fetcher) => fetcher,
        };
        let (began, index) = (Instant::now(), &self.snapshot.index);
        let fetched = fetcher.fetch(index, &job.plan, &mut buffer);
        fetcher.window.leave(job.plan.buffer_used, began);
        fetched?;
        match self.deliver(job, &buffer) {
            // It may be the cache's or the network's. Delivering the intact chunks twice does no harm.
            Err(error) if error.is::<Damage>() => {
                fetcher.fetch_afresh(index, &job.plan, &mut buffer)?;
                self.deliver(job, &buffer)
            }
            outcome => outcome,
        }
    }

    fn deliver(&self, Job { plan, load, .. }: &Job, buffer: &[u8]) -> Result<()> {
        for &(id, at) in &plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            let mut copies = plan.copies.iter().filter(|(of, ..)| *of == id);
            let place = |content: &[u8]| {
                copies.try_for_each(|(_, span, position)| load.target.write(*position, &content[span.clone()]))
            };
            let named = |damage| Damage { file: self.snapshot.pack_path(chunk.pack), ..damage };
            chunk.open(&buffer[at..at + chunk.size()], Path::new(""), place).map_err(named)??;
        }
        Counter::Loaded.add(plan.copied as u64);
        plan.zeros.iter().try_for_each(|range| load.target.write_zeros(range.clone()))
    }
}

/// The most urgent job. None once the queues are closed and empty.
fn next_wanted([awaited, background, last]: &[Receiver<Job>; 3], admits_background: impl Fn() -> bool) -> Option<Job> {
    loop {
        let next = match (!admits_background()).then(|| awaited.recv_timeout(HOLD_BACK)) {
            Some(Ok(job)) => Ok(job),
            Some(Err(RecvTimeoutError::Timeout)) => continue,
            _ => {
                select_biased! { recv(awaited) -> job => job, recv(background) -> job => job, recv(last) -> job => job }
            }
        };
        let job = next.or_else(|_| background.recv()).or_else(|_| last.recv()).ok()?;
        if job.load.is_wanted() {
            return Some(job);
        }
    }
}

fn read_failure(error: TransferError) -> anyhow::Error {
    match error.cause.kind() {
        ErrorKind::UnexpectedEof => Damage::new(&error.path, error.position, "it ends early").into(),
        _ => error.into(),
    }
}
