//! The process that waits until a pod that has started cold is warm, and then takes its snapshot.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use super::annotations::{Ready, Wish};
use super::catalog::Catalog;
use super::guard::Guard;
use super::image;
use super::record::{Container, Pod, Setbacks};
use super::restoring::STALL;
use super::saving::{check_for_snapshot, container_to_save};
use super::settled::Volumes;
use super::tree::Deadline;
use crate::disk::Restrictions;
use crate::error::{Damage, Fallback};
use crate::host::digests::Digests;
use crate::operation::checkpoint::{self, Request};
use crate::operation::helper;
use crate::remote::{self, Access, Address, Which};
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::store::{self, Loader, Snapshot};
use crate::sys::leftovers::Scratch;
use crate::sys::threads::block_on;

/// Our `argv[0]` in that role.
pub const NAME: &str = "runsnap-pod-snapshot";
/// An application makes this file when it is warm. All of a pod's containers share its directory.
const WARM_FILE: &str = "/dev/shm/runsnap-warm";
const POLL: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// After the last container's start. Nothing else says that the kubelet has started them all.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// Returns its pid.
pub fn spawn(runsc: &Runsc, sandbox: &str) -> Result<i32> {
    // The log is a container's, which the shim reads for that one's errors.
    helper::spawn(NAME, &runsc.without_log(), sandbox, None)
        .map(|helper| helper.pid)
        .context("cannot start the process that takes the pod's snapshot")
}

pub fn run(words: &[OsString]) -> Result<()> {
    let (runsc, sandbox) = helper::arguments(words)?;
    let context = runsc.context.clone();
    context.run("pod snapshot", sandbox.clone(), move |_| {
        let Some(pod) = Pod::running(&runsc, &sandbox) else { return Ok(()) };
        let attempt = || {
            let guard = Guard::start(&runsc, &pod).context("requests from outside cannot be kept out of it")?;
            let warm = block_on(await_warmth(&runsc, &sandbox, &guard))?;
            warm.map(|pod| take(&runsc, &pod, guard)).transpose()
        };
        let Some(outcome) = attempt().transpose() else { return Ok(()) };
        // Where whoever reads the pod's logs on the node finds it.
        let said =
            outcome.as_ref().map_or_else(|error| format!("no snapshot was taken: {error:#}"), |done| (*done).into());
        let _ = std::fs::write(pod.log_directory.join("runsnap.txt"), said + "\n");
        outcome.map(drop)
    })
}

/// None if the pod has ended first.
async fn await_warmth(runsc: &Runsc, sandbox: &str, guard: &Guard) -> Result<Option<Pod>> {
    loop {
        tokio::time::sleep(POLL).await;
        runsc.context.note_progress();
        let Some(pod) = Pod::running(runsc, sandbox) else { return Ok(None) };
        if let Some(obstacle) = pod.containers.iter().find_map(|container| container.inputs.obstacle.clone()) {
            bail!(obstacle);
        }
        // A kubelet cannot wait for a large image to be read, and neither can requests later on.
        for container in pod.containers.iter().filter(|container| container.member.image_contents.is_none()) {
            image::contents(&Digests::open(&runsc.context), &container.inputs.layers, Deadline(None))?;
        }
        let is_warm = match &pod.wish {
            _ if pod.containers.iter().any(Container::is_behind) => false,
            _ if pod.changed.elapsed().is_ok_and(|age| age < SETTLING_TIME) => false,
            Some(Wish::Snapshot { ready: Some(ready), .. }) => {
                tokio::time::timeout(PROBE_TIMEOUT, probe(runsc, sandbox, ready))
                    .await
                    .is_ok_and(|outcome| outcome.is_ok())
            }
            _ => {
                let mut read = runsc.command("read", &Flags::default().with("size", "1"), sandbox);
                read.arg(WARM_FILE);
                runsc.run(read).await.is_ok()
            }
        };
        guard.check()?;
        if is_warm {
            guard.note_warmth();
            return Ok(Some(pod));
        }
    }
}

/// The sandbox connects to its own port, so no address is ever the host's to reach.
async fn probe(runsc: &Runsc, sandbox: &str, Ready { port, path }: &Ready) -> Result<()> {
    let directory = Scratch::new(&std::env::temp_dir())?;
    let socket = directory.path().join("probe");
    let listener = UnixListener::bind(&socket)?;
    let mut forward = runsc.command("port-forward", &Flags::default().with("stream", &socket), sandbox);
    forward.arg(port.to_string());
    runsc.run(forward).await?;
    let (mut stream, mut line) = (listener.accept().await?.0, [0; 12]);
    stream
        .write_all(format!("GET /{path} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n").as_bytes())
        .await?;
    stream.read_exact(&mut line).await?;
    // So that the server is done with us, and the snapshot has no half-served request.
    let _ = tokio::time::timeout(POLL, tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink())).await;
    ensure!(line.starts_with(b"HTTP/") && matches!(line[9], b'2' | b'3'), "it is not ready");
    Ok(())
}

