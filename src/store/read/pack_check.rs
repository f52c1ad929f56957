//! Checking a pack whose bytes pass by in order, in pieces of any size.

use std::path::PathBuf;

use crate::error::Damage;
use crate::store::format::chunk::{Check, Chunk};
use crate::store::format::index::Pack;

#[derive(Clone)]
pub struct PackCheck<'a> {
    pub pack: Pack,
    pub path: PathBuf,
    remaining: &'a [Chunk],
    /// The start of the next chunk.
    partial: Vec<u8>,
}

impl<'a> PackCheck<'a> {
    pub(in crate::store) fn new(pack: Pack, path: PathBuf, chunks: &'a [Chunk]) -> Self {
        Self { pack, path, remaining: chunks, partial: Vec::new() }
    }

    pub fn name(&self) -> String {
        self.pack.name.file_name()
    }

    /// How much is verified. What has been fed beyond that is forgotten, and is to be fed again.
    pub fn rewind(&mut self) -> u64 {
        self.partial.clear();
        self.remaining.first().map_or(self.pack.len, |chunk| chunk.offset.into())
    }

    /// Gives each chunk's bytes to `take` once they are verified.
    pub fn feed<E: From<Damage>>(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        while !bytes.is_empty() {
            let too_long = || Damage::new(&self.path, self.pack.len, "it is too long");
            let (chunk, rest) = self.remaining.split_first().ok_or_else(too_long)?;
            let mut span;
            (span, bytes) = bytes.split_at(bytes.len().min(chunk.size() - self.partial.len()));
            if span.len() < chunk.size() {
                self.partial.extend(span);
                span = &self.partial;
            }
            if span.len() == chunk.size() {
                chunk.open(span, &self.path, Check::Full, |_| ())?;
                take(chunk.offset.into(), span)?;
                self.remaining = rest;
                self.partial.clear();
            }
        }
        Ok(())
    }
}
