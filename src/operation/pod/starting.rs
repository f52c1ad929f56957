//! Standing in the shim's calls, from a sandbox's `create` to its `delete`.
//!
//! A pod must never be worse off for a snapshot. Whatever goes wrong ends the sandbox and is noted as a setback, so
//! that the kubelet starts the pod again and that start goes another way.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::annotations::{RESTORE_FROM, Wish};
use super::catalog::{self, Catalog};
use super::record::{Container, Pod, Process, Progress, Setbacks, Stage, kubelet_directory};
use super::restoring::{
    admit, blame_snapshot, choose, complaint, give_up, note_stall, restore_container, saved_member, shape_of,
};
use super::shape::{self, Member};
use super::volumes::{check_volumes, empty_volumes};
use super::{guard, settled, taking, waiting};
use crate::operation::create::flags_for_start;
use crate::operation::restore::watcher;
use crate::runsc::flags::Flags;
use crate::runsc::pod_spec::PodIdentity;
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::{self, Streams};
use crate::runsc::{Runsc, Status};

pub(super) const POLL: Duration = Duration::from_millis(20);
/// For the next container of a pod that is being restored. The kubelet may be waiting for one that cannot run yet.
const LONGEST_GAP: Duration = Duration::from_secs(45);
/// The same while a container is taken for running, which a liveness probe kills after 30 seconds by default.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// For the `start` of a container behind init containers that run late. The kubelet waits two minutes, for `create` too.
const LONGEST_START: Duration = Duration::from_secs(40);

/// What becomes of one of the shim's calls.
pub enum Answer {
    PassOn,
    /// It has succeeded, with this output.
    Done(Option<serde_json::Value>),
}

/// `spec` is the one in `bundle`, which is changed.
pub async fn create(runsc: &Runsc, id: &str, mut spec: Spec, bundle: &Path, pid_file: Option<&Path>) -> Result<Answer> {
    spec.make_restorable(Path::new("/sys/fs/cgroup/cgroup.controllers").exists());
    if !spec.is_in_pod() {
        return create_sandbox(runsc, spec, bundle).map(|()| Answer::PassOn);
    }
    let Some(pod) = spec.pod().and_then(|pod| Pod::of(runsc, pod.sandbox)) else { return Ok(Answer::PassOn) };
    spec.write(bundle)?;
    // First, so that the time for reading an image is not taken for a stall.
    let (_lock, mut pod) = Pod::lock(runsc, &pod.sandbox)?;
    let (mut member, inputs, contents) = Member::of(runsc, &pod, &spec, bundle).await?;
    check_volumes(runsc, &pod, &spec)?;
    if pod.stage == Stage::Deferred {
        decide(runsc, &mut pod, &member).await?;
    }
    match pod.stage {
        Stage::Cold => note_init_containers(runsc, &mut pod, &member),
        _ => member.is_init = admit(runsc, &pod, &member, &spec)?,
    }
    let (is_skipped, is_owed) = (member.is_init, member.is_init && pod.stage == Stage::Deferred);
    let progress = if is_skipped { Progress::Skipping } else { Progress::Created };
    pod.add(Container { id: id.into(), member, progress, inputs, is_owed, starter: None })?;
    if matches!(pod.wish, Some(Wish::Snapshot { .. })) {
        settled::note_at_start(&pod, id, &contents)?;
    }
    is_owed.then(|| waiting::keep_for_later(&pod, id, spec, bundle)).transpose()?;
    if !is_skipped {
        return Ok(Answer::PassOn);
    }
    let pid = pod.sentry_pid(runsc).context("the pod's sandbox has ended")?;
    pid_file.map(|path| fs::write(path, pid.to_string())).transpose()?;
    Ok(Answer::Done(None))
}

