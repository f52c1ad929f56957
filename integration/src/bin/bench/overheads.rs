//! How the costs grow with the size, and what standing in front of runsc costs.

use anyhow::Result;
use runsnap_integration::{Spec, Testbed, Tool, succeed};

use crate::Options;
use crate::measuring::{cold_restore, peak_memory, seconds};
use crate::storage::{self, Storage};
use crate::table::Table;

/// The whole size takes the stock column and a tenth the other, so the ratio is the growth.
pub fn scale(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let image = storage.path("image");
    for (round, side) in options.turns() {
        let size = if side == Tool::Runsc { options.size } else { options.size / 10 };
        let sandbox = testbed.start(Tool::Runsnap, &Spec::workload(&format!("--dense {size}")))?;
        let cycle = || {
            Ok([
                seconds(|| sandbox.snapshot(&image, &[]))?.0,
                cold_restore(testbed, Tool::Runsnap, &image, &sandbox, size)?.0,
            ])
        };
        let mut add = |measure, sample| {
            table.add(["dense", &storage.name, &format!("whole against a tenth: {measure}")], side, sample)
        };
        if round == 0 {
            add("peak memory (MiB)", peak_memory(&testbed.runsnap, cycle)?);
        } else {
            ["checkpoint (s)", "restore (s)"].into_iter().zip(cycle()?).for_each(|(measure, time)| add(measure, time));
        }
        storage::remove(&image)?;
    }
    Ok(())
}

pub fn wrapping(_: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let (mut testbed, image) = (Testbed::new()?, storage.path("image"));
    testbed.use_own_runsc()?;
    succeed(&mut testbed.command(Tool::Runsnap, "setup"))?;
    for (round, tool) in options.turns() {
        let sandbox = testbed.start(Tool::Runsc, &Spec::workload(&format!("--dense {}", options.size)))?;
        succeed(testbed.command(Tool::Runsnap, "prepare").arg(&image))?;
        let (checkpoint, _) = seconds(|| succeed(&mut sandbox.checkpoint_command(tool, &image, &[])))?;
        let (restore, _clone) = cold_restore(&testbed, tool, &image, &sandbox, options.size)?;
        for (measure, time) in [("checkpoint", checkpoint), ("restore", restore)].into_iter().filter(|_| round > 0) {
            table.add(["dense", &storage.name, &format!("plain hook against runsnap: {measure} (s)")], tool, time);
        }
        storage::remove(&image)?;
    }
    let sandbox = testbed.start(Tool::Runsc, &Spec::workload(""))?;
    for (_, tool) in (0..10).flat_map(|_| options.turns()) {
        table.add(
            ["", "", "`state`, which is only passed on (ms)"],
            tool,
            1e3 * seconds(|| sandbox.verb(tool, "state"))?.0,
        );
    }
    Ok(())
}

/// Under stock runsc the allocations are the driver's own, and under runsnap those of 16 MiB and more are pieces.
pub fn gpu_allocations(testbed: &Testbed, options: &Options, table: &mut Table) -> Result<()> {
    let spec = Spec::workload("--allocations 16").with_gpu();
    let mut sides = [testbed.start(Tool::Runsnap, &spec)?, testbed.start(Tool::Runsc, &spec)?];
    for (round, tool) in options.turns() {
        let plain = [1, 2 << 10, 16 << 10, 256 << 10, 2 << 20].map(|kib| (format!("time {kib}"), format!("{kib} KiB")));
        for (command, what) in plain.into_iter().chain([("time-pool 64".into(), "64 MiB from a pool".into())]) {
            let answer = sides[usize::from(tool == Tool::Runsc)].confirm(&format!("allocations {command}"))?;
            if round > 0 {
                table.add(
                    ["gpu", "", &format!("allocate and free {what} (ms)")],
                    tool,
                    answer[3..].parse::<f64>()? * 1e3,
                );
            }
        }
    }
    Ok(())
}
