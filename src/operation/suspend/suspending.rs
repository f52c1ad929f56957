//! `suspend`: the GPU half of a checkpoint, with no pause and no save.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use runsc_hooks::control::SUSPEND_FLAG;

use super::{Holdings, Report, resuming, settled_record};
use crate::error::{Fallback, WorkloadStuck};
use crate::gpu::bundle::Bundle;
use crate::gpu::saving::{Announcement, Settings};
use crate::gpu::suspension::{Record, Stage};
use crate::gpu::{fallbacks, record};
use crate::operation::checkpoint::keeping::KeeperProcess;
use crate::operation::checkpoint::settle;
use crate::operation::facts::Facts;
use crate::operation::journal::Journal;
use crate::operation::recovery::{self, RESUME_TIMEOUT};
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status};
use crate::store::{Compression, Options, ParentCheck, Writer};
use crate::sys::process::start_time;

pub struct Request {
    pub id: String,
    /// None for host memory.
    pub storage: Option<PathBuf>,
    pub keeps_copy: bool,
}

/// It does nothing to a sandbox that is suspended already.
pub async fn suspend(runsc: &Runsc, request: &Request) -> Result<Report> {
    let (began, context) = (Instant::now(), &runsc.context);
    context.begin_phase("prepare", 0);
    let mut state = settle::state_after_restore(runsc, &request.id).await?;
    let refusal = |state: &State| {
        format!("the container {:?} is {}; only a running one can be suspended", state.id, state.status)
    };
    ensure!(matches!(state.status, Status::Running | Status::Paused), refusal(&state));
    let journal = Journal::lock(runsc, &state)?;
    if recovery::recover_interrupted(runsc, &journal).await? {
        state = runsc.state(&request.id).await?;
    }
    let id = &state.id;
    let bundle = Bundle::of(&state)?.filter(|bundle| bundle.exchange().is_mounted()).with_context(|| {
        format!(
            "the container {id:?} has no GPU hooks, or no tmpfs for them; start it with `runsnap run` as root, with \
             a GPU, and without --overlay2=all or mapped users"
        )
    })?;
    let (record, written_bytes, fallbacks) = match settled_record(&bundle, id)? {
        Some(record) => (record, 0, Vec::new()),
        None => {
            ensure!(state.status == Status::Running, refusal(&state));
            let runsc = &runsc.with_call_lock(journal.call_lock.clone());
            Bundle::release_dead_buffers(runsc, &state).await;
            ensure!(
                !bundle.exchange().holds_buffers(),
                "the GPU of {id:?} is not back from its last checkpoint or restore; try again when it is"
            );
            Attempt { runsc, state: &state, bundle: &bundle, journal: &journal }.run(request).await?
        }
    };
    let (gpu, holdings) = (record::read(&bundle.exchange()), Holdings::of(&bundle, &record));
    record::add_to_timeline(context, &gpu);
    let seconds = began.elapsed().as_secs_f64();
    Ok(Report { container: state.id, seconds, holdings, written_bytes: Some(written_bytes), gpu, fallbacks })
}

struct Attempt<'a> {
    runsc: &'a Runsc,
    state: &'a State,
    bundle: &'a Bundle,
    journal: &'a Journal,
}

