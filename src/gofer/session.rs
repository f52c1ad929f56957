//! The turn-taking on one open file's window: take submissions, hand back completions.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, Sender, unbounded};
use nix::libc::EIO;
use parking_lot::Mutex;

use super::datagram::{self, Completion, END_OF_FILE};
use super::flipcall::Window;
use super::{Image, ImageFile, Submission};
use crate::sys::ranges;

const HANDSHAKE: &[u8] = b"{}\n";
/// Requests in a row that carry nothing while nothing is in flight. The sentry sends a few at most.
const MAX_EMPTY_REQUESTS: u32 = 10_000;

/// Ends one submission. If it is dropped instead, the submission fails rather than hangs.
pub struct Completer {
    id: u32,
    wanted: u32,
    outcomes: Option<Sender<(Completion, Option<anyhow::Error>)>>,
}

impl Completer {
    /// Takes the bytes transferred. Fewer than were submitted means the end of the file.
    pub fn complete(mut self, outcome: Result<u64>) {
        self.send(outcome);
    }

    fn send(&mut self, outcome: Result<u64>) {
        let (bytes, errno, error) = match outcome {
            Ok(bytes) if bytes == u64::from(self.wanted) => (self.wanted, 0, None),
            Ok(bytes) => (bytes as u32, END_OF_FILE, None),
            // The sentry's page loader looks at the count alone, so a failure must claim nothing.
            Err(error) => (0, EIO, Some(error)),
        };
        if let Some(outcomes) = self.outcomes.take() {
            let _ = outcomes.send((Completion { id: self.id, bytes, errno }, error));
        }
    }
}

impl Drop for Completer {
    fn drop(&mut self) {
        if self.outcomes.is_some() {
            self.send(Err(anyhow::anyhow!("a transfer was abandoned")));
        }
    }
}

/// The submissions in flight. No two share an id or a byte.
#[derive(Default)]
struct InFlight {
    by_id: HashMap<u32, Submission>,
    /// The end of each range, by its client file and its start.
    ranges: BTreeMap<(usize, u64), u64>,
}

impl InFlight {
    fn len(&self) -> usize {
        self.by_id.len()
    }

    fn add(&mut self, submission: &Submission) -> Result<()> {
        let (id, file) = (submission.id, submission.client_file);
        ensure!(!self.by_id.contains_key(&id), "the sandbox reused the id {id} while it was in flight");
        for range in &submission.ranges {
            let before = self.ranges.range((file, 0)..(file, range.end)).next_back();
            ensure!(before.is_none_or(|(_, end)| *end <= range.start), "the sandbox submitted ranges that overlap");
            self.ranges.insert((file, range.start), range.end);
        }
        self.by_id.insert(id, submission.clone());
        Ok(())
    }

    fn remove(&mut self, id: u32) {
        let Some(Submission { client_file, ranges, .. }) = self.by_id.remove(&id) else { return };
        for range in ranges {
            self.ranges.remove(&(client_file, range.start));
        }
    }
}

struct Session<'a> {
    image: &'a dyn Image,
    file: &'a dyn ImageFile,
    window: &'a Window,
    in_flight: InFlight,
    sender: Sender<(Completion, Option<anyhow::Error>)>,
    outcomes: Receiver<(Completion, Option<anyhow::Error>)>,
}

/// Returns after a shutdown, a Finalize or a fatal error, with no transfer left in flight.
pub fn run(image: &dyn Image, file: &dyn ImageFile, window: &Window, file_sizes: &Mutex<Vec<u64>>) {
    let (sender, outcomes) = unbounded();
    let mut session = Session { image, file, window, in_flight: InFlight::default(), sender, outcomes };
    let outcome = session.serve_requests(file_sizes);
    session.collect(session.in_flight.len());
    if let Err(error) = outcome {
        image.context().log_for_sandbox(format_args!("a file of the image has failed: {error:#}"));
        image.report(error);
        window.send(&datagram::encode_reply(EIO, &[]), 0);
    }
}

impl Session<'_> {
    fn serve_requests(&mut self, file_sizes: &Mutex<Vec<u64>>) -> Result<()> {
        if self.window.receive().is_some() {
            self.window.send(HANDSHAKE, HANDSHAKE.len() as u32);
        }
        let mut empty_requests = 0;
        while let Some(count) = self.window.receive() {
            empty_requests = if count == 0 && self.in_flight.len() == 0 { empty_requests + 1 } else { 0 };
            ensure!(empty_requests < MAX_EMPTY_REQUESTS, "the sandbox floods the gofer with empty requests");
            let copy = |offset, bytes: &mut [u8]| self.window.read(offset, bytes);
            let request = datagram::decode(copy, count, self.image.direction(), self.file.limits(), &file_sizes.lock())
                .map_err(|error| error.context("the sandbox broke the protocol"))?;
            if request.finalize {
                ensure!(count == 0 && self.in_flight.len() == 0, "the sandbox finalized a file with writes in flight");
                self.file.finalize()?;
                self.window.send(&datagram::encode_reply(0, &[]), 0);
                break;
            }
            for submission in request.submissions {
                let (id, wanted) = (submission.id, ranges::total(&submission.ranges) as u32);
                self.in_flight.add(&submission)?;
                self.image.context().note_progress();
                self.file.submit(submission, Completer { id, wanted, outcomes: Some(self.sender.clone()) });
            }
            let minimum = request.min_completions as usize;
            ensure!(minimum <= self.in_flight.len(), "the sandbox waits for more transfers than it submitted");
            let completions = self.collect(minimum);
            self.window.send(&datagram::encode_reply(0, &completions), completions.len() as u32);
        }
        Ok(())
    }

    /// Waits for `minimum` completions, and adds any others that are ready.
    fn collect(&mut self, minimum: usize) -> Vec<Completion> {
        let settle = |(completion, error): (Completion, Option<_>)| {
            self.in_flight.remove(completion.id);
            if let Some(error) = error {
                self.image.context().log_for_sandbox(format_args!("a transfer has failed: {error:#}"));
                self.image.report(error);
            }
            completion
        };
        self.outcomes.iter().take(minimum).chain(self.outcomes.try_iter()).map(settle).collect()
    }
}
