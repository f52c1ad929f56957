//! Compressing single chunks, so that O_DIRECT, loading in any order and verification still work.

use std::cell::RefCell;
use std::io;

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use super::chunker::MAX_CHUNK;
use crate::sys::PAGE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    None = 0,
    Zstd = 1,
    /// A zstd frame of the even bytes, then one of the odd bytes. In 16-bit floats the byte with
    /// the exponent is far from random, which shows only once it is apart from the other.
    Planes = 2,
}

impl Codec {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::None, Self::Zstd, Self::Planes].get(usize::from(byte)).copied()
    }

    /// A guess from a sample of 4 KiB, which costs a few percent of hashing the chunk.
    pub fn suited_to(chunk: &[u8]) -> Self {
        const WINDOW: usize = 256;
        let mut counts = [[0u32; 256]; 2];
        // The odd step keeps the windows from always meeting the same part of a page.
        for (number, part) in chunk.chunks(chunk.len() / 16).enumerate() {
            for [even, odd] in part[number * 34 % (part.len() - WINDOW + 2)..][..WINDOW].as_chunks().0 {
                counts[0][usize::from(*even)] += 1;
                counts[1][usize::from(*odd)] += 1;
            }
        }
        // Bits in a byte, judged by how often two bytes of the sample are equal. Random gives 7.8.
        let bits = counts.map(|plane| 22.0 - f64::from(plane.iter().map(|count| count * count).sum::<u32>()).log2());
        match (bits[0].min(bits[1]), bits[0].max(bits[1])) {
            (7.3.., _) => Self::None,
            (low, high @ 6.0..) if high - low > 1.0 => Self::Planes,
            _ => Self::Zstd,
        }
    }
}

/// One thread's contexts and scratch space, made when it first meets a compressed chunk.
#[derive(Default)]
struct CodecState {
    general: Option<Compressor<'static>>,
    entropy_only: Option<Compressor<'static>>,
    decompressor: Option<Decompressor<'static>>,
    planes: Vec<u8>,
    output: Vec<u8>,
}

thread_local! {
    static CODEC_STATE: RefCell<CodecState> = RefCell::default();
}

fn get_or_make<T>(slot: &mut Option<T>, make: impl FnOnce() -> io::Result<T>) -> io::Result<&mut T> {
    let value = slot.take().map_or_else(make, Ok)?;
    Ok(slot.insert(value))
}

/// Weights have no repeats worth searching for, so this all but skips the search and keeps
/// zstd's Huffman stage.
fn entropy_coder() -> io::Result<Compressor<'static>> {
    let mut coder = Compressor::new(-1000)?;
    coder.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
    Ok(coder)
}

/// Compresses `chunk` over its own start, and returns the new length. None, with the chunk
/// unchanged, unless that saves a sixteenth and at least a page.
pub fn compress_in_place(codec: Codec, chunk: &mut [u8]) -> Option<usize> {
    let limit = (chunk.len() - chunk.len() / 16) / PAGE * PAGE;
    CODEC_STATE.with_borrow_mut(|state| {
        state.output.resize(MAX_CHUNK, 0);
        let output = &mut state.output[..limit];
        let len = match codec {
            Codec::None => return None,
            Codec::Zstd => {
                get_or_make(&mut state.general, || Compressor::new(1)).ok()?.compress_to_buffer(chunk, output).ok()?
            }
            Codec::Planes => {
                state.planes.resize(MAX_CHUNK, 0);
                let (even, odd) = state.planes[..chunk.len()].split_at_mut(chunk.len() / 2);
                for ((pair, even), odd) in chunk.as_chunks().0.iter().zip(&mut *even).zip(&mut *odd) {
                    // As one word, which the compiler turns into vector shifts and packs.
                    let word = u16::from_le_bytes(*pair);
                    (*even, *odd) = (word as u8, (word >> 8) as u8);
                }
                let coder = get_or_make(&mut state.entropy_only, entropy_coder).ok()?;
                let first = coder.compress_to_buffer(even, output).ok()?;
                first + coder.compress_to_buffer(odd, &mut output[first..]).ok()?
            }
        };
        chunk[..len].copy_from_slice(&output[..len]);
        Some(len)
    })
}

/// Shows the chunk's `len` bytes to `show`. Stored bytes that yield any other length are
/// refused, and no more than `len` is ever produced.
pub fn decompress<T>(codec: Codec, stored: &[u8], len: usize, show: impl FnOnce(&[u8]) -> T) -> Option<T> {
    if codec == Codec::None {
        return Some(show(stored));
    }
    CODEC_STATE.with_borrow_mut(|CodecState { decompressor, planes, output, .. }| {
        output.resize(len.max(output.len()), 0);
        planes.resize(len.max(planes.len()), 0);
        let (output, planes) = (&mut output[..len], &mut planes[..len]);
        let target = if codec == Codec::Planes { &mut *planes } else { &mut *output };
        let produced = get_or_make(decompressor, Decompressor::new).ok()?.decompress_to_buffer(stored, target).ok()?;
        if codec == Codec::Planes {
            let (even, odd) = planes.split_at(len / 2);
            for ((pair, even), odd) in output.as_chunks_mut().0.iter_mut().zip(even).zip(odd) {
                *pair = (u16::from(*even) | u16::from(*odd) << 8).to_le_bytes();
            }
        }
        (produced == len).then(|| show(output))
    })
}
