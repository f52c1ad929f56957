//! Starting containers late, which the shim takes for started or ended already.
//!
//! The kubelet shows a pod's containers one by one, and only the last tells whether a snapshot fits. So each before it
//! waits in a helper, which holds its streams. If the pod then starts cold, the init containers that were skipped run first.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};

use super::record::{Container, Pod, Process, Progress, Stage};
use super::starting::{POLL, start_now};
use crate::operation::create::Plan;
use crate::operation::helper;
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::sys::threads::block_on;

/// Our `argv[0]` as that helper.
pub const NAME: &str = "runsnap-pod-start";

/// containerd unmounts an init container's image, and removes its bundle, once it has ended.
pub(super) fn keep_for_later(pod: &Pod, id: &str, mut spec: Spec, bundle: &Path) -> Result<()> {
    let root = pod.kept_root(id);
    fs::create_dir_all(&root)?;
    mount(Some(&spec.root_in(bundle)), &root, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .context("cannot keep the init container's image")?;
    spec.detach_from(bundle);
    spec.0["root"]["path"] = root.to_string_lossy().into();
    // Its log has ended, and nobody could attach to it.
    spec.0["process"]["terminal"] = false.into();
    spec.write(&pod.directory_of(id)?)
}

pub(super) fn spawn(runsc: &Runsc, id: &str) -> Result<Process> {
    let inherit = Stdio::inherit;
    helper::spawn_with(NAME, runsc, id, None, |command| command.stdin(inherit()).stdout(inherit()).stderr(inherit()))
        .map(|helper| Process::of(helper.pid))
        .context("cannot start the process that holds the container's streams")
}

/// False if the sandbox has ended first.
pub(super) async fn until_started(runsc: &Runsc, id: &str) -> bool {
    let is_left = |container: &Container| container.id == id && !container.starter.is_some_and(Process::lives);
    poll(runsc, id, |pod| !pod.is_waiting(id) || pod.containers.iter().any(is_left)).await;
    // Anew, since the helper may have done its work just before it ended.
    Pod::running(runsc, id).is_some_and(|pod| {
        pod.is_waiting(id).then(|| give_up(runsc, &pod));
        !pod.is_waiting(id)
    })
}

/// Ends the sandbox. After a cold start, the kubelet starts all containers of the next one itself, and sees what fails.
pub(super) fn give_up(runsc: &Runsc, pod: &Pod) {
    let _ = (pod.stage == Stage::Cold).then(|| pod.note_setback(|setbacks| setbacks.starts_cold = true));
    pod.end_sandbox(runsc);
}

async fn poll(runsc: &Runsc, id: &str, is_due: impl Fn(&Pod) -> bool) -> Option<Pod> {
    loop {
        runsc.context.note_progress();
        match Pod::running(runsc, id) {
            Some(pod) if !is_due(&pod) => tokio::time::sleep(POLL).await,
            pod => return pod,
        }
    }
}

/// The body of that helper.
pub fn run(words: &[OsString]) -> Result<()> {
    let (runsc, id) = helper::arguments(words)?;
    runsc.context.clone().run("start", id.clone(), move |_| {
        let is_next = |pod: &Pod| {
            pod.stage != Stage::Deferred && pod.before(&id).all(|other| other.progress != Progress::Waiting)
        };
        block_on(async {
            // Once the `start` that has made us is done with the pod's record.
            drop(Pod::lock(&runsc, &id)?);
            let Some(pod) = poll(&runsc, &id, is_next).await else { return Ok(()) };
            start(&runsc, &pod, &id).await.inspect_err(|_| give_up(&runsc, &pod))
        })
    })
}

async fn start(runsc: &Runsc, pod: &Pod, id: &str) -> Result<()> {
    for init in pod.before(id).filter(|container| container.is_owed) {
        run_init(runsc, pod, init).await?;
        let (_lock, mut pod) = Pod::lock(runsc, id)?;
        pod.let_go_of_root(&init.id);
        pod.container(&init.id).into_iter().for_each(|container| container.is_owed = false);
        pod.save()?;
    }
    let (_lock, mut pod) = Pod::lock(runsc, id)?;
    start_now(runsc, &mut pod, id).await
}

async fn run_init(runsc: &Runsc, pod: &Pod, Container { id, member, .. }: &Container) -> Result<()> {
    let (bundle, log) = (pod.directory_of(id)?, pod.log_directory.join(format!("runsnap-{}.txt", member.name)));
    let (spec, output) = (Spec::read(&bundle)?, File::create(&log)?);
    let streams = Streams::given([None, Some(output.try_clone()?), Some(output)]);
    let (plan, flags) = (Plan::new(runsc, "run", &spec, &bundle)?, Flags::default().with("bundle", &bundle));
    let status = plan.carry_out(runsc, &format!("late-{id}"), (&spec, &bundle), &flags, &streams).await?;
    ensure!(status.success(), "the init container {:?} has ended with {status}; see {}", member.name, log.display());
    Ok(())
}
