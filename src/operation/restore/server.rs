//! The process that loads a snapshot. It is the gofer that runsc starts, so it lives in the
//! sandbox's cgroup, which is charged for the pages, and it outlives `restore --detach`.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::{Direction, Restrictions};
use crate::error::Fallback;
use crate::error::Incompatible;
use crate::gofer::first_pages::FirstPages;
use crate::gofer::load::Load;
use crate::gofer::refusal::Unavailable;
use crate::gofer::{self, Kind, PAGES_FILE};
use crate::gpu::exchange::Exchange;
use crate::gpu::{hand_over, loading};
use crate::host::{Lease, Reservation, Role, huge_pages};
use crate::log::Timeline;
use crate::log::alarm::{Alarm, Message};
use crate::operation::facts::Facts;
use crate::remote::{self, Access, CacheSettings};
use crate::store::{Loader, Snapshot, Stream};
use crate::sys::confine::{Needs, confine, seal};
use crate::sys::process;
use crate::sys::threads::{self, Background};

const READINGS_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LoadRequest {
    pub snapshot: PathBuf,
    pub gpu_bundle: Option<PathBuf>,
    /// The id of its earliest ancestor. The gofer needs that before its confinement, and so before it opens a URL.
    pub family: Option<String>,
    /// For a URL.
    pub access: Option<Access>,
    pub cache: Option<CacheSettings>,
    /// The command's, which may be a program that embeds another release of the library.
    pub version: Option<String>,
    pub wants_progress: bool,
    pub wants_timeline: bool,
}

/// What the gofer is started with.
pub struct Gofer {
    pub context: Context,
    pub socket: UnixStream,
    pub kind: Kind,
    pub request: LoadRequest,
    pub alarm: Arc<Alarm>,
    /// The subscriber, if the command wants a timeline.
    pub timeline: Option<Timeline>,
}

/// After a stall, the end of this process hangs up on the sentry, which would wait for ever.
pub fn run(gofer: Gofer) {
    let gofer = Arc::new(gofer);
    let Gofer { context, socket, kind, request, alarm, .. } = &*gofer;
    // Made before the confinement, so that no checkpoint is granted the memory that we are about to fill.
    let reservation = request.gpu_bundle.as_ref().map(|_| Reservation::new(context, std::process::id() as i32));
    match open(&gofer) {
        Ok((loader, facts, first_pages)) => {
            let gofer = gofer.clone();
            let outcome = context.run("load", request.snapshot.display(), move |context| {
                let bytes = loader.snapshot().sizes().nonzero_bytes() - hand_over::sizes(loader.snapshot()).1;
                context.begin_phase("load", bytes);
                let _reserving = reservation.map(|reservation| reserve(context.clone(), reservation, bytes));
                serve(&gofer, loader, &facts, first_pages.into())
            });
            outcome.unwrap_or_else(|error| alarm.raise(error))
        }
        Err(error) => {
            let reason = format!("{error:#}");
            alarm.raise(error);
            gofer::serve(
                socket,
                &Unavailable { context: context.clone(), kind: *kind, direction: Direction::Read, reason },
            );
        }
    }
}

/// Confines the process before it starts any thread that lasts.
fn open(Gofer { context, kind, request: load_request, alarm, .. }: &Gofer) -> Result<(Arc<Loader>, Facts, FirstPages)> {
    let (kind, own) = (*kind, env!("CARGO_PKG_VERSION"));
    if let Some(version) = load_request.version.as_ref().filter(|version| *version != own) {
        bail!(
            "the runsnap library {version} has started runsnap {own} as its gofer; use the program of its own release"
        );
    }
    let (path, access, cache) =
        (load_request.snapshot.clone(), load_request.access.clone(), load_request.cache.clone());
    let open = || {
        context.run("open", load_request.snapshot.display(), move |context| match access {
            Some(access) => remote::open(context, &path, &access, cache.as_ref()),
            None => Snapshot::open(context, &path),
        })
    };
    let directories = load_request.gpu_bundle.iter().cloned();
    let report = |gaps: Vec<Fallback>| {
        if !gaps.is_empty() && !alarm.tell(&Message::Fallbacks(gaps.clone())) {
            gaps.iter().for_each(|gap| alarm.note(&format!("warning: {gap}")));
        }
    };
    let first_pages = FirstPages::open(context, load_request.family.as_deref());
    let (snapshot, lease) = if load_request.access.is_some() {
        let cache = load_request.cache.iter().map(|cache| cache.directory.clone());
        report(confine(&Needs { directories: directories.chain(cache).collect(), network: true, ring: false }));
        // It takes no lease: it waits for the network, and checkpoints need not.
        (open()?, None)
    } else {
        let snapshot = open()?;
        let lease = (kind == Kind::Sandbox).then(|| Lease::take(context, Role::Restore));
        report(confine(&Needs { directories: directories.collect(), network: false, ring: true }));
        (snapshot, lease)
    };
    let facts = Facts::of(&snapshot)?;
    facts.require_kind(kind, &snapshot.path)?;
    // The command sees to a later container of a pod. Only a command gives its version.
    let is_seen_to = load_request.gpu_bundle.is_some() || (facts.in_pod && load_request.version.is_some());
    if !is_seen_to && facts.has_gpu_state_on_host() {
        bail!(Incompatible(format!(
            "{} holds GPU buffers that plain runsc cannot bring back; use `runsnap restore`",
            snapshot.path.display()
        )));
    }
    let on_gpu = hand_over::sizes(&snapshot).1;
    let loader = Loader::start_in_group(Arc::new(snapshot), Restrictions::from_settings(context)?, 0, on_gpu)?;
    report(seal().into_iter().collect());
    if let Some(lease) = lease {
        loader.set_lease(lease);
    }
    Ok((Arc::new(loader), facts, first_pages))
}

