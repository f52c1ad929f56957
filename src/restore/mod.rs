//! Restoring: giving runsc a bundle like the one that was saved, and a gofer to read from.

mod additions;
pub mod server;

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::facts::Facts;
use crate::gpu::record;
use crate::runsc::flags::Flags;
use crate::runsc::job::{Job, Order};
use crate::runsc::{Runsc, run_quietly, stock_image, wrapper};
use crate::store::{MANIFEST_FILE, Snapshot};
use additions::Additions;

pub struct Request {
    pub id: String,
    pub directory: PathBuf,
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

/// The status is runsc's: for an attached restore, the container's own.
pub async fn run(runsc: &Runsc, request: &Request) -> Result<(ExitStatus, Report)> {
    let began = Instant::now();
    let Request { id, directory, flags, .. } = request;
    let is_stock = !directory.join(MANIFEST_FILE).exists()
        && (stock_image::exists(directory) || stock_image::is_remote(directory));
    let snapshot = if is_stock { None } else { Some(Arc::new(Snapshot::open(directory)?)) };
    let additions = match &snapshot {
        Some(snapshot) => Additions::for_snapshot(runsc, request, snapshot, &Facts::of(snapshot)?).await?,
        None => Additions::for_stock_image(runsc, request).await?,
    };
    let flags = additions.as_ref().map_or(flags.clone(), |additions| flags.with("bundle", &additions.bundle.path));

    let outcome = match &snapshot {
        Some(snapshot) => restore_snapshot(runsc, request, &flags, snapshot, additions.as_ref()).await,
        None => wrapper::run(runsc.command("restore", &flags.with("image-path", directory), id)).await,
    };
    let gpu = additions.iter().flat_map(|additions| record::read(&additions.bundle.exchange())).collect();
    if let Some(additions) = additions.filter(|_| !outcome.as_ref().is_ok_and(ExitStatus::success)) {
        additions.bundle.remove_unless_used(runsc, id).await;
    }
    let (snapshot, seconds) = (std::path::absolute(directory)?, began.elapsed().as_secs_f64());
    Ok((outcome?, Report { snapshot, container: id.clone(), seconds, gpu }))
}

async fn restore_snapshot(
    runsc: &Runsc,
    request: &Request,
    flags: &Flags,
    snapshot: &Snapshot,
    additions: Option<&Additions>,
) -> Result<ExitStatus> {
    crate::disk::Restrictions::from_environment()?;
    let gpu_bundle = additions.map(|additions| additions.bundle.path.clone());
    let job =
        Job::create(runsc, |directory| Order::Restore { directory, snapshot: snapshot.path.clone(), gpu_bundle })?;
    // Older releases default otherwise.
    let has_background = flags.0.iter().any(|flag| flag.name == "background");
    let flags = if has_background { flags.clone() } else { flags.with("background", "true") };
    let status = wrapper::run(job.command(runsc, "restore", &flags, &request.id)).await?;
    let mut waited = Ok(Vec::new());
    if status.success() && request.wait && flags.is_set("detach") {
        waited = run_quietly(runsc.command("wait", &Flags::default().with("restore", "true"), &request.id)).await;
    }
    match server::take_error(&job.directory()) {
        Some(error) => Err(error),
        None => waited.map(|_| status),
    }
}
