//! Taking a container back in time under its own id. Its present state is given up only once the new container is whole.
//!
//! Until then the old sandbox waits `aside`. Where the two cannot exist at once, its state is `saved` instead.

pub(super) mod aside;
mod obstacle;
mod saved;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Serialize;

use super::journal::Journal;
use super::restore::RestoreReport;
use super::{fork, recovery, restore};
use crate::disk::Restrictions;
use crate::error::{ErrorKind, Fallback, WorkloadStuck};
use crate::gpu::bundle::user_bundle_of;
use crate::runsc::control::Control;
use crate::runsc::interfaces::Interfaces;
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::runsc::{Runsc, State, Status, network};
use crate::store::{self, Loader, Snapshot};
use crate::sys::paths::is_url;

const AS_IT_WAS: &str = "the rollback has failed, and the container goes on as it was";

pub struct Request {
    pub id: String,
    pub directory: PathBuf,
    pub bundle: Option<PathBuf>,
    pub streams: Streams,
}

/// What a rollback has done. It serializes to the report of `runsnap rollback --json`.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct RollbackReport {
    /// The snapshot's directory.
    pub snapshot: PathBuf,
    /// The container's whole id.
    pub container: String,
    /// From the start to the end.
    pub seconds: f64,
    /// The part of that in which neither the old container nor the new one ran.
    pub down_seconds: f64,
    /// What it had to do without.
    pub fallbacks: Vec<Fallback>,
}

pub async fn run(runsc: &Runsc, Request { id, directory, bundle, streams }: Request) -> Result<RollbackReport> {
    let (began, context) = (Instant::now(), &runsc.context);
    context.begin_phase("check", 0);
    ensure!(!is_url(&directory), "a rollback reads its snapshot twice, so it needs a directory; `pull` it first");
    let snapshot = Arc::new(Snapshot::open(context, &directory)?);
    recovery::sweep(runsc).await;
    ensure!(
        !Journal::has_set_aside(runsc, &id),
        ErrorKind::Busy.error(format!("a rollback of {id:?} is under way; wait for it to end"))
    );
    // Only by its whole id: for a shortened one, runsc could pick another container than was meant.
    let state = if Record::exact(runsc, &id).is_some() { Some(runsc.state(&id).await?) } else { None };
    let bundle = match (&state, bundle) {
        (Some(state), None) => user_bundle_of(state)?,
        (Some(_), Some(bundle)) => std::path::absolute(bundle)?,
        // So that a rollback which has failed halfway can be repeated.
        (None, Some(bundle)) => {
            fork::require_free(&id, &Record::all_ids(runsc)).and_then(|()| Ok(std::path::absolute(bundle)?))?
        }
        (None, None) => {
            let saved = saved::existing_place(runsc, &id);
            let hint = saved.map(|place| format!("; an earlier rollback has saved it under {}", place.display()));
            let remedy = format!("give its whole id, or --bundle if it has been deleted{}", hint.unwrap_or_default());
            bail!(ErrorKind::NotFound.error(format!("there is no container {id:?}; {remedy}")))
        }
    };
    state.iter().try_for_each(|state| fork::require_alone(runsc, state, "rolled back"))?;
    let mut live = None;
    if let Some(mut state) = state.filter(|state| matches!(state.status, Status::Running | Status::Paused)) {
        let journal = Journal::lock(runsc, &state)?;
        match recovery::recover_interrupted(runsc, &journal).await {
            Ok(false) => {}
            // A container that a checkpoint has left stuck may be the very reason for this rollback.
            _ => state = runsc.state(&id).await?,
        }
        live = Some((state, journal)).filter(|(state, _)| state.status != Status::Stopped);
    }
    restore::check_fit(runsc, &snapshot, &id, &bundle).await?;
    let spec = Spec::read(&bundle)?;
    let interfaces = interfaces_to_put_back(runsc, live.as_ref().map(|(state, _)| state), &spec)?;

    // Through the page cache, where the restore then finds it.
    context.begin_phase("verify", snapshot.sizes().nonzero_bytes());
    let restrictions = Restrictions { buffered: true, ..Restrictions::from_settings(context)? };
    store::check_streams(&Loader::start(snapshot.clone(), restrictions)?)?;

    let mut request = restore::Request::detached(id.clone(), directory, &bundle, streams);
    // One that will not be kept must not have run, and written to a volume.
    request.flags = request.flags.with("background", "false");
    let obstacle = match &live {
        Some((state, _)) => obstacle::to_both_at_once(runsc, state, &spec, &snapshot).await?,
        None => None,
    };
    let stopped = Instant::now();
    let replaced = match live {
        Some(old) => replace_live(runsc, old, obstacle, interfaces.as_ref(), &request).await?,
        None => None,
    };
    let (restored, obstacle) = match replaced {
        Some(restored) => (restored, obstacle),
        None => (replace_ended(runsc, interfaces.as_ref(), &request, &bundle).await?, None),
    };
    saved::remove(runsc, &id);
    let [seconds, down_seconds] = [began, stopped].map(|since| since.elapsed().as_secs_f64());
    let saved_first = obstacle.map(|obstacle| {
        let cause = format!("the container was saved before it was replaced, because {obstacle}");
        Fallback::new("saved_first", cause, "delete it first and give --bundle, if its present state is of no value")
    });
    let fallbacks = restored.fallbacks.into_iter().chain(saved_first).collect();
    Ok(RollbackReport { snapshot: restored.snapshot, container: id, seconds, down_seconds, fallbacks })
}

