//! Reads streams back. A chunk goes into a private buffer, is checked against its hash, and only
//! then is copied to where it is wanted.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::Builder;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::chunk::Chunk;
use super::snapshot::Snapshot;
use super::stream::{ChunkId, Content, Extent, Stream};
use crate::disk::{
    self, Buffer, Direction, DiskFile, Engine, IoMethod, Pool, Request, Restrictions, Transfer, TransferError,
};
use crate::error::Damage;
use crate::meter::Counter;
use crate::sys::cache::{Readership, cached_share};
use crate::sys::{self, MIB};

const BUFFER: usize = 2 * MIB;
/// 64 MiB in all. During a restore this counts against the sandbox's memory limit.
const BUFFERS: usize = 32;

/// Where loaded bytes go. Positions count from the start of the loaded range. Calls come from
/// several threads, in any order, and never overlap.
pub trait Target: Send + Sync {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()>;

    fn write_zeros(&self, range: Range<u64>) -> Result<()>;
}

/// An empty file that takes a whole stream.
struct NewFile(File);

impl Target for NewFile {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all_at(bytes, position)?)
    }

    fn write_zeros(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}

type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// One call of `load`. It reports when its last job lets go of it.
struct Load {
    target: Option<Arc<dyn Target>>,
    outcome: Mutex<(Option<anyhow::Error>, Option<Done>)>,
}

impl Drop for Load {
    fn drop(&mut self) {
        self.target = None;
        let (failure, done) = std::mem::take(self.outcome.get_mut());
        let failure = failure.or_else(|| std::thread::panicking().then(|| anyhow!("a loading thread has crashed")));
        if let Some(done) = done {
            done(failure.map_or(Ok(()), Err));
        }
    }
}

/// One buffer's worth of a load.
#[derive(Default)]
struct Plan {
    /// Each chunk with its offset in the buffer.
    chunks: Vec<(ChunkId, usize)>,
    buffer_used: usize,
    /// Spans of chunks, each with its position in the target.
    copies: Vec<(ChunkId, Range<usize>, u64)>,
    copied: usize,
    zeros: Vec<Range<u64>>,
}

struct Job {
    plan: Plan,
    load: Arc<Load>,
}

enum Step {
    Read(Job),
    Deliver(Job, Buffer, Result<(), TransferError>),
}

struct Shared {
    snapshot: Arc<Snapshot>,
    engine: Engine,
    packs: Vec<Arc<DiskFile>>,
    /// Whether a read is only a memory copy, best made by the core that then hashes the bytes.
    in_memory: bool,
    pool: Pool,
    readership: Readership,
}

pub struct Loader {
    shared: Arc<Shared>,
    jobs: Sender<Job>,
}

impl Loader {
    pub fn start(snapshot: Arc<Snapshot>, restrictions: Restrictions) -> Result<Self> {
        let engine = Engine::for_directory(&snapshot.index_file, restrictions)?;
        let adopt = |(number, file): (u32, &Arc<File>)| engine.adopt(file.clone(), snapshot.pack_path(number));
        let packs: Vec<_> = (0..).zip(snapshot.pack_files()).map(adopt).collect();
        let in_memory = engine.is_inline() || is_mostly_cached(&packs);
        let readership = Readership::join(snapshot.index_file.try_clone()?);
        let shared =
            Arc::new(Shared { snapshot, engine, packs, in_memory, pool: Pool::new(BUFFERS, BUFFER)?, readership });
        if in_memory {
            shared.go_buffered();
        }

        let (jobs, queue) = unbounded();
        let (steps, ready) = unbounded();
        // More than cores, since making a huge page sleeps in the kernel.
        for _ in 0..(2 * Self::threads()).clamp(6, BUFFERS / 2) {
            let (shared, ready) = (shared.clone(), ready.clone());
            Builder::new().name("verify".into()).spawn(move || shared.work(&ready))?;
        }
        let dispatcher = shared.clone();
        Builder::new().name("dispatch".into()).spawn(move || dispatcher.dispatch(&queue, &steps))?;
        Ok(Self { shared, jobs })
    }

    pub(super) fn threads() -> usize {
        sys::cores().min(BUFFERS / 2)
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.shared.snapshot
    }

    pub fn io_method(&self) -> IoMethod {
        let method = self.shared.engine.method();
        if self.shared.in_memory { IoMethod { engine: "memory".into(), ..method } } else { method }
    }

    /// Starts loading a range inside `stream`. Loads are served in order. `done` runs once, when
    /// the target will not be touched again.
    pub fn load(
        &self,
        stream: &Stream,
        range: Range<u64>,
        target: Arc<dyn Target>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let load = Arc::new(Load { target: Some(target), outcome: Mutex::new((None, Some(Box::new(done)))) });
        for plan in plan(stream.extents_in(range), &self.shared.snapshot.index.chunks) {
            if self.jobs.send(Job { plan, load: load.clone() }).is_err() {
                load.outcome.lock().0 = Some(anyhow!("the loader has stopped"));
            }
        }
    }

