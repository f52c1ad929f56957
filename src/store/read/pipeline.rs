//! The loader's threads. Workers verify and deliver, and a dispatcher keeps any disk or network busy.
//! A chunk goes into a private buffer, is checked, and only then is copied to its sink.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, select_biased, unbounded};

use super::fetcher::Fetcher;
use super::job::{Job, Priority};
use super::pack_files::Files;
use super::plan::Read;
use super::snapshot::Snapshot;
use crate::context::meter::Counter;
use crate::disk::{Buffer, Pool, TransferError};
use crate::error::Damage;
use crate::host::{Lease, Role};
use crate::store::format::chunk::Check;
use crate::store::format::codec::Codec;
use crate::store::format::stream::ChunkId;
use crate::sys::threads::spawn_pool;

/// What a restore keeps, however many others there are.
const MIN_BUFFERS: usize = 8;
const HOLD_BACK: Duration = Duration::from_millis(2);

pub enum Storage {
    /// A tmpfs or the page cache, where a read is only a copy.
    Memory(Arc<Files>),
    Disk(Arc<Files>),
    Remote(Arc<Fetcher>),
}

pub struct Pipeline {
    pub snapshot: Arc<Snapshot>,
    pub storage: Storage,
    pub pool: Pool,
    pub lease: OnceLock<Lease>,
}

/// By priority.
type Queues = [Receiver<Job>; 3];

enum Step {
    Fetch(Arc<Fetcher>, Job),
    Deliver(Job, Buffer, Result<(), TransferError>),
}

impl Pipeline {
    /// Returns a queue for each priority. The threads end when those are dropped and done.
    pub fn start(self: &Arc<Self>, workers: usize) -> Result<[Sender<Job>; 3]> {
        let channels = [(); 3].map(|()| unbounded());
        let queues = channels.clone().map(|(_, queue)| queue);
        match &self.storage {
            Storage::Memory(files) => {
                let files = files.clone();
                self.spawn("verify", workers, move |pipeline| pipeline.work_from_memory(&files, &queues))?;
            }
            Storage::Disk(files) => {
                let (files, steps) = (files.clone(), self.start_workers(workers)?);
                self.spawn("dispatch", 1, move |pipeline| pipeline.dispatch_reads(&files, &queues, &steps))?;
            }
            Storage::Remote(fetcher) => {
                let (fetcher, steps) = (fetcher.clone(), self.start_workers(workers)?);
                self.spawn("dispatch", 1, move |pipeline| pipeline.dispatch_fetches(&fetcher, &queues, &steps))?;
            }
        }
        Ok(channels.map(|(sender, _)| sender))
    }

    fn start_workers(self: &Arc<Self>, count: usize) -> Result<Sender<Step>> {
        let (steps, ready) = unbounded();
        self.spawn("verify", count, move |pipeline| ready.iter().for_each(|step| pipeline.work(step))).map(|()| steps)
    }

    fn spawn(self: &Arc<Self>, name: &str, count: usize, work: impl Fn(&Self) + Clone + Send + 'static) -> Result<()> {
        let pipeline = self.clone();
        Ok(spawn_pool(name, count, move || work(&pipeline))?)
    }

    fn take_buffer(&self) -> Buffer {
        if let Some(lease) = self.lease.get() {
            lease.note_progress();
            self.pool.share_with(lease.others(Role::Restore), MIN_BUFFERS);
        }
        self.pool.take()
    }

    /// Nothing needs to be in flight, so each worker picks its own jobs.
    fn work_from_memory(&self, files: &Files, queues: &Queues) {
        while let Some(job) = self.next_wanted(queues, || true) {
            // Taken only now, the buffer is the one that this core has just used.
            let mut buffer = self.take_buffer();
            let outcome = self.read_and_deliver(files, &job, &mut buffer);
            drop(buffer);
            job.finish(outcome);
        }
    }

    /// Waits for room before it picks a job, so that an awaited one can overtake until the last moment.
    fn dispatch_reads(&self, files: &Files, queues: &Queues, steps: &Sender<Step>) {
        loop {
            let buffer = self.take_buffer();
            let Some(job) = self.next_wanted(queues, || true) else { return };
            let (reads, steps) = (job.plan.reads(&self.snapshot.index.chunks, |_| true), steps.clone());
            let done = move |buffer, outcome| drop(steps.send(Step::Deliver(job, buffer, outcome)));
            files.submit(buffer, reads, Box::new(done));
        }
    }

    /// The same, with room on the link.
    fn dispatch_fetches(&self, fetcher: &Arc<Fetcher>, queues: &Queues, steps: &Sender<Step>) {
        let window = &fetcher.window;
        loop {
            window.await_room();
            let Some(job) = self.next_wanted(queues, || window.admits_background()) else { return };
            window.enter(job.plan.buffer_used, job.priority == Priority::Awaited);
            let _ = steps.send(Step::Fetch(fetcher.clone(), job));
        }
    }

