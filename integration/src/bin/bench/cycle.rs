//! Checkpoint and restore, round after round. Each side starts its workload once and goes on
//! from its own restores.

use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, bytes_in, files_in, succeed};

use crate::Options;
use crate::storage::{self, Storage};
use crate::table::Table;

pub const NVIDIA_TOOL: &str = "/cuda-checkpoint";

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    work().map(|outcome| (began.elapsed().as_secs_f64(), outcome))
}

struct Side<'a> {
    tool: Tool,
    sandbox: Sandbox<'a>,
    /// Its answer at the start, which every restore must give again.
    expected: String,
}

pub fn measure(
    testbed: &Testbed,
    options: &Options,
    name: &str,
    spec: &Spec,
    storages: &[Storage],
    table: &mut Table,
) -> Result<()> {
    let has_gpu = spec.0["linux"]["devices"].is_array();
    let start = |tool| -> Result<Side> {
        let mut sandbox = testbed.start(tool, spec)?;
        Ok(Side { tool, expected: sandbox.confirm("check")?, sandbox })
    };
    let mut sides = std::thread::scope(|scope| -> Result<_> {
        let stock = scope.spawn(|| start(Tool::Runsc));
        Ok([start(Tool::Runsnap)?, stock.join().expect("starting panicked")?])
    })?;
    for (number, storage) in storages.iter().enumerate() {
        for (round, tool) in options.turns().filter(|(round, _)| *round > 0 || number == 0) {
            let side = &mut sides[usize::from(tool == Tool::Runsc)];
            let mut cycle = || side.cycle(testbed, storage, has_gpu, &mut table.reports);
            // Watching costs processor time, so it is done in the round that does not count.
            let samples = match (round, tool) {
                (0, Tool::Runsnap) => vec![("runsnap's peak memory (MiB)", peak_memory(&testbed.runsnap, cycle)?)],
                (0, Tool::Runsc) => cycle().map(|_| Vec::new())?,
                _ => cycle()?,
            };
            samples.into_iter().for_each(|(measure, sample)| table.add([name, &storage.name, measure], tool, sample));
        }
    }
    Ok(())
}

impl<'a> Side<'a> {
    fn cycle(
        &mut self,
        testbed: &'a Testbed,
        storage: &Storage,
        has_gpu: bool,
        reports: &mut Vec<serde_json::Value>,
    ) -> Result<Vec<(&'static str, f64)>> {
        let image = storage.path("image");
        let (checkpoint, until_pause) = seconds(|| match self.tool {
            Tool::Runsc => stock_checkpoint(&self.sandbox, &image, storage, has_gpu, &[]),
            Tool::Runsnap => {
                let report = self.sandbox.snapshot(&image, &[])?;
                reports.push(report.clone());
                Ok(["prepare", "suspend"].iter().filter_map(|phase| report["phases"][phase].as_f64()).sum())
            }
        })?;
        let size = bytes_in(&image) as f64 / 1e9;
        succeed(testbed.command(Tool::Runsc, "delete").arg(&self.sandbox.id))?;
        storage::make_cold(&image)?;

        let flags = if self.tool == Tool::Runsc { vec![stock_restore_flag(storage)] } else { Vec::new() };
        let (restore, restored) = seconds(|| {
            let mut restored = testbed.restore(self.tool, &image, &self.sandbox.bundle, &flags)?;
            restored.confirm("result").map(|_| restored)
        })?;
        self.sandbox = restored;
        succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &self.sandbox.id]))?;
        ensure!(self.sandbox.confirm("check")? == self.expected, "the workload's answer has changed");
        let (steady, _) = seconds(|| self.sandbox.confirm("check"))?;
        storage::remove(&image)?;

        let mut samples = vec![("checkpoint (s)", checkpoint)];
        samples.extend(has_gpu.then_some(("  of which until CUDA is suspended (s)", until_pause)));
        samples.extend([
            ("restore to first result (s)", restore),
            ("image (GB)", size),
            ("the workload's own run (ms)", steady * 1e3),
        ]);
        Ok(samples)
    }
}

pub fn stock_restore_flag(storage: &Storage) -> &'static str {
    if storage.is_tmpfs { "--direct-io=off" } else { "--direct-io=on" }
}

/// Returns the seconds until its first page was written.
pub fn stock_checkpoint(
    sandbox: &Sandbox,
    image: &Path,
    storage: &Storage,
    has_gpu: bool,
    flags: &[&str],
) -> Result<f64> {
    let mut flags = [flags, &["--compression=none", "--exclude-committed-zero-pages"]].concat();
    flags.extend((!storage.is_tmpfs).then_some("--direct"));
    flags.extend(has_gpu.then_some(["--cuda-checkpoint-path", NVIDIA_TOOL]).into_iter().flatten());
    let began = Instant::now();
    let mut child = sandbox.checkpoint_command(Tool::Runsc, image, &flags).stdin(Stdio::null()).spawn()?;
    while has_gpu
        && child.try_wait()?.is_none()
        && !image.join("pages.img").metadata().is_ok_and(|facts| facts.len() > 0)
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    let first_page = began.elapsed().as_secs_f64();
    ensure!(child.wait()?.success(), "runsc checkpoint failed");
    storage::make_durable(image).map(|()| first_page)
}

/// The most that all processes of `program` had resident together during `work`, in MiB.
fn peak_memory<T>(program: &Path, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let resident_pages = |process: &std::path::PathBuf| -> Option<f64> {
        (process.join("exe").read_link().ok()? == program).then_some(())?;
        std::fs::read_to_string(process.join("statm")).ok()?.split(' ').nth(1)?.parse().ok()
    };
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0f64;
            while !done.load(Relaxed) {
                peak = peak.max(files_in(Path::new("/proc")).iter().filter_map(resident_pages).sum());
                std::thread::sleep(Duration::from_millis(10));
            }
            peak / 256.0
        });
        let outcome = work();
        done.store(true, Relaxed);
        outcome.map(|_| watcher.join().expect("the watcher panicked"))
    })
}
