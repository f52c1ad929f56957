//! Taking a set of processes through lock, checkpoint, restore and unlock, in step.

mod hand_back;
mod hand_over;
mod holding;

use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ffi::CStr;
use core::time::Duration;

use super::calls::call_each;
use super::device_map::Pair;
use super::driver::{
    CHECKPOINTED, Call, Code, Driver, LOCKED, NO_ROOM, NOT_LOADED, NOT_READY, NOT_RETURNED, RUNNING, WRONG_STATE,
};
use super::host::Host;
use super::library::Library;
use super::parking::Parked;
use super::{os, placement, refusal};
use crate::channel::{CPU_WORDS, Phase, Special, Word};
use crate::control::{Placement, Step};
use crate::sys;
pub use hand_over::lend;

const DEFAULT_LOCK_TIMEOUT_MS: u32 = 30_000;
/// For a call that should be instant, or a copy that has stopped moving.
const TIMEOUT_MS: u32 = 60_000;
/// Without the library, a copy of any size shows no progress until it ends.
const BLIND_TIMEOUT_MS: u32 = 600_000;

pub enum Failure {
    Call {
        action: &'static str,
        pid: u64,
        code: Code,
    },
    /// The driver was not asked.
    Refused(String),
}

struct Member {
    pid: u64,
    slot: usize,
    library: Option<Library>,
    /// None once a call has failed, which leaves it in doubt.
    state: Option<u32>,
    parked: RefCell<Option<Parked>>,
}

impl Member {
    fn away_bytes(&self) -> u64 {
        self.library.as_ref().map_or(0, |library| library.get(Word::AwayBytes))
    }

    fn has_pieces_away(&self) -> bool {
        self.away_bytes() != 0
    }

    fn shares_pieces(&self) -> bool {
        self.library.as_ref().is_some_and(Library::shares_pieces)
    }

    fn nudge(&self) {
        self.parked.borrow_mut().iter_mut().for_each(Parked::nudge);
    }
}

pub struct Cycle<'a> {
    driver: &'a Driver,
    members: Vec<Member>,
    pub host: Option<Host>,
    pub lock_timeout_ms: u32,
    pub keep_buffer: bool,
    /// Whether each call is made on one process after the other.
    pub sequential: bool,
    /// Whether a process without the library is refused. NVIDIA's tool takes any.
    pub needs_library: bool,
    /// Whether the GPU is taken for a suspend, and not for a save.
    pub is_suspend: bool,
    pub device_map: Vec<Pair>,
}

fn setting(name: &CStr) -> Option<u32> {
    os::variable(name)?.parse().ok()
}

fn timeout(default_ms: u32) -> Duration {
    Duration::from_millis(setting(c"RUNSNAP_CUDA_TIMEOUT_MS").unwrap_or(default_ms).into())
}

fn name_of(pid: u64) -> String {
    os::read_text(format_args!("/proc/{pid}/comm")).unwrap_or_default().trim().into()
}

/// By its user's word, in its own environment or in the container's.
fn shares_nothing(pid: u64) -> bool {
    let is_promise = |entry: &str| entry.trim() == refusal::SHARES_NOTHING;
    [pid, sys::pid()]
        .into_iter()
        .filter_map(|pid| os::read_text(format_args!("/proc/{pid}/environ")))
        .any(|all| all.split('\0').any(is_promise))
}

/// One call that only asks.
pub fn ask(driver: &Driver, call: Call, pid: u64) -> Result<u32, Code> {
    call_each(driver, call, &[pid], Some(timeout(TIMEOUT_MS)), &|| 0).remove(0).result
}

