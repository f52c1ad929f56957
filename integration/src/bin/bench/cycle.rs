//! Checkpoint and restore, round after round. Each side starts its workload once and goes on
//! from its own restores.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, bytes_in, files_in, succeed};
use serde_json::Value;

use crate::Options;
use crate::storage::{self, Storage};
use crate::table::{Table, median};

pub const NVIDIA_TOOL: &str = "/cuda-checkpoint";

type Samples = Vec<(String, f64)>;

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    work().map(|outcome| (began.elapsed().as_secs_f64(), outcome))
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

struct Side<'a> {
    testbed: &'a Testbed,
    tool: Tool,
    has_gpu: bool,
    sandbox: Sandbox<'a>,
    /// Its answer, which every restore must give again.
    expected: String,
    reports: Vec<Value>,
    /// Where this round's timelines go, but for the end of their names.
    timelines: Option<String>,
}

pub fn measure(
    testbed: &Testbed,
    options: &Options,
    name: &str,
    spec: &Spec,
    storages: &[Storage],
    table: &mut Table,
) -> Result<()> {
    let start = |tool| -> Result<(f64, Side)> {
        let (time, mut sandbox) = seconds(|| testbed.start(tool, spec))?;
        let (has_gpu, expected) = (spec.0["linux"]["devices"].is_array(), sandbox.confirm("check")?);
        Ok((time, Side { testbed, tool, has_gpu, sandbox, expected, reports: Vec::new(), timelines: None }))
    };
    let started = std::thread::scope(|scope| -> Result<_> {
        let stock = scope.spawn(|| start(Tool::Runsc));
        Ok([start(Tool::Runsnap)?, stock.join().expect("starting panicked")?])
    })?;
    let mut sides = started.map(|(time, side)| {
        side.has_gpu.then(|| table.add([name, "", "start, both sides at once (s)"], side.tool, time));
        side
    });
    for (_, tool) in (0..4).flat_map(|_| options.turns()).filter(|_| spec.0["linux"]["devices"].is_array()) {
        table.add(
            [name, "", "its own work, before any snapshot (ms)"],
            tool,
            sides[usize::from(tool == Tool::Runsc)].own_work()?,
        );
    }
    for (number, storage) in storages.iter().enumerate() {
        for (round, tool) in options.turns().filter(|(round, _)| *round > 0 || number == 0) {
            let side = &mut sides[usize::from(tool == Tool::Runsc)];
            let name_in = |directory: &PathBuf| {
                directory.join(format!("{name}-{number}-{tool:?}").to_lowercase()).display().to_string()
            };
            side.timelines = options.timelines.iter().filter(|_| round == options.rounds).map(name_in).next();
            // Watching costs processor time, so it is done in the round that does not count.
            let samples = match (round, tool) {
                (0, Tool::Runsnap) => vec![(
                    "runsnap's peak memory (MiB)".into(),
                    peak_memory(&testbed.runsnap, || side.round(storage, options))?,
                )],
                (0, Tool::Runsc) => side.round(storage, options).map(|_| Vec::new())?,
                _ => side.round(storage, options)?,
            };
            samples.into_iter().for_each(|(measure, sample)| table.add([name, &storage.name, &measure], tool, sample));
            table.reports.append(&mut side.reports);
        }
    }
    Ok(())
}

