//! Reads streams back. A chunk goes into a private buffer, is checked against its hash, and only
//! then is copied to where it is wanted.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::Builder;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, select_biased, unbounded};
use parking_lot::Mutex;

use super::elsewhere::{Elsewhere, Part, Window};
use super::pack_files::Files;
use super::plan::{self, Plan, Shape};
use super::snapshot::{Home, Snapshot};
use crate::disk::{Buffer, IoMethod, Pool, Restrictions, TransferError};
use crate::error::Damage;
use crate::host::{Role, Seat, memory_headroom};
use crate::meter::Counter;
use crate::store::format::stream::Stream;
use crate::sys::{self, MIB};

const BUFFER: usize = 2 * MIB;
/// 64 MiB in all. During a restore this counts against the sandbox's memory limit.
const BUFFERS: usize = 32;
const MIN_BUFFERS: usize = 8;
/// Over a network a request costs more, so it is larger: 128 MiB in all, where there is room.
const REMOTE_BUFFER: usize = 4 * MIB;

/// Where loaded bytes go. Positions count from the start of the loaded range. Calls come from
/// several threads, in any order, and never overlap.
pub trait Target: Send + Sync {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()>;

    fn write_zeros(&self, range: Range<u64>) -> Result<()>;

    /// Once this fails, what has not been read yet is not.
    fn check_wanted(&self) -> Result<()> {
        Ok(())
    }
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

struct Job {
    plan: Plan,
    priority: Priority,
    load: Arc<Load>,
}

enum Step {
    /// The worker reads too: from memory, or from elsewhere.
    Read(Job),
    Deliver(Job, Buffer, Result<(), TransferError>),
}

/// Loads of one priority are served in order.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Priority {
    Awaited,
    Background,
    /// For what is needed only once the rest is there.
    Last,
}

enum Source {
    Files(Files),
    Elsewhere(Arc<dyn Elsewhere>, Window),
}

struct Shared {
    snapshot: Arc<Snapshot>,
    source: Source,
    pool: Pool,
    seat: OnceLock<Seat>,
}

pub struct Loader {
    shared: Arc<Shared>,
    shape: Shape,
    /// By priority.
    queues: [Sender<Job>; 3],
}

impl Loader {
    pub fn start(snapshot: Arc<Snapshot>, restrictions: Restrictions) -> Result<Self> {
        let (source, shape, buffers, workers) = match &snapshot.home {
            Home::Directory { index_file, .. } => {
                let files = Files::open(&snapshot, index_file, restrictions)?;
                let shape = Shape { buffer: BUFFER, one_pack: files.engine.is_ordered() };
                // More workers than cores, since making a huge page sleeps in the kernel.
                (Source::Files(files), shape, BUFFERS, (2 * Self::threads()).clamp(6, BUFFERS / 2))
            }
            Home::Elsewhere(source) => {
                let room = memory_headroom(Path::new("/"), std::process::id() as i32).unwrap_or(u64::MAX);
                let sizes = snapshot.sizes();
                let is_tight =
                    room.saturating_sub(sizes.image_bytes - sizes.zero_bytes) < (4 * BUFFERS * REMOTE_BUFFER) as u64;
                let buffers = if is_tight { BUFFERS * BUFFER / REMOTE_BUFFER } else { BUFFERS };
                (
                    Source::Elsewhere(source.clone(), Window::new()),
                    Shape { buffer: REMOTE_BUFFER, one_pack: false },
                    buffers,
                    buffers,
                )
            }
        };
        // Where the workers read, a job is picked only when one of them is free for it.
        let steps =
            if matches!(&source, Source::Files(files) if files.in_memory) { bounded(workers / 2) } else { unbounded() };
        let shared =
            Arc::new(Shared { snapshot, source, pool: Pool::new(buffers, shape.buffer)?, seat: OnceLock::new() });
        let (channels, (steps, ready)) = ([(); 3].map(|()| unbounded()), steps);
        let (queues, inboxes) = (channels.clone().map(|(sender, _)| sender), channels.map(|(_, inbox)| inbox));
        for _ in 0..workers {
            let (shared, ready) = (shared.clone(), ready.clone());
            Builder::new().name("verify".into()).spawn(move || ready.iter().for_each(|step| shared.work(step)))?;
        }
        let dispatcher = shared.clone();
        Builder::new().name("dispatch".into()).spawn(move || dispatcher.dispatch(&inboxes, &steps))?;
        Ok(Self { shared, shape, queues })
    }

    pub(in crate::store) fn threads() -> usize {
        sys::cores().min(BUFFERS / 2)
    }

    /// From now on it shares the host with the other restores.
    pub fn sit_at(&self, seat: Seat) {
        self.shared.seat.get_or_init(|| seat);
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.shared.snapshot
    }

    pub fn io_method(&self) -> IoMethod {
        match &self.shared.source {
            Source::Files(files) if files.in_memory => IoMethod { engine: "memory".into(), direct: false },
            Source::Files(files) => files.engine.method(),
            Source::Elsewhere(..) => IoMethod { engine: "network".into(), direct: false },
        }
    }

