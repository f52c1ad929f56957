//! What is checked before any page is read. What cannot be found out is no reason to refuse.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::Target;
use crate::error::Incompatible;
use crate::gpu::driver::{self, Setup};
use crate::gpu::{hand_over, stream_name, topology};
use crate::host::free_swap;
use crate::operation::dependencies::checking::{self, Passed};
use crate::operation::facts::Facts;
use crate::runsc::additions::Programs;
use crate::runsc::header::Header;
use crate::runsc::record::Record;
use crate::runsc::sandbox_settings::{SandboxSettings, VALIDATION_FLAG, flags_of_sandbox, is_validated};
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, spec_difference};
use crate::store::{Snapshot, Stream};
use crate::sys::MIB;

pub async fn check(
    runsc: &Runsc,
    snapshot: &Snapshot,
    facts: &Facts,
    header: Option<&Header>,
    target: &Target,
) -> Result<Passed> {
    let spec = target.spec.as_ref().ok();
    let is_known = |spec: &&Spec| {
        target.existing.is_none() && facts.dependencies.spec_digest == Some(spec_difference::digest(spec))
    };
    let in_spec = header.filter(|_| spec.filter(is_known).is_none()).and_then(|header| in_spec(runsc, header, target));
    let obstacle = in_runsc(runsc, facts, header).await?.or_else(|| in_gpus(facts, spec?)).or(in_spec);
    let needed_bytes = facts.memory_bytes.saturating_add(gpu_buffer_nonzero_bytes(snapshot, facts));
    let of_container =
        |spec| in_settings(runsc, facts, target, spec).or_else(|| in_memory_limit(runsc, spec, needed_bytes));
    refuse(&snapshot.path, obstacle.or_else(|| of_container(spec?)))?;
    let Some(spec) = spec.filter(|spec| is_validated(spec, &runsc.globals)) else { return Ok(Passed::default()) };
    let sandbox = spec.cri("sandbox-id").unwrap_or(&target.id);
    checking::check(runsc, facts, (spec, &target.bundle), sandbox)
        .with_context(|| format!("cannot restore {}", snapshot.path.display()))
}

/// The same for a stock image, of which only the spec is known.
pub fn check_stock(runsc: &Runsc, image: &Path, header: Option<&Header>, target: &Target) -> Result<()> {
    refuse(image, header.filter(|_| target.existing.is_some()).and_then(|header| in_spec(runsc, header, target)))
}

fn in_settings(runsc: &Runsc, facts: &Facts, target: &Target, spec: &Spec) -> Option<String> {
    let globals = target.existing.as_ref().map_or(Some(runsc.globals.clone()), |state| flags_of_sandbox(state.pid))?;
    let saved = facts.dependencies.sandbox_settings.as_ref().filter(|_| facts.are_about(spec))?;
    saved.obstacle(&SandboxSettings::new(spec, &globals), spec, is_validated(spec, &runsc.globals))
}

/// A pod's limit is in an annotation of its first container.
fn in_memory_limit(runsc: &Runsc, spec: &Spec, needed_bytes: u64) -> Option<String> {
    let memory = &spec.0["linux"]["resources"]["memory"];
    let is_applied = spec.switch("ignore-cgroups", &runsc.globals) != Some(true) && !spec.is_in_pod();
    let limit = spec.cri("sandbox-memory").map_or(memory["limit"].as_u64(), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| *limit > 0 && is_applied)?;
    let allowed_swap =
        memory["swap"].as_u64().filter(|both| *both > 0).map_or(u64::MAX, |both| both.saturating_sub(limit));
    (needed_bytes > limit.saturating_add(allowed_swap.min(free_swap()))).then(|| {
        let [needed, limit] = [needed_bytes, limit].map(|bytes| bytes.div_ceil(MIB as u64));
        format!(
            "it needs {needed} MiB of memory, and the spec's memory limit is {limit} MiB; raise that to {} MiB or more",
            needed + 128
        )
    })
}

fn gpu_buffer_nonzero_bytes(snapshot: &Snapshot, facts: &Facts) -> u64 {
    gpu_buffers(snapshot, facts).fold(0, |sum, stream| sum.saturating_add(stream.len() - stream.zero_bytes()))
}

fn gpu_buffers<'a>(snapshot: &'a Snapshot, facts: &'a Facts) -> impl Iterator<Item = &'a Stream> {
    let slots = facts.gpu_buffers.iter().flat_map(|buffers| &buffers.slots);
    slots.filter_map(|slot| snapshot.streams().get(&stream_name(*slot)))
}

