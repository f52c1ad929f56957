//! Restoring: giving runsc a bundle like the one that was saved, and a gofer to read from.

mod additions;
mod compatibility;
mod gofers;
pub mod server;

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::facts::Facts;
use crate::gofer::{Kind, STATE_FILE};
use crate::gpu::record;
use crate::host::{Role, Seat};
use crate::location::is_url;
use crate::meter;
use crate::remote::{self, Access, CacheSettings};
use crate::runsc::bundle::{self, Bundle};
use crate::runsc::flags::Flags;
use crate::runsc::header::Header;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, gofer_options, stock_image};
use crate::store::{MANIFEST_FILE, Snapshot};
pub use gofers::Gofers;
use server::Order;

pub struct Request {
    pub id: String,
    /// Or a URL.
    pub directory: PathBuf,
    pub cache: Option<CacheSettings>,
    /// Whether a detached restore waits for the GPU and the last page, so as to report on them.
    pub wait: bool,
    /// runsc's own flags.
    pub flags: Flags,
}

#[derive(Serialize)]
pub struct Report {
    pub snapshot: PathBuf,
    pub container: String,
    pub seconds: f64,
    pub gpu: Vec<record::Process>,
}

/// The container that is restored into.
struct Target {
    /// runsc also restores into a container that `create` has made, and then ignores --bundle.
    existing: Option<State>,
    bundle: PathBuf,
    /// What is wrong with it is mostly for runsc to say.
    spec: Result<Spec>,
}

/// A snapshot that has passed the checks, but for one that is still under way.
struct Checked {
    path: PathBuf,
    gpu_memory: BoxFuture<'static, Result<()>>,
}

/// The status is runsc's: for an attached restore, the container's own.
pub async fn run(runsc: &Runsc, request: &Request) -> Result<(ExitStatus, Report)> {
    let began = Instant::now();
    meter::begin_phase("check", 0);
    let Request { id, directory, flags, .. } = request;
    let is_stock = !directory.join(MANIFEST_FILE).exists()
        && (stock_image::exists(directory) || gofer_options::is_for_stock_gofer(directory));
    let access = if is_url(directory) { Some(Access::from_environment()?) } else { None };
    let runsc = &runsc.hiding(access.iter().flat_map(Access::variable_names));
    let _seat = (flags.is_set("detach") && access.is_none()).then(|| Seat::take(Role::Start));
    let open = || remote::open(directory, &access.clone().unwrap_or_default(), request.cache.as_ref());
    let snapshot = if is_stock { None } else { Some(open()?) };
    let existing = runsc.existing(id).await;
    let bundle = existing.as_ref().map_or_else(|| bundle::user_bundle(flags), |state| Ok(state.bundle.clone()))?;
    let target = Target { existing, spec: Spec::read(&bundle), bundle };
    let (checked, additions) = match snapshot {
        Some(snapshot) => {
            let (checked, additions) = check_and_add(runsc, snapshot, &target).await?;
            (Some(checked), additions)
        }
        None => (None, additions::by_digest(runsc, &target, stock_image::header(directory).as_ref(), directory)?),
    };

    let path = checked.as_ref().map_or_else(|| std::path::absolute(directory), |checked| Ok(checked.path.clone()))?;
    let outcome = start(runsc, request, &target, checked, additions.as_ref(), access).await;
    let gpu: Vec<_> = additions.iter().flat_map(|bundle| record::read(&bundle.exchange())).collect();
    record::add_to_timeline(&gpu);
    if let Some(bundle) = additions.filter(|_| !outcome.as_ref().is_ok_and(ExitStatus::success)) {
        bundle.remove_unless_used(runsc, id).await;
    }
    Ok((outcome?, Report { snapshot: path, container: id.clone(), seconds: began.elapsed().as_secs_f64(), gpu }))
}

/// Closes the snapshot: an attached restore lasts long, and must not hold on to packs that are removed.
async fn check_and_add(runsc: &Runsc, snapshot: Snapshot, target: &Target) -> Result<(Checked, Option<Bundle>)> {
    crate::disk::Restrictions::from_settings()?;
    let (facts, spec) = (Facts::of(&snapshot)?, target.spec.as_ref().ok());
    facts.require_kind(Kind::Sandbox, &snapshot.path)?;
    let gpu_memory = Box::pin(compatibility::check_gpu_memory(&snapshot, &facts, spec));
    let header = Header::read(|len| snapshot.read(STATE_FILE, 0..len))?;
    compatibility::check(runsc, &snapshot, &facts, header.as_ref(), spec).await?;
    let bundle = match additions::from_snapshot(runsc, target, &snapshot, &facts)? {
        None => additions::by_digest(runsc, target, header.as_ref(), &snapshot.path)?,
        bundle => bundle,
    };
    Ok((Checked { path: snapshot.path, gpu_memory }, bundle))
}

async fn start(
    runsc: &Runsc,
    request: &Request,
    target: &Target,
    snapshot: Option<Checked>,
    additions: Option<&Bundle>,
    access: Option<Access>,
) -> Result<ExitStatus> {
    let mut gofers = Gofers::new(runsc, target.spec.as_ref().ok().filter(|_| target.existing.is_none()))?;
    let gpu_bundle = additions.map(|bundle| bundle.path.clone());
    let mut flags = gofers.serve_files(&request.flags)?.with("image-path", &request.directory);
    if let Some(bundle) = &gpu_bundle {
        flags = flags.with("bundle", bundle);
    }
    let is_ours = snapshot.is_some();
    if let Some(Checked { path, gpu_memory }) = snapshot {
        let order = Order { snapshot: path, gpu_bundle, access, cache: request.cache.clone(), is_observed: false };
        let desk = gofers.serve(Kind::Sandbox, order, gpu_memory)?;
        // Older releases default otherwise.
        flags = flags.with("image-path", desk).with_default("background", "true");
    }
    meter::begin_phase("start", 0);
    let status = gofers.run("restore", &flags, &request.id).await?;
    let wait = status.success() && request.wait && is_ours;
    let waited = if wait && flags.is_set("detach") { wait_for_gpu(runsc, &request.id).await } else { Ok(()) };
    // The gofer's failure explains more than runsc's.
    gofers.dismiss(wait).await?;
    waited.map(|()| status)
}

/// The gofer and the drop-in have the deadlines.
async fn wait_for_gpu(runsc: &Runsc, id: &str) -> Result<()> {
    meter::rename_phase("GPU and last pages");
    runsc.start(runsc.wait_for_restore(id), Duration::MAX).await?.finish().await.map(drop)
}
