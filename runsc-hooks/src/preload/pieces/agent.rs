//! The thread that carries out the drop-in's commands. It sleeps from the first piece until a checkpoint.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use super::driver::{self, INVALID_VALUE, OUT_OF_MEMORY, Result};
use super::table::{Mapping, Piece, Place, TABLE, Table};
use crate::channel::{AGENT_SIGNAL, Command, KEEPER_REFUSED, Word};
use crate::control::Header;
use crate::hand_over::{self, Reply, Request};
use crate::preload::lock::Held;
use crate::preload::{channel, pool};
use crate::sys::{self, SharedWords, number};

const TRIES_TO_SHOW: usize = 8;
/// The host frees the originals meanwhile, and after a failure it may first have to stop storing them.
const TRIES_FOR_ROOM: usize = 600;
const WAIT_FOR_ROOM: Duration = Duration::from_millis(50);

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// Whether it runs. Called under the table's lock.
pub fn start() -> bool {
    IS_STARTED.store(IS_STARTED.load(SeqCst) || pool::spawn(run, 0), SeqCst);
    IS_STARTED.load(SeqCst)
}

pub fn forget_after_fork() {
    IS_STARTED.store(false, SeqCst);
    for word in [Word::Agent, Word::Gate, Word::PieceBytes, Word::AwayBytes, Word::Commanded, Word::Completed] {
        channel(word).store(0, SeqCst);
    }
}

fn note_progress() {
    channel(Word::Progress).fetch_add(1, SeqCst);
}

extern "C" fn run(_: usize) -> usize {
    const BLOCK: usize = 0;
    let signals = 1u64 << (AGENT_SIGNAL - 1);
    // SAFETY: the kernel reads the mask.
    let _ = unsafe { sys::call(number::SIGPROCMASK, [BLOCK, &raw const signals as usize, 0, 8]) };
    driver::relax_capture_mode();
    channel(Word::Agent).store(sys::thread_id(), SeqCst);
    let mut frozen = None;
    loop {
        // SAFETY: the kernel reads the mask, and with null pointers writes nothing.
        let _ = unsafe { sys::call(number::SIGTIMEDWAIT, [&raw const signals as usize, 0, 0, 8]) };
        let serial = channel(Word::Commanded).load(SeqCst);
        if serial != channel(Word::Completed).load(SeqCst) {
            channel(Word::Outcome).store(carry_out(&mut frozen).err().unwrap_or(0).into(), SeqCst);
            channel(Word::Completed).store(serial, SeqCst);
        }
    }
}