    fn work(&self, step: Step) {
        match step {
            Step::Deliver(job, buffer, read) => {
                let outcome = read.map_err(read_failure).and_then(|()| self.deliver(&job, &buffer));
                drop(buffer);
                job.finish(outcome);
            }
            Step::Fetch(fetcher, job) => {
                let outcome = self.fetch_and_deliver(&fetcher, &job);
                job.finish(outcome);
            }
        }
    }

    /// One chunk at a time, so that each stays in the core's cache from its read to its copy.
    fn read_and_deliver(&self, files: &Files, job: &Job, buffer: &mut Buffer) -> Result<()> {
        let chunks = &self.snapshot.index.chunks;
        if self.skips_check(job) {
            files.read_now(job.plan.reads(chunks, |_| true), buffer).map_err(read_failure)?;
            return self.deliver(job, buffer);
        }
        for &(id, _) in &job.plan.chunks {
            let chunk = &chunks[id as usize];
            let read = Read { pack: chunk.pack as usize, offset: chunk.offset.into(), span: 0..chunk.size() };
            files.read_now([read], buffer).map_err(read_failure)?;
            self.deliver_chunk(job, id, buffer)?;
        }
        self.complete_delivery(job)
    }

    fn fetch_and_deliver(&self, fetcher: &Fetcher, job: &Job) -> Result<()> {
        let (mut buffer, index) = (self.take_buffer(), &self.snapshot.index);
        fetcher.fetch(index, &job.plan, &mut buffer)?;
        match self.deliver(job, &buffer) {
            // It may be the cache's or the network's. Delivering the intact chunks twice does no harm.
            Err(error) if error.is::<Damage>() => {
                fetcher.fetch_afresh(index, &job.plan, &mut buffer)?;
                self.deliver(job, &buffer)
            }
            outcome => outcome,
        }
    }

    /// A network is slow enough for our own check, which can also fetch again.
    fn skips_check(&self, Job { plan, load, .. }: &Job) -> bool {
        let is_plain = |(id, _): &(ChunkId, usize)| self.snapshot.index.chunks[*id as usize].codec == Codec::None;
        load.sink.verifies_itself() && !self.snapshot.is_remote() && plan.chunks.iter().all(is_plain)
    }

    fn deliver(&self, job: &Job, buffer: &[u8]) -> Result<()> {
        if self.skips_check(job) {
            job.plan
                .runs()
                .into_iter()
                .try_for_each(|(span, position)| job.load.sink.write(position, &buffer[span]))?;
        } else {
            job.plan.chunks.iter().try_for_each(|&(id, at)| self.deliver_chunk(job, id, &buffer[at..]))?;
        }
        self.complete_delivery(job)
    }

    /// What remains once a job's chunks are in place.
    pub(super) fn complete_delivery(&self, Job { plan, load, .. }: &Job) -> Result<()> {
        self.snapshot.context.meter().add(Counter::Loaded, plan.copied as u64);
        plan.zeros.iter().try_for_each(|range| load.sink.write_zeros(range.clone()))
    }

    /// The most urgent job. None once the queues are closed and empty.
    fn next_wanted(&self, [awaited, background, last]: &Queues, admits_background: impl Fn() -> bool) -> Option<Job> {
        loop {
            let next = match (!admits_background()).then(|| awaited.recv_timeout(HOLD_BACK)) {
                Some(Ok(job)) => Ok(job),
                Some(Err(RecvTimeoutError::Timeout)) => continue,
                _ => {
                    select_biased! { recv(awaited) -> job => job, recv(background) -> job => job, recv(last) -> job => job }
                }
            };
            let job = next.or_else(|_| background.recv()).or_else(|_| last.recv()).ok()?;
            if job.load.is_wanted(&self.snapshot.context) {
                return Some(job);
            }
        }
    }

    /// `stored` begins with the chunk as it lies in its pack.
    fn deliver_chunk(&self, Job { plan, load, .. }: &Job, id: ChunkId, stored: &[u8]) -> Result<()> {
        let chunk = &self.snapshot.index.chunks[id as usize];
        let mut copies = plan.copies.iter().filter(|(of, ..)| *of == id);
        let place = |content: &[u8]| {
            copies.try_for_each(|(_, span, position)| load.sink.write(*position, &content[span.clone()]))
        };
        let named = |damage| Damage { file: self.snapshot.pack_path(chunk.pack), ..damage };
        // A network is slower than the hash, and others may write to a bucket.
        let check = if load.sink.needs_hashes() || self.snapshot.is_remote() { Check::Full } else { Check::Quick };
        chunk.open(&stored[..chunk.size()], Path::new(""), check, place).map_err(named)?
    }
}

fn read_failure(error: TransferError) -> anyhow::Error {
    match error.cause.kind() {
        ErrorKind::UnexpectedEof => Damage::new(&error.path, error.position, "it ends early").into(),
        _ => error.into(),
    }
}
