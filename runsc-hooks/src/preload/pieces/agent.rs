//! The thread that carries out the drop-in's commands. It sleeps from the first piece until a checkpoint,
//! unless memory is to be freed in a stream's order.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use super::driver::{self, INVALID_VALUE, Result};
use super::pools;
use super::table::{TABLE, Table};
use crate::channel::{AGENT_SIGNAL, Command, Word};
use crate::preload::lock::Held;
use crate::preload::{channel, pool};
use crate::sys::{self, number};

/// A timespec.
static POLL_FOR_FREES: [u64; 2] = [0, 5_000_000];

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// Whether it runs. Called under the table's lock.
pub fn start() -> bool {
    IS_STARTED.store(IS_STARTED.load(SeqCst) || pool::spawn(run, 0), SeqCst);
    IS_STARTED.load(SeqCst)
}

pub fn wake() {
    sys::signal_thread(sys::pid(), channel(Word::Agent).load(SeqCst), AGENT_SIGNAL);
}

pub fn forget_after_fork() {
    IS_STARTED.store(false, SeqCst);
    for word in [Word::Agent, Word::Gate, Word::Imports, Word::AwayBytes, Word::Commanded, Word::Completed] {
        channel(word).store(0, SeqCst);
    }
}

extern "C" fn run(_: usize) -> usize {
    const BLOCK: usize = 0;
    let signals = 1u64 << (AGENT_SIGNAL - 1);
    // SAFETY: the kernel reads the mask.
    let _ = unsafe { sys::call(number::SIGPROCMASK, [BLOCK, &raw const signals as usize, 0, 8]) };
    channel(Word::Agent).store(sys::thread_id(), SeqCst);
    let mut frozen = None;
    driver::with_relaxed_capture(|| {
        loop {
            let watches_frees = frozen.is_none() && pools::has_pending_frees();
            let timeout = if watches_frees { POLL_FOR_FREES.as_ptr() as usize } else { 0 };
            // SAFETY: the kernel reads the mask and any timeout, and with a null pointer writes nothing.
            let _ = unsafe { sys::call(number::SIGTIMEDWAIT, [&raw const signals as usize, 0, timeout, 8]) };
            let serial = channel(Word::Commanded).load(SeqCst);
            if serial != channel(Word::Completed).load(SeqCst) {
                channel(Word::Outcome).store(carry_out(&mut frozen).err().unwrap_or(0).into(), SeqCst);
                channel(Word::Completed).store(serial, SeqCst);
            } else if watches_frees {
                pools::finish_frees();
            }
        }
    })
}

fn carry_out(frozen: &mut Option<Held<'static, Table>>) -> Result {
    let word = channel(Word::Command).load(SeqCst);
    match (Command::ALL.into_iter().find(|command| *command as u64 == word), frozen.as_deref_mut()) {
        (Some(Command::Freeze), None) => *frozen = Some(TABLE.lock()),
        (Some(Command::Freeze), Some(_)) | (Some(Command::Thaw), None) => {}
        (Some(Command::Offer), Some(table)) => table.offer()?,
        (Some(Command::FindImported), Some(table)) => table.find_imported()?,
        (Some(Command::Deposit), Some(table)) => table.deposit()?,
        (Some(Command::Release), Some(table)) => table.release_offered()?,
        (Some(Command::TakeBack), Some(table)) => table.take_back(false)?,
        (Some(Command::TakeBackImported), Some(table)) => table.take_back(true)?,
        (Some(Command::Thaw), Some(_)) if channel(Word::AwayBytes).load(SeqCst) == 0 => *frozen = None,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}
