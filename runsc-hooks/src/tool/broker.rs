//! Passing shared pieces between agents. The one that has made a piece deposits its descriptor, and the others fetch that.
//!
//! It is a process of its own, so that it answers while the drop-in waits for an agent, and all its descriptors end with it.

use alloc::collections::BTreeMap;

use super::os::{self, Child};
use crate::socket::Socket;
use crate::sys::{self, File};

pub struct Broker {
    pub name: u64,
    _process: Child,
}

impl Broker {
    /// Every request must have the token.
    pub fn start(token: u64) -> Option<Self> {
        let name = sys::random()?;
        let listener = Socket::listen(name).ok()?;
        let serve = || {
            os::end_with_parent();
            os::raise_open_file_limit();
            let mut pieces = BTreeMap::new();
            while let Ok(agent) = Socket::accept(listener.0.0) {
                agent.receive_for_at_most(60);
                while answer(&agent, token, &mut pieces).is_some() {}
            }
        };
        Some(Self { name, _process: Child::run(serve)? })
    }
}

/// A request names a piece by its identity, and may bring it. The reply brings the one that was there.
fn answer(agent: &Socket, token: u64, pieces: &mut BTreeMap<u64, File>) -> Option<()> {
    let ([_, identity], brought) = agent.receive().filter(|([given, _], _)| *given == token)?;
    let known = pieces.get(&identity);
    agent.send([known.is_some().into(), 0], known)?;
    pieces.extend(brought.map(|file| (identity, file)));
    Some(())
}
