//! What the scenarios measure with.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use runsnap_integration::{Sandbox, Testbed, Tool, files_in};
use serde_json::Value;

use crate::stock;
use crate::storage::{self, Storage};

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    work().map(|outcome| (began.elapsed().as_secs_f64(), outcome))
}

/// A thread for each item.
pub fn on_each<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })
}

/// A virtual machine gives free memory back to its host within seconds, and the next user pays
/// several times over for it. Touching it first takes that lottery out of both sides' restores.
pub fn warm_free_memory(bytes: u64) -> Result<()> {
    let mut memory = memmap2::MmapMut::map_anon(bytes as usize * 5 / 4)?;
    let _ = memory.advise(memmap2::Advice::HugePage);
    std::hint::black_box(&mut memory).chunks_mut(4096).for_each(|page| page[0] = 1);
    Ok(())
}

/// What a checkpoint wrote, as a share of what a snapshot without a parent or compression holds.
pub fn written_percent(report: &Value) -> f64 {
    let [written, image, zeros] =
        ["written_bytes", "image_bytes", "zero_bytes"].map(|field| report[field].as_f64().unwrap_or(f64::NAN));
    100.0 * written / (image - zeros)
}

/// A durable checkpoint without a GPU. Only runsnap gives a report.
pub fn checkpoint_with(
    tool: Tool,
    sandbox: &Sandbox,
    image: &Path,
    storage: &Storage,
    flags: &[&str],
) -> Result<Option<Value>> {
    match tool {
        Tool::Runsc => stock::checkpoint(sandbox, image, storage, false, flags).map(|_| None),
        Tool::Runsnap => sandbox.snapshot(image, flags).map(Some),
    }
}

/// Restores, and waits for the clone's answer to `question`.
pub fn answer_from<'a>(
    testbed: &'a Testbed,
    tool: Tool,
    image: &Path,
    original: &Sandbox,
    flags: &[&str],
    question: &str,
) -> Result<Sandbox<'a>> {
    let mut clone = testbed.restore(tool, image, &original.bundle, flags)?;
    clone.confirm(question).map(|_| clone)
}

/// The seconds to the first result, and the clone, which has `mib` of memory.
pub fn cold_restore<'a>(
    testbed: &'a Testbed,
    tool: Tool,
    image: &Path,
    original: &Sandbox,
    mib: u64,
) -> Result<(f64, Sandbox<'a>)> {
    storage::make_cold(image)?;
    warm_free_memory(mib << 20)?;
    seconds(|| answer_from(testbed, tool, image, original, &[], "result"))
}

/// The highest that `gauge` read during `work`.
pub fn peak<T>(gauge: impl Fn() -> f64 + Sync, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = f64::MIN;
            while !done.load(Relaxed) {
                peak = peak.max(gauge());
                std::thread::sleep(Duration::from_millis(10));
            }
            peak
        });
        let outcome = work();
        done.store(true, Relaxed);
        outcome.map(|outcome| (watcher.join().expect("the watcher panicked"), outcome))
    })
}

/// The most that all processes of `program` had resident together during `work`, in MiB.
pub fn peak_memory<T>(program: &Path, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let resident_pages = |process: &PathBuf| -> Option<f64> {
        (process.join("exe").read_link().ok()? == program).then_some(())?;
        std::fs::read_to_string(process.join("statm")).ok()?.split(' ').nth(1)?.parse().ok()
    };
    let mib = || files_in(Path::new("/proc")).iter().filter_map(resident_pages).sum::<f64>() / 256.0;
    peak(mib, work).map(|(mib, _)| mib)
}

/// The host's memory that is neither free nor a cache, in GB.
pub fn host_memory() -> f64 {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = |name| text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    (kib("MemTotal:").unwrap_or(f64::NAN) - kib("MemAvailable:").unwrap_or(f64::NAN)) * 1024.0 / 1e9
}
