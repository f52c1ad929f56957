//! Whether to compress.
//!
//! `Auto` compresses a batch only while the storage is backed up, when the cores would otherwise
//! wait, so it cannot slow a checkpoint. So as not to slow the restore either, it first checks
//! once that the cores can decompress faster than this storage reads.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::pack_writer::PackWriter;
use crate::context::Context;
use crate::disk::{Direction, DiskFile, Engine, Probe};
use crate::store::Loader;
use crate::store::format::chunk::Chunk;
use crate::store::format::codec::Codec;
use crate::sys::MIB;

/// Bytes a second that one core decompresses, verifies and places in new memory.
const RESTORE_SPEED_PER_CORE: f64 = 0.6e9;
const PROBE_BLOCK: usize = 2 * MIB;
const PROBE_BLOCKS: usize = 8;
/// A throttled disk serves a short burst at full speed, so a probe that looks fast is repeated.
const PROBE_ROUNDS: u32 = 8;
const PROBE_BYTES: u64 = (PROBE_BLOCK * PROBE_BLOCKS) as u64;
/// The probe stops the writes, and every sandbox has a little memory that compresses.
const WORTH_A_PROBE: usize = 32 * MIB;

/// When a checkpoint compresses.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    /// While the storage is slower than the cores.
    #[default]
    Auto,
    /// Never.
    None,
    /// Every chunk that shrinks.
    Zstd,
}

impl Compression {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        serde_json::from_value(text.into()).map_err(|_| "use auto, none or zstd")
    }

    /// The flag's choice, or else the setting's.
    pub(crate) fn or_setting(context: &Context, flag: Option<Self>) -> anyhow::Result<Self> {
        Ok(match flag {
            Some(choice) => choice,
            None => context.settings().value("compression", Self::parse)?.unwrap_or_default(),
        })
    }
}

pub struct Compressor {
    choice: Compression,
    compressible_bytes: AtomicUsize,
    restore_keeps_up: OnceLock<bool>,
}

impl Compressor {
    pub fn new(choice: Compression) -> Self {
        Self { choice, compressible_bytes: AtomicUsize::new(0), restore_keeps_up: OnceLock::new() }
    }

    pub fn may_compress(&self, output: &PackWriter) -> bool {
        self.choice == Compression::Zstd || (self.choice == Compression::Auto && !output.is_inline())
    }

    /// Compresses the new chunks if that pays now, and closes the gaps so that they go out in one write.
    pub fn compress(&self, output: &PackWriter, buffer: &mut [u8], chunks: &mut [(Chunk, usize)]) {
        let is_forced = self.choice == Compression::Zstd;
        let has_time = || self.restore_keeps_up.get() != Some(&false) && output.pending_writes.is_backed_up();
        if !(is_forced || (self.may_compress(output) && has_time())) {
            return;
        }
        let mut end = None;
        for (chunk, start) in chunks.iter_mut().filter(|(chunk, _)| !output.has(chunk)) {
            let content = &mut buffer[*start..*start + chunk.len as usize];
            let codec = Codec::suited_to(content);
            if codec != Codec::None && (is_forced || self.pays(output, content.len())) {
                chunk.compress(codec, content);
            }
            let target = end.unwrap_or(*start);
            if target != *start {
                buffer.copy_within(*start..*start + chunk.size(), target);
            }
            (*start, end) = (target, Some(target + chunk.size()));
        }
    }

    /// Asked for each compressible chunk.
    fn pays(&self, output: &PackWriter, len: usize) -> bool {
        // A network is taken to be slower than the cores.
        let Some(files) = output.files().filter(|files| !files.engine.is_ordered()) else { return true };
        self.compressible_bytes.fetch_add(len, SeqCst) >= WORTH_A_PROBE
            && *self.restore_keeps_up.get_or_init(|| probe_storage(output, &files.engine))
    }
}

fn probe_storage(PackWriter { packs, pending_writes, .. }: &PackWriter, engine: &Engine) -> bool {
    // Holding the lock keeps new writes back, so that the reads have the disk alone.
    let packs = packs.lock();
    pending_writes.drain();
    let verdict = packs.own_pack_with(PROBE_BYTES).map_or(Ok(false), |pack| restore_keeps_up(engine, &pack));
    // A failed sync is reported only once, so it must not be lost here.
    verdict
        .inspect_err(|error| pending_writes.fail(&anyhow::anyhow!("cannot sync a pack: {error}; check the storage")))
        .unwrap_or(false)
}

/// Times reading the start of a pack back, which needs an idle disk.
fn restore_keeps_up(engine: &Engine, pack: &Arc<DiskFile>) -> std::io::Result<bool> {
    let probe = Probe::new(PROBE_BLOCKS, PROBE_BLOCK)?;
    if !engine.is_direct() {
        pack.sync()?;
    }
    let cores_speed = Loader::threads() as f64 * RESTORE_SPEED_PER_CORE;
    Ok(is_slower_than(cores_speed, || probe.time(engine, pack, Direction::Read, PROBE_BYTES).ok()))
}

/// False after a failed read.
fn is_slower_than(bytes_per_second: f64, mut probe: impl FnMut() -> Option<Duration>) -> bool {
    let allowed = Duration::from_secs_f64(PROBE_BYTES as f64 / bytes_per_second) * PROBE_ROUNDS;
    let mut spent = Duration::ZERO;
    (0..PROBE_ROUNDS).map_while(|_| probe()).any(|time| {
        spent += time;
        spent > allowed
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_does_not_pass_for_a_fast_disk() {
        let verdict = |milliseconds: &[u64]| {
            let mut times = milliseconds.iter().cycle().copied().map(Duration::from_millis);
            is_slower_than(1.2e9, || times.next())
        };
        assert_eq!([verdict(&[4]), verdict(&[50]), verdict(&[4, 96])], [false, true, true]);
        assert!(!is_slower_than(1.2e9, || None));
    }
}
