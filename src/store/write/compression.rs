//! Whether to compress.
//!
//! `Auto` compresses a batch only while the storage is backed up, when the cores would otherwise
//! wait, so it cannot slow a checkpoint. So as not to slow the restore either, it first checks
//! once that the cores can decompress faster than this storage reads.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::{Direction, DiskFile, Engine, Probe};
use crate::store::Loader;
use crate::sys::MIB;

/// Bytes a second that one core decompresses, verifies and places in new memory.
const RESTORE_SPEED_PER_CORE: f64 = 0.6e9;
const PROBE_BLOCK: usize = 2 * MIB;
const PROBE_BLOCKS: usize = 8;
/// A throttled disk serves a short burst at full speed, so a probe that looks fast is repeated.
const PROBE_ROUNDS: u32 = 8;
pub const PROBE_BYTES: u64 = (PROBE_BLOCK * PROBE_BLOCKS) as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    #[default]
    Auto,
    None,
    Zstd,
}

impl Compression {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        serde_json::from_value(text.into()).map_err(|_| "use auto, none or zstd")
    }

    /// The flag's choice, or else the setting's.
    pub fn or_setting(flag: Option<Self>) -> anyhow::Result<Self> {
        Ok(match flag {
            Some(choice) => choice,
            None => crate::context::settings::value("compression", Self::parse)?.unwrap_or_default(),
        })
    }
}

/// Times reading the start of a pack back, which needs an idle disk.
pub fn restore_keeps_up(engine: &Engine, pack: &Arc<DiskFile>) -> std::io::Result<bool> {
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
