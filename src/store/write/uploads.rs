//! Packs that go to a remote target. Each is filled in memory, and sent whole.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use bytes::Bytes;
use crossbeam_channel::{Sender, unbounded};
use parking_lot::Mutex;

use super::pending_writes::PendingWrites;
use crate::disk::{Buffer, Pool};
use crate::store::RemotePacks;
use crate::store::format::index::{Pack, PackName};
use crate::sys::MIB;
use crate::sys::threads::spawn_pool;

/// Small enough to be held until the server has it, and to be sent again.
pub const UPLOADED_PACK: usize = 16 * MIB;
const STREAMS: usize = 16;

/// A place for a snapshot that is not a directory.
pub trait RemoteTarget: Send + Sync {
    fn url(&self) -> &Path;

    /// Whether its packs lie apart from it, where other snapshots use them too.
    fn shares_packs(&self) -> bool;

    /// How many snapshots may be using those.
    fn relatives(&self) -> u64;

    fn new_pack_name(&self) -> PackName;

    /// The pack is durable when this returns.
    fn upload(&self, name: PackName, bytes: Bytes) -> Result<()>;

    /// Each of `packs` has been uploaded, or is the parent's.
    fn publish(&self, index: Bytes, manifest: Bytes, packs: &[Pack]) -> Result<()>;

    /// Removes what has been uploaded, unless it is published.
    fn discard(&self);
}

struct Filled {
    name: PackName,
    buffer: Buffer,
    len: usize,
}

impl AsRef<[u8]> for Filled {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

pub struct Uploads {
    pub target: Arc<dyn RemoteTarget>,
    pub parent_packs: OnceLock<Arc<dyn RemotePacks>>,
    /// Whether chunks that no stream uses may stay in the packs, from which they cannot be cut.
    pub allows_unused: bool,
    pending_writes: Arc<PendingWrites>,
    pool: Pool,
    open: Mutex<Option<Filled>>,
    queue: Sender<Filled>,
}

impl Uploads {
    /// Its threads start now, since those that serve the sandbox may not use the network.
    pub fn start(target: Arc<dyn RemoteTarget>, allows_unused: bool, writes: &Arc<PendingWrites>) -> Result<Self> {
        let ((queue, filled), theirs, pending_writes) = (unbounded::<Filled>(), target.clone(), writes.clone());
        spawn_pool("upload", STREAMS, move || {
            for pack in filled {
                let (name, len) = (pack.name, pack.len as u64);
                let outcome = pending_writes.check().and_then(|()| theirs.upload(name, Bytes::from_owner(pack)));
                pending_writes.end_upload(len, outcome);
            }
        })?;
        // One more to fill meanwhile.
        let (pool, parent_packs, open) = (Pool::new(STREAMS + 1, UPLOADED_PACK)?, OnceLock::new(), Mutex::default());
        Ok(Self { target, parent_packs, allows_unused, pending_writes: writes.clone(), pool, open, queue })
    }

    /// In the order in which the chunks were placed. It blocks while all buffers are on their way.
    pub fn append(&self, name: PackName, bytes: &[u8]) {
        let mut open = self.open.lock();
        self.send(open.take_if(|open| open.name != name));
        let Filled { buffer, len, .. } = open.get_or_insert_with(|| Filled { name, buffer: self.pool.take(), len: 0 });
        buffer[*len..][..bytes.len()].copy_from_slice(bytes);
        *len += bytes.len();
    }

    pub fn send_last(&self) {
        self.send(self.open.lock().take());
    }

    fn send(&self, pack: Option<Filled>) {
        let Some(pack) = pack else { return };
        self.pending_writes.count_start(pack.len as u64);
        if let Err(unsent) = self.queue.send(pack) {
            self.pending_writes.end_upload(unsent.0.len as u64, Err(anyhow::anyhow!("the uploads have crashed")));
        }
    }
}

impl Drop for Uploads {
    /// The threads hold the target too, and may outlast the process's main one.
    fn drop(&mut self) {
        self.pending_writes.drain();
        self.target.discard();
    }
}
