//! The first checkpoint of a sandbox. Its memory is in small pages, which cost more to read and to
//! free than the huge ones that runsnap's restore leaves.

use anyhow::Result;
use runsnap_integration::{Spec, Testbed};

use crate::Options;
use crate::measuring::{checkpoint_with, seconds};
use crate::storage::{self, Storage};
use crate::table::Table;

pub fn checkpoint(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let image = storage.path("image");
    for (round, tool) in options.turns() {
        let sandbox = testbed.start(tool, &Spec::workload(&format!("--dense {}", options.size)))?;
        let (time, report) = seconds(|| checkpoint_with(tool, &sandbox, &image, storage, &[]))?;
        if round > 0 {
            table.add(["dense", &storage.name, "first checkpoint after its start (s)"], tool, time);
            table.reports.extend(report);
        }
        storage::remove(&image)?;
    }
    Ok(())
}
