//! The pieces that a keeper has ready, and copying them into the sandbox's new ones.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use super::sentry::Exported;
use crate::sys::cuda::{Context, Driver, Handle, Memory};
use crate::sys::threads::spawn_pool;

/// The application is parked from the first return on. So that begins only this long before the loading is likely to end.
const LEAD: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);
const WAIT_FOR_ROOM: Duration = Duration::from_secs(30);
/// Each holds a piece twice until it has copied it.
const COPIERS: usize = 2;

/// In the order of their numbers.
pub type Supply = Receiver<Result<Arc<Memory>>>;

pub struct Returns {
    supply: Supply,
    began: Instant,
    bytes: u64,
    supplied_bytes: u64,
    /// None for those that have gone back.
    ready: Vec<Option<Arc<Memory>>>,
    /// Ending one takes a tenth of a second, which the last copy must not spend.
    contexts: Vec<Arc<Context>>,
    /// Of the new pieces. Each last close takes the driver a millisecond, so they stay until our exit.
    descriptors: Vec<OwnedFd>,
    copies: Sender<(Arc<Memory>, Handle)>,
    outcomes: Receiver<Result<()>>,
    copies_under_way: usize,
    /// After this, some piece will never be right.
    failure: Option<String>,
}

/// Maps the pieces that a checkpoint has taken. Others may have filled the GPU meanwhile, so it waits for room.
pub fn map_in_background(driver: Driver, pieces: Vec<(OwnedFd, u64)>) -> Result<Supply> {
    let (sender, supply) = unbounded();
    let mut contexts = Vec::<Arc<Context>>::new();
    let mut map = move |descriptor: &OwnedFd, len| {
        let handle = driver.import(descriptor.as_fd())?;
        let device = handle.device()?;
        let context = contexts.iter().find(|context| context.device == device).cloned();
        let context = context.map_or_else(|| device.open().inspect(|context| contexts.push(context.clone())), Ok)?;
        context.map(handle, len).map(Arc::new)
    };
    let work = move || {
        pieces.into_iter().try_for_each(|(descriptor, len)| {
            let began = Instant::now();
            let mapped = loop {
                match map(&descriptor, len) {
                    Err(_) if began.elapsed() < WAIT_FOR_ROOM => std::thread::sleep(WAIT_FOR_ROOM / 100),
                    outcome => break outcome,
                }
            };
            let has_failed = mapped.is_err();
            sender.send(mapped).ok().filter(|()| !has_failed)
        })
    };
    std::thread::Builder::new().name("gpu-map".into()).spawn(work)?;
    Ok(supply)
}

fn copy(original: &Memory, new: Handle) -> Result<()> {
    let new = original.context.map(new, original.len())?;
    new.copy_from(0, original, 0..original.len())?;
    original.context.synchronize()
}

impl Returns {
    pub fn new(supply: Supply, bytes: u64) -> Result<Self> {
        let ((copies, queue), (report, outcomes)) = (bounded::<(Arc<Memory>, Handle)>(0), unbounded());
        spawn_pool("gpu-return", COPIERS, move || {
            for (original, new) in queue {
                let outcome = copy(&original, new);
                drop(original);
                let _ = report.send(outcome);
            }
        })?;
        Ok(Self {
            supply,
            began: Instant::now(),
            bytes,
            supplied_bytes: 0,
            ready: Vec::new(),
            contexts: Vec::new(),
            descriptors: Vec::new(),
            copies,
            outcomes,
            copies_under_way: 0,
            failure: None,
        })
    }

    fn check(&mut self, outcome: Result<()>) -> Result<()> {
        if let Err(error) = outcome {
            self.failure.get_or_insert(format!("{error:#}"));
        }
        self.failure.as_ref().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    }

    /// The supplier has its own deadline.
    fn await_supply(&mut self, is_enough: impl Fn(&Self) -> bool, on_wait: &dyn Fn()) -> Result<()> {
        while !is_enough(self) {
            match self.supply.recv_timeout(POLL) {
                Ok(Ok(piece)) => {
                    self.supplied_bytes += piece.len();
                    self.contexts.push(piece.context.clone());
                    self.ready.push(Some(piece));
                }
                Ok(Err(error)) => self.check(Err(error))?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    self.check(Ok(()))?;
                    bail!("the sandbox has asked for a piece that does not exist")
                }
            }
            on_wait();
        }
        Ok(())
    }

    pub fn await_loading(&mut self, on_wait: &dyn Fn()) -> Result<()> {
        let is_nearly_done = |returns: &Self| {
            let remaining = returns.bytes.saturating_sub(returns.supplied_bytes) as f64;
            remaining * returns.began.elapsed().as_secs_f64() <= returns.supplied_bytes as f64 * LEAD.as_secs_f64()
        };
        self.await_supply(is_nearly_done, on_wait)
    }

    pub fn has_gone_back(&self, number: usize) -> bool {
        self.ready.get(number).is_some_and(Option::is_none)
    }

    /// Starts copying a piece into `new`, and then frees it.
    pub fn give_back(&mut self, number: usize, (descriptor, new): Exported, on_wait: &dyn Fn()) -> Result<()> {
        self.await_supply(|returns| returns.ready.len() > number, on_wait)?;
        self.copies.send((self.ready[number].take().context("the sandbox has asked for a piece twice")?, new))?;
        self.descriptors.push(descriptor);
        self.copies_under_way += 1;
        Ok(())
    }

    pub fn await_copies(&mut self) -> Result<()> {
        let outcomes: Vec<_> = self.outcomes.iter().take(std::mem::take(&mut self.copies_under_way)).collect();
        self.check(outcomes.into_iter().collect())
    }
}