impl<'a> Cycle<'a> {
    /// Takes each process with its state.
    pub fn new(driver: &'a Driver, processes: impl IntoIterator<Item = (u64, u32)>) -> Self {
        let member = |(slot, (pid, state))| Member {
            pid,
            slot,
            library: Library::find(pid),
            state: Some(state),
            parked: RefCell::default(),
        };
        Self {
            driver,
            members: processes.into_iter().enumerate().map(member).collect(),
            host: None,
            lock_timeout_ms: setting(c"RUNSNAP_LOCK_TIMEOUT_MS").unwrap_or(DEFAULT_LOCK_TIMEOUT_MS),
            keep_buffer: false,
            sequential: false,
            needs_library: false,
            is_suspend: false,
            device_map: Vec::new(),
        }
    }

    /// Leaves all checkpointed, or failing that, as many as possible running.
    pub fn suspend(&mut self) -> Result<(), Failure> {
        self.refuse_unchecked()?;
        self.refuse_pieces_away()?;
        let outcome = self
            .lock_and_hand_over()
            .and_then(|()| self.checkpoint())
            .and_then(|()| self.require(CHECKPOINTED, "checkpoint"));
        if outcome.is_err() {
            let _ = self.resume();
        }
        outcome
    }

    /// Unlocks whatever can be unlocked, even after a failure.
    pub fn resume(&mut self) -> Result<(), Failure> {
        self.resolve_doubts();
        let restored = self.restore();
        self.resolve_doubts();
        let taken_back = self.take_back();
        let unlocked = self.unlock();
        self.thaw();
        self.libraries(RUNNING).for_each(|(_, library)| library.set(Word::Suspended, 0));
        if let Some(host) = &self.host {
            host.finish(self.keep_buffer);
        }
        restored.and(taken_back).and(unlocked).and_then(|()| self.require(RUNNING, "restore"))
    }

    pub fn require(&self, state: u32, action: &'static str) -> Result<(), Failure> {
        let astray = self.members.iter().find(|member| member.state != Some(state));
        astray.map_or(Ok(()), |member| Err(Failure::Call { action, pid: member.pid, code: WRONG_STATE }))
    }

    fn resolve_doubts(&mut self) {
        for member in self.members.iter_mut().filter(|member| member.state.is_none()) {
            member.state = ask(self.driver, Call::State, member.pid).ok();
        }
    }

    /// Only the library knows what a process shares, and the driver would lose one that does.
    fn refuse_unchecked(&self) -> Result<(), Failure> {
        let is_unchecked = |member: &&Member| {
            self.needs_library
                && member.library.is_none()
                && member.state != Some(CHECKPOINTED)
                && !shares_nothing(member.pid)
        };
        let unchecked = self.members.iter().find(is_unchecked);
        unchecked
            .map_or(Ok(()), |member| Err(Failure::Refused(refusal::of_unchecked(member.pid, &name_of(member.pid)))))
    }

    /// `hands_over` says that the pieces are about to go.
    fn refuse_special_memory(&self, hands_over: bool) -> Result<(), Failure> {
        let stays = |kind: &Special| !hands_over || *kind != Special::ImportedPiece;
        let process = |Member { pid, library, .. }: &Member| refusal::Process {
            pid: *pid,
            name: name_of(*pid),
            memory: library.as_ref().map(|library| library.special_memory().into_iter().filter(stays).collect()),
            driver_version: library.as_ref().map_or(0, |library| library.get(Word::DriverVersion)),
        };
        let unsaved = self.members.iter().filter(|member| member.state != Some(CHECKPOINTED));
        refusal::reason(&unsaved.map(process).collect::<Vec<_>>())
            .map_or(Ok(()), |reason| Err(Failure::Refused(reason)))
    }

    pub fn lock(&mut self) -> Result<(), Failure> {
        self.refuse_special_memory(false)?;
        self.lock_unchecked()
    }

