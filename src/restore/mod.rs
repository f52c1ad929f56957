//! Restoring: giving runsc a bundle like the one that was saved, and a gofer to read from.

mod additions;
mod compatibility;
mod gofers;
pub mod server;

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::facts::Facts;
use crate::gofer::{Kind, STATE_FILE};
use crate::gpu::record;
use crate::host::{Role, Seat};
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

/// The status is runsc's: for an attached restore, the container's own.
pub async fn run(runsc: &Runsc, request: &Request) -> Result<(ExitStatus, Report)> {
    let began = Instant::now();
    meter::begin_phase("check", 0);
    let Request { id, directory, flags, .. } = request;
    let is_stock = !directory.join(MANIFEST_FILE).exists()
        && (stock_image::exists(directory) || gofer_options::is_for_stock_gofer(directory));
    let access = if crate::sys::files::is_url(directory) { Some(Access::from_environment()?) } else { None };
    let runsc = &runsc.hiding(access.iter().flat_map(Access::variable_names));
    let _seat = (flags.is_set("detach") && access.is_none()).then(|| Seat::take(Role::Start));
    let open = || remote::open(directory, &access.clone().unwrap_or_default(), request.cache.as_ref());
    let snapshot = (!is_stock).then(open).transpose()?;
    let existing = runsc.existing(id).await;
    let bundle = existing.as_ref().map_or_else(|| bundle::user_bundle(flags), |state| Ok(state.bundle.clone()))?;
    let target = Target { existing, spec: Spec::read(&bundle), bundle };
    let additions = match &snapshot {
        Some(snapshot) => check_and_add(runsc, snapshot, &target).await?,
        None => additions::by_digest(runsc, &target, stock_image::header(directory).as_ref(), directory)?,
    };

    let path =
        snapshot.as_ref().map_or_else(|| std::path::absolute(directory), |snapshot| Ok(snapshot.path.clone()))?;
    let outcome = start(runsc, request, &target, snapshot, additions.as_ref(), access).await;
    let gpu: Vec<_> = additions.iter().flat_map(|bundle| record::read(&bundle.exchange())).collect();
    record::add_to_timeline(&gpu);
    if let Some(bundle) = additions.filter(|_| !outcome.as_ref().is_ok_and(ExitStatus::success)) {
        bundle.remove_unless_used(runsc, id).await;
    }
    Ok((outcome?, Report { snapshot: path, container: id.clone(), seconds: began.elapsed().as_secs_f64(), gpu }))
}

async fn check_and_add(runsc: &Runsc, snapshot: &Snapshot, target: &Target) -> Result<Option<Bundle>> {
    crate::disk::Restrictions::from_settings()?;
    let facts = Facts::of(snapshot)?;
    facts.require_kind(Kind::Sandbox, &snapshot.path)?;
    let header = Header::read(|len| snapshot.read(STATE_FILE, 0..len))?;
    compatibility::check(runsc, snapshot, &facts, header.as_ref(), target.spec.as_ref().ok()).await?;
    match additions::from_snapshot(runsc, target, snapshot, &facts)? {
        None => additions::by_digest(runsc, target, header.as_ref(), &snapshot.path),
        bundle => Ok(bundle),
    }
}

async fn start(
    runsc: &Runsc,
    request: &Request,
    target: &Target,
    snapshot: Option<Snapshot>,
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
    // Dropped here: an attached restore lasts long, and must not hold on to packs that are removed.
    if let Some(snapshot) = snapshot {
        let desk = gofers.serve(
            Kind::Sandbox,
            Order {
                snapshot: snapshot.path.clone(),
                gpu_bundle,
                access,
                cache: request.cache.clone(),
                is_observed: false,
            },
            compatibility::check_gpu_memory(&snapshot, target.spec.as_ref().ok()),
        )?;
        // Older releases default otherwise.
        flags = flags.with("image-path", desk).with_default("background", "true");
    }
    meter::begin_phase("start", 0);
    let status = gofers.run("restore", &flags, &request.id).await?;
    let (wait, mut waited) = (status.success() && request.wait && is_ours, Ok(Vec::new()));
    if wait && flags.is_set("detach") {
        meter::rename_phase("GPU and last pages");
        // The gofer and the drop-in have the deadlines.
        let command = runsc.command("wait", &Flags::default().with("restore", "true"), &request.id);
        waited = runsc.start(command, std::time::Duration::MAX).await?.finish().await;
    }
    gofers.dismiss(wait).await?;
    waited.map(|_| status)
}
