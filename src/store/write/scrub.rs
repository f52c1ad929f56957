//! Reading a share of the parent beside a checkpoint, so that a chain comes round to every byte that it inherits.
//!
//! A lap goes from the last chunk to the first. A child adds its own at the end, so they cannot keep a lap from ending.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use crate::disk::Pool;
use crate::store::format::chunk::Chunk;
use crate::store::format::index::{Index, PackName};
use crate::store::read::snapshot::Snapshot;
use crate::sys::MIB;
use crate::sys::threads::Background;

/// The checkpoints that a lap takes, if the storage keeps up. More at once would cost a step over a tenth of its time.
const QUICKEST_LAP: u64 = 16;
/// A checkpoint that is otherwise done waits only for this share.
const SLOWEST_LAP: u64 = 128;
const READ: usize = 2 * MIB;

/// For each pack, how many of its first chunks the lap has yet to reach.
pub(super) struct Unread(HashMap<PackName, u64>);

pub(super) struct Scrub {
    hurry: CancellationToken,
    thread: Background<Result<Unread>>,
}

impl Scrub {
    pub fn start(parent: Arc<Snapshot>) -> Result<Self> {
        let hurry = CancellationToken::new();
        let is_hurried = hurry.clone();
        Ok(Self { hurry, thread: Background::spawn("scrub", move |stop| read_share(&parent, &is_hurried, stop))? })
    }

    /// Fails if it has met damage.
    pub fn finish(self) -> Result<Unread> {
        self.hurry.cancel();
        self.thread.finish()?
    }
}

impl Unread {
    /// A child's index begins with the packs that it has kept, whole and in their order.
    pub fn chunks_in(&self, child: &Index) -> u64 {
        child.packs.iter().filter_map(|pack| self.0.get(&pack.name)).sum()
    }
}

fn read_share(parent: &Snapshot, hurry: &CancellationToken, stop: &CancellationToken) -> Result<Unread> {
    let (Index { packs, chunks, .. }, total) = (&parent.index, parent.sizes().stored_bytes);
    let noted = chunks.get(..parent.manifest.ancestry.unscrubbed_chunks as usize);
    let mut unread = noted.filter(|unread| !unread.is_empty()).unwrap_or(chunks);
    let (mut buffer, mut done) = (Pool::new(1, READ)?.take(), 0);
    while let Some(last) = unread.last()
        && done <= total / if hurry.is_cancelled() { SLOWEST_LAP } else { QUICKEST_LAP }
        && !stop.is_cancelled()
    {
        let fits = |chunk: &&Chunk| chunk.pack == last.pack && last.span().end - chunk.span().start <= READ as u64;
        let run;
        (unread, run) = unread.split_at(unread.len() - unread.iter().rev().take_while(fits).count());
        parent.check_run(run, &mut buffer)?;
        done += last.span().end - run[0].span().start;
    }
    let by_pack = unread.chunk_by(|a, b| a.pack == b.pack);
    Ok(Unread(by_pack.map(|run| (packs[run[0].pack as usize].name, run.len() as u64)).collect()))
}
