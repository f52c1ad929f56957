//! Reading a whole stream into memory as the sentry would, for GPU buffers and for `replay`.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::{Receiver, bounded};

use super::load::LoadedFile;
use super::{ClientFile, ImageFile, Submission};
use crate::store::Loader;
use crate::sys::ranges;

/// `memory` is an empty file of the stream's length, which has huge pages of itself if `huge`.
/// `on_progress` is told how much of its start is verified and in place.
pub fn load_into(
    loader: &Arc<Loader>,
    name: &str,
    memory: File,
    huge: bool,
    mut on_progress: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let file = LoadedFile::open(loader.clone(), name)?;
    let (size, limits) = (loader.snapshot().stream(name)?.len(), file.limits());
    file.register(ClientFile {
        file: memory,
        size,
        page_advice: huge.then_some((0..size, true)).into_iter().collect(),
    })?;

    let mut pieces = ranges::split(&(0..size), limits.io_bytes.into());
    let mut in_flight: VecDeque<(u64, Receiver<Result<u64>>)> = VecDeque::new();
    loop {
        for range in pieces.by_ref().take(limits.parallel as usize - in_flight.len()) {
            let (sender, outcome) = bounded(1);
            in_flight.push_back((range.end, outcome));
            let read = Submission { id: 0, client_file: 0, offset: range.start, ranges: vec![range] };
            file.read(&read, move |outcome| drop(sender.send(outcome)));
        }
        let Some((end, outcome)) = in_flight.pop_front() else { return Ok(()) };
        outcome.recv()?.and_then(|_| on_progress(end)).inspect_err(|_| file.abandon())?;
    }
}
