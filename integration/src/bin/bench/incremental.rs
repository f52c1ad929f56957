//! The pause, long lines of children, compression and clones, without a GPU.

use std::path::Path;

use anyhow::Result;
use runsnap_integration::{Spec, Testbed, Tool, bytes_in, files_in};

use crate::measuring::{checkpoint_with, cold_restore, seconds, warm_free_memory, written_percent};
use crate::storage::{self, Storage};
use crate::table::Table;
use crate::{Options, stock};

const CHILDREN: usize = 50;
const CLONES: u64 = 8;

pub fn pause(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    pause_of(("dense", &format!("--dense {}", options.size)), testbed, options, storage, table)
}

pub fn restless(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    [("sweep", "--sweep 384"), ("segment", "--segment 16384")]
        .into_iter()
        .try_for_each(|workload| pause_of(workload, testbed, options, storage, table))
}

fn pause_of(
    (name, flags): (&str, &str),
    testbed: &Testbed,
    options: &Options,
    storage: &Storage,
    table: &mut Table,
) -> Result<()> {
    let (spec, image) = (Spec::workload(&format!("{flags} --ticker")), storage.path("image"));
    let mut sides = [testbed.start(Tool::Runsnap, &spec)?, testbed.start(Tool::Runsc, &spec)?];
    // The side that waits must not take a core from the other.
    sides.iter().try_for_each(|sandbox| sandbox.verb(Tool::Runsc, "pause").map(drop))?;
    for (round, tool) in options.turns() {
        let sandbox = &mut sides[usize::from(tool == Tool::Runsc)];
        sandbox.verb(Tool::Runsc, "resume")?;
        sandbox.confirm("mutate 1")?;
        sandbox.ask("stall")?;
        let (total, report) = seconds(|| checkpoint_with(tool, sandbox, &image, storage, &["--leave-running"]))?;
        table.reports.extend(report);
        if round > 0 {
            table.add([name, &storage.name, "--leave-running: pause (s)"], tool, sandbox.ask("stall")?.parse()?);
            table.add([name, &storage.name, "--leave-running: checkpoint (s)"], tool, total);
        }
        sandbox.verb(Tool::Runsc, "pause")?;
        storage::remove(&image)?;
    }
    Ok(())
}

pub fn lineage(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let mut sandbox = testbed.start(Tool::Runsnap, &Spec::workload(&format!("--dense {}", options.size)))?;
    let (path, mut total_written) = (|generation: usize| storage.path(&format!("child{generation}")), 0.0);
    let mut add = |measure: &str, sample| table.add(["dense", &storage.name, measure], Tool::Runsnap, sample);
    sandbox.snapshot(&path(0), &["--leave-running"])?;
    for generation in 1..=CHILDREN {
        sandbox.confirm("mutate 1")?;
        let report = sandbox.snapshot(
            &path(generation),
            &["--leave-running", &format!("--parent={}", path(generation - 1).display())],
        )?;
        total_written += written_percent(&report);
        if generation == 1 {
            add("child after a 1% change: written (%)", written_percent(&report));
        }
        storage::remove(&path(generation - 1))?;
    }
    add("50 children: mean written (%)", total_written / CHILDREN as f64);
    let (last, fresh) = (path(CHILDREN), storage.path("fresh"));
    sandbox.snapshot(&fresh, &[])?;
    add("50th child: size against fresh", bytes_in(&last) as f64 / bytes_in(&fresh) as f64);
    for round in 0..=options.rounds {
        let images = if round % 2 == 0 { [&last, &fresh] } else { [&fresh, &last] };
        let time = |image| cold_restore(testbed, Tool::Runsnap, image, &sandbox, options.size).map(|(time, _)| time);
        let ratio = time(images[0])? / time(images[1])?;
        if round > 0 {
            add("50th child: restore time against fresh", if round % 2 == 0 { ratio } else { 1.0 / ratio });
        }
    }
    storage::remove(&last).and_then(|()| storage::remove(&fresh))
}

/// runsnap against itself: `none` takes the stock column, and `auto` the other.
pub fn compression(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    for kind in ["dense", "weights"] {
        let (mut sandbox, image) = (
            testbed.start(Tool::Runsnap, &Spec::workload(&format!("--{kind} {}", options.size / 2)))?,
            storage.path("image"),
        );
        for (round, side) in options.turns() {
            let (checkpoint, _) = seconds(|| {
                sandbox
                    .snapshot(&image, &[if side == Tool::Runsc { "--compression=none" } else { "--compression=auto" }])
            })?;
            let (restore, restored) = cold_restore(testbed, Tool::Runsnap, &image, &sandbox, options.size / 2)?;
            sandbox = restored;
            let samples = [
                ("checkpoint (s)", checkpoint),
                ("restore (s)", restore),
                ("image (GB)", bytes_in(&image) as f64 / 1e9),
            ];
            for (measure, sample) in samples.into_iter().filter(|_| round > 0) {
                table.add([kind, &storage.name, &format!("none against auto: {measure}")], side, sample);
            }
            storage::remove(&image)?;
        }
    }
    Ok(())
}

/// Stock is run both with and without O_DIRECT, and its better time of each round counts.
pub fn clones(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let spec = Spec::workload(&format!("--dense {}", options.size / CLONES));
    let (original, stock, ours) = (testbed.start(Tool::Runsnap, &spec)?, storage.path("stock"), storage.path("ours"));
    stock::checkpoint(&testbed.start(Tool::Runsc, &spec)?, &stock, storage, false, &[])?;
    original.snapshot(&ours, &[])?;
    for (measure, warm) in
        [("8 clones, cold, until all answer (s)", false), ("8 clones, warm, until all answer (s)", true)]
    {
        let restore_all = |tool, image: &Path, flag| {
            storage::make_cold(image)?;
            for file in files_in(image).iter().filter(|_| warm) {
                std::io::copy(&mut std::fs::File::open(file)?, &mut std::io::sink())?;
            }
            warm_free_memory(options.size << 20)?;
            let restore = || {
                let launch = |_| testbed.launch_restore(tool, image, &original.bundle, &["--detach", flag]);
                let mut clones = (0..CLONES).map(launch).collect::<Result<Vec<_>>>()?;
                clones.iter_mut().try_for_each(|clone| clone.tell("result"))?;
                clones.iter_mut().try_for_each(|clone| clone.read_ok().map(drop))?;
                Ok(clones)
            };
            seconds(restore).map(|(time, _)| time)
        };
        for (round, tool) in options.turns() {
            let time = match tool {
                Tool::Runsc => restore_all(tool, &stock, stock::restore_flag(storage))?.min(restore_all(
                    tool,
                    &stock,
                    "--direct-io=off",
                )?),
                Tool::Runsnap => restore_all(tool, &ours, "--background")?,
            };
            if round > 0 {
                table.add(["dense/8", &storage.name, measure], tool, time);
            }
        }
    }
    storage::remove(&stock).and_then(|()| storage::remove(&ours))
}