/// A refusal here reaches the pod's events within seconds, and leaves nothing behind.
fn create_sandbox(runsc: &Runsc, mut spec: Spec, bundle: &Path) -> Result<()> {
    let (Some(PodIdentity { sandbox, namespace, name, uid }), wish) = (spec.pod(), Wish::of(&spec)?) else {
        return Ok(());
    };
    let ([sandbox, namespace, name], uid) = ([sandbox, namespace, name].map(String::from), PathBuf::from(uid));
    let log_directory = spec.cri("sandbox-log-directory").map_or(bundle.into(), PathBuf::from);
    let setbacks = Setbacks::read(&log_directory);
    let mut volumes = empty_volumes(&kubelet_directory(&runsc.context).join("pods").join(uid));
    volumes.retain(|source| {
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        setbacks.volumes.is_none() && spec.hold_volume(&name, source).unwrap_or(false)
    });
    let mut pod = Pod {
        stage: if wish.is_some() { Stage::Deferred } else { Stage::Cold },
        sandbox_digest: spec.validated_digest(),
        sandbox_settings: shape::digest(&spec.shared_by_replicas()),
        taker: None,
        sandbox,
        namespace,
        name,
        log_directory,
        wish,
        volumes,
        snapshot: None,
        containers: Vec::new(),
        changed: SystemTime::now(),
        directory: PathBuf::new(),
    };
    if let Some(Wish::RestoreFrom(name)) = &pod.wish {
        let find = || {
            let catalog = Catalog::open(&runsc.context, &pod.namespace)?;
            let location = catalog.location_of(name);
            setbacks
                .snapshots
                .get(&location)
                .map_or(Ok(()), |cause| Err(anyhow!("{cause}; mend that, and delete the pod")))?;
            anyhow::Ok((shape_of(&catalog, &location, &pod)?, location))
        };
        let (shape, location) =
            find().with_context(|| format!("cannot restore the pod from {name:?}, which {RESTORE_FROM} names"))?;
        pod.snapshot = Some((location, shape));
    }
    spec.write(bundle).and_then(|()| pod.create(runsc))
}

/// Carries out the shim's `start` of the sandbox, if `next` and the containers before it tell how. A sandbox cannot
/// go back on a restore, so a snapshot that was chosen for the pod must have fitted all of them.
async fn decide(runsc: &Runsc, pod: &mut Pod, next: &Member) -> Result<()> {
    if let Some(Wish::Snapshot { name, .. }) = &pod.wish {
        let earlier = pod.containers.iter().map(|container| &container.member).take_while(|own| own.name != next.name);
        let members = Vec::from_iter(earlier.chain([next]));
        let chosen = choose(runsc, pod, name, &members);
        let count = members.len();
        pod.snapshot = chosen.inspect_err(|error| tracing::warn!("the pod starts cold: {error:#}")).unwrap_or(None);
        match &pod.snapshot {
            None => return start_cold(runsc, pod).await,
            Some((_, shape)) if count < shape.containers.len() => return Ok(()),
            Some(_) => {}
        }
    }
    // The kubelet tries this container again, and the sandbox can wait for that.
    saved_member(pod, next).context("cannot restore the pod")?;
    // Beforehand, in case we are killed.
    blame_snapshot(pod, Some("its restore did not finish".into()))?;
    pod.stage = Stage::Restoring;
    pod.containers.iter().for_each(|container| pod.let_go_of_root(&container.id));
    pod.containers.iter_mut().for_each(|container| container.is_owed = false);
    match restore_container(runsc, pod, &pod.sandbox, Streams::Given(Default::default())).await {
        Ok(()) => pod.save(),
        Err(error) => Err(give_up(runsc, pod, error)),
    }
}

async fn start_cold(runsc: &Runsc, pod: &mut Pod) -> Result<()> {
    let started = start_in_runsc(runsc, &pod.sandbox, &Streams::Given(Default::default())).await;
    started.inspect_err(|_| pod.end_sandbox(runsc)).context("the pod's sandbox did not start")?;
    (pod.stage, pod.snapshot) = (Stage::Cold, None);
    // Before anything can listen. If this fails, the taker says why.
    let _ = guard::hold_requests(runsc, pod);
    let taker = pod.save().and_then(|()| taking::spawn(runsc, &pod.sandbox));
    let pid = taker.inspect_err(|_| guard::admit_requests(runsc, pod))?;
    pod.taker = Some(Process::of(pid));
    pod.save()
}

