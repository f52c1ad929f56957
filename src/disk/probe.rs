//! Timing plain transfers, to learn a storage's speed.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Direction, DiskFile, Engine, Pool, Request, Transfer, TransferError};

pub struct Probe {
    pool: Pool,
    block: usize,
}

impl Probe {
    /// Keeps `depth` transfers of `block` bytes in flight.
    pub fn new(depth: usize, block: usize) -> io::Result<Self> {
        let pool = Pool::new(depth, block)?;
        // Filled now, so that no page fault is timed, and with noise, since some storage compresses.
        let mut noise = blake3::Hasher::new().finalize_xof();
        (0..depth).map(|_| pool.take()).collect::<Vec<_>>().iter_mut().for_each(|buffer| noise.fill(buffer));
        Ok(Self { pool, block })
    }

    /// For the file's first `bytes`, a whole number of blocks. What is read must have been synced.
    pub fn time(
        &self,
        engine: &Engine,
        file: &Arc<DiskFile>,
        direction: Direction,
        bytes: u64,
    ) -> Result<Duration, TransferError> {
        if !engine.is_direct() {
            let _ = crate::sys::cache::evict(&file.file);
        }
        let (began, (sender, outcomes)) = (Instant::now(), crossbeam_channel::unbounded());
        for position in (0..bytes).step_by(self.block) {
            let (transfers, sender) =
                (vec![Transfer { file: file.clone(), position, span: 0..self.block }], sender.clone());
            let done = Box::new(move |_, outcome| drop(sender.send(outcome)));
            engine.submit(Request { direction, buffer: self.pool.take(), transfers, done });
        }
        drop(sender);
        outcomes.iter().collect::<Result<(), _>>().map(|()| began.elapsed())
    }
}
