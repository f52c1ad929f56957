//! The command's side of a hand-over: it maps the pieces that the keeper passes on, and starts storing them.

use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use runsc_hooks::control::Header;

use super::gpus::Gpus;
use super::messages::{self, News};
use super::storing::{BATCH, Pass, Piece};
use crate::disk::Pool;
use crate::gpu::control::Control;
use crate::store::Writer;
use crate::sys::MIB;
use crate::sys::cuda::{Driver, Uuid};
use crate::sys::threads::Background;

/// The keeper's context, which has taken 550 MB on an H100.
pub const ROOM_FOR_KEEPER: u64 = 768 * MIB as u64;
const POLL: Duration = Duration::from_millis(2);

#[derive(Default)]
struct State {
    pass: Option<Pass>,
    is_final: bool,
    has_ended: bool,
    obstacle: Option<String>,
}

struct Shared {
    keeper: UnixStream,
    writer: Arc<Writer>,
    may_write: Arc<AtomicBool>,
    state: Mutex<State>,
}

pub struct Receiver {
    shared: Arc<Shared>,
    _thread: Background<()>,
}

impl Receiver {
    /// `likely` is the GPU whose context is worth opening before any piece has come.
    pub(in crate::gpu) fn start(
        keeper: UnixStream,
        control: Control,
        writer: Arc<Writer>,
        likely: Option<Uuid>,
        may_write: bool,
    ) -> Result<Self> {
        let shared =
            Arc::new(Shared { keeper, writer, may_write: Arc::new(may_write.into()), state: Mutex::default() });
        let theirs = shared.clone();
        let thread = Background::spawn("gpu-receive", move |_| {
            theirs.listen(likely);
            if !theirs.state.lock().has_ended {
                // It is dead, and the sandbox need not wait to find that out.
                let _ = control.set(Header::Keeper.word(), 0);
            }
        })?;
        Ok(Self { shared, _thread: thread })
    }

    /// Blocks until the pieces that have come so far are stored.
    pub fn await_pass(&self) {
        // The pass stays where a cancellation finds it.
        while self.shared.has_pass_under_way() {
            std::thread::sleep(POLL);
        }
    }

    pub fn allow_writing(&self) {
        self.shared.may_write.store(true, SeqCst);
    }

    pub fn pending_bytes(&self) -> u64 {
        self.shared.state.lock().pass.as_ref().map_or(0, Pass::pending_bytes)
    }

    /// Blocks until the checkpoint's pieces are stored.
    pub fn finish(&self) -> Result<()> {
        self.await_pass();
        let mut state = self.shared.state.lock();
        let is_final = state.is_final;
        let pass = state.pass.take().filter(|_| is_final);
        drop(state);
        pass.context("the sandbox says that it has handed over GPU memory, and none has come")?
            .add_to_snapshot(&self.shared.writer)
    }

    /// Nothing is stored after this. A keeper that has the only copy of some pieces goes on without us.
    pub fn withdraw(&self) {
        let pass = {
            let mut state = self.shared.state.lock();
            state.has_ended = true;
            state.pass.take()
        };
        let _ = self.shared.keeper.shutdown(Shutdown::Both);
        drop(pass);
    }

    /// Why the pieces were not taken.
    pub fn obstacle(&self) -> Option<String> {
        self.shared.state.lock().obstacle.clone()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Shared {
    /// Only the first counts, or is logged: the sandbox can cause any number.
    fn note(&self, obstacle: String) {
        self.state.lock().obstacle.get_or_insert_with(|| {
            tracing::debug!(parent: &self.writer.context().span(), "no hand-over: {obstacle}");
            obstacle
        });
    }

    fn or_note<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.note(format!("{error:#}"))).ok()
    }

    fn open_gpus(&self, likely: Option<Uuid>) -> Result<(Gpus, Pool)> {
        let _span = self.writer.context().timeline_span("GPU memory", "open the GPU");
        let pool = self.writer.pool_for_blocks()?;
        let mut gpus = Gpus::new(Driver::start()?, Writer::threads(), BATCH, vec![pool.clone()]);
        likely.map(|uuid| gpus.open_by_uuid(uuid)).transpose()?;
        Ok((gpus, pool))
    }

