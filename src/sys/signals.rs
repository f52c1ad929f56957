//! Listening for several signals at once.

use std::io;
use std::task::Poll;

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use super::process::is_ignored;

/// Once this is made, its signals no longer end the process, and one that comes early is kept.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Like runsc, it leaves SIGHUP and SIGINT ignored if they are, as under `nohup` or in a script's background.
    pub fn listen(kinds: &[Signal]) -> io::Result<Self> {
        let is_wanted = |kind: &&Signal| !(matches!(kind, Signal::SIGHUP | Signal::SIGINT) && is_ignored(**kind));
        let listen = |&kind: &Signal| Ok((kind, unix::signal(SignalKind::from_raw(kind as i32))?));
        kinds.iter().filter(is_wanted).map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn recv(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let arrived =
                self.0.iter_mut().find_map(|(kind, listener)| listener.poll_recv(context).is_ready().then_some(*kind));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// For the rest of the process these signals do not end it, and the first to come runs `action` on another thread.
pub fn on_first(kinds: &[Signal], action: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { Signals::listen(kinds) })?;
    let wait = move || {
        runtime.block_on(signals.recv());
        action();
    };
    std::thread::Builder::new().name("signals".into()).spawn(wait).map(drop)
}
