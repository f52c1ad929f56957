//! Whether a new sandbox can start while the old one still lives.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::gofer::PAGES_FILE;
use crate::gofer::memory::Memory;
use crate::gpu::bundle::CLEANUP_NAME;
use crate::gpu::{driver, hand_over, topology};
use crate::host::headroom_of;
use crate::operation::facts::Facts;
use crate::operation::restore::gpu_buffer_bytes;
use crate::runsc::record::{Record, has_cgroup};
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State};
use crate::store::Snapshot;
use crate::sys::MIB;
use crate::sys::files::free_bytes;

/// For the sentry, and for the buffers that load it.
const SPARE_MEMORY: u64 = 256 * MIB as u64;
/// For the keeper's context, and for pieces on their way back.
const SPARE_GPU_MEMORY: u64 = 3072 * MIB as u64;

/// Why it cannot, in words.
pub async fn to_both_at_once(
    runsc: &Runsc,
    old: &State,
    spec: &Spec,
    snapshot: &Snapshot,
) -> Result<Option<&'static str>> {
    let record = Record::exact(runsc, &old.id).context("the container has been deleted")?.read_whole()?;
    let (facts, resources) = (Facts::of(snapshot)?, &spec.0["linux"]["resources"]);
    let buffer_bytes = gpu_buffer_bytes(snapshot, &facts);
    let gpu_bytes = buffer_bytes.saturating_add(hand_over::sizes(snapshot).0);
    // Only `runsnap checkpoint` notes how much of the pages is memory. The rest is the files of overlays.
    let page_bytes = snapshot.streams().get(PAGES_FILE).map_or(0, |pages| pages.len() - pages.zero_bytes());
    let memory_bytes = if facts.memory_bytes > 0 { facts.memory_bytes } else { page_bytes };
    let memory_bytes = memory_bytes.saturating_add(buffer_bytes).saturating_add(SPARE_MEMORY);
    let file_bytes = page_bytes.saturating_sub(facts.memory_bytes);
    let lacks_disk = |memory: Memory| memory.overlays().iter().filter_map(free_bytes).any(|room| room < file_bytes);
    // runsc leaves the limits of a cgroup that exists as they are.
    let needs_new_cgroup =
        record["spec"]["linux"]["resources"] != *resources || resources["pids"]["limit"].as_i64() > Some(0);
    let obstacles = [
        (has_own_hooks(&record["spec"]), "its hooks expect one container to end before the next begins"),
        (spec.flag("network", &runsc.globals) == Some("host"), "it holds its ports on the host"),
        (has_cgroup(&record) && needs_new_cgroup, "the new container needs a cgroup with limits of its own"),
        (headroom_of(old.pid).is_some_and(|room| room < memory_bytes), "memory has no room for both"),
        (Memory::open(old.pid).is_some_and(lacks_disk), "the overlay's disk has no room for both"),
        (gpu_bytes > 0 && lacks_gpu_memory(spec, gpu_bytes).await, "the GPU has no room for both"),
    ];
    Ok(obstacles.into_iter().find_map(|(applies, words)| applies.then_some(words)))
}

/// Ours and NVIDIA's concern one sandbox alone.
fn has_own_hooks(spec: &Value) -> bool {
    let mut hooks = spec["hooks"].as_object().into_iter().flatten().filter_map(|(_, list)| list.as_array()).flatten();
    hooks.any(|hook| {
        hook["args"][0] != CLEANUP_NAME && !hook["path"].as_str().is_some_and(|path| path.contains("/nvidia-"))
    })
}

async fn lacks_gpu_memory(spec: &Spec, bytes: u64) -> bool {
    let gpus = topology::of(spec);
    let free = driver::free_memory(gpus.iter().map(|gpu| gpu.uuid.clone()).collect()).await;
    !free.is_empty() && free.values().sum::<u64>() < bytes.saturating_add(SPARE_GPU_MEMORY * gpus.len() as u64)
}
