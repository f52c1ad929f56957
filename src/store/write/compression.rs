//! Whether to compress.
//!
//! `Auto` compresses a batch only while the storage is backed up, when the cores would otherwise
//! wait, so it cannot slow a checkpoint. So as not to slow the restore either, it first checks
//! once that the cores can decompress faster than this storage reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::disk::{Direction, DiskFile, Engine, Pool, Request, Transfer};
use crate::store::Loader;
use crate::sys::{self, MIB};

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
            None => crate::settings::value("compression", Self::parse)?.unwrap_or_default(),
        })
    }
}

/// Times reading the start of a pack back, which needs an idle disk.
pub fn restore_keeps_up(engine: &Engine, pack: &Arc<DiskFile>) -> std::io::Result<bool> {
    let pool = Pool::new(PROBE_BLOCKS, PROBE_BLOCK)?;
    // Otherwise the buffers' page faults would be timed too.
    (0..PROBE_BLOCKS).map(|_| pool.take()).collect::<Vec<_>>().iter_mut().for_each(|buffer| buffer.fill(0));
    if !engine.is_direct() {
        pack.sync()?;
    }
    let cores_speed = Loader::threads() as f64 * RESTORE_SPEED_PER_CORE;
    Ok(is_slower_than(cores_speed, || time_reading(engine, pack, &pool)))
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

fn time_reading(engine: &Engine, pack: &Arc<DiskFile>, pool: &Pool) -> Option<Duration> {
    if !engine.is_direct() {
        let _ = sys::cache::evict(&pack.file);
    }
    let (began, (sender, outcomes)) = (Instant::now(), crossbeam_channel::unbounded());
    for position in (0..PROBE_BYTES).step_by(PROBE_BLOCK) {
        let transfers = vec![Transfer { file: pack.clone(), position, span: 0..PROBE_BLOCK }];
        let sender = sender.clone();
        let done = Box::new(move |_, outcome| drop(sender.send(outcome)));
        engine.submit(Request { direction: Direction::Read, buffer: pool.take(), transfers, done });
    }
    outcomes.iter().take(PROBE_BLOCKS).all(|outcome| outcome.is_ok()).then(|| began.elapsed())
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
