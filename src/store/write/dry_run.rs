//! Finding out whether a file would fit, by a pass that writes nothing.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::Result;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::compression::Compression;
use super::writer::Writer;
use crate::disk::Buffer;
use crate::store::format::chunk::Chunk;
use crate::store::format::codec::Codec;
use crate::sys;

impl Writer {
    /// Whether storing the file would take more than `room`.
    pub fn needs_more_than(&self, room: u64, file: &File) -> Result<bool> {
        let (seen, needed, exceeded) = (Mutex::new(HashSet::new()), AtomicU64::new(0), CancellationToken::new());
        let may_compress = self.compression == Compression::Zstd
            || (self.compression == Compression::Auto && !self.engine.is_inline());
        let count = |mut buffer: Buffer, spans: &[Range<usize>], _| {
            for span in spans {
                let content = &mut buffer[span.clone()];
                let mut chunk = Chunk::of(content);
                if self.packs.lock().find(&chunk.hash).is_none() && seen.lock().insert(chunk.hash) {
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
        self.scan_into(count, file, &sys::files::data_ranges(file)?, Self::threads(), &exceeded)?;
        Ok(exceeded.is_cancelled())
    }
}