/// None if that has failed and the old workload has ended by itself meanwhile.
async fn replace_live(
    runsc: &Runsc,
    (old, journal): (State, Journal),
    obstacle: Option<&str>,
    interfaces: Option<&Interfaces>,
    request: &restore::Request,
) -> Result<Option<RestoreReport>> {
    let outcome = if let Some(obstacle) = obstacle {
        drop(journal);
        saved::replace(runsc, &old, obstacle, interfaces, request).await
    } else {
        aside::replace(runsc, &journal, &old, interfaces, request).await
    };
    let has_ended = async || {
        let sandbox = Record::sandbox(runsc, &old.id);
        // If it was ended after a save, the error says where its state is.
        saved::existing_place(runsc, &old.id).is_none()
            && sandbox.is_some_and(|sandbox| sandbox.pid == old.pid)
            && runsc.state(&old.id).await.is_ok_and(|state| state.status == Status::Stopped)
    };
    match outcome {
        Err(_) if runsc.context.check().is_ok() && has_ended().await => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// For a container whose workload has ended or never began, so that there is nothing to go back to.
async fn replace_ended(
    runsc: &Runsc,
    interfaces: Option<&Interfaces>,
    request: &restore::Request,
    bundle: &std::path::Path,
) -> Result<RestoreReport> {
    let (id, snapshot) = (&request.id, request.directory.display());
    let advice = format!(
        "{id:?} has ended and did not come back, though {snapshot} is whole; mend the cause, and repeat the rollback \
         with --bundle {}",
        bundle.display()
    );
    runsc.context.commit()?;
    runsc.context.set_stall_advice(advice.clone());
    delete_and_restore(runsc, interfaces, request).await.context(WorkloadStuck(advice))
}

/// For a container that has no state left to lose.
async fn delete_and_restore(
    runsc: &Runsc,
    interfaces: Option<&Interfaces>,
    request: &restore::Request,
) -> Result<RestoreReport> {
    if Record::exact(runsc, &request.id).is_some() {
        runsc.delete(&request.id).await?;
    }
    interfaces.map(Interfaces::put_back).transpose()?;
    restore::run_to_the_end(runsc, request).await
}

/// None unless the restore will join the network namespace that the container has emptied.
fn interfaces_to_put_back(runsc: &Runsc, live: Option<&State>, spec: &Spec) -> Result<Option<Interfaces>> {
    let Some((state, namespace)) = live.zip(spec.network_namespace()) else { return Ok(None) };
    let is_same =
        network::is_own(runsc, spec) && Spec::of_running(&state.bundle).network_namespace() == Some(namespace);
    is_same.then(|| Interfaces::of(&Control::connect(runsc, &state.id)?, namespace)).transpose()
}
