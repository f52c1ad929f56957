//! Storing blocks whose hashes are known before their bytes are read, so that only new ones are read at all.

use std::io;

use anyhow::{Result, ensure};

use super::packs::Packs;
use super::scan::BUFFER;
use super::writer::Writer;
use crate::context::meter::Counter;
use crate::disk::Pool;
use crate::store::format::block::{BLOCK, HASH_OF_ZEROS, Hash};
use crate::store::format::chunk::Chunk;
use crate::store::format::stream::{Content, Extent, Stream};

/// Above the numbers of a pass's workers, which may run at the same time.
pub(super) const FIRST_LANE: usize = 64;

#[derive(Clone, Copy)]
pub struct StoredBlock(Content);

impl Writer {
    /// Buffers for `store_blocks` on `threads` threads, and for the disk's queue.
    pub fn pool_for_blocks(&self) -> io::Result<Pool> {
        Pool::new(Self::threads() + if self.output.is_inline() { 0 } else { 20 }, BUFFER)
    }

    /// `read` fills a slice from that byte offset among these blocks on. The bytes must be those that were hashed.
    pub fn store_blocks(
        &self,
        hashes: &[Hash],
        pool: &Pool,
        worker: usize,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<StoredBlock>> {
        self.check()?;
        let (meter, mut blocks, mut new) =
            (self.context().meter(), vec![StoredBlock(Content::Zeros); hashes.len()], Vec::new());
        let whole = |chunk| StoredBlock(Content::Slice { chunk, offset: 0 });
        let packs = self.output.packs.lock();
        for (number, hash) in hashes.iter().enumerate() {
            if *hash == *HASH_OF_ZEROS {
                meter.add(Counter::Zero, BLOCK as u64);
            } else if let Some(chunk) = packs.find(hash) {
                meter.add(Counter::Reused, BLOCK as u64);
                blocks[number] = whole(chunk);
            } else {
                new.push(number);
            }
        }
        drop(packs);
        for (batch, numbers) in new.chunks(BUFFER / BLOCK).enumerate() {
            let (mut buffer, mut end) = (meter.time(Counter::WaitingMicroseconds, || pool.take()), 0);
            let ids = meter.time(Counter::WorkingMicroseconds, || {
                for run in numbers.chunk_by(|a, b| a + 1 == *b) {
                    read((run[0] * BLOCK) as u64, &mut buffer[end..][..run.len() * BLOCK])?;
                    end += run.len() * BLOCK;
                }
                // One block of each call, in case whatever hashes them has gone wrong since it was tested.
                ensure!(
                    batch > 0 || blake3::hash(&buffer[..BLOCK]) == hashes[numbers[0]],
                    "the GPU has given a wrong hash for its memory; check the card, or checkpoint with --gpu-buffer=sandbox"
                );
                let named = numbers.iter().map(|number| Chunk::named(hashes[*number], BLOCK as u32));
                let mut chunks: Vec<_> = named.zip((0..).step_by(BLOCK)).collect();
                self.compressor.compress(&self.output, &mut buffer, &mut chunks);
                self.output.write(buffer, &chunks, FIRST_LANE + worker, Packs::find)
            })?;
            numbers.iter().zip(ids).for_each(|(number, chunk)| blocks[*number] = whole(chunk));
        }
        meter.add(Counter::Scanned, (hashes.len() * BLOCK) as u64);
        self.context().note_progress();
        Ok(blocks)
    }

    pub fn add_blocks(&self, name: &str, blocks: impl IntoIterator<Item = StoredBlock>) -> Result<()> {
        let mut stream = Stream::default();
        blocks.into_iter().for_each(|StoredBlock(content)| stream.push(Extent { content, len: BLOCK as u64 }));
        self.add_stream(name, stream)
    }
}