fn refuse(snapshot: &Path, obstacle: Option<String>) -> Result<()> {
    obstacle
        .map_or(Ok(()), |obstacle| bail!(Incompatible(format!("cannot restore {}: {obstacle}", snapshot.display()))))
}

pub fn gpu_buffer_bytes(snapshot: &Snapshot, facts: &Facts) -> u64 {
    gpu_buffers(snapshot, facts).fold(0, |sum, stream| sum.saturating_add(stream.len()))
}

/// Asking is slow, so it starts at once and goes on while the sandbox boots, and the gofer waits for the answer.
pub fn check_gpu_memory(
    snapshot: &Snapshot,
    facts: &Facts,
    spec: Option<&Spec>,
) -> impl Future<Output = Result<()>> + use<> {
    let bytes = gpu_buffer_bytes(snapshot, facts).saturating_add(hand_over::sizes(snapshot).0);
    let (path, gpus) = (snapshot.path.clone(), spec.filter(|_| bytes > 0).map(topology::of).unwrap_or_default());
    let free = (!gpus.is_empty()).then(|| driver::free_memory(gpus.iter().map(|gpu| gpu.uuid.clone()).collect()));
    async move {
        let Some(free) = free else { return Ok(()) };
        refuse(&path, driver::lack_of_memory(&gpus, bytes, &free.await))
    }
}

async fn in_runsc(runsc: &Runsc, facts: &Facts, header: Option<&Header>) -> Result<Option<String>> {
    if facts.dependencies.host_digest.is_some() && facts.dependencies.host_digest == runsc.host_digest() {
        return Ok(None);
    }
    let (version, features) = tokio::join!(runsc.version(), runsc.ask(&["cpu-features"]));
    let (version, saved) = (version?, |key| header.and_then(|header| header.get(key)));
    if let Some(saved) = saved("runsc_version").filter(|saved| *saved != version) {
        return Ok(Some(format!(
            "it was saved by runsc {saved:?}, and this is {version:?}; name that release in RUNSNAP_RUNSC"
        )));
    }
    let (Some(saved), Ok(features)) = (saved("cpu_features"), features) else { return Ok(None) };
    let present: Vec<_> = features.trim().split(',').collect();
    let missing: Vec<_> =
        saved.split(',').filter(|feature| !feature.is_empty() && !present.contains(feature)).take(12).collect();
    Ok((!missing.is_empty()).then(|| {
        format!(
            "this processor lacks the features {:?}; restore on a host that has them, \
             or start the original with the annotation dev.gvisor.internal.cpufeatures",
            missing.join(",")
        )
    }))
}

fn in_gpus(facts: &Facts, spec: &Spec) -> Option<String> {
    if facts.gpus.is_empty() || !facts.are_about(spec) {
        return None;
    }
    let (version, gpus) = (driver::version(Path::new("/")), topology::of(spec));
    let saved = Setup { driver: facts.driver_version.as_deref(), gpus: &facts.gpus };
    driver::obstacle_to_restore(saved, Setup { driver: version.as_deref(), gpus: &gpus })
}

fn in_spec(runsc: &Runsc, header: &Header, target: &Target) -> Option<String> {
    let spec = target.spec.as_ref().ok().filter(|spec| is_validated(spec, &runsc.globals))?;
    // `create` may have told runsc not to compare them, and has left the spec as runsc rewrites it.
    let record = target.existing.as_ref().and_then(|state| Record::exact(runsc, &state.id)?.read_whole().ok());
    let rewritten = record.map(|mut record| Spec(record["spec"].take()));
    let difference = |saved: Spec| {
        if matches!(spec.programs(), Some((Programs::Gpu, _))) && saved.has_sharing_hints() != spec.has_sharing_hints()
        {
            return Some(format!(
                "`create` has given the container other mount annotations than were saved, which depend on \
                 --file-access-mounts; delete it and let `restore` create it, or create it with --{VALIDATION_FLAG}=warning"
            ));
        }
        let difference = spec_difference::first(&saved, spec)
            .or_else(|| spec_difference::in_rarer_fields(&saved, rewritten.as_ref()?))?;
        Some(format!("in the spec, {difference}; use the saved value, or pass --{VALIDATION_FLAG}=ignore"))
    };
    // Of containers without names, any may be the one.
    let counterparts = header.specs_named(spec.container_name()).filter(|saved| saved.is_in_pod() == spec.is_in_pod());
    counterparts.map(difference).collect::<Option<Vec<_>>>()?.pop()
}
