//! The gofer's side of a save: the sentry's files become streams of a snapshot.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::datagram::Limits;
use super::mapped_source::MappedSource;
use super::session::Completer;
use super::state_file::StateFile;
use super::{ClientFile, Image, ImageFile, Kind, PAGES_FILE, STATE_FILE, Submission};
use crate::context::Context;
use crate::disk::Direction;
use crate::store::{Layout, Source, Stream, Writer};
use crate::sys::files::data_ranges;
use crate::sys::ranges;
use crate::sys::threads::Background;
use crate::sys::{MIB, PAGE};

/// A page write only tells us ranges, so it may be large.
const PAGES_LIMITS: Limits = Limits { io_bytes: 1024 * MIB as u32, ranges: 4096, parallel: 4 };

/// 64 TiB, in as many separate runs as would take 1.5 GiB to remember.
const MAX_PAGES_FILE: u64 = 1 << 46;
const MAX_RUNS: usize = 1 << 26;

/// What runs beside the save of the pages.
pub trait SaveObserver: Send + Sync {
    /// Whether `header_written` is to be called. That makes the state file slower.
    fn awaits_header(&self) -> bool {
        false
    }

    /// The hook and the GPU checkpoint are over and the tasks are stopped, but the sentry still takes a `pause`.
    fn header_written(&self) -> Result<()> {
        Ok(())
    }

    /// The sentry has begun on the pages, and every task is paused.
    fn paused(&self) -> Result<()>;

    /// The last moment at which the sandbox is certain to be paused. Gets the main memory's bytes that are not zeros.
    fn before_release(&self, _memory_bytes: u64) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub struct Save {
    pub kind: Kind,
    pub writer: Arc<Writer>,
    pub observer: Arc<dyn SaveObserver>,
}

impl Image for Save {
    fn context(&self) -> &Context {
        self.writer.context()
    }

    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        let writer = self.writer.clone();
        Ok(match name {
            PAGES_FILE => {
                Arc::new(Pages { kind: self.kind, writer, observer: self.observer.clone(), state: Mutex::default() })
            }
            _ => Arc::new(StateFile::open(name, writer, (name == STATE_FILE).then(|| self.observer.clone()))?),
        })
    }

    fn report(&self, error: anyhow::Error) {
        self.writer.fail(&error);
    }
}

/// The pages, which stay as they are until Finalize is answered. The sentry submits a run only
/// after its one-thread scan has reached the run's end, so we read the main memory file at once
/// on all cores, and use the submissions only to say what the stream consists of.
struct Pages {
    kind: Kind,
    writer: Arc<Writer>,
    observer: Arc<dyn SaveObserver>,
    state: Mutex<PagesState>,
}

#[derive(Default)]
struct PagesState {
    main_pass: Option<Background<Result<Layout>>>,
    /// Each with the size that was claimed for it.
    files: Vec<(Arc<File>, u64)>,
    /// How much more may be submitted: no page is saved twice.
    allowance: u64,
    submitted: Vec<(usize, Range<u64>)>,
}

impl ImageFile for Pages {
    fn limits(&self) -> Limits {
        PAGES_LIMITS
    }

    fn register(&self, ClientFile { file, size, .. }: ClientFile) -> Result<()> {
        let (file, mut state) = (Arc::new(file), self.state.lock());
        if state.files.is_empty() {
            self.writer.mark();
            self.writer.stop_yielding();
            self.observer.paused()?;
        }
        if state.files.is_empty() && self.kind == Kind::Sandbox {
            let (writer, file) = (self.writer.clone(), file.clone());
            state.main_pass = Some(Background::spawn("scan", move |stop| {
                let mapped = MappedSource::new(&file);
                let source = mapped.as_ref().map_or(&*file as &dyn Source, |mapped| mapped);
                writer.scan_memory(source, &data_ranges(&file)?, Writer::threads(), stop)
            })?);
        }
        state.files.push((file, size));
        state.allowance = MAX_PAGES_FILE.min(state.allowance + size);
        Ok(())
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        completer.complete(self.writer.check().and_then(|()| self.state.lock().note(submission)));
    }

    fn finalize(&self) -> Result<()> {
        let PagesState { main_pass, files, submitted, .. } = std::mem::take(&mut *self.state.lock());
        ensure!(!files.is_empty(), "the sandbox saved no memory");
        let mut layouts = main_pass.map(|pass| pass.finish()?).into_iter().collect::<Result<Vec<_>>>()?;
        // The others hold file contents on a disk, of which only the submitted part is wanted.
        for (number, (file, _)) in files.iter().enumerate().skip(layouts.len()) {
            let wanted = submitted.iter().filter(|(file, _)| *file == number).map(|(_, range)| range.clone());
            let wanted = ranges::cover(wanted, PAGE as u64);
            layouts.push(self.writer.scan_memory(&**file, &wanted, Writer::threads(), &CancellationToken::new())?);
        }
        // What was cut off would pass for holes, and so for zeros.
        let is_whole = |(file, size): &(Arc<File>, u64)| file.metadata().is_ok_and(|metadata| metadata.len() >= *size);
        ensure!(files.iter().all(is_whole), "the sandbox's memory has shrunk during the save");
        let (mut stream, mut memory_bytes) = (Stream::default(), 0);
        for (file, range) in &submitted {
            let stored = layouts[*file].append(range.clone(), &mut stream);
            memory_bytes += if *file == 0 { stored } else { 0 };
        }
        self.observer.before_release(memory_bytes)?;
        self.writer.check()?;
        self.writer.add_memory(PAGES_FILE, stream, submitted)
    }
}

impl PagesState {
    fn note(&mut self, Submission { client_file, ranges, .. }: Submission) -> Result<u64> {
        let total = ranges::total(&ranges);
        ensure!(total <= self.allowance, "the sandbox submitted more pages than it has");
        ensure!(self.submitted.len() < MAX_RUNS, "the sandbox submitted more than {MAX_RUNS} runs of pages");
        self.allowance -= total;
        for range in ranges {
            ensure!((range.start | range.end).is_multiple_of(PAGE as u64), "the sandbox submitted part of a page");
            match self.submitted.last_mut() {
                Some((file, last)) if *file == client_file && last.end == range.start => last.end = range.end,
                _ => self.submitted.push((client_file, range)),
            }
        }
        Ok(total)
    }
}
