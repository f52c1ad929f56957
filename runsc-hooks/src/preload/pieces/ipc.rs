//! `cuIpcGetMemHandle` and `cuIpcOpenMemHandle`, which the driver refuses for pieces.
//!
//! Our handle names a socket of the exporter's and a secret. Whoever sends that secret gets the pieces' descriptors.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};
use core::time::Duration;

use super::driver::{self, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OPERATING_SYSTEM, Result};
use super::socket::Socket;
use super::table::{Allocation, TABLE};
use crate::preload::list::List;
use crate::preload::pool;
use crate::sys::{self, File};

const MAGIC: usize = usize::from_le_bytes(*b"rsnpipc1");
/// 256 GiB.
const MAX_PARTS: usize = 1024;

/// The magic, the socket's name, the secret, the length, and zeros.
pub type Handle = [usize; 8];

/// 0 until the first export. Set under the table's lock.
static SOCKET_NAME: AtomicU64 = AtomicU64::new(0);
static LISTENER: AtomicUsize = AtomicUsize::new(0);

pub fn is_ours(handle: &Handle) -> bool {
    handle[0] == MAGIC
}

/// A child's copy of the listener would keep importers waiting after our end.
pub fn forget_after_fork() {
    if SOCKET_NAME.swap(0, SeqCst) != 0 {
        drop(File(LISTENER.load(SeqCst)));
    }
}

fn start_server() -> Option<u64> {
    let name = sys::random()? | 1;
    let listener = Socket::listen(name).ok()?;
    pool::spawn(serve, listener.0.0).then_some(())?;
    LISTENER.store(core::mem::ManuallyDrop::new(listener).0.0, SeqCst);
    SOCKET_NAME.store(name, SeqCst);
    Some(name)
}

/// The allocation is in the locked table.
pub fn export(allocation: &mut Allocation) -> Result<Handle> {
    (allocation.opens == 0).then_some(()).ok_or(INVALID_VALUE)?;
    let name =
        Some(SOCKET_NAME.load(SeqCst)).filter(|name| *name != 0).or_else(start_server).ok_or(OPERATING_SYSTEM)?;
    if allocation.key == 0 {
        allocation.key = sys::random().ok_or(OPERATING_SYSTEM)? | 1;
    }
    Ok([MAGIC, name as usize, allocation.key as usize, allocation.len, 0, 0, 0, 0])
}

extern "C" fn serve(listener: usize) -> usize {
    const TOO_MANY_FILES: [sys::Errno; 2] = [23, 24];
    driver::relax_capture_mode();
    loop {
        match Socket::accept(listener) {
            Ok(client) => _ = send_pieces(&client),
            Err(errno) if TOO_MANY_FILES.contains(&errno) => sys::sleep(Duration::from_millis(10)),
            Err(_) => return 0,
        }
    }
}

fn send_pieces(client: &Socket) -> Option<()> {
    client.receive_for_at_most(60);
    let key = client.receive_word().filter(|key| *key != 0)?;
    let is_wanted = |allocation: &&Allocation| allocation.key == key && allocation.opens == 0;
    let allocation = *TABLE.lock().allocations.iter().find(is_wanted)?;
    allocation.parts().try_for_each(|(address, _)| {
        let mut table = TABLE.lock();
        table.allocations.iter().find(is_wanted)?;
        let piece = table.piece_mapped_at(address)?;
        piece.is_shared = true;
        let file = driver::export(piece.handle).ok()?;
        drop(table);
        client.send(0, Some(&file))
    })
}

/// Returns the address. As with the driver, a handle that is open in this context is only counted.
pub fn open([_, name, key, len, ..]: Handle) -> Result<usize> {
    let (key, context) = (key as u64, driver::context()?);
    (name as u64 != SOCKET_NAME.load(SeqCst) && context != 0).then_some(()).ok_or(INVALID_CONTEXT)?;
    let is_same = |allocation: &&mut Allocation| allocation.key == key && allocation.context == context;
    if let Some(allocation) = TABLE.lock().allocations.iter_mut().find(is_same) {
        allocation.opens += 1;
        return Ok(allocation.address);
    }
    // Before the lock is taken: the exporter may be opening a handle of ours just now.
    let (exporter, mut files) =
        (Socket::connect(name as u64).map_err(|_| INVALID_HANDLE)?, List::<usize, MAX_PARTS>::new());
    let count = len.div_ceil(super::allocations::PIECE).min(MAX_PARTS);
    if exporter.send(key, None).is_some() {
        let received = core::iter::from_fn(|| exporter.receive_file()).take(count);
        received.for_each(|file| files.push(core::mem::ManuallyDrop::new(file).0));
    }
    let (mut files, mut table) = (files.iter().copied().map(File), TABLE.lock());
    let opened = table.allocate(len, |_, _| driver::import(&files.next().ok_or(INVALID_HANDLE)?));
    files.for_each(drop);
    let opened = opened?;
    for (address, _) in opened.parts() {
        table.piece_mapped_at(address).into_iter().for_each(|piece| piece.is_shared = true);
    }
    *table.allocation_at(opened.address).ok_or(INVALID_HANDLE)? = Allocation { key, opens: 1, ..opened };
    Ok(opened.address)
}