    fn lock_unchecked(&mut self) -> Result<(), Failure> {
        let timeout_ms = self.lock_timeout_ms;
        let limit = (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms.into()) + timeout(TIMEOUT_MS));
        let outcome = self
            .await_syncs()
            .and_then(|()| self.step(Step::Lock, Call::Lock { timeout_ms }, (RUNNING, LOCKED), limit));
        if outcome.is_err() {
            self.let_syncs_in();
        }
        outcome
    }

    /// Keeps new calls of `cuCtxSynchronize` out of the driver, and waits for those that are in it.
    fn await_syncs(&self) -> Result<(), Failure> {
        self.libraries(RUNNING).for_each(|(_, library)| library.set(Word::SyncGate, 1));
        let limit = if self.lock_timeout_ms > 0 { self.lock_timeout_ms } else { u32::MAX };
        let waiting = || self.libraries(RUNNING).find(|(_, library)| library.get(Word::Syncs) != 0);
        sys::poll_until(Duration::from_millis(limit.into()), || waiting().is_none());
        waiting().map_or(Ok(()), |(member, _)| Err(Failure::Call { action: "lock", pid: member.pid, code: NOT_READY }))
    }

    fn let_syncs_in(&self) {
        for (_, library) in self.libraries_where(|member| !matches!(member.state, Some(LOCKED | CHECKPOINTED))) {
            library.set(Word::SyncGate, 0);
        }
    }

    /// A process whose pieces are away stays locked.
    pub fn unlock(&mut self) -> Result<(), Failure> {
        let unlocked = self.step(Step::Unlock, Call::Unlock, (LOCKED, RUNNING), Some(timeout(TIMEOUT_MS)));
        self.let_syncs_in();
        unlocked?;
        let left = self.members.iter().find(|member| member.state == Some(LOCKED));
        left.map_or(Ok(()), |member| Err(Failure::Call { action: "unlock", pid: member.pid, code: NOT_RETURNED }))
    }

    pub fn checkpoint(&mut self) -> Result<(), Failure> {
        // Again, since the processes ran until they were locked.
        self.refuse_special_memory(false)?;
        let pinned = self.libraries(LOCKED).map(|(_, library)| library.get(Word::PinnedBytes));
        let pinned_bytes = pinned.fold(0, u64::saturating_add);
        self.host.iter().for_each(|host| host.note_pinned_bytes(pinned_bytes));
        let locked = self.members.iter().any(|member| member.state == Some(LOCKED));
        let token = self.host.as_ref().filter(|_| locked).and_then(Host::claim_announcement);
        let cores = self.cores_per_process(LOCKED);
        for (member, library) in self.libraries(LOCKED) {
            let Ok(thread) = ask(self.driver, Call::Thread, member.pid) else { continue };
            let (node, mut cpus) =
                placement::node("", member.pid).map_or((0, [0; CPU_WORDS]), |(node, cpus)| (node + 1, cpus));
            cpus.iter_mut().zip(os::allowed_cpus(member.pid)).for_each(|(local, allowed)| *local &= allowed);
            library.set_from(Word::FirstCpus, &cpus);
            library.set(Word::Node, node);
            library.set(Word::Thread, thread.into());
            library.set_from(Word::DriverStart, &[library.driver.start, library.driver.end]);
            library.set(Word::Token, token.filter(|_| member.slot < crate::control::MAX_PROCESSES).unwrap_or(0));
            library.set(Word::Slot, member.slot as u64);
            library.set(Word::Suspended, self.is_suspend.into());
            library.set_from(Word::Placement, &[0; Word::Progress as usize - Word::Placement as usize]);
            self.arm(member, library, cores, Phase::Checkpoint);
        }
        let outcome = self.step(Step::Checkpoint, Call::Checkpoint, (LOCKED, CHECKPOINTED), Some(self.copy_timeout()));
        let refused = |pid| {
            self.libraries_where(|member| member.pid == pid)
                .any(|(_, library)| library.get(Word::Placement) == Placement::Refused as u64)
        };
        outcome.map_err(|failure| match failure {
            Failure::Call { action, pid, .. } if refused(pid) => Failure::Call { action, pid, code: NO_ROOM },
            other => other,
        })
    }

    pub fn restore(&mut self) -> Result<(), Failure> {
        let cores = self.cores_per_process(CHECKPOINTED);
        for (member, library) in self.libraries(CHECKPOINTED) {
            if library.is_on_host() && !Host::await_buffer(library) {
                return Err(Failure::Call { action: "restore", pid: member.pid, code: NOT_LOADED });
            }
            self.arm(member, library, cores, Phase::Restore);
        }
        let device_map = core::mem::take(&mut self.device_map);
        self.step(Step::Restore, Call::Restore(&device_map), (CHECKPOINTED, LOCKED), Some(self.copy_timeout()))
    }

    fn libraries_where(&self, wanted: impl Fn(&Member) -> bool) -> impl Iterator<Item = (&Member, &Library)> {
        self.members
            .iter()
            .filter(move |member| wanted(member))
            .filter_map(|member| Some((member, member.library.as_ref()?)))
    }

    fn libraries(&self, state: u32) -> impl Iterator<Item = (&Member, &Library)> {
        self.libraries_where(move |member| member.state == Some(state))
    }

    fn copy_timeout(&self) -> Duration {
        timeout(if self.members.iter().all(|member| member.library.is_some()) { TIMEOUT_MS } else { BLIND_TIMEOUT_MS })
    }

    /// The cores that the host grants, and how many processes share them.
    fn cores_per_process(&self, state: u32) -> (Option<u64>, usize) {
        (self.host.as_ref().and_then(Host::cores), if self.sequential { 1 } else { self.libraries(state).count() })
    }

    fn arm(&self, member: &Member, library: &Library, (granted, sharers): (Option<u64>, usize), phase: Phase) {
        let allowed = os::allowed_cpus(member.pid).iter().map(|word| u64::from(word.count_ones())).sum();
        let cores = [Some(allowed), granted, placement::quota("", member.pid)].into_iter().flatten().min().unwrap_or(1);
        let workers = setting(c"RUNSNAP_COPY_WORKERS").map_or(placement::workers(cores, sharers), u64::from);
        library.set(Word::Workers, workers);
        library.set(Word::Keep, self.keep_buffer.into());
        library.set(Word::Pid, member.pid);
        library.set(Word::Phase, phase as u64);
    }

    /// Makes one call on all the members that are in the state `from`.
    fn step(&mut self, step: Step, call: Call, (from, to): (u32, u32), limit: Option<Duration>) -> Result<(), Failure> {
        let is_due = |member: &Member| member.state == Some(from) && !(to == RUNNING && member.has_pieces_away());
        let pids: Vec<_> = self.members.iter().filter(|member| is_due(member)).map(|member| member.pid).collect();
        let progress = || self.libraries(from).map(|(_, library)| library.get(Word::Progress)).sum();
        let batches = pids.chunks(if self.sequential { 1 } else { pids.len().max(1) });
        let outcomes: Vec<_> = batches.flat_map(|pids| call_each(self.driver, call, pids, limit, &progress)).collect();
        let action = match step {
            Step::Lock => "lock",
            Step::Checkpoint => "checkpoint",
            Step::Restore => "restore",
            _ => "unlock",
        };
        let mut first_failure = None;
        for (member, outcome) in self.members.iter_mut().filter(|member| pids.contains(&member.pid)).zip(outcomes) {
            if let Some(library) = &member.library {
                library.set(Word::Phase, Phase::Idle as u64);
                if step == Step::Checkpoint && outcome.result.is_ok() && library.get(Word::ZeroBytes) != 0 {
                    library.certify_zeros(|| match &self.host {
                        Some(host) if library.is_on_host() => host.committed_bytes(member.slot),
                        _ => library.resident_bytes(),
                    });
                }
            }
            if let Some(host) = &self.host {
                host.record(member.slot, member.pid, step, &outcome, member.library.as_ref());
            }
            member.state = outcome.result.map(|_| to).ok();
            first_failure =
                first_failure.or(outcome.result.err().map(|code| Failure::Call { action, pid: member.pid, code }));
        }
        first_failure.map_or(Ok(()), Err)
    }
}
