//! The process that loads a snapshot. It is the gofer that runsc starts, so it lives in the
//! sandbox's cgroup, which is charged for the pages, and it outlives `restore --detach`.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::disk::Restrictions;
use crate::error::Damage;
use crate::facts::Facts;
use crate::gofer::{self, load::Load};
use crate::gpu::exchange::Exchange;
use crate::gpu::loading;
use crate::store::{Loader, Snapshot};
use crate::sys::{files, process};
use crate::workers::Background;

const ERROR_FILE: &str = "error.json";

#[derive(Serialize, Deserialize)]
enum Failure {
    Damage(Damage),
    Other(String),
}

/// The first failure of the job's server, if it has had one.
pub fn take_error(directory: &Path) -> Option<anyhow::Error> {
    Some(match serde_json::from_slice(&fs::read(directory.join(ERROR_FILE)).ok()?).ok()? {
        Failure::Damage(damage) => damage.into(),
        Failure::Other(text) => anyhow!(text),
    })
}

/// Failures go to the job's directory, for as long as `restore` keeps it, and to runsc's log.
pub fn run(socket: &UnixStream, directory: &Path, snapshot: &Path, gpu_bundle: Option<&Path>, log: Option<File>) {
    let (first, directory) = (Once::new(), directory.to_owned());
    let report = Arc::new(move |error: anyhow::Error| {
        first.call_once(|| {
            let text = format!("{error:#}");
            log.iter().for_each(|log| crate::runsc::log_error(log, &format!("runsnap: {text}")));
            let failure = error.downcast().map_or(Failure::Other(text), Failure::Damage);
            let _ = serde_json::to_vec(&failure).map(|json| fs::write(directory.join(ERROR_FILE), json));
        });
    });
    if let Err(error) = serve(socket, snapshot, gpu_bundle, report.clone()) {
        report(error);
    }
}

fn serve(
    socket: &UnixStream,
    path: &Path,
    gpu_bundle: Option<&Path>,
    report: Arc<dyn Fn(anyhow::Error) + Send + Sync>,
) -> Result<()> {
    files::raise_open_file_limit();
    let snapshot = Arc::new(Snapshot::open(path)?);
    let buffers = Facts::of(&snapshot)?.gpu_buffers.filter(|buffers| !buffers.slots.is_empty());
    let loader = Arc::new(Loader::start(snapshot, Restrictions::from_environment()?)?);

    let start_gpu = |(buffers, bundle)| {
        let (exchange, loader, report) = (Exchange::in_bundle(bundle), loader.clone(), report.clone());
        Background::spawn("gpu-load", move |stop| loading::load(&exchange, &loader, &buffers, stop, &*report))
    };
    let gpu = buffers.zip(gpu_bundle).map(start_gpu).transpose()?;

    let sentry = OnceLock::new();
    let on_client = |pid| drop(process::ExitWatch::new(pid).map(|watch| sentry.set(watch)));
    gofer::serve(socket, &Load { loader, on_client: &on_client, on_error: &*report });
    // A gofer that lingers in the cgroup of a dead sandbox makes `runsc delete` fail.
    match (gpu, sentry.get()) {
        (Some(gpu), Some(sentry)) => while !gpu.is_finished() && !sentry.exits_within(Duration::from_millis(20)) {},
        (Some(gpu), None) => gpu.finish()?,
        (None, _) => {}
    }
    Ok(())
}