async fn start_in_runsc(runsc: &Runsc, id: &str, streams: &Streams) -> Result<()> {
    let command = runsc.with_globals(&flags_for_start(runsc, id)).command("start", &Flags::default(), id);
    anyhow::ensure!(wrapper::run(command, streams).await?.success(), complaint(runsc));
    Ok(())
}

/// containerd deletes an init container before the kubelet creates the next, and starts all others side by side.
fn note_init_containers(runsc: &Runsc, pod: &mut Pod, next: &Member) {
    if pod.containers.iter().all(|container| container.member.name != next.name)
        && let Some(last) = pod.containers.last_mut()
    {
        last.member.is_init = Record::exact(runsc, &last.id)
            .and_then(|record| record.read())
            .is_none_or(|record| record.status == Status::Stopped);
    }
}

pub async fn start(runsc: &Runsc, id: &str) -> Result<Answer> {
    let (lock, mut pod) = Pod::lock(runsc, id)?;
    let (stage, has_to_wait) = (pod.stage, pod.stage == Stage::Deferred || pod.before(id).any(Container::is_behind));
    let Some(container) = pod.container(id) else {
        return Ok(if stage == Stage::Deferred { Answer::Done(None) } else { Answer::PassOn });
    };
    if container.progress == Progress::Skipping {
        container.progress = Progress::Skipped;
        pod.save()?;
    } else if has_to_wait {
        (container.progress, container.starter) = (Progress::Waiting, Some(waiting::spawn(runsc, id)?));
        pod.save().inspect_err(|_| pod.end_sandbox(runsc))?;
        drop(lock);
        if stage != Stage::Deferred {
            let _ = tokio::time::timeout(LONGEST_START, waiting::until_started(runsc, id)).await;
        }
    } else if stage == Stage::Restoring {
        start_now(runsc, &mut pod, id).await?;
    } else {
        container.progress = Progress::Started;
        return pod.save().map(|()| Answer::PassOn);
    }
    Ok(Answer::Done(None))
}

/// With the pod's lock, and the container's streams as ours.
pub(super) async fn start_now(runsc: &Runsc, pod: &mut Pod, id: &str) -> Result<()> {
    pod.container(id).context("the container has been replaced")?.progress = Progress::Started;
    if pod.stage != Stage::Restoring {
        return start_in_runsc(runsc, id, &Streams::Ours).await.and_then(|()| pod.save());
    }
    restore_container(runsc, pod, id, Streams::Ours).await.map_err(|error| give_up(runsc, pod, error))?;
    let has_started = |saved: &Member| {
        pod.containers.iter().any(|own| own.member.name == saved.name && own.progress == Progress::Started)
    };
    if pod.snapshot.iter().flat_map(|(_, shape)| &shape.containers).all(|saved| saved.is_init || has_started(saved)) {
        pod.stage = Stage::Restored;
    }
    pod.save()
}

fn killed(id: &str) -> Answer {
    Answer::Done(Some(serde_json::json!({"id": id, "exitStatus": 137})))
}

/// The shim's `wait` for a container that runsc has yet to start.
pub async fn wait_for_container(runsc: &Runsc, id: &str) -> Result<Answer> {
    Ok(if waiting::until_started(runsc, id).await { Answer::PassOn } else { killed(id) })
}

