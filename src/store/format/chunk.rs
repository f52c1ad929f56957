//! One chunk: its name, its place, and the check of its stored bytes.

use std::ops::Range;
use std::path::Path;

use super::codec::{self, Codec};
use crate::error::Damage;
use crate::sys::PAGE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chunk {
    /// BLAKE3 of the content, whatever the codec.
    pub hash: [u8; 32],
    /// XXH3-128 of the content. Format 1 has none, nor has a block that was hashed elsewhere.
    pub checksum: Option<[u8; 16]>,
    pub pack: u32,
    pub offset: u32,
    pub len: u32,
    pub stored_len: u32,
    pub codec: Codec,
    /// Of a compressed chunk's whole span. The hash alone would miss the bits that zstd ignores.
    pub crc: u32,
}

/// How hard a read looks at a chunk.
#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    /// Enough to notice damage: the checksum, or the hash of a chunk that has none.
    Quick,
    /// Both.
    Full,
}

fn checksum(content: &[u8]) -> [u8; 16] {
    twox_hash::XxHash3_128::oneshot(content).to_be_bytes()
}

impl Chunk {
    /// Not yet placed.
    pub fn of(content: &[u8]) -> Self {
        Self { checksum: Some(checksum(content)), ..Self::named(blake3::hash(content).into(), content.len() as u32) }
    }

    /// For content that has been hashed elsewhere.
    pub fn named(hash: [u8; 32], len: u32) -> Self {
        Self { hash, checksum: None, pack: 0, offset: 0, len, stored_len: len, codec: Codec::None, crc: 0 }
    }

    /// If it pays, replaces the content's start with the compressed bytes and their padding.
    pub fn compress(&mut self, codec: Codec, content: &mut [u8]) {
        if let Some(stored_len) = codec::compress_in_place(codec, content) {
            (self.codec, self.stored_len) = (codec, stored_len as u32);
            content[stored_len..self.size()].fill(0);
            self.crc = crc32fast::hash(&content[..self.size()]);
        }
    }

    /// The bytes that it takes in a pack: whole pages, for O_DIRECT.
    pub fn size(&self) -> usize {
        (self.stored_len as usize).next_multiple_of(PAGE)
    }

    pub fn span(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + self.size() as u64
    }

    /// Takes the bytes of the span, and shows the content to `show` only if it is intact.
    pub fn open<T>(&self, span: &[u8], pack: &Path, check: Check, show: impl FnOnce(&[u8]) -> T) -> Result<T, Damage> {
        let damage =
            |problem| Damage::new(pack, self.offset.into(), format!("the {} bytes from there {problem}", self.size()));
        if self.codec != Codec::None && crc32fast::hash(span) != self.crc {
            return Err(damage("do not match their checksum"));
        }
        let needs_hash = check == Check::Full || self.checksum.is_none();
        let is_intact = |content: &[u8]| {
            self.checksum.is_none_or(|sum| sum == checksum(content))
                && (!needs_hash || blake3::hash(content) == self.hash)
        };
        let show = |content: &[u8]| is_intact(content).then(|| show(content));
        codec::decompress(self.codec, &span[..self.stored_len as usize], self.len as usize, show)
            .ok_or_else(|| damage("do not decompress to the length that the index gives"))?
            .ok_or_else(|| damage("do not match their hash"))
    }
}
