//! Checkpoint and restore, round after round. Each side goes on from its own restores. With a GPU,
//! the first checkpoint after a start has a row of its own.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, bytes_in, succeed};
use serde_json::Value;

use crate::measuring::{host_memory, peak, peak_memory, seconds, warm_free_memory, written_percent};
use crate::storage::{self, Storage};
use crate::table::{Table, median};
use crate::{Options, goes_on, stock};

const OWN_WORK_SAMPLES: usize = 30;

type Samples = Vec<(String, f64)>;

struct Side<'a> {
    testbed: &'a Testbed,
    /// Of the workload, and of its libcuda if that is not the host's.
    name: String,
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
    let has_gpu = spec.0["linux"]["devices"].is_array();
    let mut plans = vec![(name.to_owned(), Tool::Runsc, spec.clone()), (name.to_owned(), Tool::Runsnap, spec.clone())];
    plans.retain(|(_, tool, _)| !options.alone || *tool == Tool::Runsnap);
    for directory in options.libcuda.iter().filter(|_| has_gpu) {
        let directory = directory.canonicalize()?;
        let name = format!("{name} {}", directory.file_name().unwrap_or_default().display());
        plans.push((name, Tool::Runsnap, spec.clone().with_libcuda(&directory)));
    }
    let mut sides = Vec::new();
    for start in (0..if has_gpu { options.starts } else { 1 }).take_while(|_| goes_on()) {
        sides.clear();
        sides = start_all(testbed, &plans, has_gpu, table)?;
        for _ in 0..OWN_WORK_SAMPLES {
            for side in sides.iter_mut().filter(|side| side.name == "llm" && start == 0) {
                table.add([name, "", "its own work, before any snapshot (ms)"], side.tool, side.own_work()?);
            }
        }
        for turn in turns(start, sides.len()).filter(|_| has_gpu) {
            let (side, storage, image) = (&mut sides[turn], &storages[0], storages[0].path("image"));
            side.keep_timelines(options, "first");
            let samples = side.cycle(storage, &image, &[])?;
            side.report(storage, prefixed("first", samples), table);
            let samples = side.child_left_running(storage, &image, options)?;
            side.report(storage, samples, table);
            storage::remove(&image)?;
        }
    }
    for (number, storage) in storages.iter().enumerate() {
        for round in (0..=options.rounds).filter(|round| *round > 0 || (number == 0 && options.rounds > 0)) {
            for turn in turns(round, sides.len()) {
                let side = &mut sides[turn];
                side.keep_timelines(options, &number.to_string());
                // Watching costs processor time, so it is done in the round that does not count.
                let samples = match (round, side.tool) {
                    (0, Tool::Runsnap) => vec![(
                        "runsnap's peak memory (MiB)".into(),
                        peak_memory(&testbed.runsnap, || side.round(storage, options))?,
                    )],
                    (0, Tool::Runsc) => side.round(storage, options).map(|_| Vec::new())?,
                    _ => side.round(storage, options)?,
                };
                side.report(storage, samples, table);
            }
        }
    }
    Ok(())
}

/// The sides take turns to go first.
fn turns(round: u16, sides: usize) -> impl Iterator<Item = usize> {
    (0..sides).map(move |turn| (turn + usize::from(round)) % sides).take_while(|_| goes_on())
}

fn start_all<'a>(
    testbed: &'a Testbed,
    plans: &[(String, Tool, Spec)],
    has_gpu: bool,
    table: &mut Table,
) -> Result<Vec<Side<'a>>> {
    let started: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            plans.iter().map(|(_, tool, spec)| scope.spawn(|| seconds(|| testbed.start(*tool, spec)))).collect();
        threads.into_iter().map(|thread| thread.join().expect("starting panicked")).collect::<Result<_>>()
    })?;
    let side = |((time, mut sandbox), (name, tool, _)): ((f64, Sandbox<'a>), &(String, Tool, Spec))| {
        has_gpu.then(|| table.add([name, "", "start, all sides at once (s)"], *tool, time));
        let (name, expected) = (name.clone(), sandbox.confirm("check")?);
        Ok(Side { testbed, name, tool: *tool, has_gpu, sandbox, expected, reports: Vec::new(), timelines: None })
    };
    started.into_iter().zip(plans).map(side).collect()
}

/// The main measures of a cycle, as those of a variant.
fn prefixed(prefix: &str, samples: Samples) -> Samples {
    let is_main = |measure: &str| {
        ["checkpoint", "restore", "written", "host memory", "fallbacks"].iter().any(|word| measure.starts_with(word))
    };
    let main = samples.into_iter().filter(|(measure, _)| is_main(measure));
    main.map(|(measure, sample)| (format!("{prefix}: {measure}"), sample)).collect()
}

