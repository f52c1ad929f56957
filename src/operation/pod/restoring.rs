//! Choosing a pod's snapshot, admitting its containers into the restore, and giving the snapshot up.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::annotations::Wish;
use super::catalog::Catalog;
use super::record::{Container, Pod, Progress, Setbacks, Stage};
use super::shape::{Member, Shape};
use crate::error::Incompatible;
use crate::operation::facts::Facts;
use crate::operation::restore::{self, Request};
use crate::remote::{self, CacheSettings};
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::runsc::{Runsc, error_log};

/// A container that ends sooner after a restore counts against the snapshot.
const PROBATION: Duration = Duration::from_secs(60);
const MAX_FAILURES: usize = 2;
/// Of the snapshots that fit the first container, each of which has to be opened.
const MAX_CANDIDATES: usize = 8;

pub const STALL: &str = "the kubelet does not start all of the snapshot's containers together, as when it waits for \
                                one's startup probe or postStart hook, or the pod has fewer";

pub fn shape_of(catalog: &Catalog, location: &Path, pod: &Pod) -> Result<Shape> {
    let shape =
        Facts::of(&catalog.open_snapshot(location)?)?.dependencies.pod.context("it is not a snapshot of a pod")?;
    let differs = "the pod's emptyDir volumes, security settings or gVisor annotations differ from the snapshot's; use the saved ones";
    ensure!(shape.sandbox == pod.sandbox_digest, Incompatible(differs.into()));
    Ok(shape)
}

/// The newest that fits the pod's containers so far, and has not failed this pod.
pub fn choose(runsc: &Runsc, pod: &Pod, name: &str, members: &[&Member]) -> Result<Option<(PathBuf, Shape)>> {
    if let Some(chosen) = pod.snapshot.as_ref().filter(|(_, shape)| shape.begins_with(members)) {
        return Ok(Some(chosen.clone()));
    }
    let setbacks = Setbacks::read(&pod.log_directory);
    let prefix = members.first().and_then(|first| Shape::key_prefix(&pod.sandbox_digest, first));
    // Each failure costs the pod a start.
    let Some(prefix) = prefix.filter(|_| setbacks.snapshots.len() < MAX_FAILURES && !setbacks.starts_cold) else {
        return Ok(None);
    };
    let catalog = Catalog::open(&runsc.context, &pod.namespace)?;
    let fitting = catalog
        .entries(name)?
        .into_iter()
        .filter(|entry| entry.path.file_name().is_some_and(|key| key.to_string_lossy().starts_with(&prefix)));
    let mut untried = fitting
        .filter(|entry| !entry.stalls)
        .map(|entry| (catalog.location_of(&entry.path), entry))
        .take(MAX_CANDIDATES)
        .filter(|(location, _)| !setbacks.snapshots.contains_key(location));
    Ok(untried.find_map(|(location, entry)| match shape_of(&catalog, &location, pod) {
        Ok(shape) => shape.begins_with(members).then(|| {
            catalog.mark_as_used(&entry);
            (location, shape)
        }),
        Err(error) => {
            pod.note_setback(|setbacks| drop(setbacks.snapshots.insert(location, format!("{error:#}")))).ok().and(None)
        }
    }))
}

pub fn complaint(runsc: &Runsc) -> String {
    let log = runsc.globals.value("log").and_then(|path| fs::File::open(path).ok());
    log.map(|log| error_log::read_from(log, 0)).unwrap_or_default().lines().last().unwrap_or("see runsc's log").into()
}

pub async fn restore_container(runsc: &Runsc, pod: &Pod, id: &str, streams: Streams) -> Result<()> {
    let (directory, _) = pod.snapshot.clone().context("the pod has no snapshot")?;
    let context = &runsc.context;
    let cache = context
        .settings()
        .path("cache_dir")
        .map_or_else(|| context.settings().state_directory().map(|state| state.join("cache")), Ok)?;
    let cache = CacheSettings::choose(context, Some(cache), None)?.filter(|_| crate::sys::paths::is_url(&directory));
    let request = Request {
        id: id.into(),
        directory,
        cache,
        wait: false,
        flags: Flags::default().with("detach", "true"),
        streams,
    };
    let report = restore::run(runsc, &request, &crate::error::Fallback::log).await?;
    ensure!(report.status.success(), "{}", complaint(runsc));
    Ok(())
}

/// None takes that back.
pub fn blame_snapshot(pod: &Pod, cause: Option<String>) -> Result<()> {
    let Some((location, _)) = &pod.snapshot else { return Ok(()) };
    pod.note_setback(|setbacks| {
        setbacks.snapshots.remove(location);
        setbacks.snapshots.extend(cause.map(|cause| (location.clone(), cause)));
    })
}

pub fn note_stall(pod: &Pod) -> Error {
    let _ = pod.note_setback(|setbacks| setbacks.has_stalled = true);
    anyhow!(STALL)
}

/// Returns the error for the shim.
pub fn give_up(runsc: &Runsc, pod: &Pod, cause: Error) -> Error {
    let _ = blame_snapshot(pod, Some(format!("{cause:#}")));
    pod.end_sandbox(runsc);
    let snapshot = pod.snapshot.as_ref().map(|(location, _)| remote::describe(location)).unwrap_or_default();
    tracing::warn!("the pod {}/{} gives up {snapshot}: {cause:#}", pod.namespace, pod.name);
    cause.context("cannot restore the pod")
}

pub fn saved_member<'a>(pod: &'a Pod, member: &Member) -> Result<&'a Member> {
    let name = &member.name;
    let saved = pod.snapshot.iter().flat_map(|(_, shape)| &shape.containers).find(|saved| saved.name == *name);
    let saved = saved.ok_or_else(|| Incompatible(format!("the snapshot has no container {name:?}; take it again")))?;
    member.difference(saved).map_or(Ok(saved), |what| {
        bail!(Incompatible(format!(
            "the container {name:?} differs from the snapshot's in {what}; take the snapshot again"
        )))
    })
}

/// Into a restored pod. Says whether it is an init container.
pub fn admit(runsc: &Runsc, pod: &Pod, member: &Member, spec: &Spec) -> Result<bool> {
    let is_known = |container: &&Container| container.member.name == member.name;
    let is_restart = pod.containers.iter().find(is_known).is_some_and(|earlier| earlier.progress == Progress::Started);
    if is_restart && pod.stage == Stage::Restored {
        // gVisor would give it empty volumes, and turn the other containers' files there to zeros.
        let cause = anyhow!("the container {:?} has ended, so the restored pod starts again whole", member.name);
        let is_early =
            matches!(pod.wish, Some(Wish::Snapshot { .. })) && pod.changed.elapsed().is_ok_and(|age| age < PROBATION);
        let _ = is_early.then(|| blame_snapshot(pod, Some(cause.to_string())));
        pod.end_sandbox(runsc);
        return Err(cause);
    }
    match saved_member(pod, member) {
        Ok(saved) => Ok(saved.is_init),
        // As `kubectl debug` adds one.
        Err(_) if pod.stage == Stage::Restored && !spec.mount_sources().any(|source| pod.volumes.contains(&source)) => {
            Ok(false)
        }
        Err(error) => Err(give_up(runsc, pod, error)),
    }
}