impl Side<'_> {
    fn own_work(&mut self) -> Result<f64> {
        seconds(|| self.sandbox.confirm("check")).map(|(time, _)| time * 1e3)
    }

    fn round(&mut self, storage: &Storage, options: &Options) -> Result<Samples> {
        let (image, other) = (storage.path("image"), storage.path("other"));
        let mut samples = self.cycle(storage, &image, &[])?;
        let mut add = |prefix: &str, more: Samples| {
            let wanted = more.into_iter().filter(|(measure, _)| {
                ["checkpoint", "restore", "written"].iter().any(|word| measure.starts_with(word))
            });
            samples.extend(wanted.map(|(measure, sample)| (format!("{prefix}: {measure}"), sample)));
        };
        if self.tool == Tool::Runsnap && options.children {
            self.expected = self.sandbox.confirm("mutate 1")?;
            add("child", self.cycle(storage, &other, &[&format!("--parent={}", image.display())])?);
            storage::remove(&other)?;
        }
        if self.tool == Tool::Runsnap && options.uncompressed && !storage.is_tmpfs {
            add("uncompressed", self.cycle(storage, &other, &["--compression=none"])?);
            storage::remove(&other)?;
        }
        storage::remove(&image).map(|()| samples)
    }

    fn cycle(&mut self, storage: &Storage, image: &Path, flags: &[&str]) -> Result<Samples> {
        let (testbed, mut samples) = (self.testbed, Vec::new());
        let timelines = self.timelines.take();
        let flag_for = |verb| timelines.as_ref().map(|start| format!("--timeline={start}-{verb}.json"));
        let (checkpoint, until_suspended) = seconds(|| match self.tool {
            Tool::Runsc => {
                let times = stock_checkpoint(&self.sandbox, image, storage, self.has_gpu, flags)?;
                timelines
                    .iter()
                    .try_for_each(|start| std::fs::write(format!("{start}-checkpoint.json"), times.timeline()))?;
                Ok(times.first_page)
            }
            Tool::Runsnap => {
                let report =
                    self.sandbox.snapshot(image, &[flags, flag_for("checkpoint").as_deref().as_slice()].concat())?;
                samples.push(("written (% of the memory)", written_percent(&report)));
                self.reports.push(report.clone());
                Ok(["prepare", "suspend"].iter().filter_map(|phase| report["phases"][phase].as_f64()).sum())
            }
        })?;
        succeed(testbed.command(Tool::Runsc, "delete").arg(&self.sandbox.id))?;
        storage::make_cold(image)?;
        if !self.has_gpu {
            warm_free_memory(bytes_in(image))?;
        }

        let flag =
            if self.tool == Tool::Runsc { Some(stock_restore_flag(storage).into()) } else { flag_for("restore") };
        let began = Instant::now();
        let flags: Vec<_> = flag.as_deref().into_iter().chain(["--detach"]).collect();
        let mut restored = testbed.launch_restore(self.tool, image, &self.sandbox.bundle, &flags)?;
        restored.confirm("result").map_err(|error| error.context(restored.errors()))?;
        let restore = began.elapsed().as_secs_f64();
        self.sandbox = restored.launched()?;
        succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &self.sandbox.id]))?;
        ensure!(self.sandbox.confirm("check")? == self.expected, "the workload's answer has changed");
        let own_work = [self.own_work()?, self.own_work()?, self.own_work()?];

        samples.push(("checkpoint (s)", checkpoint));
        samples.extend(self.has_gpu.then_some(("  until CUDA is suspended (s)", until_suspended)));
        samples.push(("restore to first result (s)", restore));
        samples.push(("image (GB)", bytes_in(image) as f64 / 1e9));
        samples.extend(median(&own_work).map(|time| ("its own work, after a restore (ms)", time)));
        Ok(samples.into_iter().map(|(measure, sample)| (measure.into(), sample)).collect())
    }
}

pub fn stock_restore_flag(storage: &Storage) -> &'static str {
    if storage.is_tmpfs { "--direct-io=off" } else { "--direct-io=on" }
}

/// What can be seen of a stock checkpoint from outside, in seconds from its start.
pub struct StockTimes {
    first_page: f64,
    returned: f64,
    synced: f64,
}

impl StockTimes {
    fn timeline(&self) -> String {
        let slice = |(track, name, start, end): (&str, &str, f64, f64)| serde_json::json!({"ph": "X", "pid": 1, "tid": 1, "cat": track, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6});
        let Self { first_page, returned, synced } = *self;
        let slices = [
            ("CUDA", "checkpoint", 0.0, first_page),
            ("storage", "write", first_page, returned),
            ("sync", "sync", returned, synced),
        ];
        serde_json::json!({"traceEvents": slices.map(slice)}).to_string()
    }
}

pub fn stock_checkpoint(
    sandbox: &Sandbox,
    image: &Path,
    storage: &Storage,
    has_gpu: bool,
    flags: &[&str],
) -> Result<StockTimes> {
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
    let returned = began.elapsed().as_secs_f64();
    storage::make_durable(image).map(|()| StockTimes { first_page, returned, synced: began.elapsed().as_secs_f64() })
}

/// The most that all processes of `program` had resident together during `work`, in MiB.
pub fn peak_memory<T>(program: &Path, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let resident_pages = |process: &PathBuf| -> Option<f64> {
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