impl Side<'_> {
    fn report(&mut self, storage: &Storage, samples: Samples, table: &mut Table) {
        for (measure, sample) in samples {
            table.add([&self.name, &storage.name, &measure], self.tool, sample);
        }
        table.reports.append(&mut self.reports);
    }

    /// For the next cycle.
    fn keep_timelines(&mut self, options: &Options, label: &str) {
        let file = format!("{}-{label}-{:?}", self.name, self.tool).to_lowercase().replace(' ', "-");
        self.timelines = options.timelines.as_ref().map(|directory| directory.join(file).display().to_string());
    }

    fn child_left_running(&mut self, storage: &Storage, parent: &Path, options: &Options) -> Result<Samples> {
        if self.tool != Tool::Runsnap || !options.children {
            return Ok(Vec::new());
        }
        self.expected = self.sandbox.confirm("mutate 1")?;
        self.keep_timelines(options, "child");
        let (child, parent) = (storage.path("other"), format!("--parent={}", parent.display()));
        let timeline = self.timelines.take().map(|start| format!("--timeline={start}.json"));
        let report =
            self.sandbox.snapshot(&child, &[&["--leave-running", &parent], timeline.as_deref().as_slice()].concat())?;
        ensure!(self.sandbox.confirm("check")? == self.expected, "the workload's answer has changed");
        storage::remove(&child)?;
        let sample = |(measure, field)| Some((format!("child, left running: {measure} (s)"), report[field].as_f64()?));
        let samples = [("pause", "pause_seconds"), ("checkpoint", "seconds")].into_iter().filter_map(sample).collect();
        self.reports.push(report);
        Ok(samples)
    }

    fn own_work(&mut self) -> Result<f64> {
        seconds(|| self.sandbox.confirm("check")).map(|(time, _)| time * 1e3)
    }

    fn round(&mut self, storage: &Storage, options: &Options) -> Result<Samples> {
        let (image, other) = (storage.path("image"), storage.path("other"));
        let mut samples = self.cycle(storage, &image, &[])?;
        samples.extend(self.child_left_running(storage, &image, options)?);
        let mut add = |prefix, more| samples.extend(prefixed(prefix, more));
        if self.tool == Tool::Runsnap && options.children {
            self.expected = self.sandbox.confirm("mutate 1")?;
            add("child", self.cycle(storage, &other, &[&format!("--parent={}", image.display())])?);
            storage::remove(&other)?;
        }
        if self.tool == Tool::Runsnap && options.uncompressed && !storage.is_tmpfs {
            add("uncompressed", self.cycle(storage, &other, &["--compression=none"])?);
            storage::remove(&other)?;
        }
        let stored = bytes_in(&image);
        storage::remove(&image)?;
        // In the same round and for the same bytes, since a shared disk's speed depends on both.
        if self.tool == Tool::Runsnap && !storage.is_tmpfs {
            let measures = ["the disk alone: write and sync (s)", "the disk alone: read (s)"];
            samples.extend(measures.map(String::from).into_iter().zip(storage.time_alone(stored)?));
        }
        Ok(samples)
    }

    fn cycle(&mut self, storage: &Storage, image: &Path, flags: &[&str]) -> Result<Samples> {
        let (testbed, mut samples) = (self.testbed, Vec::new());
        let timelines = self.timelines.take();
        let flag_for = |verb| timelines.as_ref().map(|start| format!("--timeline={start}-{verb}.json"));
        let host_memory = || host_memory() - storage.gigabytes_in_memory();
        let before = host_memory();
        let mut take = || match self.tool {
            Tool::Runsc => {
                let times = stock::checkpoint(&self.sandbox, image, storage, self.has_gpu, flags)?;
                timelines
                    .iter()
                    .try_for_each(|start| std::fs::write(format!("{start}-checkpoint.json"), times.timeline()))?;
                Ok(times.first_page)
            }
            Tool::Runsnap => {
                let report =
                    self.sandbox.snapshot(image, &[flags, flag_for("checkpoint").as_deref().as_slice()].concat())?;
                samples.push(("written (% of the memory)", written_percent(&report)));
                samples.extend(report["fallbacks"].as_array().map(|listed| ("fallbacks", listed.len() as f64)));
                self.reports.push(report.clone());
                Ok(["prepare", "suspend"].iter().filter_map(|phase| report["phases"][phase].as_f64()).sum())
            }
        };
        let (most, (checkpoint, until_suspended)) = if self.has_gpu {
            peak(host_memory, || seconds(&mut take)).map(|(most, taken)| (Some(most), taken))?
        } else {
            (None, seconds(&mut take)?)
        };
        succeed(testbed.command(Tool::Runsc, "delete").arg(&self.sandbox.id))?;
        storage::make_cold(image)?;
        if !self.has_gpu {
            warm_free_memory(bytes_in(image))?;
        }

        let flag =
            if self.tool == Tool::Runsc { Some(stock::restore_flag(storage).into()) } else { flag_for("restore") };
        let began = Instant::now();
        let flags: Vec<_> = flag.as_deref().into_iter().chain(["--detach"]).collect();
        let restore = || {
            let mut restored = testbed.launch_restore(self.tool, image, &self.sandbox.bundle, &flags)?;
            restored.confirm("result").map_err(|error| error.context(restored.errors()))?;
            Ok((restored, began.elapsed().as_secs_f64()))
        };
        let (most_in_restore, (restored, restore)) =
            if self.has_gpu { peak(host_memory, restore)? } else { (0.0, restore()?) };
        self.sandbox = restored.launched()?;
        succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &self.sandbox.id]))?;
        ensure!(self.sandbox.confirm("check")? == self.expected, "the workload's answer has changed");
        let own_work = [self.own_work()?, self.own_work()?, self.own_work()?];

        samples.push(("checkpoint (s)", checkpoint));
        if let Some(most) = most {
            samples.push(("host memory added, at the checkpoint's peak (GB)", most - before));
            samples.push(("host memory added, at the restore's peak (GB)", most_in_restore - before));
            samples.push(("host memory added, with the GPU back (GB)", host_memory() - before));
        }
        samples.extend(self.has_gpu.then_some(("  until CUDA is suspended (s)", until_suspended)));
        samples.push(("restore to first result (s)", restore));
        samples.push(("image (GB)", bytes_in(image) as f64 / 1e9));
        samples.extend(median(&own_work).map(|time| ("its own work, after a restore (ms)", time)));
        Ok(samples.into_iter().map(|(measure, sample)| (measure.into(), sample)).collect())
    }
}