fn serve(gofer: &Gofer, loader: Arc<Loader>, facts: &Facts, first_pages: Arc<FirstPages>) -> Result<()> {
    let Gofer { context, socket, kind, request: load_request, alarm, timeline } = gofer;
    let kind = *kind;
    let observe = || observe(context.clone(), alarm.clone(), timeline.clone());
    let observer = load_request.wants_progress.then(observe).transpose()?;
    let start_gpu = |(buffers, bundle): (_, &PathBuf)| {
        let (exchange, loader, alarm) = (Exchange::in_bundle(bundle), loader.clone(), alarm.clone());
        Background::spawn("gpu-load", move |stop| {
            let _span = loader.snapshot().context.timeline_span("loading", "GPU buffers");
            loading::load(&exchange, &loader, &buffers, stop, &|error| alarm.raise(error));
        })
    };
    let gpu = facts
        .stored_gpu_buffers()
        .filter(|_| !facts.in_pod)
        .cloned()
        .zip(load_request.gpu_bundle.as_ref())
        .map(start_gpu)
        .transpose()?;

    let (sentry, span) = (OnceLock::new(), context.timeline_span("loading", "state and pages"));
    let on_client = |pid| {
        // If this fails, the keeper says so when it needs the sentry.
        load_request.gpu_bundle.iter().for_each(|bundle| drop(hand_over::note_sentry(bundle, pid)));
        drop(process::ExitWatch::new(pid).map(|watch| sentry.set(watch)));
    };
    // The driver would fault pinned zeros in on one thread, as small pages. Other zeros are better left as holes.
    let zero_bytes = loader.snapshot().streams().get(PAGES_FILE).map_or(0, Stream::zero_bytes);
    let allocates_zeros = facts.gpu_pinned_bytes.is_some_and(|pinned| pinned >= zero_bytes / 2);
    loader.preload(&first_pages.learned);
    gofer::serve(
        socket,
        &Load {
            kind,
            loader: loader.clone(),
            allocates_zeros,
            first_pages: first_pages.clone(),
            on_client: &on_client,
            on_error: &|error| alarm.raise(error),
        },
    );
    drop(span);
    first_pages.save();
    // A gofer that lingers in the cgroup of a dead sandbox makes `runsc delete` fail.
    match (gpu, sentry.get()) {
        (Some(gpu), Some(sentry)) => while !gpu.is_finished() && !sentry.exits_within(Duration::from_millis(20)) {},
        (Some(gpu), None) => gpu.finish()?,
        (None, _) => {}
    }
    let small_pages = (context.meter().get(Counter::SmallBlocks) > context.meter().get(Counter::HugeBlocks))
        .then(huge_pages::refused);
    let fallbacks: Vec<_> = loader.fallbacks().into_iter().chain(small_pages).collect();
    let [bytes, preloaded_bytes] = [Counter::Loaded, Counter::Preloaded].map(|counter| context.meter().get(counter));
    tracing::info!(bytes, preloaded_bytes, io = %loader.io_method(), "loaded");
    if !alarm.tell(&Message::Fallbacks(fallbacks.clone())) {
        fallbacks.iter().for_each(Fallback::log);
    }
    alarm.tell(&Message::Done);
    drop(observer);
    Ok(())
}

fn reserve(context: Context, mut reservation: Reservation, bytes: u64) -> Result<Background<()>> {
    Background::spawn("reserve", move |stop| {
        reservation.set(bytes);
        while !threads::sleep(stop, READINGS_INTERVAL) {
            reservation.set(bytes.saturating_sub(context.meter().done_bytes()));
        }
    })
}

fn observe(context: Context, alarm: Arc<Alarm>, timeline: Option<Timeline>) -> Result<Background<()>> {
    Background::spawn("observe", move |stop| {
        while !threads::sleep(stop, READINGS_INTERVAL) && alarm.tell(&Message::Readings(context.meter().readings())) {}
        alarm.tell(&Message::Readings(context.meter().readings()));
        alarm.tell_timeline(timeline.as_ref());
    })
}
