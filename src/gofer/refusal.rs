//! Images that store and serve nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Result, bail};

use super::{ClientFile, Completer, Image, ImageFile, Kind, Limits, PAGES_FILE, Submission};
use crate::context::Context;
use crate::disk::Direction;
use crate::sys::PAGE;

/// A save that is made to fail once the sandbox is paused. runsc has no other way to replace the
/// save hook, to end a paused container as a checkpoint would, or to wait for an earlier save.
#[derive(Clone)]
pub struct Refusal {
    context: Context,
    kind: Kind,
    reached_pause: Arc<AtomicBool>,
}

impl Refusal {
    pub fn new(context: &Context, kind: Kind) -> Self {
        Self { context: context.clone(), kind, reached_pause: Arc::default() }
    }

    /// Whether all that comes before the pause succeeded.
    pub fn reached_pause(&self) -> bool {
        self.reached_pause.load(SeqCst)
    }
}

impl Image for Refusal {
    fn context(&self) -> &Context {
        &self.context
    }

    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        Ok(Arc::new(RefusedFile { refusal: self.clone(), holds_pages: name == PAGES_FILE }))
    }

    fn report(&self, _: anyhow::Error) {}
}

struct RefusedFile {
    refusal: Refusal,
    holds_pages: bool,
}

impl ImageFile for RefusedFile {
    fn limits(&self) -> Limits {
        // Small writes let the sentry learn of the failure before it has encoded much.
        Limits { io_bytes: PAGE as u32, ranges: 1, parallel: 1 }
    }

    fn register(&self, _: ClientFile) -> Result<()> {
        if !self.holds_pages {
            return Ok(());
        }
        self.refusal.reached_pause.store(true, SeqCst);
        bail!("runsnap ends this save on purpose")
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        // The header comes before the pages, and a long spec makes it several writes.
        if !self.refusal.reached_pause() {
            completer.complete(Ok(crate::sys::ranges::total(&submission.ranges)));
        }
    }
}

/// An image that cannot be served. The reason reaches runsc's caller as the answer to `Open`.
pub struct Unavailable {
    pub context: Context,
    pub kind: Kind,
    pub direction: Direction,
    pub reason: String,
}

impl Image for Unavailable {
    fn context(&self) -> &Context {
        &self.context
    }

    fn direction(&self) -> Direction {
        self.direction
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn open(&self, _: &'static str) -> Result<Arc<dyn ImageFile>> {
        bail!("runsnap: {}", self.reason)
    }

    fn report(&self, _: anyhow::Error) {}
}
