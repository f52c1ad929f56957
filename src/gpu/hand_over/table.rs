//! The list of a snapshot's pieces, in the order of their numbers.

use anyhow::{Result, ensure};
use runsc_hooks::hand_over::{GRANULE, MAX_PIECES};

use super::MEMORY_STREAM;
use crate::error::Damage;
use crate::gpu::MAX_BUFFER;
use crate::store::{INDEX_FILE, Snapshot, Writer};
use crate::sys::cuda::Uuid;

const STREAM: &str = "gpu-pieces";
/// A little-endian length, and a UUID.
const ENTRY_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub len: u64,
    pub gpu: Uuid,
}

pub fn is_valid_len(len: u64) -> bool {
    (1..=MAX_BUFFER).contains(&len) && len.is_multiple_of(GRANULE as u64)
}

pub fn store(entries: &[Entry], writer: &Writer) -> Result<()> {
    let bytes: Vec<u8> =
        entries.iter().flat_map(|entry| entry.len.to_le_bytes().into_iter().chain(entry.gpu)).collect();
    writer.add_source(STREAM, &bytes, &Default::default())
}

pub fn read(snapshot: &Snapshot) -> Result<Vec<Entry>> {
    let bytes = snapshot.read(STREAM, 0..(MAX_PIECES * ENTRY_BYTES) as u64)?;
    let decode = |[a, b, c, d, e, f, g, h, gpu @ ..]: [u8; ENTRY_BYTES]| Entry {
        len: u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        gpu,
    };
    let entries: Vec<Entry> = bytes.as_chunks().0.iter().copied().map(decode).collect();
    ensure!(
        entries.iter().all(|entry| is_valid_len(entry.len))
            && entries.iter().map(|entry| entry.len).sum::<u64>() == snapshot.stream(MEMORY_STREAM)?.len(),
        Damage::new(&snapshot.path.join(INDEX_FILE), 0, "its list of GPU memory does not match that memory")
    );
    Ok(entries)
}
