//! Finding out whether a source would fit, by a pass that writes nothing.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::Result;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::writer::Writer;
use crate::disk::Buffer;
use crate::store::Source;
use crate::store::format::chunk::Chunk;
use crate::store::format::codec::Codec;

impl Writer {
    /// Whether storing them as memory would take more than `room`.
    pub fn needs_more_than(&self, room: u64, sources: &[impl Source]) -> Result<bool> {
        let (seen, needed, exceeded) = (Mutex::new(HashSet::new()), AtomicU64::new(0), CancellationToken::new());
        let may_compress = self.compressor.may_compress(&self.output);
        let count = |mut buffer: Buffer, spans: &[Range<usize>], _| {
            self.check()?;
            for span in spans {
                let content = &mut buffer[span.clone()];
                let mut chunk = Chunk::of(content);
                if !self.output.has(&chunk) && seen.lock().insert(chunk.hash) {
                    if may_compress {
                        chunk.compress(Codec::suited_to(content), content);
                    }
                    needed.fetch_add(chunk.size() as u64, SeqCst);
                }
            }
            if needed.load(SeqCst) > room {
                exceeded.cancel();
            }
            Ok(Vec::new())
        };
        for source in sources {
            self.scanner.scan(
                count,
                self.known_pages.get(),
                source,
                &source.data_ranges()?,
                Self::threads(),
                &exceeded,
            )?;
        }
        Ok(exceeded.is_cancelled())
    }
}
