//! Checking a snapshot before runsc is started, and taking from it what the start needs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use futures_util::future::BoxFuture;
use runsc_hooks::tool::device_map::Pair;

use super::{Target, additions, compatibility};
use crate::error::{Fallback, Incompatible};
use crate::gofer::{Kind, STATE_FILE};
use crate::gpu::bundle::Bundle;
use crate::gpu::{Buffers, fallbacks as gpu_fallbacks, loading, topology};
use crate::operation::facts::Facts;
use crate::runsc::Runsc;
use crate::runsc::header::Header;
use crate::runsc::limits::Limits;
use crate::runsc::network::Network;
use crate::runsc::spec::Spec;
use crate::store::{Hold, Snapshot};
use crate::sys::confine::missing_landlock;

/// A snapshot that has passed the checks, but for one that is still under way.
pub(super) struct Checked {
    pub path: PathBuf,
    /// Until the gofer has its own.
    pub hold: Option<Hold>,
    pub family: String,
    pub gpu_memory: BoxFuture<'static, Result<()>>,
    /// Those that are known beforehand.
    pub fallbacks: Vec<Fallback>,
    /// On the workload's data, until the sandbox runs.
    pub claim: Option<std::fs::File>,
    pub limits: Option<Limits>,
    pub virtual_inodes: bool,
    pub gpu_buffer_bytes: u64,
    pub contested_network: Option<Network>,
    /// If it holds GPU memory that was handed over: where that goes.
    pub device_map: Option<Vec<Pair>>,
    /// How many containers the sandbox needs before any runs.
    pub container_count: usize,
    /// For a later container of a pod, whose GPU buffers no gofer loads.
    pub buffers: Option<(Snapshot, Buffers)>,
}

/// All that a restore into a new container checks beforehand, but for the room on its GPUs.
pub async fn check_fit(runsc: &Runsc, snapshot: &Snapshot, id: &str, bundle: &Path) -> Result<()> {
    let (facts, header) = (Facts::of(snapshot)?, Header::read(|len| snapshot.read(STATE_FILE, 0..len))?);
    let spec = Ok(Spec::read(bundle)?);
    let target = Target { id: id.into(), existing: None, spec, bundle: bundle.into(), loads_first: false };
    facts.require_kind(Kind::Sandbox, &snapshot.path)?;
    let is_alone = header.as_ref().is_none_or(|header| header.container_count() <= 1);
    anyhow::ensure!(
        is_alone,
        Incompatible(format!("{} holds a pod; restore its containers one by one", snapshot.path.display()))
    );
    compatibility::check(runsc, snapshot, &facts, header.as_ref(), &target).await.map(drop)
}

/// Closes the snapshot: an attached restore lasts long, and must not hold on to packs that are removed.
pub(super) async fn check_and_add(
    runsc: &Runsc,
    snapshot: Snapshot,
    target: &Target,
) -> Result<(Checked, Option<Bundle>)> {
    crate::disk::Restrictions::from_settings(&runsc.context)?;
    let (facts, spec) = (Facts::of(&snapshot)?, target.spec.as_ref().ok());
    facts.require_kind(Kind::Sandbox, &snapshot.path)?;
    let gpu_memory = Box::pin(compatibility::check_gpu_memory(&snapshot, &facts, spec));
    let header = Header::read(|len| snapshot.read(STATE_FILE, 0..len))?;
    let passed = compatibility::check(runsc, &snapshot, &facts, header.as_ref(), target).await?;
    let bundle = match additions::from_snapshot(runsc, target, &snapshot, &facts, header.as_ref())? {
        None => additions::by_header(runsc, target, header.as_ref(), (&snapshot.path, Some(&snapshot)))?,
        bundle => bundle,
    };
    let gpu_buffer_bytes = compatibility::gpu_buffer_bytes(&snapshot, &facts);
    let small_pages = gpu_fallbacks::of_huge_pages(gpu_buffer_bytes, u64::MAX);
    let gpus = spec
        .filter(|_| facts.gpu_hand_over.is_some() && spec.is_some_and(|spec| facts.are_about(spec)))
        .map(topology::of);
    let device_map = gpus.map(|gpus| loading::device_map((&facts.gpus, &gpus)));
    let is_later = bundle.is_some() && spec.is_some_and(|spec| spec.is_in_pod() && facts.are_about(spec));
    let (path, buffers) = (snapshot.path.clone(), facts.stored_gpu_buffers().filter(|_| is_later).cloned());
    let checked = Checked {
        path,
        hold: snapshot.hold(),
        family: snapshot.manifest.root_id(),
        gpu_memory,
        fallbacks: facts
            .gpu_fallbacks
            .into_iter()
            .chain(small_pages)
            .chain(missing_landlock())
            .chain(passed.fallback)
            .collect(),
        claim: passed.claim,
        limits: facts.dependencies.limits,
        virtual_inodes: facts.dependencies.sandbox_settings.is_some_and(|saved| saved.virtual_inodes),
        gpu_buffer_bytes,
        contested_network: facts.contested_network.filter(|_| !spec.is_some_and(Spec::is_in_pod)),
        device_map,
        container_count: header.as_ref().map_or(1, Header::container_count),
        buffers: Some(snapshot).zip(buffers),
    };
    Ok((checked, bundle))
}
