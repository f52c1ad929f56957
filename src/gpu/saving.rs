//! Announcing a checkpoint, and storing the buffers as the driver fills them, and the pieces as they come.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use runsc_hooks::control::{ALL_READY, FileName, Header, MAX_PROCESSES, Slot, encode_ready};
use tokio_util::sync::CancellationToken;

use super::control::Control;
use super::exchange::Exchange;
use super::granting::Granter;
use super::hand_over::receiving::Receiver;
use super::hand_over::{self, HandOver, MEMORY_STREAM};
use super::{Buffers, MAX_BUFFER, stream_name};
use crate::store::{Snapshot, Writer};
use crate::sys::cuda::Uuid;
use crate::sys::files::{committed_bytes, data_ranges};
use crate::sys::threads::{self, Background};
use crate::sys::{HUGE_PAGE, MIB};

const POLL: Duration = Duration::from_millis(4);
/// The ends of a pass cut chunks that the final pass will not, so passes are long.
const MIN_PASS: u64 = 256 * MIB as u64;
/// The driver writes nearly in order; this far behind its furthest write, it is done.
const SETTLED: u64 = 16 * MIB as u64;

#[derive(Clone)]
pub struct Settings {
    pub on_host: bool,
    pub keep: bool,
    pub paused: bool,
    /// Whether anything may be written before the sandbox is paused.
    pub writes_early: bool,
    pub sentry_pid: i32,
    /// A suspend to host memory leaves them where they are.
    pub stores_buffers: bool,
    /// For a checkpoint of a suspended sandbox: what that has stored.
    pub suspended_copy: Option<Arc<Snapshot>>,
}

struct Shared {
    exchange: Exchange,
    control: Control,
    token: u64,
    writer: Arc<Writer>,
    files: Mutex<BTreeMap<usize, Arc<File>>>,
    settings: Settings,
}

/// The announcement lapses when this is dropped or its process dies, as nobody then answers.
pub struct Announcement {
    shared: Arc<Shared>,
    helpers: Mutex<Vec<Background<()>>>,
    final_pass: Mutex<Option<Background<Result<Vec<usize>>>>>,
    stored: Mutex<Vec<usize>>,
    is_new: bool,
    /// For the pieces.
    pub receiver: Option<Receiver>,
    hand_over: OnceLock<HandOver>,
}

impl Announcement {
    pub fn make(exchange: Exchange, writer: Arc<Writer>, settings: Settings) -> Result<Self> {
        // A container that stayed paused after a checkpoint still has that checkpoint's buffers.
        let inherited = exchange
            .control()
            .filter(|(_, control)| control.is_in_use(settings.paused) || settings.suspended_copy.is_some());
        let is_new = inherited.is_none();
        let (token, control) = match inherited {
            Some(inherited) => inherited,
            None => {
                exchange.empty(settings.on_host)?;
                let token =
                    exchange.token().map_or_else(|| crate::sys::files::random().map(u64::from_ne_bytes), Ok)?.max(1);
                (token, exchange.begin(token)?)
            }
        };
        let shared =
            Arc::new(Shared { exchange, control, token, writer, files: Mutex::default(), settings: settings.clone() });
        let mut helpers = Vec::new();
        if is_new {
            let cores = runsc_hooks::tool::placement::quota("", settings.sentry_pid as u64);
            shared.control.set(Header::Cores.word(), cores.unwrap_or(0))?;
            shared.control.set(Header::Keep.word(), settings.keep.into())?;
            shared.control.set(Header::Announced.word(), 1)?;
            // If either fails, the checkpoint only gets slower.
            let (granting, streaming) = (shared.clone(), shared.clone());
            helpers.push(Background::spawn("grant", move |stop| drop(granting.answer_requests(stop)))?);
            if settings.writes_early && settings.stores_buffers {
                helpers.push(Background::spawn("stream", move |stop| drop(streaming.stream(stop)))?);
            }
        }
        Ok(Self {
            shared,
            helpers: Mutex::new(helpers),
            final_pass: Mutex::default(),
            stored: Mutex::default(),
            is_new,
            receiver: None,
            hand_over: OnceLock::new(),
        })
    }

    /// Asks the sandbox for its pieces. `start_keeper` gives the socket to that process.
    pub fn expect_pieces(
        &mut self,
        likely_gpu: Option<Uuid>,
        start_keeper: impl FnOnce() -> Result<UnixStream>,
    ) -> Result<()> {
        if self.is_new {
            let Shared { control, writer, settings, .. } = &*self.shared;
            control.set(Header::Keeper.word(), 1)?;
            let start = || {
                Receiver::start(
                    start_keeper()?,
                    Control(control.0.try_clone()?),
                    writer.clone(),
                    likely_gpu,
                    settings.writes_early,
                )
            };
            self.receiver = Some(start().inspect_err(|_| drop(control.set(Header::Keeper.word(), 0)))?);
        }
        Ok(())
    }

