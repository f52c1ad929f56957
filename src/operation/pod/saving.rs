//! What a checkpoint needs to know of a pod.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::image;
use super::record::{Container, Pod, Setbacks, Stage};
use super::shape::Shape;
use super::tree::Deadline;
use crate::error::{ErrorKind, Incompatible};
use crate::gpu::bundle::Bundle;
use crate::host::digests::Digests;
use crate::runsc::control::Control;
use crate::runsc::network::Network;
use crate::runsc::record::Record;
use crate::runsc::requests::FIRST_EPHEMERAL_PORT;
use crate::runsc::sandbox_settings::is_validated;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status, listeners};

/// Where gVisor's shim keeps the containers of a kubelet.
const SHIMS_ROOT: &str = "/run/containerd/runsc/k8s.io";

fn is_of_pod(spec: &Spec) -> bool {
    spec.is_in_pod() || spec.cri("container-type").is_some()
}

/// `name` is a container's id or `NAMESPACE/POD`. Any container stands for its whole sandbox, and in a pod the one
/// with the GPUs has to, since the GPU hooks are its own.
pub fn container_to_save(mut runsc: Runsc, name: &str) -> Result<(Runsc, String)> {
    let mut id = name.to_owned();
    if let Some((namespace, pod_name)) = name.split_once('/') {
        if !runsc.globals.has("root") {
            runsc = runsc.with_global("root", SHIMS_ROOT);
        }
        let is_wanted =
            |pod: &Pod| pod.namespace == namespace && pod.name == pod_name && pod.sentry_pid(&runsc).is_some();
        let missing = || {
            ErrorKind::NotFound
                .error(format!("no pod {name} runs under runsnap on this node; check its node and its runtime class"))
        };
        id = Pod::all(&runsc).find(is_wanted).ok_or_else(missing)?.sandbox;
    }
    if !Record::find(&runsc, &id)
        .and_then(|record| record.read())
        .is_some_and(|own| is_of_pod(&Spec::of_running(&own.bundle_dir)))
    {
        return Ok((runsc, id));
    }
    let has_gpus = |bundle: &Path| {
        Bundle::open(bundle).is_some_and(|bundle| bundle.has_gpu_hooks())
            || Spec::of_running(bundle).has_gpus(&runsc.globals)
    };
    let mut with_gpus = Record::of_sandbox(&runsc, &id).into_iter().filter(|record| has_gpus(&record.bundle_dir));
    let id = with_gpus.next().map_or(id, |record| record.id);
    ensure!(with_gpus.next().is_none(), "several containers of the pod have GPUs; give them all to one container");
    Ok((runsc, id))
}

/// Refuses what no restore could bring back. None unless the pod is a kubelet's.
pub async fn check_for_snapshot(runsc: &Runsc, state: &State, spec: &Spec) -> Result<Option<Shape>> {
    if !is_of_pod(spec) {
        return Ok(None);
    }
    let (records, pod) = (Record::of_sandbox(runsc, &state.id), Pod::of(runsc, &state.id));
    let states = futures_util::future::join_all(records.iter().map(|record| runsc.state(&record.id))).await;
    for (record, state) in records.iter().zip(states) {
        let (spec, status) = (Spec::of_running(&record.bundle_dir), state?.status);
        let name = spec.container_name().unwrap_or(&record.id);
        ensure!(
            matches!(status, Status::Running | Status::Paused),
            "the pod's container {name:?} is {status}, and no restore could bring that back; try again when it runs or is deleted"
        );
        ensure!(
            pod.is_none() || spec.0["process"]["terminal"] != true,
            "the pod's container {name:?} has a terminal, which runsc cannot restore; drop `tty: true`"
        );
    }
    let Some(pod) = pod else { return Ok(None) };
    ensure!(matches!(pod.stage, Stage::Cold | Stage::Restored), "the pod is still starting; try again when it runs");
    if let Some(cause) = Setbacks::read(&pod.log_directory).volumes {
        bail!("the pod's emptyDir volumes would not be in the snapshot, because {cause}; do without that");
    }
    let is_missing = |id: &str| records.iter().all(|record| record.id != id);
    if let Some(missing) =
        pod.containers.iter().find(|container| !container.member.is_init && is_missing(&container.id))
    {
        bail!("the pod's container {:?} is not running; try again when it is", missing.member.name);
    }
    if state.status == Status::Running && is_validated(spec, &runsc.globals) {
        check_listeners(runsc, &pod, spec).await?;
    }
    let (mut shape, digests) = (pod.shape(), Digests::open(&runsc.context));
    for (member, Container { inputs, .. }) in shape.containers.iter_mut().zip(&pod.containers) {
        if member.image_contents.is_none() && !inputs.layers.is_empty() {
            member.image_contents = image::contents(&digests, &inputs.layers, Deadline(None)).ok();
        }
    }
    Ok(Some(shape))
}

/// Engines for GPUs bind ports of gVisor's choosing to that address for themselves, beside a server on all addresses.
async fn check_listeners(runsc: &Runsc, pod: &Pod, spec: &Spec) -> Result<()> {
    let Some(network) = Network::of(&Control::connect(runsc, &pod.sandbox)?)? else { return Ok(()) };
    let all = listeners::of(runsc, &pod.sandbox).await.context("cannot list the pod's sockets")?;
    let is_engine = spec.has_gpus(&runsc.globals) && all.iter().any(|listener| listener.ip().is_unspecified());
    // With gRPC's usual port.
    let named = format!("{} 50051", spec.0["process"]);
    let is_named = |port: u16| named.split(|c: char| !c.is_ascii_digit()).any(|number| number == port.to_string());
    let is_chosen = |port| !is_engine || port < FIRST_EPHEMERAL_PORT || is_named(port);
    match all.iter().find(|listener| network.addresses.contains(&listener.ip()) && is_chosen(listener.port())) {
        Some(listener) => bail!(Incompatible(format!(
            "the pod listens on {listener}, its own address, where no replica would answer; have it listen on all addresses"
        ))),
        None => Ok(()),
    }
}
