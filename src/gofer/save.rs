//! The gofer's side of a save: the sentry's three files become streams of a snapshot.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::datagram::Limits;
use super::exchange::Completer;
use super::{ClientFile, Image, ImageFile, PAGES_FILE, Submission};
use crate::disk::Direction;
use crate::ranges;
use crate::store::{Layout, Stream, Writer};
use crate::sys::files::data_ranges;
use crate::sys::{MIB, PAGE};
use crate::workers::Background;

/// Two slots in the sentry's 8 MiB, so that it fills one while we store the other.
const STATE_LIMITS: Limits = Limits { io_bytes: 4 * MIB as u32, ranges: 1, parallel: 2 };
/// A page write only tells us ranges, so it may be large.
const PAGES_LIMITS: Limits = Limits { io_bytes: 1024 * MIB as u32, ranges: 4096, parallel: 4 };

/// What runs beside the save of the pages.
pub trait Companion: Send + Sync {
    /// The hook and the GPU checkpoint are over, and every task is paused.
    fn paused(&self) -> Result<()>;

    /// The last moment at which the sandbox is certain to be paused.
    fn before_release(&self) -> Result<()>;
}

pub struct Save {
    pub writer: Arc<Writer>,
    pub companion: Arc<dyn Companion>,
}

impl Image for Save {
    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        let writer = self.writer.clone();
        writer.check()?;
        Ok(match name {
            PAGES_FILE => Arc::new(Pages { writer, companion: self.companion.clone(), state: Mutex::default() }),
            _ => Arc::new(State { name, writer, contents: Mutex::default() }),
        })
    }

    fn report(&self, error: anyhow::Error) {
        self.writer.fail(format!("{error:#}"));
    }
}

/// A file that passes through the sentry's reused slots, so each write is stored at once.
struct State {
    name: &'static str,
    writer: Arc<Writer>,
    contents: Mutex<(Vec<File>, Stream)>,
}

impl ImageFile for State {
    fn limits(&self) -> Limits {
        STATE_LIMITS
    }

    fn register(&self, client: ClientFile) -> Result<()> {
        self.contents.lock().0.push(client.file);
        Ok(())
    }

    fn submit(&self, Submission { client_file, ranges, .. }: Submission, completer: Completer) {
        let (files, stream) = &mut *self.contents.lock();
        let layout = self.writer.scan(&files[client_file], &ranges, 1, &AtomicBool::new(false));
        completer.complete(layout.map(|layout| {
            ranges.iter().for_each(|range| layout.append(range.clone(), stream));
            ranges::total(&ranges)
        }));
    }

    fn finalize(&self) -> Result<()> {
        self.writer.add_stream(self.name, std::mem::take(&mut self.contents.lock().1))
    }
}

/// The pages, which stay as they are until Finalize is answered. The sentry submits a run only
/// after its one-thread scan has reached the run's end, so we read the main memory file at once
/// on all cores, and use the submissions only to say what the stream consists of.
struct Pages {
    writer: Arc<Writer>,
    companion: Arc<dyn Companion>,
    state: Mutex<PagesState>,
}

#[derive(Default)]
struct PagesState {
    main_pass: Option<Background<Result<Layout>>>,
    files: Vec<Arc<File>>,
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
            self.companion.paused()?;
            let (writer, file) = (self.writer.clone(), file.clone());
            state.main_pass = Some(Background::spawn("scan", move |stop| {
                writer.scan(&file, &data_ranges(&file)?, Writer::threads(), stop.flag())
            })?);
        }
        state.files.push(file);
        state.allowance += size;
        Ok(())
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        completer.complete(self.writer.check().and_then(|()| self.state.lock().note(submission)));
    }

    fn finalize(&self) -> Result<()> {
        let PagesState { main_pass, files, submitted, .. } = std::mem::take(&mut *self.state.lock());
        let Some(main_pass) = main_pass else { bail!("the sandbox saved no memory") };
        let mut layouts = vec![main_pass.finish()??];
        // The others hold file contents on a disk, of which only the submitted part is wanted.
        for (number, file) in files.iter().enumerate().skip(1) {
            let wanted = submitted.iter().filter(|(file, _)| *file == number).map(|(_, range)| range.clone());
            let wanted = ranges::cover(wanted, PAGE as u64);
            layouts.push(self.writer.scan(file, &wanted, Writer::threads(), &AtomicBool::new(false))?);
        }
        let mut stream = Stream::default();
        submitted.into_iter().for_each(|(file, range)| layouts[file].append(range, &mut stream));
        self.companion.before_release()?;
        self.writer.check()?;
        self.writer.add_stream(PAGES_FILE, stream)
    }
}

impl PagesState {
    fn note(&mut self, Submission { client_file, ranges, .. }: Submission) -> Result<u64> {
        let total = ranges::total(&ranges);
        ensure!(total <= self.allowance, "the sandbox submitted more pages than it has");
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

/// A save that is made to fail once the sandbox is paused, and stores nothing. runsc has no other
/// way to run only the save hook, or to end a paused container as a checkpoint would.
#[derive(Clone, Default)]
pub struct Refusal {
    reached_pause: Arc<AtomicBool>,
}

impl Refusal {
    /// Whether all that comes before the pause succeeded.
    pub fn reached_pause(&self) -> bool {
        self.reached_pause.load(SeqCst)
    }
}

impl Image for Refusal {
    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        Ok(Arc::new(RefusedFile((name == PAGES_FILE).then(|| self.clone()))))
    }

    fn report(&self, _: anyhow::Error) {}
}

struct RefusedFile(Option<Refusal>);

impl ImageFile for RefusedFile {
    fn limits(&self) -> Limits {
        // Small writes let the sentry learn of the failure before it has encoded much.
        Limits { io_bytes: PAGE as u32, ranges: 1, parallel: 1 }
    }

    fn register(&self, _: ClientFile) -> Result<()> {
        let Some(refusal) = &self.0 else { return Ok(()) };
        refusal.reached_pause.store(true, SeqCst);
        bail!("runsnap ends this save on purpose")
    }

    fn submit(&self, _: Submission, completer: Completer) {
        drop(completer);
    }
}
