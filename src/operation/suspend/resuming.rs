//! `resume`: the GPU half of a restore, into the sandbox that is there. It can be repeated after any failure.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use runsc_hooks::control::{Header, RELEASE_FLAG, RESUME_FLAG};

use super::{Holdings, Report};
use crate::context::events;
use crate::context::watchdog::Wait;
use crate::error::{Fallback, Incompatible};
use crate::gpu::bundle::Bundle;
use crate::gpu::hand_over::{self, messages, table};
use crate::gpu::room::{self, Need};
use crate::gpu::suspension::{Record, Stage};
use crate::gpu::{driver, loading, record, topology};
use crate::operation::journal::Journal;
use crate::operation::keeper::{self, Task};
use crate::operation::recovery::RESUME_TIMEOUT;
use crate::operation::restore::hear_reports;
use crate::operation::restore::server::LoadRequest;
use crate::runsc::flags::Flags;
use crate::runsc::messages::OldHooks;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status};
use crate::store::Snapshot;
use crate::sys::locks;

const POLL: Duration = Duration::from_millis(10);

/// None if the sandbox is not suspended. It waits up to `wait_for_room`.
pub async fn resume(runsc: &Runsc, state: &State, wait_for_room: Duration) -> Result<Option<Report>> {
    let began = Instant::now();
    let Some(bundle) = Bundle::of(state)?.filter(|bundle| bundle.suspension().record().is_some()) else {
        return Ok(None);
    };
    ensure!(state.status == Status::Running, "the container {:?} is {}; delete it", state.id, state.status);
    let journal = Journal::lock(runsc, state)?;
    let Some(record) = bundle.suspension().record() else { return Ok(None) };
    let (runsc, holdings) = (&runsc.with_call_lock(journal.call_lock.clone()), Holdings::of(&bundle, &record));
    let resumption = Resumption { runsc, state, bundle: &bundle, journal: &journal, record: &record, wait_for_room };
    let fallbacks = resumption.run().await?;
    let gpu = record::read(&bundle.exchange());
    record::add_to_timeline(&runsc.context, &gpu);
    resumption.end().await;
    let seconds = began.elapsed().as_secs_f64();
    Ok(Some(Report { container: state.id.clone(), seconds, holdings, written_bytes: None, gpu, fallbacks }))
}

/// For a suspend that has failed, even one that was cancelled.
pub async fn undo_suspend(
    runsc: &Runsc,
    state: &State,
    bundle: &Bundle,
    journal: &Journal,
    record: &Record,
) -> Result<()> {
    let resumption = Resumption { runsc, state, bundle, journal, record, wait_for_room: Duration::ZERO };
    resumption.run().await?;
    resumption.end().await;
    Ok(())
}

/// After the restore of a sandbox that was saved while suspended. A failure ends the sandbox, as in any restore.
pub async fn resume_if_due(runsc: &Runsc, state: &State) -> Result<()> {
    let Some(bundle) = Bundle::of(state).ok().flatten().filter(|bundle| bundle.suspension().is_resume_due()) else {
        return Ok(());
    };
    let outcome = Bundle::call_drop_in(runsc, &state.id, RESUME_FLAG, RESUME_TIMEOUT).await;
    if outcome.is_err() {
        let mut kill = runsc.command("kill", &Flags::default().with("all", "true"), &state.id);
        kill.arg("KILL");
        let _ = runsc.run(kill).await;
    }
    outcome.and_then(|()| Ok(bundle.suspension().set_resume_due(false)?))
}

struct Resumption<'a> {
    runsc: &'a Runsc,
    state: &'a State,
    bundle: &'a Bundle,
    journal: &'a Journal,
    record: &'a Record,
    wait_for_room: Duration,
}

