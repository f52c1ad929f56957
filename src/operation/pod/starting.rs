//! Standing in the shim's calls, from a sandbox's `create` to its `delete`.
//!
//! A pod must never be worse off for a snapshot. Whatever goes wrong ends the sandbox and is noted as a setback, so
//! that the kubelet starts the pod again and that start goes another way.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};

use super::annotations::{RESTORE_FROM, Wish};
use super::catalog::{self, Catalog};
use super::record::{Container, Pod, Progress, Setbacks, Stage, kubelet_directory};
use super::restoring::{
    admit, blame_snapshot, choose, complaint, give_up, note_stall, restore_container, saved_member, shape_of,
};
use super::shape::Member;
use super::taking;
use super::volumes::{check_volumes, empty_volumes};
use crate::operation::restore::watcher;
use crate::runsc::flags::Flags;
use crate::runsc::network::{KEEP_FLAG, wants_keep_flag};
use crate::runsc::pod_spec::PodIdentity;
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::{self, Streams};
use crate::runsc::{Runsc, Status};

const POLL: Duration = Duration::from_millis(20);
/// For the next container of a pod that is being restored. The kubelet may be waiting for one that cannot run yet.
const LONGEST_GAP: Duration = Duration::from_secs(45);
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
    let mut member = Member::of(runsc, &spec, bundle).await?;
    let (_lock, mut pod) = Pod::lock(runsc, &pod.sandbox)?;
    check_volumes(runsc, &pod, &spec)?;
    if pod.stage == Stage::Deferred {
        start_sandbox(runsc, &mut pod, &member).await?;
    }
    match pod.stage {
        Stage::Restoring | Stage::Restored => member.is_init = admit(runsc, &pod, &member, &spec)?,
        _ => note_init_containers(runsc, &mut pod, &member),
    }
    let is_skipped = member.is_init;
    pod.add(Container {
        id: id.into(),
        member,
        progress: if is_skipped { Progress::Skipping } else { Progress::Created },
    })?;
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

/// The shim's `start` of the sandbox, which has waited for this first container.
async fn start_sandbox(runsc: &Runsc, pod: &mut Pod, first: &Member) -> Result<()> {
    match pod.wish.clone() {
        Some(Wish::Snapshot { name, .. }) => {
            let chosen = choose(runsc, pod, &name, first);
            pod.snapshot = chosen.inspect_err(|error| tracing::warn!("the pod starts cold: {error:#}")).unwrap_or(None);
        }
        // The kubelet tries this container again, and the sandbox can wait for that.
        _ => drop(saved_member(pod, first).context("cannot restore the pod")?),
    }
    if pod.snapshot.is_some() {
        // Beforehand, in case we are killed.
        blame_snapshot(pod, Some("its restore did not finish".into()))?;
        pod.stage = Stage::Restoring;
        return match restore_container(runsc, pod, &pod.sandbox, Streams::Given(Default::default())).await {
            Ok(()) => pod.save(),
            Err(error) => Err(give_up(runsc, pod, error)),
        };
    }
    let bundle = Record::exact(runsc, &pod.sandbox)
        .and_then(|record| record.read())
        .context("the pod's sandbox has ended")?
        .bundle_dir;
    let keeps = wants_keep_flag(runsc, &Spec::of_running(&bundle));
    let command = if keeps { runsc.with_global(KEEP_FLAG, "true") } else { runsc.clone() }.command(
        "start",
        &Flags::default(),
        &pod.sandbox,
    );
    let status = wrapper::run(command, &Streams::Given(Default::default())).await?;
    if !status.success() {
        pod.end_sandbox(runsc);
        bail!("the pod's sandbox did not start: {}", complaint(runsc));
    }
    pod.stage = Stage::Cold;
    pod.save()?;
    taking::spawn(runsc, &pod.sandbox)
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
    let (_lock, mut pod) = Pod::lock(runsc, id)?;
    let stage = pod.stage;
    let Some(container) = pod.container(id) else {
        return Ok(if stage == Stage::Deferred { Answer::Done(None) } else { Answer::PassOn });
    };
    let is_skipped = container.progress == Progress::Skipping;
    container.progress = if is_skipped { Progress::Skipped } else { Progress::Started };
    if is_skipped || stage != Stage::Restoring {
        return pod.save().map(|()| if is_skipped { Answer::Done(None) } else { Answer::PassOn });
    }
    restore_container(runsc, &pod, id, Streams::Ours).await.map_err(|error| give_up(runsc, &pod, error))?;
    let has_started = |saved: &Member| {
        pod.containers.iter().any(|own| own.member.name == saved.name && own.progress == Progress::Started)
    };
    if pod.snapshot.iter().flat_map(|(_, shape)| &shape.containers).all(|saved| saved.is_init || has_started(saved)) {
        pod.stage = Stage::Restored;
    }
    pod.save().map(|()| Answer::Done(None))
}

/// The shim's `wait` for the sandbox lasts as long as that does, so it also sees the restore to its end.
pub async fn wait_for_sandbox(runsc: &Runsc, id: &str) -> Result<Answer> {
    let killed = Answer::Done(Some(serde_json::json!({"id": id, "exitStatus": 137})));
    loop {
        runsc.context.note_progress();
        let Some(pod) = Pod::running(runsc, id) else { return Ok(killed) };
        let failure = match pod.stage {
            Stage::Cold => return Ok(Answer::PassOn),
            Stage::Restored => match watcher::wait(runsc, id).await {
                Ok(()) => {
                    pod.snapshot.iter().for_each(|(location, _)| catalog::note_use(location));
                    // Not if a container has had it given up meanwhile.
                    let _ = pod.sentry_pid(runsc).map(|_| blame_snapshot(&pod, None));
                    return Ok(Answer::PassOn);
                }
                Err(error) => Some(error),
            },
            Stage::Restoring if pod.changed.elapsed().is_ok_and(|gap| gap > LONGEST_GAP) => {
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

/// For `state`, `wait`, `kill` and `delete`, where those take no time.
pub fn answer(runsc: &Runsc, mut pod: Pod, verb: &str, id: &str) -> Answer {
    let progress = pod.container(id).map(|container| container.progress);
    match (verb, progress) {
        ("state", Some(progress @ (Progress::Skipping | Progress::Skipped))) => {
            let status = if progress == Progress::Skipping { Status::Created } else { Status::Stopped };
            Answer::Done(Some(serde_json::json!({"id": id, "status": status, "pid": 0})))
        }
        ("wait", Some(Progress::Skipped)) => Answer::Done(Some(serde_json::json!({"id": id, "exitStatus": 0}))),
        ("kill" | "delete", Some(Progress::Skipping | Progress::Skipped)) => Answer::Done(None),
        // runsc has no process to signal yet. One that was never started is killed only in passing, as it is deleted.
        ("kill", None | Some(Progress::Started)) if matches!(pod.stage, Stage::Deferred | Stage::Restoring) => {
            // The kubelet kills a container whose hook or startup probe has failed.
            let _ =
                progress.and(pod.sentry_pid(runsc)).map(|_| blame_snapshot(&pod, Some(note_stall(&pod).to_string())));
            pod.end_sandbox(runsc);
            Answer::Done(None)
        }
        ("delete", None) if id == pod.sandbox => {
            pod.remove();
            Answer::PassOn
        }
        _ => Answer::PassOn,
    }
}
