//! Reads streams back. A chunk goes into a private buffer, is checked against its hash, and only
//! then is copied to where it is wanted.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::Builder;

use anyhow::{Context, Result, anyhow, bail};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::index::Chunk;
use super::snapshot::Snapshot;
use super::stream::{ChunkId, Content, Extent, Stream};
use crate::disk::{
    Buffer, Direction, DiskFile, Engine, IoMethod, Pool, Request, Restrictions, Transfer, TransferError,
};
use crate::error::Damage;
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
    /// Spans of the buffer, each with its position in the target.
    copies: Vec<(Range<usize>, u64)>,
    copied: usize,
    zeros: Vec<Range<u64>>,
}

struct Job {
    plan: Plan,
    load: Arc<Load>,
}

enum Step {
    Read(Job, Buffer),
    Deliver(Job, Buffer, Result<(), TransferError>),
}

struct Shared {
    snapshot: Arc<Snapshot>,
    engine: Engine,
    packs: Vec<Arc<DiskFile>>,
}

pub struct Loader {
    shared: Arc<Shared>,
    jobs: Sender<Job>,
}

impl Loader {
    /// Opens every pack now, so that the directory may be removed while pages still load.
    pub fn start(snapshot: Arc<Snapshot>, restrictions: Restrictions) -> Result<Self> {
        let engine = Engine::for_directory(&File::open(&snapshot.path)?, restrictions)?;
        let open = |pack| snapshot.open_pack(pack).map(|(file, path)| engine.adopt(file, path));
        let packs = snapshot.index.packs.iter().map(open).collect::<Result<_>>()?;
        let shared = Arc::new(Shared { snapshot, engine, packs });

        let (jobs, queue) = unbounded();
        let (steps, ready) = unbounded();
        for _ in 0..sys::cores().min(BUFFERS / 2) {
            let (shared, ready) = (shared.clone(), ready.clone());
            Builder::new().name("verify".into()).spawn(move || shared.work(&ready))?;
        }
        let (dispatcher, pool) = (shared.clone(), Pool::new(BUFFERS, BUFFER)?);
        Builder::new().name("dispatch".into()).spawn(move || dispatcher.dispatch(&queue, &pool, &steps))?;
        Ok(Self { shared, jobs })
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.shared.snapshot
    }

    pub fn io_method(&self) -> IoMethod {
        self.shared.engine.method()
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
                let size = chunks[chunk as usize].len as usize;
                let find = |plan: &Plan| plan.chunks.iter().rfind(|(id, _)| *id == chunk).map(|(_, at)| *at);
                // Repeats of one chunk need no room, but are still shared out among the workers.
                if plan.copied >= 2 * BUFFER || (find(&plan).is_none() && plan.buffer_used + size > BUFFER) {
                    plans.push(std::mem::take(&mut plan));
                }
                let start = find(&plan).unwrap_or_else(|| {
                    plan.chunks.push((chunk, plan.buffer_used));
                    plan.buffer_used += size;
                    plan.buffer_used - size
                }) + offset as usize;
                plan.copies.push((start..start + len as usize, position));
                plan.copied += len as usize;
            }
        }
        position += len;
    }
    plans.push(plan);
    plans
}

impl Shared {
    fn dispatch(&self, queue: &Receiver<Job>, pool: &Pool, steps: &Sender<Step>) {
        for job in queue {
            let buffer = pool.take();
            if self.engine.is_inline() {
                let _ = steps.send(Step::Read(job, buffer));
            } else {
                let steps = steps.clone();
                self.read(job, buffer, move |step| drop(steps.send(step)));
            }
        }
    }

    fn work(self: &Arc<Self>, ready: &Receiver<Step>) {
        ready.iter().for_each(|step| self.take(step));
    }

    fn take(self: &Arc<Self>, step: Step) {
        match step {
            Step::Read(job, buffer) => {
                let shared = self.clone();
                self.read(job, buffer, move |step| shared.take(step));
            }
            Step::Deliver(job, buffer, read) => {
                if let Err(error) = read.map_err(read_failure).and_then(|()| self.deliver(&job, &buffer)) {
                    job.load.outcome.lock().0.get_or_insert(error);
                }
            }
        }
    }

    fn read(&self, job: Job, buffer: Buffer, then: impl FnOnce(Step) + Send + 'static) {
        let mut transfers = Vec::<Transfer>::new();
        for &(id, at) in &job.plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            let (file, position, end) = (&self.packs[chunk.pack as usize], chunk.span().start, at + chunk.len as usize);
            match transfers.last_mut() {
                Some(last) if Arc::ptr_eq(&last.file, file) && last.position + last.span.len() as u64 == position => {
                    last.span.end = end;
                }
                _ => transfers.push(Transfer { file: file.clone(), position, span: at..end }),
            }
        }
        let done = Box::new(move |buffer, outcome| then(Step::Deliver(job, buffer, outcome)));
        self.engine.submit(Request { direction: Direction::Read, buffer, transfers, done });
    }

    fn deliver(&self, Job { plan, load }: &Job, buffer: &[u8]) -> Result<()> {
        for &(id, at) in &plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            if blake3::hash(&buffer[at..at + chunk.len as usize]) != chunk.hash {
                let problem = format!("the {} bytes from there do not match their hash", chunk.len);
                bail!(Damage::new(&self.packs[chunk.pack as usize].path, chunk.offset.into(), problem));
            }
        }
        let Some(target) = &load.target else { return Ok(()) };
        plan.copies.iter().try_for_each(|(span, position)| target.write(*position, &buffer[span.clone()]))?;
        plan.zeros.iter().try_for_each(|range| target.write_zeros(range.clone()))
    }
}

fn read_failure(error: TransferError) -> anyhow::Error {
    match error.cause.kind() {
        ErrorKind::UnexpectedEof => Damage::new(&error.path, error.position, "it ends early").into(),
        _ => error.into(),
    }
}