    /// Starts loading a range inside `stream`. `done` runs once, when the target will not be touched again.
    pub fn load(
        &self,
        stream: &Stream,
        range: Range<u64>,
        priority: Priority,
        target: Arc<dyn Target>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let load = Arc::new(Load { target: Some(target), outcome: Mutex::new((None, Some(Box::new(done)))) });
        for plan in plan::cut(stream.extents_in(range), &self.shared.snapshot.index.chunks, self.shape) {
            if self.queues[priority as usize].send(Job { plan, priority, load: load.clone() }).is_err() {
                load.outcome.lock().0 = Some(anyhow!("the loader has stopped"));
            }
        }
    }

    pub fn load_and_wait(&self, stream: &Stream, range: Range<u64>, target: Arc<dyn Target>) -> Result<()> {
        let (sender, outcome) = bounded(1);
        self.load(stream, range, Priority::Background, target, move |outcome| drop(sender.send(outcome)));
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

impl Shared {
    /// Waits for room before it picks a job, so that an awaited one can overtake until the last moment.
    fn dispatch(&self, queues: &[Receiver<Job>; 3], steps: &Sender<Step>) {
        loop {
            self.seat.get().into_iter().for_each(|seat| self.pool.share_with(seat.others(Role::Restore), MIN_BUFFERS));
            let buffer = match &self.source {
                Source::Files(files) => (!files.in_memory).then(|| self.pool.take()),
                Source::Elsewhere(_, window) => {
                    window.await_room();
                    None
                }
            };
            let is_held_back = matches!(&self.source, Source::Elsewhere(_, window) if !window.admits_background());
            let next = match is_held_back.then(|| queues[0].recv_timeout(Duration::from_millis(2))) {
                Some(Ok(job)) => Ok(job),
                Some(Err(RecvTimeoutError::Timeout)) => continue,
                _ => {
                    select_biased! { recv(queues[0]) -> job => job, recv(queues[1]) -> job => job, recv(queues[2]) -> job => job }
                }
            };
            let Ok(job) = next.or_else(|_| queues[1].recv()).or_else(|_| queues[2].recv()) else { return };
            if let Some(Err(error)) = job.load.target.as_ref().map(|target| target.check_wanted()) {
                job.load.outcome.lock().0.get_or_insert(error);
            }
            match (&self.source, buffer) {
                // After a failure, the rest of a load is of no use.
                _ if job.load.outcome.lock().0.is_some() => {}
                (Source::Files(files), Some(buffer)) => {
                    let (reads, steps) = (job.plan.reads(&self.snapshot.index.chunks), steps.clone());
                    files.submit(
                        buffer,
                        reads,
                        Box::new(move |buffer, outcome| drop(steps.send(Step::Deliver(job, buffer, outcome)))),
                    );
                }
                (source, _) => {
                    if let Source::Elsewhere(_, window) = source {
                        window.enter(job.plan.buffer_used, job.priority == Priority::Awaited);
                    }
                    let _ = steps.send(Step::Read(job));
                }
            }
        }
    }

    fn work(&self, step: Step) {
        let (outcome, job) = match step {
            Step::Deliver(job, buffer, read) => {
                (read.map_err(read_failure).and_then(|()| self.deliver(&job, &buffer)), job)
            }
            // Taken only now, the buffer is the one that this core has just used.
            Step::Read(job) => (self.read_and_deliver(&job, self.pool.take()), job),
        };
        if let Err(error) = outcome {
            job.load.outcome.lock().0.get_or_insert(error);
        }
    }

    fn read_and_deliver(&self, job: &Job, mut buffer: Buffer) -> Result<()> {
        let reads = job.plan.reads(&self.snapshot.index.chunks);
        let (source, window) = match &self.source {
            Source::Files(files) => {
                files.read_now(&mut buffer, reads).map_err(read_failure)?;
                return self.deliver(job, &buffer);
            }
            Source::Elsewhere(source, window) => (source, window),
        };
        let fetch = |mut rest: &mut [u8], afresh| {
            let part = |read: &plan::Read| {
                Some(Part {
                    pack: self.snapshot.index.packs[read.pack],
                    offset: read.offset,
                    bytes: rest.split_off_mut(..read.span.len())?,
                })
            };
            source.read(&mut reads.iter().filter_map(part).collect::<Vec<_>>(), afresh)
        };
        let (began, fetched) = (Instant::now(), fetch(&mut buffer, false));
        window.leave(job.plan.buffer_used, began);
        match fetched.map(|()| self.deliver(job, &buffer))? {
            // It may be the cache's or the network's. Delivering the intact chunks twice does no harm.
            Err(error) if error.is::<Damage>() => fetch(&mut buffer, true).and_then(|()| self.deliver(job, &buffer)),
            outcome => outcome,
        }
    }

    fn deliver(&self, Job { plan, load, .. }: &Job, buffer: &[u8]) -> Result<()> {
        let Some(target) = &load.target else { return Ok(()) };
        for &(id, at) in &plan.chunks {
            let chunk = &self.snapshot.index.chunks[id as usize];
            let mut copies = plan.copies.iter().filter(|(of, ..)| *of == id);
            let place = |content: &[u8]| {
                copies.try_for_each(|(_, span, position)| target.write(*position, &content[span.clone()]))
            };
            let named = |damage| Damage { file: self.snapshot.pack_path(chunk.pack), ..damage };
            chunk.open(&buffer[at..at + chunk.size()], Path::new(""), place).map_err(named)??;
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