    /// Starts the pass that counts. The sentry never submits these files.
    pub fn paused(&self) -> Result<()> {
        self.helpers.lock().clear();
        self.receiver.iter().for_each(Receiver::allow_writing);
        let shared = self.shared.clone();
        *self.final_pass.lock() = Some(Background::spawn("gpu-scan", move |stop| shared.store_held_buffers(stop))?);
        Ok(())
    }

    pub fn before_release(&self) -> Result<()> {
        let pass = self.final_pass.lock().take().context("the GPU buffers were not stored")?;
        *self.stored.lock() = pass.finish()??;
        let processes = self.shared.control.processes_away();
        if processes > 0 {
            if !self.shared.writer.has_stream(MEMORY_STREAM) {
                self.receiver
                    .as_ref()
                    .context("the GPU's memory is still with an earlier checkpoint; resume the container first")?
                    .finish()?;
            }
            self.hand_over.get_or_init(|| HandOver { processes });
        }
        Ok(())
    }

    /// Ends the helpers and any pass, so that nothing writes to the snapshot any more.
    pub fn withdraw(&self) {
        let _ = self.shared.control.set(Header::Announced.word(), 0);
        self.helpers.lock().clear();
        self.final_pass.lock().take();
        self.receiver.iter().for_each(Receiver::withdraw);
    }

    /// Once its pieces are in the snapshot.
    pub fn hand_over(&self) -> Option<HandOver> {
        self.hand_over.get().copied()
    }

    /// An upper bound, as the sandbox tells it.
    pub fn pinned_bytes(&self) -> u64 {
        self.shared.control.get(Header::PinnedBytes.word()).unwrap_or(0)
    }

    pub fn buffer_bytes(&self) -> u64 {
        self.shared.files.lock().values().flat_map(|file| committed_bytes(file)).sum()
    }

    pub fn buffers(&self) -> Buffers {
        Buffers { token: format!("{:016x}", self.shared.token), slots: self.stored.lock().clone() }
    }
}

impl Shared {
    fn answer_requests(&self, stop: &CancellationToken) -> Result<()> {
        let (Self { exchange, control, token, files, .. }, Settings { on_host, sentry_pid, .. }) =
            (self, &self.settings);
        let (on_host, sentry_pid) = (*on_host, *sentry_pid);
        Granter { context: self.writer.context(), exchange, control, token: *token, on_host, sentry_pid, files }
            .answer_requests(stop)
    }

    /// Follows the driver through each buffer, once.
    fn stream(&self, stop: &CancellationToken) -> Result<()> {
        // The library's workers spin on three quarters of the cores.
        let threads = Writer::threads().div_ceil(4);
        let _span = self.writer.context().timeline_span("pre-copy", "follow the GPU buffer");
        let mut stored = [0; MAX_PROCESSES];
        while !threads::sleep(stop, POLL) {
            let (words, files) = (self.control.read()?, self.files.lock().clone());
            for (slot, file) in files {
                let filled = words[Slot::Filled.word(slot)].min(file.metadata()?.len());
                let (start, end) = (stored[slot], filled.saturating_sub(SETTLED) / HUGE_PAGE as u64 * HUGE_PAGE as u64);
                if end >= start + MIN_PASS {
                    let clip = |range: std::ops::Range<u64>| range.start.max(start)..range.end.min(end);
                    let ranges: Vec<_> =
                        data_ranges(&file)?.into_iter().map(clip).filter(|range| !range.is_empty()).collect();
                    self.writer.scan(&*file, &ranges, threads, stop)?;
                    stored[slot] = end;
                }
            }
        }
        Ok(())
    }

    fn store_held_buffers(&self, stop: &CancellationToken) -> Result<Vec<usize>> {
        let (mut slots, words) = (self.control.held_slots()?, self.control.read()?);
        slots.retain(|_| self.settings.stores_buffers);
        let copy_with =
            |name: &str| self.settings.suspended_copy.as_deref().filter(|copy| copy.streams().contains_key(name));
        if let Some(copy) = copy_with(MEMORY_STREAM).filter(|_| self.control.processes_away() > 0) {
            hand_over::store_from(copy, &self.writer, stop)?;
        }
        for &slot in &slots {
            let name = stream_name(slot);
            if let Some(copy) = copy_with(&name) {
                self.writer.add_source(&name, &(copy, name.as_str()), stop)?;
                continue;
            }
            let file = self.exchange.open(FileName { token: self.token, slot: Some(slot) })?;
            let (len, wanted) = (file.metadata()?.len(), words[Slot::Wanted.word(slot)]);
            let whole = wanted.checked_next_multiple_of(HUGE_PAGE as u64) == Some(len) && len <= MAX_BUFFER;
            anyhow::ensure!(whole, "the sandbox has changed the size of its GPU buffer");
            // After a restore, the loader may not have come to the end of it.
            anyhow::ensure!(
                words[Slot::Ready.word(slot)] == encode_ready(ALL_READY),
                "the GPU is still being restored; try again when it is back"
            );
            self.writer.add_source(&name, &file, stop)?;
        }
        Ok(slots)
    }
}