/// Says what it has done.
fn take(runsc: &Runsc, pod: &Pod, guard: Guard) -> Result<&'static str> {
    let (Some(Wish::Snapshot { name, .. }), context) = (&pod.wish, &runsc.context) else {
        return Ok("none was asked for");
    };
    let (runsc, id) = container_to_save(runsc.clone(), &pod.sandbox)?;
    let volumes = Volumes::note(&runsc, pod)?;
    let (shape, sentry_pid) = block_on(async {
        let state = runsc.state(&id).await?;
        Ok((check_for_snapshot(&runsc, &state, &Spec::of_running(&state.bundle)).await?, state.pid))
    })?;
    let path = Path::new(name).join(shape.and_then(|shape| shape.key()).context("the pod's images could not be read")?);
    let catalog = Catalog::open(context, &pod.namespace)?;
    let (location, Some(_claim)) = (catalog.location_of(&path), catalog.claim(&path)?) else {
        return Ok("another pod is taking the snapshot");
    };
    let find = || anyhow::Ok(catalog.entries(name)?.into_iter().find(|entry| entry.path == path));
    if let Some(entry) = find()? {
        let setbacks = Setbacks::read(&pod.log_directory);
        let has_failed = setbacks.snapshots.contains_key(&location);
        if !has_failed || !is_damaged(&catalog, &location).context("the snapshot exists, and could not be checked")? {
            let stalls = has_failed && setbacks.has_stalled && had_its_images(pod);
            stalls.then(|| catalog.mark_as_stalling(&path)).transpose()?;
            ensure!(!stalls && !entry.stalls, "{STALL}; do without that, or without the annotation");
            return Ok("the snapshot exists");
        }
        if !catalog.remove(&path, Which::Damaged)? {
            return Ok("another pod is taking the snapshot");
        }
    }
    let memory = crate::gofer::memory::Memory::open(sentry_pid).and_then(|memory| memory.committed_bytes().ok());
    let too_large = "the pod is larger than its namespace's quota; raise the setting pod_quota";
    ensure!(memory.unwrap_or(0) < catalog.quota, too_large);
    if catalog.is_in_bucket() {
        // By way of the disk, so that a slow link cannot lengthen the pause until the pod's probes fail.
        let state = context.settings().state_directory()?;
        let scratch = std::fs::create_dir_all(&state).and_then(|()| Scratch::new(&state))?;
        // Not the scratch directory itself, whose lock is taken.
        let snapshot = scratch.path().join("snapshot");
        save(&runsc, id, &snapshot, &guard).and_then(|()| volumes.check_again())?;
        // What a pod has left that died in the middle of its upload.
        if !catalog.remove(&path, Which::Unfinished)? {
            return Ok("another pod has taken the snapshot");
        }
        remote::push(
            &Snapshot::open(context, &snapshot)?,
            Address::require(&location)?,
            None,
            false,
            &Access::from_environment(context)?,
        )?;
    } else {
        save(&runsc, id, &location, &guard)?;
        // Until it is gone, it fits only a pod that finds the volumes as they were.
        volumes.check_again().inspect_err(|_| drop(catalog.remove(&path, Which::Any)))?;
    }
    catalog.trim(&path)?;
    find()?.map(|_| "the snapshot was taken").context(too_large)
}

/// Whether they were all on the node before the pod, so that the kubelet has not waited for one.
fn had_its_images(pod: &Pod) -> bool {
    let Ok(began) = pod.log_directory.metadata().and_then(|facts| facts.created()) else { return false };
    let arrival = |container: &Container| image::arrival(container.inputs.layers.first()?);
    pod.containers.iter().all(|container| arrival(container).is_some_and(|time| time < began))
}

/// Any other failure says nothing of the snapshot, from which the whole fleet may be starting.
fn is_damaged(catalog: &Catalog, location: &Path) -> Result<bool> {
    let verify = |snapshot: Snapshot| {
        let restrictions = Restrictions::from_settings(&snapshot.context)?;
        store::verify(&Loader::start(snapshot.into(), restrictions)?)
    };
    match catalog.open_snapshot(location).and_then(verify) {
        Err(error) if error.is::<Damage>() => Ok(true),
        findings => Ok(!findings?.is_empty()),
    }
}

fn save(runsc: &Runsc, id: String, directory: &Path, guard: &Guard) -> Result<()> {
    let open = guard.opener();
    let judge = move |data: Option<&str>| {
        open()?;
        match data {
            Some(path) => bail!(
                "the pod writes to {path} in place, which two pods must not share; have it close that until it is warm"
            ),
            None => Ok(()),
        }
    };
    let request = Request::left_running(&runsc.context, id, directory.into())?;
    let request = Request { after_save: Some(Box::new(judge)), ..request };
    block_on(checkpoint::run(runsc, &request)).map(|report| report.fallbacks.iter().for_each(Fallback::log))
}
