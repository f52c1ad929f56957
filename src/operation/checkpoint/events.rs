//! What a checkpoint does at the moments of a save. It runs on the gofer's threads, while the sentry waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::overlap::Overlap;
use crate::gofer::save::SaveObserver;
use crate::runsc::network::PacketSockets;

pub struct Events {
    pub overlap: Arc<Overlap>,
    /// For a save that begins unpaused: takes the request for a pause, with the way to answer it.
    pub pause_requests: Option<UnboundedSender<Sender<Result<()>>>>,
    pub pause_timeout: Duration,
    /// For a sandbox that is to be cut off.
    pub packet_sockets: Option<Arc<PacketSockets>>,
    /// Dropped when the sandbox is paused.
    pub survey: Mutex<Option<Sender<()>>>,
    pub memory_bytes: Arc<AtomicU64>,
}

impl SaveObserver for Events {
    fn awaits_header(&self) -> bool {
        self.pause_requests.is_some()
    }

    fn header_written(&self) -> Result<()> {
        let (answer, outcome) = bounded(1);
        self.pause_requests.as_ref().context("no pause is due")?.send(answer)?;
        outcome.recv_timeout(self.pause_timeout).context("the container could not be paused after its hook")?
    }

    fn paused(&self) -> Result<()> {
        self.packet_sockets.iter().try_for_each(|packet_sockets| packet_sockets.set_closed(true))?;
        self.survey.lock().take();
        self.overlap.paused()
    }

    fn before_release(&self, memory_bytes: u64) -> Result<()> {
        self.memory_bytes.store(memory_bytes, Relaxed);
        self.overlap.before_release()
    }
}
