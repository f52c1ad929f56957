//! The agent's work: showing pieces to the keeper, letting go of them, and making them again.

use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use super::driver::{self, OPERATING_SYSTEM, OUT_OF_MEMORY, Result};
use super::table::{Mapping, Piece, Place, Table};
use crate::channel::{KEEPER_REFUSED, Word};
use crate::control::Header;
use crate::hand_over::{self, Reply, Request};
use crate::preload::channel;
use crate::socket::Socket;
use crate::sys::{self, File, SharedWords};

const TRIES_TO_SHOW: usize = 8;
/// The host frees the originals meanwhile, and after a failure it may first have to stop storing them.
const TRIES_FOR_ROOM: usize = 600;
const WAIT_FOR_ROOM: Duration = Duration::from_millis(50);

fn note_progress() {
    channel(Word::Progress).fetch_add(1, SeqCst);
}

struct Keeper(SharedWords);

impl Keeper {
    /// It then knows which descriptors are not the next piece's.
    fn greet() -> Result<Self> {
        let keeper = Self(SharedWords::control(channel(Word::CommandToken).load(SeqCst)).ok_or(KEEPER_REFUSED)?);
        keeper.ask(Request::NoteDescriptors).map(|()| keeper)
    }

    fn ask(&self, request: Request) -> Result {
        self.ask_about(request, 0)
    }

    fn ask_about(&self, request: Request, argument: u64) -> Result {
        (hand_over::ask(&self.0, request, argument, note_progress) == Reply::Done).then_some(()).ok_or(KEEPER_REFUSED)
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

    /// That of the last piece that was offered or found.
    fn place(&self) -> Place {
        Place::Offered(self.0.get(Header::PieceNumber.word()))
    }

    /// Returns the handle of new memory, which the keeper has begun to fill.
    fn make_again(&self, piece: &Piece, number: u64) -> Result<usize> {
        for round in 0..TRIES_FOR_ROOM {
            match driver::create(piece.len, piece.properties) {
                Err(OUT_OF_MEMORY) => self.ask(Request::AwaitCopies)?,
                outcome => {
                    let handle = outcome?;
                    let shown = self.show(handle, Request::Return, number);
                    return shown.inspect_err(|_| _ = driver::release(handle)).map(|()| handle);
                }
            }
            sys::sleep(WAIT_FOR_ROOM * u32::from(round > 0));
        }
        Err(OUT_OF_MEMORY)
    }
}

/// The drop-in's, which passes shared pieces from one agent to the next.
struct Broker {
    socket: Socket,
    token: u64,
}

impl Broker {
    /// None for a process that shares nothing.
    fn connect() -> Result<Option<Self>> {
        let connect = || Socket::connect(channel(Word::Broker).load(SeqCst)).map_err(|_| OPERATING_SYSTEM);
        let socket = (channel(Word::SharedPieces).load(SeqCst) != 0).then(connect).transpose()?;
        Ok(socket.map(|socket| Self { socket, token: channel(Word::CommandToken).load(SeqCst) }))
    }

    /// Returns what it had for that piece before.
    fn swap(&self, piece: &Piece, file: Option<File>) -> Result<Option<File>> {
        note_progress();
        let reply = self.socket.send([self.token, piece.identity], file.as_ref()).and_then(|()| self.socket.receive());
        match reply {
            // A process that has too many open files gets the words without the descriptor.
            Some(([has_it, _], file)) if (has_it != 0) == file.is_some() => Ok(file),
            _ => Err(OPERATING_SYSTEM),
        }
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
    pub fn offer(&mut self) -> Result {
        self.pieces
            .iter_mut()
            .filter(|piece| matches!(piece.place, Place::Offered(_)))
            .for_each(|piece| piece.place = Place::Here);
        let keeper = Keeper::greet()?;
        let is_due = |piece: &&mut Piece| piece.place == Place::Here && piece.is_handed_over() && !piece.is_imported;
        for piece in self.pieces.iter_mut().filter(is_due) {
            keeper.show(piece.handle, Request::Offer, piece.len as u64)?;
            (piece.identity != 0).then(|| keeper.ask_about(Request::Identify, piece.identity)).transpose()?;
            piece.place = keeper.place();
        }
        Ok(())
    }

    pub fn find_imported(&mut self) -> Result {
        let keeper = Keeper::greet()?;
        self.pieces.iter_mut().filter(|piece| piece.is_imported).try_for_each(|piece| {
            keeper.ask_about(Request::Find, piece.identity).map(|()| piece.place = keeper.place())
        })
    }

    pub fn deposit(&self) -> Result {
        let Some(broker) = Broker::connect()? else { return Ok(()) };
        self.pieces.iter().filter(|piece| piece.identity != 0 && !piece.is_imported).try_for_each(|piece| {
            let is_new = broker.swap(piece, None)?.is_none();
            is_new.then(|| broker.swap(piece, Some(driver::export(piece.handle)?))).transpose().map(drop)
        })
    }

    pub fn release_offered(&mut self) -> Result {
        // All at once. If this fails halfway, `take_back` still deals with each.
        for piece in self.pieces.iter_mut() {
            let Place::Offered(number) = piece.place else { continue };
            piece.place = Place::Unsettled(number);
            channel(Word::AwayBytes).fetch_add(piece.len as u64, SeqCst);
        }
        self.pieces.iter_mut().try_for_each(|piece| {
            let Place::Unsettled(number) = piece.place else { return Ok(()) };
            of_piece(&self.mappings, piece).try_for_each(|mapping| driver::unmap(mapping.address, piece.len))?;
            let_go(piece, number)
        })
    }

    /// Either the imported pieces or the others. It can be tried again after a failure, also with another keeper.
    pub fn take_back(&mut self, imported: bool) -> Result {
        let (broker, keeper) = (imported.then(Broker::connect).transpose()?.flatten(), Keeper::greet()?);
        for piece in self.pieces.iter_mut().filter(|piece| piece.is_imported == imported) {
            if let Place::Unsettled(number) = piece.place {
                of_piece(&self.mappings, piece).for_each(|mapping| _ = driver::unmap(mapping.address, piece.len));
                // Its maker may have made it again since.
                if imported { let_go(piece, number) } else { keeper.show(piece.handle, Request::ReturnAgain, number) }?;
            }
            if let Place::Away(number) = piece.place {
                let known = broker.as_ref().map(|broker| broker.swap(piece, None)).transpose()?.flatten();
                let handle = known.as_ref().map_or_else(|| keeper.make_again(piece, number), driver::import)?;
                let (is_imported, place) = (known.is_some(), Place::Unsettled(number));
                piece.change(|piece| *piece = Piece { handle, is_imported, place, ..*piece });
            }
            if let Place::Unsettled(_) = piece.place {
                of_piece(&self.mappings, piece).try_for_each(|mapping| map_again(mapping, piece))?;
            }
        }
        keeper.ask(Request::AwaitCopies)?;
        drop(broker);
        self.deposit()?;
        for piece in self.pieces.iter_mut().filter(|piece| imported || !piece.is_imported) {
            if let Place::Unsettled(_) = core::mem::replace(&mut piece.place, Place::Here) {
                channel(Word::AwayBytes).fetch_sub(piece.len as u64, SeqCst);
            }
        }
        Ok(())
    }
}

/// For one that is no longer mapped.
fn let_go(piece: &mut Piece, number: u64) -> Result {
    driver::release(piece.handle)?;
    piece.change(|piece| (piece.handle, piece.place) = (0, Place::Away(number)));
    note_progress();
    Ok(())
}
