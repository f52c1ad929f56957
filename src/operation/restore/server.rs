//! The process that loads a snapshot. It is the gofer that runsc starts, so it lives in the
//! sandbox's cgroup, which is charged for the pages, and it outlives `restore --detach`.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::context::meter::{self, Counter, timeline};
use crate::disk::{Direction, Restrictions};
use crate::error::Fallback;
use crate::error::Incompatible;
use crate::gofer::load::Load;
use crate::gofer::refusal::Unavailable;
use crate::gofer::{self, Kind};
use crate::gpu::exchange::Exchange;
use crate::gpu::{Buffers, loading};
use crate::host::{Lease, Reservation, Role, huge_pages};
use crate::operation::alarm::{Alarm, Message};
use crate::operation::facts::Facts;
use crate::remote::{self, Access, CacheSettings};
use crate::store::{Loader, Snapshot};
use crate::sys::confine::{Needs, confine, seal};
use crate::sys::process;
use crate::sys::threads::{self, Background};

const READINGS_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default, Serialize, Deserialize)]
pub struct LoadRequest {
    pub snapshot: PathBuf,
    pub gpu_bundle: Option<PathBuf>,
    /// For a URL.
    pub access: Option<Access>,
    pub cache: Option<CacheSettings>,
    /// Whether the command wants readings and a timeline.
    pub is_observed: bool,
}

pub fn run(socket: &UnixStream, kind: Kind, load_request: &LoadRequest, alarm: &Arc<Alarm>) {
    // Made before the confinement, so that no checkpoint is granted the memory that we are about to fill.
    let reservation = load_request.gpu_bundle.as_ref().map(|_| Reservation::new(std::process::id() as i32));
    match open(socket, kind, load_request, alarm) {
        Ok((loader, buffers)) => {
            let _reserving =
                reservation.map(|reservation| reserve(reservation, loader.snapshot().sizes().nonzero_bytes()));
            serve(socket, kind, load_request, alarm, loader, buffers).unwrap_or_else(|error| alarm.raise(error))
        }
        Err(error) => {
            let image = Unavailable(kind, Direction::Read, format!("{error:#}"));
            alarm.raise(error);
            gofer::serve(socket, &image);
        }
    }
}

/// Confines the process before it starts any thread that lasts.
fn open(
    socket: &UnixStream,
    kind: Kind,
    load_request: &LoadRequest,
    alarm: &Arc<Alarm>,
) -> Result<(Arc<Loader>, Option<Buffers>)> {
    let directories = load_request.gpu_bundle.iter().cloned();
    let report = |gaps: Vec<Fallback>| {
        if !gaps.is_empty() && !alarm.tell(&Message::Fallbacks(gaps.clone())) {
            gaps.iter().for_each(|gap| alarm.note(&format!("warning: {gap}")));
        }
    };
    let (snapshot, lease) = if let Some(access) = &load_request.access {
        let cache = load_request.cache.iter().map(|cache| cache.directory.clone());
        report(confine(&Needs { directories: directories.chain(cache).collect(), network: true, ring: false }));
        // It takes no lease: it waits for the network, and checkpoints need not.
        (
            alarm
                .watch(socket)
                .and_then(|_watchdog| remote::open(&load_request.snapshot, access, load_request.cache.as_ref()))?,
            None,
        )
    } else {
        let snapshot = alarm.watch(socket).and_then(|_watchdog| Snapshot::open(&load_request.snapshot))?;
        let lease = (kind == Kind::Sandbox).then(|| Lease::take(Role::Restore));
        report(confine(&Needs { directories: directories.collect(), network: false, ring: true }));
        (snapshot, lease)
    };
    let facts = Facts::of(&snapshot)?;
    facts.require_kind(kind, &snapshot.path)?;
    if load_request.gpu_bundle.is_none() && facts.stored_gpu_buffers().is_some() {
        bail!(Incompatible(format!(
            "{} holds GPU buffers that plain runsc cannot bring back; use `runsnap restore`",
            snapshot.path.display()
        )));
    }
    meter::begin_phase("load", snapshot.sizes().nonzero_bytes());
    let loader = Loader::start(Arc::new(snapshot), Restrictions::from_settings()?)?;
    report(seal().into_iter().collect());
    if let Some(lease) = lease {
        loader.set_lease(lease);
    }
    Ok((Arc::new(loader), facts.stored_gpu_buffers().cloned()))
}

fn serve(
    socket: &UnixStream,
    kind: Kind,
    load_request: &LoadRequest,
    alarm: &Arc<Alarm>,
    loader: Arc<Loader>,
    buffers: Option<Buffers>,
) -> Result<()> {
    let _watchdog = alarm.watch(socket)?;
    let observer = load_request.is_observed.then(|| observe(alarm.clone())).transpose()?;
    let start_gpu = |(buffers, bundle): (_, &PathBuf)| {
        let (exchange, loader, alarm) = (Exchange::in_bundle(bundle), loader.clone(), alarm.clone());
        Background::spawn("gpu-load", move |stop| {
            let _span = timeline::Span::begin("loading", "GPU buffers");
            loading::load(&exchange, &loader, &buffers, stop, &|error| alarm.raise(error));
        })
    };
    let gpu = buffers.zip(load_request.gpu_bundle.as_ref()).map(start_gpu).transpose()?;

    let (sentry, span) = (OnceLock::new(), timeline::Span::begin("loading", "state and pages"));
    let on_client = |pid| drop(process::ExitWatch::new(pid).map(|watch| sentry.set(watch)));
    gofer::serve(
        socket,
        &Load { kind, loader: loader.clone(), on_client: &on_client, on_error: &|error| alarm.raise(error) },
    );
    drop(span);
    // A gofer that lingers in the cgroup of a dead sandbox makes `runsc delete` fail.
    match (gpu, sentry.get()) {
        (Some(gpu), Some(sentry)) => while !gpu.is_finished() && !sentry.exits_within(Duration::from_millis(20)) {},
        (Some(gpu), None) => gpu.finish()?,
        (None, _) => {}
    }
    let small_pages = (Counter::SmallBlocks.get() > Counter::HugeBlocks.get()).then(huge_pages::refused);
    alarm.tell(&Message::Fallbacks(loader.fallbacks().into_iter().chain(small_pages).collect()));
    alarm.tell(&Message::Done);
    drop(observer);
    Ok(())
}

fn reserve(mut reservation: Reservation, bytes: u64) -> Result<Background<()>> {
    Background::spawn("reserve", move |stop| {
        reservation.set(bytes);
        while !threads::sleep(stop, READINGS_INTERVAL) {
            reservation.set(bytes.saturating_sub(meter::done_bytes()));
        }
    })
}

fn observe(alarm: Arc<Alarm>) -> Result<Background<()>> {
    timeline::enable();
    Background::spawn("observe", move |stop| {
        while !threads::sleep(stop, READINGS_INTERVAL) && alarm.tell(&Message::Readings(meter::readings())) {}
        alarm.tell(&Message::Readings(meter::readings()));
        alarm.tell(&Message::Timeline(timeline::take()));
    })
}
