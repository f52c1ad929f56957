//! The index: which chunks each pack holds, and which chunks each stream is made of.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use super::chunk::Chunk;
use super::chunker::MAX_CHUNK;
use super::codec::Codec;
use super::stream::{Content, Extent, Stream};
use crate::sys::{MIB, PAGE};

pub const FILE_NAME: &str = "index.bin";
pub const MAX_PACK: u64 = 256 * MIB as u64;
pub const MAX_STREAM: u64 = 1 << 48;
pub const MAX_PACKS: u32 = 1 << 20;
pub const MAX_STREAMS: u32 = 1024;
pub const MAGIC: [u8; 8] = *b"RSNPINDX";
/// In a chunk's codec byte.
const HAS_CHECKSUM: u8 = 0x80;
const ZEROS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackName(pub u128);

impl PackName {
    pub fn file_name(self) -> String {
        format!("{:032x}.pack", self.0)
    }

    pub fn is_file_name(name: &str) -> bool {
        name.strip_suffix(".pack").is_some_and(|hex| hex.len() == 32 && hex.bytes().all(|c| c.is_ascii_hexdigit()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pack {
    pub name: PackName,
    pub len: u64,
}

/// Chunks are sorted by pack and offset, and cover every pack without a gap.
#[derive(Debug, Default, PartialEq)]
pub struct Index {
    pub packs: Vec<Pack>,
    pub chunks: Vec<Chunk>,
    pub streams: BTreeMap<String, Stream>,
}

#[derive(Debug, PartialEq)]
pub struct Malformed {
    pub offset: u64,
    pub problem: &'static str,
}

impl Index {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend((self.packs.len() as u32).to_le_bytes());
        for (pack, chunks) in self.packs.iter().zip(self.chunks.chunk_by(|a, b| a.pack == b.pack)) {
            out.extend(pack.name.0.to_be_bytes());
            out.extend((chunks.len() as u32).to_le_bytes());
            for chunk in chunks {
                out.extend(chunk.hash);
                out.extend(chunk.len.to_le_bytes());
                out.extend(chunk.stored_len.to_le_bytes());
                out.extend(chunk.crc.to_le_bytes());
                out.push(chunk.codec as u8 | chunk.checksum.map_or(0, |_| HAS_CHECKSUM));
                out.extend(chunk.checksum.iter().flatten());
            }
        }
        out.extend((self.streams.len() as u32).to_le_bytes());
        for (name, stream) in &self.streams {
            out.push(name.len() as u8);
            out.extend(name.as_bytes());
            out.extend((stream.extents().count() as u64).to_le_bytes());
            for Extent { content, len } in stream.extents() {
                let (chunk, offset) = match content {
                    Content::Zeros => (ZEROS, 0),
                    Content::Slice { chunk, offset } => (chunk, offset),
                };
                out.extend(chunk.to_le_bytes());
                out.extend(offset.to_le_bytes());
                out.extend(len.to_le_bytes());
            }
        }
        out
    }

    /// Counts are never used to allocate, so memory stays proportional to the input.
    pub fn decode(bytes: &mut dyn Read) -> Result<Self, Malformed> {
        let mut input = Input { bytes, position: 0 };
        let magic = input.take()?;
        input.require(magic == MAGIC, "this is not an index")?;
        let mut index = Self::default();
        let mut names = HashSet::new();
        for _ in 0..input.count(MAX_PACKS, "there are more than 1048576 packs")? {
            let name = PackName(u128::from_be_bytes(input.take()?));
            input.require(names.insert(name), "a pack is listed twice")?;
            index.decode_pack(name, &mut input)?;
        }
        for _ in 0..input.count(MAX_STREAMS, "there are more than 1024 streams")? {
            let [name_len] = input.take()?;
            let mut name = vec![0; name_len.into()];
            input.fill(&mut name)?;
            let name = String::from_utf8_lossy(&name).into_owned();
            input.require(is_stream_name(&name), "a stream has an invalid name")?;
            let stream = index.decode_stream(&mut input)?;
            input.require(index.streams.insert(name, stream).is_none(), "a stream is listed twice")?;
        }
        let is_at_end = input.take::<1>().is_err();
        input.require(is_at_end, "bytes follow the last stream")?;
        Ok(index)
    }

    fn decode_pack(&mut self, name: PackName, input: &mut Input) -> Result<(), Malformed> {
        let mut end = 0;
        for _ in 0..input.u32()? {
            let (hash, len, stored_len, crc, [codec]) =
                (input.take()?, input.u32()?, input.u32()?, input.u32()?, input.take()?);
            let checksum = (codec & HAS_CHECKSUM != 0).then(|| input.take()).transpose()?;
            let whole_pages = (1..=MAX_CHUNK).contains(&(len as usize)) && (len as usize).is_multiple_of(PAGE);
            input.require(whole_pages, "a chunk has an invalid length")?;
            let fits =
                |codec: &Codec| if *codec == Codec::None { stored_len == len } else { (1..len).contains(&stored_len) };
            let codec = Codec::from_byte(codec & !HAS_CHECKSUM)
                .filter(fits)
                .ok_or(input.malformed("a chunk has an unknown encoding"))?;
            let chunk = Chunk {
                hash,
                checksum,
                pack: self.packs.len() as u32,
                offset: end as u32,
                len,
                stored_len,
                codec,
                crc,
            };
            end = chunk.span().end;
            input.require(end <= MAX_PACK, "a pack is too large")?;
            self.chunks.push(chunk);
        }
        input.require(end > 0, "a pack is empty")?;
        self.packs.push(Pack { name, len: end });
        Ok(())
    }

    fn decode_stream(&self, input: &mut Input) -> Result<Stream, Malformed> {
        let mut stream = Stream::default();
        for _ in 0..input.u64()? {
            let (chunk, offset, len) = (input.u32()?, input.u32()?, input.u64()?);
            input.require(len > 0, "an extent is empty")?;
            input.require(len <= MAX_STREAM - stream.len(), "a stream is too long")?;
            let content = if chunk == ZEROS {
                Content::Zeros
            } else {
                let inside = |chunk: &Chunk| u64::from(offset) + len <= chunk.len.into();
                input.require(self.chunks.get(chunk as usize).is_some_and(inside), "an extent is outside its chunk")?;
                Content::Slice { chunk, offset }
            };
            stream.push(Extent { content, len });
        }
        Ok(stream)
    }
}

/// Such a name is safe to print, and as a file name cannot leave its directory.
pub fn is_stream_name(name: &str) -> bool {
    let plain = |c: u8| c.is_ascii_alphanumeric() || b"._-".contains(&c);
    (1..=255).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(plain)
}

struct Input<'a> {
    bytes: &'a mut dyn Read,
    position: usize,
}

impl Input<'_> {
    fn malformed(&self, problem: &'static str) -> Malformed {
        Malformed { offset: self.position as u64, problem }
    }

    fn require(&self, holds: bool, problem: &'static str) -> Result<(), Malformed> {
        if holds { Ok(()) } else { Err(self.malformed(problem)) }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Malformed> {
        self.bytes.read_exact(bytes).map_err(|_| self.malformed("the index ends early or cannot be read"))?;
        self.position += bytes.len();
        Ok(())
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let mut array = [0; N];
        self.fill(&mut array).map(|()| array)
    }

    fn count(&mut self, limit: u32, problem: &'static str) -> Result<u32, Malformed> {
        let count = self.u32()?;
        self.require(count <= limit, problem).map(|()| count)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_le_bytes)
    }
}