    /// Returns when either side has hung up.
    fn listen(&self, likely: Option<Uuid>) {
        let mut opened = self.or_note(self.open_gpus(likely));
        // None once a piece of this round could not be mapped.
        let mut pieces = Some(Vec::new());
        // How many have been stored while the rest were on their way. That pays only in the first round.
        let mut early = self.writer.may_write_early().then_some(0);
        while let Ok((news, descriptor)) = messages::receive(&self.keeper) {
            match (news, opened.as_mut().zip(pieces.as_mut())) {
                (News::Obstacle(obstacle), _) => self.note(obstacle),
                (News::Piece(_), None) => {}
                (News::Piece(len), Some(((gpus, pool), list))) => {
                    let Some(piece) = self.or_note(import(gpus, descriptor, len)) else {
                        pieces = None;
                        continue;
                    };
                    list.push(Arc::new(piece));
                    if let Some(early) = early.as_mut().filter(|_| !self.has_pass_under_way()) {
                        let new = &list[std::mem::replace(early, list.len())..];
                        // The sandbox needs cores to go on exporting.
                        self.or_note(self.start_pass(new, pool, Writer::threads().div_ceil(2), false));
                    }
                }
                (news, round) => {
                    let (is_final, is_question) = (matches!(news, News::Accept), !matches!(news, News::Cancel));
                    let has_started = round.filter(|_| is_question).is_some_and(|((_, pool), list)| {
                        let start = || self.start_pass(list, pool, Writer::threads(), is_final);
                        self.or_note(check_room(list).and_then(|()| start())).is_some()
                    });
                    self.state.lock().pass.iter().filter(|_| !has_started).for_each(Pass::cancel);
                    if is_question {
                        let _ = messages::send(&self.keeper, &has_started, None);
                    }
                    // The contexts end with the final pass.
                    (pieces, early, opened) = (Some(Vec::new()), None, opened.filter(|_| !is_final));
                }
            }
        }
    }

    fn has_pass_under_way(&self) -> bool {
        self.state.lock().pass.as_ref().is_some_and(|pass| !pass.is_finished())
    }

    fn start_pass(&self, pieces: &[Arc<Piece>], pool: &Pool, threads: usize, is_final: bool) -> Result<()> {
        // An earlier pass must have left the scratch memory.
        let earlier = self.state.lock().pass.take();
        drop(earlier);
        let mut state = self.state.lock();
        ensure!(!state.has_ended, "the checkpoint has ended");
        (state.pass, state.is_final) =
            (Some(Pass::start(pieces, self.writer.clone(), pool.clone(), threads, self.may_write.clone())?), is_final);
        Ok(())
    }
}

fn import(gpus: &mut Gpus, descriptor: Option<OwnedFd>, len: u64) -> Result<Piece> {
    let handle = gpus.driver.import(descriptor.context("this process has too many open files")?.as_fd())?;
    let gpu = gpus.open(handle.device()?)?;
    Ok(Piece { memory: gpu.context.map(handle, len)?, gpu })
}

/// A piece goes back as a copy, so each GPU must have room for its largest twice.
fn check_room(pieces: &[Arc<Piece>]) -> Result<()> {
    let mut by_gpu: Vec<_> = pieces.iter().collect();
    by_gpu.sort_by_key(|piece| piece.gpu.uuid);
    for pieces in by_gpu.chunk_by(|a, b| a.gpu.uuid == b.gpu.uuid) {
        let (lens, (free, total)) =
            (pieces.iter().map(|piece| piece.memory.len()), pieces[0].gpu.context.free_and_total_bytes()?);
        ensure!(lens.clone().sum::<u64>() <= total, "the sandbox has offered more memory than its GPU has");
        let needed = ROOM_FOR_KEEPER + lens.max().unwrap_or(0);
        ensure!(
            free >= needed,
            "giving it back would need {} MiB more of free GPU memory",
            (needed - free).div_ceil(MIB as u64)
        );
    }
    Ok(())
}
