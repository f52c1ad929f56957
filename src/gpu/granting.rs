//! Answering the library's requests for buffers, within the memory that there is.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use runsc_hooks::control::{ALL_READY, Answer, FileName, Header, MAX_PROCESSES, Slot, encode_ready};
use tokio_util::sync::CancellationToken;

use super::MAX_BUFFER;
use super::control::Control;
use super::exchange::Exchange;
use crate::context::Context;
use crate::host::Reservation;
use crate::sys::HUGE_PAGE;
use crate::sys::files::committed_bytes;
use crate::sys::threads;

const POLL: Duration = Duration::from_millis(1);

pub(super) struct Granter<'a> {
    pub context: &'a Context,
    pub exchange: &'a Exchange,
    pub control: &'a Control,
    pub token: u64,
    pub on_host: bool,
    pub sentry_pid: i32,
    /// The files that have been granted, by slot.
    pub files: &'a Mutex<BTreeMap<usize, Arc<File>>>,
}

impl Granter<'_> {
    pub fn answer_requests(&self, stop: &CancellationToken) -> Result<()> {
        let (mut answered, mut reservation) = ([false; MAX_PROCESSES], Reservation::new(self.context, self.sentry_pid));
        let own_memory = crate::gofer::memory::Memory::open(self.sentry_pid);
        let own_bytes = || own_memory.iter().flat_map(|memory| committed_bytes(memory.main())).sum::<u64>();
        // What the sandbox's own memory may grow to, once a buffer is to be there.
        let mut own_limit = None::<u64>;
        let mut before = self.control.read()?;
        for update in (1..).take_while(|_| !threads::sleep(stop, POLL)) {
            let words = self.control.read()?;
            for (slot, answered) in answered.iter_mut().enumerate() {
                // Seen twice, since one read can catch the word half written.
                let wanted = words[Slot::Wanted.word(slot)];
                if wanted == 0 || wanted != before[Slot::Wanted.word(slot)] || std::mem::replace(answered, true) {
                    continue;
                }
                let kept = self.exchange.open(self.name(slot)).ok();
                let len = wanted.min(2 * MAX_BUFFER).next_multiple_of(HUGE_PAGE as u64);
                let needed = len.saturating_sub(kept.as_ref().map_or(Ok(0), committed_bytes)?);
                let answer = if len > MAX_BUFFER || !reservation.try_add(needed) {
                    Answer::NoRoom
                } else if let Some(Ok(answer)) = self.on_host.then(|| self.grant(slot, kept, len, needed)) {
                    answer
                } else {
                    *own_limit.get_or_insert_with(own_bytes) += len;
                    Answer::UseOwnMemory
                };
                tracing::debug!(parent: &self.context.span(), slot, bytes = len, granted = !matches!(answer, Answer::NoRoom), "a GPU buffer was asked for");
                self.control.set(Slot::Ready.word(slot), encode_ready(ALL_READY))?;
                self.control.set(Slot::Answer.word(slot), answer as u64)?;
            }
            reservation.set(self.unfilled_bytes() + own_limit.map_or(0, |limit| limit.saturating_sub(own_bytes())));
            for (slot, file) in &*self.files.lock() {
                self.control.set(Slot::Committed.word(*slot), committed_bytes(file)?)?;
            }
            self.control.set(Header::Updates.word(), update)?;
            before = words;
        }
        Ok(())
    }

    fn name(&self, slot: usize) -> FileName {
        FileName { token: self.token, slot: Some(slot) }
    }

    /// What the granted files may still take. The sandbox can lengthen one, but not fill it.
    fn unfilled_bytes(&self) -> u64 {
        let unfilled = |file: &Arc<File>| Some(file.metadata().ok()?.len().saturating_sub(committed_bytes(file).ok()?));
        self.files.lock().values().filter_map(unfilled).fold(0, u64::saturating_add)
    }

    fn grant(&self, slot: usize, kept: Option<File>, len: u64, needed: u64) -> Result<Answer> {
        self.exchange.make_room(self.unfilled_bytes().saturating_add(needed))?;
        let file = kept.map_or_else(|| self.exchange.create(self.name(slot), 0), Ok)?;
        let answer = if committed_bytes(&file)? == 0 { Answer::NewFile } else { Answer::KeptFile };
        file.set_len(len)?;
        self.files.lock().insert(slot, Arc::new(file));
        Ok(answer)
    }
}