impl Attempt<'_> {
    /// Returns the record, the bytes that it has written, and what it had to do without.
    async fn run(&self, request: &Request) -> Result<(Record, u64, Vec<Fallback>)> {
        let (&Self { runsc, state, bundle, journal }, context) = (self, &self.runsc.context);
        let (suspension, is_in_memory) = (bundle.suspension(), request.storage.is_none());
        let (copy, last_copy) = suspension.prepare_copy(request.storage.as_deref())?;
        let compression = if is_in_memory { Compression::None } else { Compression::or_setting(context, None)? };
        let check = if is_in_memory { ParentCheck::Touched } else { ParentCheck::Whole };
        // A last copy that does not open any more only costs time.
        let options = |parent| Options::on_this_host(context, compression, parent, check);
        let writer =
            Arc::new(Writer::create(context, &copy, options(last_copy.as_deref()).or_else(|_| options(None))?)?);
        writer.stop_yielding();
        let settings = Settings {
            on_host: true,
            keep: false,
            paused: false,
            writes_early: writer.may_write_early(),
            sentry_pid: state.pid,
            stores_buffers: !is_in_memory,
            suspended_copy: None,
        };
        let (mut announcement, keeper) =
            (Announcement::make(bundle.exchange(), writer.clone(), settings)?, KeeperProcess::default());
        if bundle.has_pieces() {
            keeper.start_for(runsc, (state, &Spec::of_running(&state.bundle), bundle), false, &mut announcement);
        }
        let record = Record {
            container: state.id.clone(),
            root: runsc.root(),
            sandbox_pid: state.pid,
            sandbox_start: start_time(state.pid),
            stage: Stage::Suspending,
            since: Facts::of_this_run().created,
            copy,
            is_in_memory,
            keeps_copy: request.keeps_copy || !is_in_memory,
            gpu_bytes: 0,
            copy_bytes: 0,
        };
        let stuck = format!(
            "the GPU's state is whole, and `runsnap resume {}` brings it back; the suspend has failed",
            state.id
        );
        let advice = stuck.clone();
        context.set_stall_advice(advice);
        let stored = self.store(&record, &announcement, &writer).await;
        announcement.withdraw();
        let record = match stored {
            Ok(record) => record,
            Err(error) => {
                writer.discard();
                let undone = resuming::undo_suspend(runsc, state, bundle, journal, &record).await;
                let error = if is_in_memory { explain_full_memory(error) } else { error };
                return Err(match undone {
                    Ok(()) => error,
                    Err(cause) => error.context(WorkloadStuck(format!("{cause:#}; {stuck}"))),
                });
            }
        };
        context.begin_phase("free GPU", 0);
        keeper.start_killing();
        let emptied = suspension.empty_buffers(&announcement.buffers());
        suspension.remove_copies_but(Some(&record.copy));
        keeper.wait_at_most(RESUME_TIMEOUT).await;
        emptied.unwrap_or_else(|error| tracing::warn!("the GPU buffers stay in memory: {error:#}"));
        let processes = record::read(&bundle.exchange());
        let pieces = fallbacks::no_hand_over(&processes, &keeper.obstacle(Some(&announcement)));
        let all = fallbacks::of_processes(&processes, false).into_iter().chain(pieces).chain(writer.fallbacks());
        Ok((record, writer.written_bytes(), all.collect()))
    }

    /// Returns the record that says that it is done.
    async fn store(&self, record: &Record, announcement: &Announcement, writer: &Writer) -> Result<Record> {
        let (Self { runsc, state, bundle, .. }, context) = (self, &self.runsc.context);
        bundle.suspension().set_record(record)?;
        context.check()?;
        context.begin_phase("suspend GPU", 0);
        Bundle::call_drop_in(runsc, &state.id, SUSPEND_FLAG, RESUME_TIMEOUT).await.context("cannot suspend the GPU")?;
        context.begin_phase("store", announcement.receiver.as_ref().map_or(0, |pieces| pieces.pending_bytes()));
        let stored = announcement.paused().and_then(|()| announcement.before_release());
        writer.check().and(stored)?;
        announcement.withdraw();
        let facts = Facts { container_id: state.id.clone(), gpu_copy: true, ..Facts::of_this_run() };
        let sizes = writer.publish(facts.for_store()?)?.sizes;
        let buffer_bytes = record::read(&bundle.exchange()).into_iter().map(|process| process.buffer_bytes);
        let outside_copy = if record.is_in_memory { buffer_bytes.fold(0, u64::saturating_add) } else { 0 };
        let gpu_bytes = sizes.image_bytes.saturating_add(outside_copy);
        let done = Record { stage: Stage::Suspended, gpu_bytes, copy_bytes: sizes.stored_bytes, ..record.clone() };
        bundle.suspension().set_record(&done).map(|()| done)
    }
}

fn explain_full_memory(error: anyhow::Error) -> anyhow::Error {
    match crate::error::ErrorKind::of(&error) == crate::error::ErrorKind::NoSpace {
        true => {
            anyhow::anyhow!("the host has too little free memory for the GPU's state; free some, or pass --image-path")
        }
        false => error,
    }
}
