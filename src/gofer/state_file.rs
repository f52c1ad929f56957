//! A saved file that passes through the sentry's reused slots, so each write is taken at once.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::save::SaveObserver;
use super::{ClientFile, Completer, ImageFile, Limits, Submission};
use crate::store::{Source, Stream, Writer};
use crate::sys::ranges;
use crate::sys::{KIB, MIB};

const BATCH: usize = 4 * MIB;
/// Two slots in the sentry's 8 MiB, so that it fills one while we store the other.
const LARGE_SLOTS: Limits = Limits { io_bytes: BATCH as u32, ranges: 1, parallel: 2 };
/// Smaller than the header, so that the sentry comes to us with that, before it locks its kernel.
const SMALL_SLOTS: Limits = Limits { io_bytes: KIB as u32, ranges: 1, parallel: 32 };
const MAX_LEN: u64 = 1 << 40;

pub struct StateFile {
    name: &'static str,
    writer: Arc<Writer>,
    /// Who is to hear of the header.
    listener: Option<Arc<dyn SaveObserver>>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    files: Vec<File>,
    stream: Stream,
    /// Small writes that have yet to make a batch.
    gathered: Vec<u8>,
}

impl StateFile {
    pub fn open(name: &'static str, writer: Arc<Writer>, observer: Option<Arc<dyn SaveObserver>>) -> Result<Self> {
        let listener = observer.filter(|observer| observer.awaits_header());
        writer.check().map(|()| Self { name, writer, listener, contents: Mutex::default() })
    }

    fn store(&self, source: &dyn Source, ranges: &[Range<u64>], stream: &mut Stream) -> Result<()> {
        ensure!(stream.len() < MAX_LEN, "{} has grown beyond the limit of 1 TiB", self.name);
        // The sentry saves its state and its pages side by side, so either may be the first that we see of the pause.
        self.writer.mark();
        let layout = self.writer.scan(source, ranges, 1, &CancellationToken::new())?;
        for range in ranges {
            layout.append(range.clone(), stream);
        }
        Ok(())
    }

    fn store_gathered(&self, Contents { stream, gathered, .. }: &mut Contents) -> Result<()> {
        if gathered.is_empty() {
            return Ok(());
        }
        self.store(gathered, &gathered.data_ranges()?, stream).map(|()| gathered.clear())
    }

    fn take(&self, Submission { client_file, ranges, .. }: &Submission) -> Result<()> {
        let contents = &mut *self.contents.lock();
        let Some(listener) = &self.listener else {
            return self.store(&contents.files[*client_file], ranges, &mut contents.stream);
        };
        if contents.gathered.is_empty() && contents.stream.len() == 0 {
            listener.header_written()?;
        }
        for range in ranges {
            let start = contents.gathered.len();
            contents.gathered.resize(start + ranges::len(range) as usize, 0);
            contents.files[*client_file].read_exact_at(&mut contents.gathered[start..], range.start)?;
        }
        if contents.gathered.len() >= BATCH { self.store_gathered(contents) } else { Ok(()) }
    }
}

impl ImageFile for StateFile {
    fn limits(&self) -> Limits {
        if self.listener.is_some() { SMALL_SLOTS } else { LARGE_SLOTS }
    }

    fn register(&self, client: ClientFile) -> Result<()> {
        self.contents.lock().files.push(client.file);
        Ok(())
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        completer.complete(self.take(&submission).map(|()| ranges::total(&submission.ranges)));
    }

    fn finalize(&self) -> Result<()> {
        let contents = &mut *self.contents.lock();
        self.store_gathered(contents)?;
        self.writer.add_stream(self.name, std::mem::take(&mut contents.stream))
    }
}
