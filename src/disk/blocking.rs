//! Transfers by ordinary system calls, for where io_uring is refused or pointless.

use std::io;
use std::os::unix::fs::FileExt;

use crossbeam_channel::{Sender, unbounded};

use super::{Buffer, Direction, Request, Transfer, TransferError};
use crate::context::watchdog::Wait;
use crate::sys::threads::spawn_pool;

/// Each thread is one slot of the device's queue.
const THREADS: usize = 16;

/// One queue for all the threads, or one each.
pub struct Threads(Vec<Sender<Request>>);

impl Threads {
    /// With `ordered`, the requests that start in one file are performed in turn.
    pub fn start(ordered: bool) -> io::Result<Self> {
        let queues: Vec<_> = (0..if ordered { THREADS } else { 1 }).map(|_| unbounded()).collect();
        for (_, requests) in &queues {
            let requests = requests.clone();
            spawn_pool("disk", THREADS / queues.len(), move || requests.iter().for_each(perform))?;
        }
        Ok(Self(queues.into_iter().map(|(sender, _)| sender).collect()))
    }

    pub fn submit(&self, request: Request) {
        let queue = request.transfers.first().map_or(0, |first| first.file.number % self.0.len());
        if let Err(unsent) = self.0[queue].send(request) {
            perform(unsent.0);
        }
    }
}

pub fn perform(Request { direction, mut buffer, transfers, done }: Request) {
    let outcome = transfer_now(direction, &mut buffer, &transfers);
    done(buffer, outcome);
}

/// On the calling thread.
pub fn transfer_now(direction: Direction, buffer: &mut Buffer, transfers: &[Transfer]) -> Result<(), TransferError> {
    transfers.iter().try_for_each(|transfer| {
        let _wait = Wait::for_storage(&transfer.file.context, &transfer.file.path);
        let mut attempt = || move_bytes(direction, transfer, buffer);
        attempt()
            .or_else(|error| if transfer.file.retry_buffered(&error) { attempt() } else { Err(error) })
            .map_err(|cause| transfer.error(direction, cause))
    })
}

fn move_bytes(direction: Direction, transfer: &Transfer, buffer: &mut [u8]) -> io::Result<()> {
    let bytes = &mut buffer[transfer.span.clone()];
    match direction {
        Direction::Read => transfer.file.file.read_exact_at(bytes, transfer.position),
        Direction::Write => transfer.file.file.write_all_at(bytes, transfer.position),
    }
}