/// The shim's `wait` for the sandbox lasts as long as that does, so it also sees the restore to its end.
pub async fn wait_for_sandbox(runsc: &Runsc, id: &str) -> Result<Answer> {
    loop {
        runsc.context.note_progress();
        let Some(pod) = Pod::running(runsc, id) else { return Ok(killed(id)) };
        let has_waiting = pod.stage == Stage::Deferred
            && pod.containers.iter().any(|container| container.progress == Progress::Waiting);
        let longest_gap = if has_waiting { LONGEST_WAIT } else { LONGEST_GAP };
        let is_late = pod.changed.elapsed().is_ok_and(|gap| gap > longest_gap);
        let failure = match pod.stage {
            Stage::Cold => return outlast_taker(runsc, id).await.map(|()| Answer::PassOn),
            Stage::Deferred if pod.snapshot.is_some() && !pod.containers.is_empty() && is_late => {
                if let Ok((_lock, mut now)) = Pod::lock(runsc, id)
                    && now.changed == pod.changed
                {
                    let _ = blame_snapshot(&now, Some(note_stall(&now).to_string()));
                    let _ = start_cold(runsc, &mut now).await.inspect_err(|error| tracing::warn!("{error:#}"));
                }
                None
            }
            Stage::Restored => match watcher::wait(runsc, id).await {
                Ok(()) => {
                    pod.snapshot.iter().for_each(|(location, _)| catalog::note_use(location));
                    // Not if a container has had it given up meanwhile.
                    let _ = pod.sentry_pid(runsc).map(|_| blame_snapshot(&pod, None));
                    return Ok(Answer::PassOn);
                }
                Err(error) => Some(error),
            },
            Stage::Restoring if is_late => {
                // A call that is under way has the lock, and has its own deadline.
                let is_idle = Pod::lock(runsc, id).is_ok_and(|(_, now)| now.changed == pod.changed);
                is_idle.then(|| note_stall(&pod))
            }
            _ => None,
        };
        failure.map(|cause| give_up(runsc, &pod, cause));
        tokio::time::sleep(POLL).await;
    }
}

/// A taker that is killed must not leave the pod cut off.
async fn outlast_taker(runsc: &Runsc, id: &str) -> Result<()> {
    let Ok((_, pod)) = Pod::lock(runsc, id) else { return Ok(()) };
    while pod.taker.is_some_and(Process::lives) && pod.sentry_pid(runsc).is_some() {
        runsc.context.note_progress();
        tokio::time::sleep(5 * POLL).await;
    }
    matches!(pod.wish, Some(Wish::Snapshot { .. })).then(|| guard::admit_requests(runsc, &pod));
    Ok(())
}

/// For `state`, `wait`, `kill` and `delete`, where those take no time.
pub fn answer(runsc: &Runsc, mut pod: Pod, verb: &str, id: &str) -> Answer {
    let progress = pod.container(id).map(|container| container.progress);
    match (verb, progress) {
        ("state", Some(progress @ (Progress::Skipping | Progress::Skipped))) => {
            let status = if progress == Progress::Skipping { Status::Created } else { Status::Stopped };
            Answer::Done(Some(serde_json::json!({"id": id, "status": status, "pid": 0})))
        }
        ("state", Some(Progress::Waiting)) if pod.sentry_pid(runsc).is_some() => {
            Answer::Done(Some(serde_json::json!({"id": id, "status": Status::Running, "pid": pod.sentry_pid(runsc)})))
        }
        ("wait", Some(Progress::Skipped)) => Answer::Done(Some(serde_json::json!({"id": id, "exitStatus": 0}))),
        ("kill" | "delete", Some(Progress::Skipping | Progress::Skipped)) => Answer::Done(None),
        // runsc has no process to signal yet. One that was never started is killed only in passing, as it is deleted.
        ("kill", None | Some(Progress::Started | Progress::Waiting))
            if progress == Some(Progress::Waiting) || matches!(pod.stage, Stage::Deferred | Stage::Restoring) =>
        {
            // The kubelet kills a container whose hook or startup probe has failed.
            let _ =
                progress.and(pod.sentry_pid(runsc)).map(|_| blame_snapshot(&pod, Some(note_stall(&pod).to_string())));
            waiting::give_up(runsc, &pod);
            Answer::Done(None)
        }
        ("delete", None) if id == pod.sandbox => {
            pod.remove();
            Answer::PassOn
        }
        _ => Answer::PassOn,
    }
}
