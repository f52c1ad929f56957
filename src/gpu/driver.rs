//! The host's NVIDIA driver, and whether it can take or give back a container's GPU state.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use nvml_wrapper::Nvml;

use super::topology::Gpu;

/// The first with a checkpoint API that the drop-in can call.
const OLDEST_MAJOR: u32 = 570;
/// The first that can restore onto another GPU.
const DEVICE_MAP_MAJOR: u32 = 580;
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

/// `root` is `/`, except in tests.
pub fn version(root: &Path) -> Option<String> {
    let text = std::fs::read_to_string(root.join("proc/driver/nvidia/version")).ok()?;
    let is_version = |word: &&str| word.contains('.') && word.bytes().all(|c| c == b'.' || c.is_ascii_digit());
    text.lines().next()?.split_whitespace().find(is_version).map(String::from)
}

fn major(version: &str) -> Option<u32> {
    version.split('.').next()?.parse().ok()
}

/// Why the drop-in cannot work with this driver.
pub fn obstacle_to_checkpoint(version: &str) -> Option<String> {
    (major(version)? < OLDEST_MAJOR).then(|| {
        format!(
            "the NVIDIA driver {version} has no checkpoint API; upgrade to {OLDEST_MAJOR} or later, \
             or pass NVIDIA's own tool in --cuda-checkpoint-path"
        )
    })
}

/// The free bytes of these GPUs, by UUID. Empty if NVML is missing or slow. It is asked before this returns.
pub fn free_memory(uuids: Vec<String>) -> impl Future<Output = BTreeMap<String, u64>> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    // Never joined, since a driver in trouble may not return.
    let _ = std::thread::Builder::new().name("nvml".into()).spawn(move || {
        let nvml = Nvml::init().ok()?;
        let free = |uuid: String| {
            let bytes = nvml.device_by_uuid(uuid.as_str()).ok()?.memory_info().ok()?.free;
            Some((uuid, bytes))
        };
        sender.send(uuids.into_iter().filter_map(free).collect()).ok()
    });
    async move { tokio::time::timeout(QUERY_TIMEOUT, answer).await.ok().and_then(Result::ok).unwrap_or_default() }
}

/// A container's GPUs with their driver. Empty where nothing is known.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub driver: Option<&'a str>,
    pub gpus: &'a [Gpu],
}

/// Why GPU state that was saved on one setup cannot go back onto another.
pub fn obstacle_to_restore(saved: Setup, here: Setup) -> Option<String> {
    if let Some((saved, here)) = saved.driver.zip(here.driver).filter(|(saved, here)| saved != here) {
        return Some(format!(
            "it was saved with the NVIDIA driver {saved}, and this host has {here}; restore on a host with {saved}"
        ));
    }
    if (1..saved.gpus.len()).contains(&here.gpus.len()) {
        let (saved, here) = (saved.gpus.len(), here.gpus.len());
        return Some(format!("it was saved with {saved} GPUs, and the spec has {here}; give the container {saved}"));
    }
    let mut models = saved.gpus.iter().zip(here.gpus).map(|(saved, here)| (&saved.model, &here.model));
    if let Some((saved, here)) = models.find(|(saved, here)| saved != here && !saved.is_empty() && !here.is_empty()) {
        return Some(format!(
            "it was saved on the GPU model {saved:?}, and the spec has {here:?}; restore on the same model"
        ));
    }
    let version =
        here.driver.or(saved.driver).filter(|version| major(version).is_some_and(|major| major < DEVICE_MAP_MAJOR))?;
    let mut uuids = saved.gpus.iter().zip(here.gpus).map(|(saved, here)| (&saved.uuid, &here.uuid));
    let (saved, here) = uuids.find(|(saved, here)| saved != here && !saved.is_empty() && !here.is_empty())?;
    Some(format!(
        "it was saved on {saved}, the spec has {here}, and the NVIDIA driver {version} cannot restore onto another GPU; \
         restore on the same GPU, or take the snapshot with driver {DEVICE_MAP_MAJOR} or later"
    ))
}

pub fn lack_of_memory(gpus: &[Gpu], bytes: u64, free: &BTreeMap<String, u64>) -> Option<String> {
    let free: u64 = gpus.iter().map(|gpu| free.get(&gpu.uuid)).sum::<Option<u64>>().filter(|_| !gpus.is_empty())?;
    // The buffer also holds a little of the driver's own bookkeeping.
    (free < bytes - bytes / 20).then(|| {
        let (bytes, free) = (bytes >> 20, free >> 20);
        format!("it needs {bytes} MiB of GPU memory, and {free} MiB is free; end what uses the GPU, or choose another")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_found_and_judged() {
        let line = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  565.57.01  Release Build\nGCC 12.2\n";
        let root = crate::sys::fake_tree::tree(&[("proc/driver/nvidia/version", line)]);
        assert_eq!(version(root.path()).unwrap(), "565.57.01");
        assert!(obstacle_to_checkpoint("565.57.01").is_some() && obstacle_to_checkpoint("570.86").is_none());
    }

    #[test]
    fn another_gpu_needs_driver_580() {
        let judge = |driver, uuid: &str| {
            let [saved, here] = ["GPU-a", uuid].map(|uuid| [Gpu { uuid: uuid.into(), ..Gpu::default() }]);
            obstacle_to_restore(
                Setup { driver: Some(driver), gpus: &saved },
                Setup { driver: Some(driver), gpus: &here },
            )
        };
        assert!(judge("570.172.08", "GPU-b").unwrap().contains("saved on GPU-a, the spec has GPU-b"));
        assert!(judge("575.51.02", "GPU-b").is_some());
        assert_eq!(
            [judge("570.172.08", "GPU-a"), judge("570.172.08", ""), judge("580.65.06", "GPU-b")],
            [None, None, None]
        );
    }

    #[test]
    fn each_difference_is_named_and_the_unknown_is_none() {
        let gpu = |model: &str| Gpu { model: model.into(), uuid: "u".into(), ..Gpu::default() };
        let (two, free) = ([gpu("H100"), gpu("H100")], BTreeMap::from([("u".into(), 1 << 30)]));
        let judge = |driver, gpus: &[Gpu], bytes| {
            obstacle_to_restore(Setup { driver: Some("580.1"), gpus: &two }, Setup { driver, gpus })
                .or(lack_of_memory(gpus, bytes, &free))
        };
        assert!(judge(Some("580.2"), &two, 0).unwrap().contains("driver 580.1"));
        assert!(judge(None, &two[..1], 0).unwrap().contains("2 GPUs"));
        assert!(judge(None, &[gpu("H100"), gpu("A10")], 0).unwrap().contains("A10"));
        assert!(judge(None, &two, 3 << 30).unwrap().contains("2048 MiB is free"));
        assert_eq!([judge(Some("580.1"), &two, 2 << 30), judge(None, &[], 9 << 30)], [None, None]);
    }
}
