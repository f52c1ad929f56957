//! The gofer's side of a restore: the sentry's reads are served from a snapshot's streams.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::datagram::Limits;
use super::destination::{Abandoned, Destination, Scatter};
use super::first_pages::FirstPages;
use super::priority::Prioritizer;
use super::session::Completer;
use super::{ClientFile, Image, ImageFile, Kind, PAGES_FILE, PAGES_METADATA_FILE, Submission};
use crate::context::Context;
use crate::disk::Direction;
use crate::store::{Loader, Priority};
use crate::sys::MIB;
use crate::sys::ranges;

const STATE_LIMITS: Limits = Limits { io_bytes: 2 * MIB as u32, ranges: 1, parallel: 4 };

/// Reads are large, so that few chunks straddle two and are verified twice. A page that somebody
/// waits for cannot be asked for until one of them has ended, so over a network they are smaller.
const PAGES_LIMITS: Limits = Limits { io_bytes: 16 * MIB as u32, ranges: 1024, parallel: 8 };
const REMOTE_LIMITS: Limits = Limits { io_bytes: 4 * MIB as u32, ranges: 1024, parallel: 24 };

/// The refusal that tells the sentry that the image is compressed. It is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the image is a single file")]
struct SingleFile;

pub struct Load<'a> {
    pub loader: Arc<Loader>,
    pub kind: Kind,
    /// Whether the sandbox's pages of zeros get memory at once.
    pub allocates_zeros: bool,
    pub first_pages: Arc<FirstPages>,
    pub on_client: &'a (dyn Fn(i32) + Sync),
    pub on_error: &'a (dyn Fn(anyhow::Error) + Sync),
}

impl Image for Load<'_> {
    fn context(&self) -> &Context {
        &self.loader.snapshot().context
    }

    fn direction(&self) -> Direction {
        Direction::Read
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        let streams = self.loader.snapshot().streams();
        if name == PAGES_METADATA_FILE && !streams.contains_key(name) && !streams.contains_key(PAGES_FILE) {
            return Err(SingleFile.into());
        }
        let allocates_zeros = self.allocates_zeros && name == PAGES_FILE;
        Ok(Arc::new(LoadedFile {
            allocates_zeros,
            first_pages: self.first_pages.clone(),
            ..LoadedFile::open(self.loader.clone(), name)?
        }))
    }

    fn client_connected(&self, pid: i32) {
        (self.on_client)(pid);
    }

    fn report(&self, error: anyhow::Error) {
        if !error.is::<SingleFile>() && !error.is::<Abandoned>() {
            (self.on_error)(error);
        }
    }
}

pub(super) struct LoadedFile {
    loader: Arc<Loader>,
    name: String,
    allocates_zeros: bool,
    first_pages: Arc<FirstPages>,
    destinations: Mutex<Vec<Arc<Destination>>>,
    prioritizer: Mutex<Prioritizer>,
}

impl LoadedFile {
    pub fn open(loader: Arc<Loader>, name: &str) -> Result<Self> {
        loader.snapshot().stream(name)?;
        Ok(Self {
            loader,
            name: name.into(),
            allocates_zeros: false,
            first_pages: Arc::default(),
            destinations: Mutex::default(),
            prioritizer: Mutex::default(),
        })
    }

    /// `done` gets the bytes loaded, which are fewer than asked for at the end of the stream.
    pub fn read(&self, submission: &Submission, done: impl FnOnce(Result<u64>) + Send + 'static) {
        let stream = &self.loader.snapshot().streams()[&self.name];
        let wanted = ranges::total(&submission.ranges);
        let range = submission.offset.min(stream.len())..(submission.offset + wanted).min(stream.len());
        let destination = self.destinations.lock()[submission.client_file].clone();
        let target = Scatter::new(destination, &submission.ranges, wanted == u64::from(self.limits().io_bytes));
        let len = ranges::len(&range);
        let priority = match self.name.as_str() {
            PAGES_FILE => self.prioritizer.lock().of(&range),
            // The driver cannot begin on its buffer before the pages of its process are there.
            _ if self.holds_memory() => Priority::Last,
            _ => Priority::Awaited,
        };
        if self.name == PAGES_FILE && priority == Priority::Awaited {
            self.first_pages.note(self.loader.chunks_in(stream, range.clone()));
        }
        self.loader.load(stream, range, priority, target, move |outcome| done(outcome.map(|()| len)));
    }

    fn holds_memory(&self) -> bool {
        let name = self.name.as_str();
        name == PAGES_FILE || ![Kind::Sandbox, Kind::Filesystem].iter().any(|kind| kind.files().contains(&name))
    }
}

impl ImageFile for LoadedFile {
    fn limits(&self) -> Limits {
        match (self.holds_memory(), self.loader.snapshot().is_remote()) {
            (false, _) => STATE_LIMITS,
            (true, false) => PAGES_LIMITS,
            (true, true) => REMOTE_LIMITS,
        }
    }

    fn register(&self, file: ClientFile) -> Result<()> {
        let mut destination = Destination::new(&self.loader.snapshot().context, file, self.holds_memory())?;
        destination.allocates_zeros = self.allocates_zeros;
        self.destinations.lock().push(Arc::new(destination));
        Ok(())
    }

    fn abandon(&self) {
        self.destinations.lock().iter().for_each(|destination| destination.abandon());
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        self.read(&submission, |outcome| completer.complete(outcome));
    }
}
