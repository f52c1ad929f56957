//! Listening for several signals at once.

use std::io;
use std::task::Poll;

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Once this is made, its signals no longer end the process, and one that comes early is kept.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn listen(kinds: &[Signal]) -> io::Result<Self> {
        let listen = |&kind: &Signal| Ok((kind, unix::signal(SignalKind::from_raw(kind as i32))?));
        kinds.iter().map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn arrival(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let arrived =
                self.0.iter_mut().find_map(|(kind, listener)| listener.poll_recv(context).is_ready().then_some(*kind));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
