//! Making running copies of a container: a checkpoint into a scratch directory, and a restore for each copy.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::join_all;
use serde::Serialize;

use super::{checkpoint, restore};
use crate::context::Context;
use crate::error::{ErrorKind, Fallback};
use crate::gofer::memory::Memory;
use crate::gpu::bundle::{Bundle, user_bundle_of};
use crate::host::own_headroom;
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::runsc::{Runsc, State, network};
use crate::sys::files::is_on_tmpfs;
use crate::sys::leftovers::Scratch;

pub const IN_MEMORY: &str = "/dev/shm";

pub struct Request {
    pub id: String,
    pub copies: Vec<NewCopy>,
    pub parent: Option<PathBuf>,
}

pub struct NewCopy {
    pub id: String,
    pub bundle: Option<PathBuf>,
    pub streams: Streams,
}

/// What a fork has done. It serializes to the report of `runsnap fork --json`.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ForkReport {
    /// The original's whole id.
    pub container: String,
    /// The ids of the copies, which all run.
    pub copies: Vec<String>,
    /// From the start to the end.
    pub seconds: f64,
    /// The part of that which the checkpoint took.
    pub checkpoint_seconds: f64,
    /// The part of that for which the original stood still.
    pub pause_seconds: f64,
    /// What it had to do without.
    pub fallbacks: Vec<Fallback>,
}

pub async fn run(runsc: &Runsc, request: &Request) -> Result<ForkReport> {
    for id in request.copies.iter().map(|copy| &copy.id).chain([&request.id]) {
        super::recovery::await_rollback(runsc, id).await?;
    }
    let (began, context, state) = (Instant::now(), &runsc.context, runsc.state(&request.id).await?);
    let bundles = check(runsc, request, &state)?;
    let has_gpu = Bundle::of(&state)?.is_some();
    let scratch = make_scratch(context, request, &state, has_gpu)?;
    let directory = scratch.path().join("snapshot");
    let saving = checkpoint::Request::left_running(context, state.id.clone(), directory.clone())?;
    // A copy that met damage would have run already.
    let saving = checkpoint::Request { parent: request.parent.clone(), verify_parent: true, ..saving };
    let saved = checkpoint::run(runsc, &saving).await?;
    let checkpoint_seconds = began.elapsed().as_secs_f64();

    let start = async |(copy, bundle): (&NewCopy, PathBuf)| {
        let request = restore::Request::detached(copy.id.clone(), directory.clone(), &bundle, copy.streams.clone());
        restore::run_to_the_end(runsc, &request).await.with_context(|| format!("cannot start the copy {:?}", copy.id))
    };
    let outcomes = join_all(request.copies.iter().zip(bundles).map(start)).await;
    let copies: Vec<_> = outcomes.iter().flatten().map(|report| report.container.clone()).collect();
    for id in copies.iter().filter(|_| copies.len() < outcomes.len()) {
        let _ = runsc.delete(id).await;
    }
    let mut fallbacks = saved.fallbacks;
    fallbacks.iter().for_each(Fallback::log);
    for fallback in outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flat_map(|report| report.fallbacks) {
        if !fallbacks.contains(&fallback) {
            fallbacks.push(fallback);
        }
    }
    let (seconds, pause_seconds) = (began.elapsed().as_secs_f64(), saved.pause_seconds);
    Ok(ForkReport { container: state.id, copies, seconds, checkpoint_seconds, pause_seconds, fallbacks })
}