fn carry_out(frozen: &mut Option<Held<'static, Table>>) -> Result {
    let word = channel(Word::Command).load(SeqCst);
    let keeper = || SharedWords::control(channel(Word::CommandToken).load(SeqCst)).map(Keeper).ok_or(KEEPER_REFUSED);
    match (Command::ALL.into_iter().find(|command| *command as u64 == word), frozen.as_deref_mut()) {
        (Some(Command::Freeze), None) => *frozen = Some(TABLE.lock()),
        (Some(Command::Freeze), Some(_)) | (Some(Command::Thaw), None) => {}
        (Some(Command::Offer), Some(table)) => table.offer(&keeper()?)?,
        (Some(Command::Release), Some(table)) => table.release_offered()?,
        (Some(Command::TakeBack), Some(table)) => table.take_back(&keeper()?)?,
        (Some(Command::Thaw), Some(_)) if channel(Word::AwayBytes).load(SeqCst) == 0 => *frozen = None,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

struct Keeper(SharedWords);

impl Keeper {
    fn ask(&self, request: Request) -> Result {
        (hand_over::ask(&self.0, request, 0, note_progress) == Reply::Done).then_some(()).ok_or(KEEPER_REFUSED)
    }

    /// Makes a request about a piece, which is exported for just that long.
    fn show(&self, handle: usize, request: Request, argument: u64) -> Result {
        for _ in 0..TRIES_TO_SHOW {
            let exported = driver::export(handle)?;
            let reply = hand_over::ask(&self.0, request, argument, note_progress);
            drop(exported);
            match reply {
                Reply::Done => return Ok(()),
                Reply::Again => self.ask(Request::NoteDescriptors)?,
                Reply::Refused => break,
            }
        }
        Err(KEEPER_REFUSED)
    }

    fn create_when_there_is_room(&self, piece: &Piece) -> Result<usize> {
        for round in 0..TRIES_FOR_ROOM {
            match driver::create(piece.len, piece.properties) {
                Err(OUT_OF_MEMORY) => self.ask(Request::AwaitCopies)?,
                outcome => return outcome,
            }
            sys::sleep(WAIT_FOR_ROOM * u32::from(round > 0));
        }
        Err(OUT_OF_MEMORY)
    }
}

fn of_piece<'a>(mappings: &'a [Mapping], piece: &Piece) -> impl Iterator<Item = &'a Mapping> + use<'a> {
    let name = piece.name;
    mappings.iter().filter(move |mapping| mapping.piece == name)
}

/// With the access that it had.
fn map_again(mapping: &Mapping, piece: &Piece) -> Result {
    driver::map(mapping.address, piece.len, piece.handle)?;
    let granted = (0..u32::BITS).map(|device| (device, (mapping.access >> (2 * device)) as u32 & 3));
    let grant = |(device, access)| driver::set_access(mapping.address, piece.len, device, access);
    granted.filter(|(_, access)| *access != 0).try_for_each(grant)
}

impl Table {
    fn offer(&mut self, keeper: &Keeper) -> Result {
        self.pieces
            .iter_mut()
            .filter(|piece| matches!(piece.place, Place::Offered(_)))
            .for_each(|piece| piece.place = Place::Here);
        keeper.ask(Request::NoteDescriptors)?;
        for piece in self.pieces.iter_mut().filter(|piece| piece.place == Place::Here && !piece.is_shared) {
            keeper.show(piece.handle, Request::Offer, piece.len as u64)?;
            piece.place = Place::Offered(keeper.0.get(Header::PieceNumber.word()));
        }
        Ok(())
    }

    fn release_offered(&mut self) -> Result {
        for piece in self.pieces.iter_mut() {
            let Place::Offered(number) = piece.place else { continue };
            // If this fails halfway, `take_back` maps it again.
            piece.place = Place::Unsettled;
            channel(Word::AwayBytes).fetch_add(piece.len as u64, SeqCst);
            of_piece(&self.mappings, piece).try_for_each(|mapping| driver::unmap(mapping.address, piece.len))?;
            driver::release(piece.handle)?;
            (piece.handle, piece.place) = (0, Place::Away(number));
            note_progress();
        }
        Ok(())
    }

    /// It can be tried again after a failure.
    fn take_back(&mut self, keeper: &Keeper) -> Result {
        keeper.ask(Request::NoteDescriptors)?;
        for piece in self.pieces.iter_mut() {
            match piece.place {
                Place::Away(number) => {
                    piece.handle = keeper.create_when_there_is_room(piece)?;
                    keeper
                        .show(piece.handle, Request::Return, number)
                        .inspect_err(|_| _ = driver::release(piece.handle))?;
                    piece.place = Place::Unsettled;
                }
                Place::Unsettled => {
                    of_piece(&self.mappings, piece).for_each(|mapping| _ = driver::unmap(mapping.address, piece.len))
                }
                Place::Here | Place::Offered(_) => continue,
            }
            of_piece(&self.mappings, piece).try_for_each(|mapping| map_again(mapping, piece))?;
        }
        keeper.ask(Request::AwaitCopies)?;
        self.pieces.iter_mut().for_each(|piece| piece.place = Place::Here);
        channel(Word::AwayBytes).store(0, SeqCst);
        Ok(())
    }
}
