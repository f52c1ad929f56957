//! What the sandbox asks of the keeper, the host's process that holds pieces of GPU memory while
//! they are away. docs/internals/hand-over.md has the order of the requests.
//!
//! One request is under way at a time, in the control file. As there, released numbers stay.

use core::ffi::CStr;
use core::time::Duration;

use crate::control::Header;
use crate::sys::{self, SharedWords};

/// While this file is beside the programs, large allocations are made of pieces.
pub const PIECES_FILE: &str = "pieces";
pub const PIECES_PATH: &CStr = c"/dev/.runsnap/pieces";
/// Makes the drop-in show the pieces to the host, while the processes go on using them.
pub const LEND_FLAG: &str = "--lend-pieces";

/// In one process, and in one snapshot.
pub const MAX_PIECES: usize = 1 << 15;
/// The length of every piece is a multiple of this.
pub const GRANULE: usize = 2 << 20;

const SILENCE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// The next exported piece is not among the descriptors that the sentry has now.
    NoteDescriptors = 1,
    /// A piece of this length has been exported. The reply gives it a number.
    Offer,
    /// The offered pieces stay in use, and may be stored ahead of the pause.
    Precopy,
    /// The processes are locked, and want to let go of the offered pieces.
    Accept,
    /// They keep them after all.
    Cancel,
    /// Answered once a restore has all but loaded the pieces.
    AwaitLoading,
    /// An empty piece has been exported, for the contents of the one with this number.
    Return,
    /// Answered once all returned pieces are filled, and their originals freed.
    AwaitCopies,
    /// The piece that has just been offered is shared, and has this identity.
    Identify,
    /// Gives the number of the piece with this identity, or `Again` if none has been offered.
    Find,
    /// As `Return`, for a piece that may have been filled already.
    ReturnAgain,
}

impl Request {
    pub const ALL: [Self; 11] = [
        Self::NoteDescriptors,
        Self::Offer,
        Self::Precopy,
        Self::Accept,
        Self::Cancel,
        Self::AwaitLoading,
        Self::Return,
        Self::AwaitCopies,
        Self::Identify,
        Self::Find,
        Self::ReturnAgain,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Done = 1,
    /// The keeper cannot tell which descriptor is meant. Start again from `NoteDescriptors`.
    Again,
    Refused,
}

/// A keeper that is gone or silent refuses. `on_heartbeat` is called while it shows that it is at work.
pub fn ask(control: &SharedWords, request: Request, argument: u64, mut on_heartbeat: impl FnMut()) -> Reply {
    let serial = control.get(Header::Asked.word()) + 1;
    control.set(Header::Request.word(), request as u64);
    control.set(Header::Argument.word(), argument);
    control.set(Header::Asked.word(), serial);
    let has_reply = || control.get(Header::Replied.word()) == serial;
    while !has_reply() {
        let heartbeat = control.get(Header::Keeper.word());
        let has_news = || has_reply() || control.get(Header::Keeper.word()) != heartbeat;
        if heartbeat == 0 || !sys::poll_until(SILENCE_LIMIT, has_news) {
            control.set(Header::Keeper.word(), 0);
            return Reply::Refused;
        }
        on_heartbeat();
    }
    let word = control.get(Header::Reply.word());
    [Reply::Done, Reply::Again].into_iter().find(|reply| *reply as u64 == word).unwrap_or(Reply::Refused)
}