/// Before the original is touched. Returns each copy's bundle.
fn check(runsc: &Runsc, request: &Request, state: &State) -> Result<Vec<PathBuf>> {
    ensure!(!request.copies.is_empty(), "a fork needs at least one copy; give it an id");
    require_alone(runsc, state, "forked")?;
    let mut taken: HashSet<_> = exclusive_places(runsc, &Spec::of_running(&state.bundle)).collect();
    let (mut ids, mut bundles) = (Record::all_ids(runsc), Vec::new());
    for NewCopy { id, bundle, .. } in &request.copies {
        let is_once = request.copies.iter().filter(|copy| copy.id == *id).count() == 1;
        ensure!(!id.is_empty() && is_once, "the id {id:?} is empty or given twice; give each copy its own");
        require_free(id, &ids)?;
        ids.push(id.clone());
        let bundle =
            bundle.as_ref().map_or_else(|| user_bundle_of(state), |bundle| Ok(std::path::absolute(bundle)?))?;
        for place in exclusive_places(runsc, &Spec::read(&bundle)?) {
            let clash = format!("the copy {id:?} would share {place}; give it a bundle with its own, as {id}=BUNDLE");
            ensure!(taken.insert(place), clash);
        }
        bundles.push(bundle);
    }
    Ok(bundles)
}

/// runsc takes an id for the start of a longer one too, and then reaches the wrong container or none.
pub fn require_free(id: &str, others: &[String]) -> Result<()> {
    let Some(other) = others.iter().find(|other| other.starts_with(id) || id.starts_with(*other)) else {
        return Ok(());
    };
    Err(ErrorKind::Exists.error(match other == id {
        true => format!("the container {id:?} exists; delete it or choose another id"),
        false => format!("of the ids {id:?} and {other:?} one begins with the other, which runsc cannot tell apart; choose another id"),
    }))
}

pub fn require_alone(runsc: &Runsc, state: &State, verb: &str) -> Result<()> {
    let is_alone = Record::of_sandbox(runsc, &state.id).len() <= 1 && Spec::of_running(&state.bundle).pod().is_none();
    ensure!(
        is_alone,
        "{:?} is part of a pod, and only a lone container can be {verb}; use checkpoint and restore",
        state.id
    );
    Ok(())
}

/// What two sandboxes cannot have at once, in words.
fn exclusive_places(runsc: &Runsc, spec: &Spec) -> impl Iterator<Item = String> + use<> {
    let namespace = spec.network_namespace().filter(|_| network::is_own(runsc, spec));
    let has_cgroups = spec.switch("ignore-cgroups", &runsc.globals) != Some(true);
    let cgroup = spec.0["linux"]["cgroupsPath"].as_str().filter(|path| has_cgroups && !path.is_empty());
    let namespace = namespace.map(|path| format!("the network namespace {}", path.display()));
    namespace.into_iter().chain(cgroup.map(|path| format!("the cgroup {path}")))
}

/// Nothing needs to be durable, so it is in memory if that has room for it beside the copies. A parent's packs
/// are linked, which needs its file system.
fn make_scratch(context: &Context, request: &Request, state: &State, has_gpu: bool) -> Result<Scratch> {
    let (in_memory, on_disk) = (PathBuf::from(IN_MEMORY), context.settings().state_directory()?);
    let fits_in_memory = || {
        let (bytes, place) = (Memory::open(state.pid)?.committed_bytes().ok()?, File::open(&in_memory).ok()?);
        let room = nix::sys::statvfs::fstatvfs(&place).ok().filter(|_| is_on_tmpfs(&place))?;
        let all = bytes.saturating_mul(request.copies.len() as u64 + 2);
        Some(2 * bytes < room.blocks_available().saturating_mul(room.fragment_size()) && all < own_headroom()?)
    };
    let device = |path: &Path| path.metadata().ok().map(|facts| facts.dev());
    let is_in_memory = match &request.parent {
        Some(parent) => device(parent) == device(&in_memory),
        None => !has_gpu && fits_in_memory() == Some(true),
    };
    let place = if is_in_memory { &in_memory } else { &on_disk };
    let hint =
        || format!("cannot use {} for the fork's snapshot; make room there, or set RUNSNAP_STATE_DIR", place.display());
    fs::create_dir_all(place).and_then(|()| Scratch::new(place)).with_context(hint)
}
