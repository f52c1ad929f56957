//! Several runsnap processes at once. The one that is alone takes the stock column.

use std::process::Child;

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool};

use crate::Options;
use crate::measuring::{answer_from, peak_memory, seconds, warm_free_memory};
use crate::storage::{self, Storage};
use crate::table::Table;

fn start_all(testbed: &Testbed, count: u64, mib: u64) -> Result<Vec<Sandbox<'_>>> {
    (0..count).map(|_| testbed.start(Tool::Runsnap, &Spec::workload(&format!("--dense {mib}")))).collect()
}

fn begin_checkpoints(sandboxes: &[Sandbox], storage: &Storage) -> Result<Vec<Child>> {
    let begin = |sandbox: &Sandbox| {
        Ok(sandbox.checkpoint_command(Tool::Runsnap, &storage.path("all").join(&sandbox.id), &[]).spawn()?)
    };
    sandboxes.iter().map(begin).collect()
}

fn finish(checkpoints: Vec<Child>) -> Result<()> {
    for mut checkpoint in checkpoints {
        ensure!(checkpoint.wait()?.success(), "a checkpoint failed");
    }
    Ok(())
}

pub fn checkpoints(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    for (round, side) in options.turns() {
        let count = if side == Tool::Runsc { 1 } else { 16 };
        let sandboxes = start_all(testbed, count, options.size / count)?;
        let run = || finish(begin_checkpoints(&sandboxes, storage)?);
        let (measure, sample) = if round == 0 {
            ("peak memory (MiB)", peak_memory(&testbed.runsnap, run)?)
        } else {
            ("time (s)", seconds(run)?.0)
        };
        table.add(["dense", &storage.name, &format!("one checkpoint against 16 sixteenths: {measure}")], side, sample);
        storage::remove(&storage.path("all"))?;
    }
    Ok(())
}

pub fn restore_among_checkpoints(
    testbed: &Testbed,
    options: &Options,
    storage: &Storage,
    table: &mut Table,
) -> Result<()> {
    let (original, image) = (start_all(testbed, 1, options.size / 2)?.remove(0), storage.path("image"));
    original.snapshot(&image, &[])?;
    for (round, side) in options.turns() {
        let others = start_all(testbed, if side == Tool::Runsc { 0 } else { 4 }, options.size / 4)?;
        storage::make_cold(&image)?;
        warm_free_memory(options.size << 19)?;
        let checkpoints = begin_checkpoints(&others, storage)?;
        // They are in full swing by then.
        std::thread::sleep(std::time::Duration::from_millis(500));
        let (time, _clone) = seconds(|| answer_from(testbed, Tool::Runsnap, &image, &original, &[], "result"))?;
        finish(checkpoints)?;
        if round > 0 {
            table.add(["dense/2", &storage.name, "restore alone against during 4 checkpoints (s)"], side, time);
        }
        if !others.is_empty() {
            storage::remove(&storage.path("all"))?;
        }
    }
    storage::remove(&image)
}
