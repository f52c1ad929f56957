//! Whether to compress.
//!
//! `Auto` compresses a batch only while the storage is backed up, when the cores would otherwise
//! wait, so it cannot slow a checkpoint. So as not to slow the restore either, it first checks
//! once that the cores can decompress faster than this storage reads.

use std::sync::Arc;
use std::time::Instant;

use crate::disk::{Direction, DiskFile, Engine, Pool, Request, Transfer};
use crate::sys::{self, MIB};

/// Bytes a second that one core decompresses, verifies and places in new memory.
const RESTORE_SPEED_PER_CORE: f64 = 0.6e9;
const PROBE_BLOCK: usize = 2 * MIB;
const PROBE_BLOCKS: usize = 8;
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
    if !engine.method().direct {
        // Otherwise this would time the page cache.
        pack.sync()?;
        let _ = sys::cache::evict(&pack.file);
    }
    let mut buffers: Vec<_> = (0..PROBE_BLOCKS).map(|_| pool.take()).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(0));
    let (began, (sender, outcomes)) = (Instant::now(), crossbeam_channel::unbounded());
    for (number, buffer) in buffers.into_iter().enumerate() {
        let transfers =
            vec![Transfer { file: pack.clone(), position: (number * PROBE_BLOCK) as u64, span: 0..PROBE_BLOCK }];
        let sender = sender.clone();
        engine.submit(Request {
            direction: Direction::Read,
            buffer,
            transfers,
            done: Box::new(move |_, outcome| drop(sender.send(outcome))),
        });
    }
    let all_read = outcomes.iter().take(PROBE_BLOCKS).all(|outcome| outcome.is_ok());
    let speed = PROBE_BYTES as f64 / began.elapsed().as_secs_f64();
    Ok(all_read && speed < crate::store::Loader::threads() as f64 * RESTORE_SPEED_PER_CORE)
}