impl Resumption<'_> {
    async fn run(&self) -> Result<Vec<Fallback>> {
        self.runsc.context.begin_phase("prepare", 0);
        if self.record.stage != Stage::Suspended {
            self.await_last_drop_in().await?;
        }
        if self.record.stage == Stage::Suspending {
            // Any pieces have never left the GPU, and their keeper gives them back.
            let (_turns, fallback) = self.await_room(&[]).await?;
            return match self.call_drop_in().await {
                Err(error) if !error.is::<OldHooks>() => Err(error),
                _ => Ok(Vec::from_iter(fallback)),
            };
        }
        self.dismiss_keeper().await?;
        let outcome = self.load_copy().await;
        if outcome.is_err() {
            let _ = self.dismiss_keeper().await;
        }
        outcome
    }

    async fn end(&self) {
        self.bundle.suspension().end(self.record);
        // What a process had that has died meanwhile.
        Bundle::release_dead_buffers(self.runsc, self.state).await;
    }

    /// It outlives a command that is killed.
    async fn await_last_drop_in(&self) -> Result<()> {
        let Self { runsc, state, bundle, journal, .. } = self;
        bundle.suspension().set_words(&[(Header::Announced, 0)])?;
        if !hand_over::keeper::is_running(&bundle.path) {
            bundle.suspension().set_words(&[(Header::Keeper, 0)])?;
        }
        journal.await_calls(runsc, RESUME_TIMEOUT).await;
        // It takes its turn after any other.
        let _ = Bundle::call_drop_in(runsc, &state.id, RELEASE_FLAG, RESUME_TIMEOUT).await;
        Ok(())
    }

    /// Only while the copy has all that a keeper may hold.
    async fn dismiss_keeper(&self) -> Result<()> {
        self.bundle.suspension().set_words(&[(Header::Dismissed, 1)])?;
        let _wait = Wait::for_command(&self.runsc.context, "the last keeper of the GPU's memory", Duration::ZERO);
        while hand_over::keeper::is_running(&self.bundle.path) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn call_drop_in(&self) -> Result<()> {
        self.runsc.context.begin_phase("resume GPU", 0);
        let outcome = Bundle::call_drop_in(self.runsc, &self.state.id, RESUME_FLAG, RESUME_TIMEOUT).await;
        outcome.context("cannot resume the GPU")
    }

    async fn load_copy(&self) -> Result<Vec<Fallback>> {
        let (Self { bundle, record, .. }, context) = (self, &self.runsc.context);
        // First, since it takes longest to start.
        let keeper = bundle.exchange().has_pieces_away().then(|| self.start_keeper()).transpose()?;
        let reports = keeper.as_ref().map(UnixStream::try_clone).transpose()?;
        let reports = reports.map(|socket| tokio::spawn(hear_reports(context.clone(), socket, Arc::default())));
        let copy = Arc::new(Snapshot::open(context, &record.copy)?);
        let pieces = if keeper.is_some() { table::read(&copy)? } else { Vec::new() };
        let (_turns, fallback) = self.await_room(&pieces).await?;
        keeper.iter().for_each(|socket| drop(messages::send(socket, &(), None)));
        self.load_buffers(copy)?;
        context.check()?;
        bundle.suspension().set_record(&Record { stage: Stage::Resuming, ..(*record).clone() })?;
        let resumed = self.call_drop_in().await;
        let mut fallbacks = Vec::from_iter(fallback);
        if let Some((socket, reports)) = keeper.zip(reports) {
            let _ = socket.shutdown(std::net::Shutdown::Read);
            // Its failure explains more than the drop-in's. One about the pieces of a process that has died is none.
            match (reports.await?, &resumed) {
                (Err(error), Err(_)) => return Err(error),
                (heard, _) => fallbacks.extend(heard.unwrap_or_default()),
            }
        }
        resumed.map(|()| fallbacks)
    }

    fn start_keeper(&self) -> Result<UnixStream> {
        let Self { runsc, state, bundle, record, .. } = self;
        hand_over::note_sentry(&bundle.path, state.pid)?;
        bundle.suspension().expect_keeper()?;
        let request = LoadRequest {
            snapshot: record.copy.clone(),
            wants_timeline: events::wants_timeline(),
            ..LoadRequest::default()
        };
        let task = Task::Restore { request: Box::new(request), device_map: Vec::new(), is_awaited: true };
        let (_, socket) = keeper::spawn(runsc, &state.id, None, &bundle.path, &task)?;
        Ok(socket.set_nonblocking(true).map(|()| socket)?)
    }

    /// Whole, before the driver begins. It would otherwise depend on this process, and lose its own if we were killed.
    fn load_buffers(&self, copy: Arc<Snapshot>) -> Result<()> {
        let buffers = self.bundle.suspension().prepare_buffers(&copy)?;
        self.runsc.context.begin_phase("load", 0);
        if buffers.slots.is_empty() { Ok(()) } else { loading::load_whole(&self.bundle.exchange(), copy, &buffers) }
    }

    /// Until the files that it returns are closed, no other resume counts on that room.
    async fn await_room(&self, pieces: &[table::Entry]) -> Result<(Vec<File>, Option<Fallback>)> {
        let (Self { state, bundle, .. }, context) = (self, &self.runsc.context);
        let processes = record::read(&bundle.exchange());
        let waiting = processes.iter().filter(|process| process.awaits_driver());
        // Once the driver has been called, some pieces may be back, and a lack of room can no longer lose anything.
        let pieces = if waiting.clone().count() > 0 { pieces } else { &[] };
        let buffer_bytes = waiting.fold(0, |sum: u64, process| sum.saturating_add(process.buffer_bytes));
        let needs = room::needs(pieces, buffer_bytes, &topology::of(&Spec::of_running(&state.bundle)));
        let (gpus, began): (Vec<_>, _) = (needs.iter().flat_map(|need| need.gpus.clone()).collect(), Instant::now());
        context.begin_phase("room", 0);
        let _wait = Wait::for_command(context, "room on the GPU", self.wait_for_room.saturating_add(RESUME_TIMEOUT));
        while !gpus.is_empty() {
            if let Some(turns) = self.take_turns(&gpus)? {
                let free = driver::free_memory(gpus.clone()).await;
                match needs.iter().find_map(|need| Need::lack(need, &free)) {
                    None => return Ok((turns, (free.len() < gpus.len()).then(unchecked_room))),
                    Some(lack) if began.elapsed() >= self.wait_for_room => bail!(Incompatible(format!(
                        "cannot resume {:?}: {lack}; suspend or end what uses that GPU, and try again",
                        state.id
                    ))),
                    Some(_) => {}
                }
            }
            context.check()?;
            tokio::time::sleep(POLL).await;
        }
        Ok((Vec::new(), None))
    }

    /// None while another resume has one of these GPUs.
    fn take_turns(&self, gpus: &[String]) -> Result<Option<Vec<File>>> {
        let directory = self.runsc.context.settings().state_directory()?.join("gpus");
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let files = gpus.iter().map(|gpu| File::create(directory.join(gpu))).collect::<Result<Vec<_>, _>>()?;
        for file in &files {
            if !locks::try_lock_whole(file).with_context(|| format!("cannot use {}", directory.display()))? {
                return Ok(None);
            }
        }
        Ok(Some(files))
    }
}

fn unchecked_room() -> Fallback {
    let cause = "NVML did not say how much GPU memory is free, and a resume without room can lose the workload";
    Fallback::new("no_room_check", cause, "install the driver's libnvidia-ml.so.1 on the host").warning()
}