    pub fn load_and_wait(&self, stream: &Stream, range: Range<u64>, target: Arc<dyn Target>) -> Result<()> {
        let (sender, outcome) = bounded(1);
        self.load(stream, range, target, move |outcome| drop(sender.send(outcome)));
        outcome.recv()?
    }

    /// Writes a whole stream into an empty file.
    pub fn extract(&self, name: &str, file: File) -> Result<()> {
        let stream = self.snapshot().stream(name)?;
        file.set_len(stream.len())?;
        self.load_and_wait(stream, 0..stream.len(), Arc::new(NewFile(file)))
            .with_context(|| format!("cannot load {name}"))
    }
}

fn plan(extents: impl Iterator<Item = Extent>, chunks: &[Chunk]) -> Vec<Plan> {
    let (mut plans, mut plan, mut position) = (Vec::new(), Plan::default(), 0);
    for Extent { content, len } in extents {
        match content {
            Content::Zeros => plan.zeros.push(position..position + len),
            Content::Slice { chunk, offset } => {
                let size = chunks[chunk as usize].size();
                let is_new = |plan: &Plan| plan.chunks.iter().all(|(id, _)| *id != chunk);
                // Repeats and compressed chunks take little room, but are work to share out.
                if plan.copied >= 2 * BUFFER || (is_new(&plan) && plan.buffer_used + size > BUFFER) {
                    plans.push(std::mem::take(&mut plan));
                }
                if is_new(&plan) {
                    plan.chunks.push((chunk, plan.buffer_used));
                    plan.buffer_used += size;
                }
                plan.copies.push((chunk, offset as usize..offset as usize + len as usize, position));
                plan.copied += len as usize;
            }
        }
        position += len;
    }
    plans.push(plan);
    plans
}

/// O_DIRECT would read from the disk what is already in memory.
fn is_mostly_cached(packs: &[Arc<DiskFile>]) -> bool {
    let sample: Vec<_> = packs.iter().step_by(packs.len().div_ceil(32).max(1)).collect();
    let len = |pack: &&Arc<DiskFile>| pack.file.metadata().map_or(0.0, |facts| facts.len() as f64);
    sample.iter().map(|pack| len(pack) * (cached_share(&pack.file) - 0.5)).sum::<f64>() > 0.0
}

impl Shared {
    fn go_buffered(&self) {
        self.packs.iter().for_each(|pack| drop(pack.go_buffered()));
    }

    fn dispatch(&self, queue: &Receiver<Job>, steps: &Sender<Step>) {
        for job in queue {
            // Through the page cache, clones that start together read the disk once between them.
            if self.engine.method().direct && self.readership.has_others() {
                self.go_buffered();
            }
            if self.in_memory {
                let _ = steps.send(Step::Read(job));
            } else {
                let (buffer, transfers, steps) = (self.pool.take(), self.transfers(&job.plan), steps.clone());
                let done = Box::new(move |buffer, outcome| drop(steps.send(Step::Deliver(job, buffer, outcome))));
                self.engine.submit(Request { direction: Direction::Read, buffer, transfers, done });
            }
        }
    }

    fn work(&self, ready: &Receiver<Step>) {
        for step in ready {
            let (read, buffer, job) = match step {
                Step::Read(job) => {
                    // Taken only now, it is the one that this core has just used.
                    let mut buffer = self.pool.take();
                    (disk::transfer_now(Direction::Read, &mut buffer, &self.transfers(&job.plan)), buffer, job)
                }
                Step::Deliver(job, buffer, read) => (read, buffer, job),
            };
            let deliver = |()| Counter::WorkingMicroseconds.time(|| self.deliver(&job, &buffer));
            if let Err(error) = read.map_err(read_failure).and_then(deliver) {
                job.load.outcome.lock().0.get_or_insert(error);
            }
        }
    }

    fn transfers(&self, plan: &Plan) -> Vec<Transfer> {
        let mut transfers = Vec::new();
        for &(id, at) in &plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            let file = self.packs[chunk.pack as usize].clone();
            Transfer { file, position: chunk.offset.into(), span: at..at + chunk.size() }.append_to(&mut transfers);
        }
        transfers
    }

    fn deliver(&self, Job { plan, load }: &Job, buffer: &[u8]) -> Result<()> {
        let Some(target) = &load.target else { return Ok(()) };
        for &(id, at) in &plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            let mut copies = plan.copies.iter().filter(|(of, ..)| *of == id);
            let place = |content: &[u8]| {
                copies.try_for_each(|(_, span, position)| target.write(*position, &content[span.clone()]))
            };
            chunk.open(&buffer[at..at + chunk.size()], &self.packs[chunk.pack as usize].path, place)??;
        }
        Counter::Loaded.add(plan.copied as u64);
        plan.zeros.iter().try_for_each(|range| target.write_zeros(range.clone()))
    }
}

fn read_failure(error: TransferError) -> anyhow::Error {
    match error.cause.kind() {
        ErrorKind::UnexpectedEof => Damage::new(&error.path, error.position, "it ends early").into(),
        _ => error.into(),
    }
}
