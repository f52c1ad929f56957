//! Taking a container back in time under its own id. It is deleted only once the snapshot has passed every check.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Serialize;

use super::facts::Facts;
use super::journal::Journal;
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
    /// The part of that in which there was no container.
    pub down_seconds: f64,
    /// What it had to do without.
    pub fallbacks: Vec<Fallback>,
}

pub async fn run(runsc: &Runsc, Request { id, directory, bundle, streams }: Request) -> Result<RollbackReport> {
    let (began, context) = (Instant::now(), &runsc.context);
    context.begin_phase("check", 0);
    ensure!(!is_url(&directory), "a rollback reads its snapshot twice, so it needs a directory; `pull` it first");
    let snapshot = Arc::new(Snapshot::open(context, &directory)?);
    // A killed rollback leaves the journal of the sandbox that it has deleted.
    recovery::sweep(runsc).await;
    // Only by its whole id: for a shortened one, runsc could pick another container than was meant.
    let state = if Record::exact(runsc, &id).is_some() { Some(runsc.state(&id).await?) } else { None };
    let bundle = match (&state, bundle) {
        (Some(state), None) => user_bundle_of(state)?,
        (Some(_), Some(bundle)) => std::path::absolute(bundle)?,
        // So that a rollback which has failed halfway can be repeated.
        (None, Some(bundle)) => {
            fork::require_free(&id, &Record::all_ids(runsc)).and_then(|()| Ok(std::path::absolute(bundle)?))?
        }
        (None, None) => bail!(
            ErrorKind::NotFound
                .error(format!("there is no container {id:?}; give its whole id, or --bundle if it has been deleted"))
        ),
    };
    state.iter().try_for_each(|state| fork::require_alone(runsc, state, "rolled back"))?;
    let live = state.as_ref().filter(|state| matches!(state.status, Status::Running | Status::Paused));
    let journal = live.map(|state| Journal::lock(runsc, state)).transpose()?;
    restore::check_fit(runsc, &snapshot, &id, &bundle).await?;
    let interfaces = interfaces_to_put_back(runsc, live, &Spec::read(&bundle)?)?;

    // Through the page cache, where the restore then finds it.
    context.begin_phase("verify", snapshot.sizes().nonzero_bytes());
    let restrictions = Restrictions { buffered: true, ..Restrictions::from_settings(context)? };
    store::check_streams(&Loader::start(snapshot.clone(), restrictions)?)?;

    context.commit()?;
    context.begin_phase("delete", 0);
    let deleted = Instant::now();
    let request = restore::Request::detached(id.clone(), directory, &bundle, Facts::of(&snapshot)?.gpu_hooks, streams);
    let replace = async {
        if state.is_some() {
            runsc.delete(&id).await?;
        }
        drop(journal);
        interfaces.iter().try_for_each(Interfaces::put_back)?;
        restore::run_or_explain(runsc, &request).await
    };
    let restored = replace.await.with_context(|| {
        let (snapshot, bundle) = (snapshot.path.display(), bundle.display());
        WorkloadStuck(format!("{id:?} has ended and did not come back, though {snapshot} is whole; mend the cause, and repeat the rollback with --bundle {bundle}"))
    })?;
    let [seconds, down_seconds] = [began, deleted].map(|since| since.elapsed().as_secs_f64());
    Ok(RollbackReport {
        snapshot: restored.snapshot,
        container: id,
        seconds,
        down_seconds,
        fallbacks: restored.fallbacks,
    })
}

/// None unless the restore will join the network namespace that the container has emptied.
fn interfaces_to_put_back(runsc: &Runsc, live: Option<&State>, spec: &Spec) -> Result<Option<Interfaces>> {
    let Some((state, namespace)) = live.zip(spec.network_namespace()) else { return Ok(None) };
    let is_same =
        network::is_own(runsc, spec) && Spec::of_running(&state.bundle).network_namespace() == Some(namespace);
    is_same.then(|| Interfaces::of(&Control::connect(runsc, &state.id)?, namespace)).transpose()
}
