//! What is stored, and when.

use anyhow::{Context, Result};
use runsnap_integration::{Spec, Testbed, Tool, bytes_in};

use crate::Options;
use crate::measuring::{checkpoint_with, seconds};
use crate::storage::{self, Storage};
use crate::table::Table;

const MAPPINGS: u64 = 30_000;

/// The non-zero bytes are those that the workload wrote; its code, stack and gVisor's own state
/// count as overhead.
pub fn sparse(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let (size, stripes) = (options.size, options.size.next_multiple_of(128));
    let mapped_pages: u64 =
        (0..MAPPINGS).map(|number| (0..2 + number % 23).filter(|page| page % 4 != 1).count() as u64).sum();
    for (name, flags, nonzero) in [
        ("zero tail", format!("--dense {} --zero-tail {}", size / 4, size - size / 4), (size / 4) << 20),
        ("stripes", format!("--stripes {stripes}"), (stripes / 2) << 20),
        ("mappings", format!("--mappings {MAPPINGS}"), mapped_pages * 4096),
    ] {
        for tool in [Tool::Runsc, Tool::Runsnap] {
            let (sandbox, image) = (testbed.start(tool, &Spec::workload(&flags))?, storage.path("image"));
            checkpoint_with(tool, &sandbox, &image, storage, &[])?;
            table.add(
                [name, &storage.name, "size (% of the non-zero bytes)"],
                tool,
                100.0 * bytes_in(&image) as f64 / nonzero as f64,
            );
            testbed.restore(tool, &image, &sandbox.bundle, &[])?.confirm("check")?;
            storage::remove(&image)?;
        }
    }
    Ok(())
}

/// The hook takes half as long again as a checkpoint without one.
pub fn slow_hook(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let (sandbox, image) =
        (testbed.start(Tool::Runsnap, &Spec::workload(&format!("--dense {}", options.size)))?, storage.path("image"));
    let (plain, _) = seconds(|| sandbox.snapshot(&image, &["--leave-running"]))?;
    storage::remove(&image)?;
    let hook = format!("--save-restore-exec-argv=/workload hook --sleep {}", 1.5 * plain);
    for (_, tool) in options.turns().filter(|(round, _)| *round > 0) {
        let flags = ["--leave-running", &hook];
        let (total, report) = seconds(|| checkpoint_with(tool, &sandbox, &image, storage, &flags))?;
        table.add(["slow hook", &storage.name, "checkpoint beyond the hook's time (s)"], tool, total - 1.5 * plain);
        if let Some(report) = report {
            let share =
                report["precopied_bytes"].as_f64().zip(report["stored_bytes"].as_f64()).map(|(early, all)| early / all);
            table.add(
                ["slow hook", &storage.name, "on disk before the pause (%)"],
                tool,
                100.0 * share.context("no sizes")?,
            );
        }
        // Plain runsc returns before the hook's second half ends, and a save fails until then.
        std::thread::sleep(std::time::Duration::from_secs(1));
        storage::remove(&image)?;
    }
    Ok(())
}
