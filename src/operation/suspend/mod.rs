//! Taking the GPU from a sandbox that lives on, and giving it back. docs/internals/suspend.md has the steps.

mod listing;
mod resuming;
mod suspending;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::context::Context;
use crate::error::Fallback;
use crate::gpu::bundle::Bundle;
use crate::gpu::record;
use crate::gpu::suspension::{Record, Stage};
use crate::sys::process::start_time;
pub use listing::{Holdings, list};
pub use resuming::{resume, resume_if_due};
pub use suspending::{Request, suspend};

/// Of either.
#[derive(Serialize)]
pub struct Report {
    pub container: String,
    pub seconds: f64,
    #[serde(flatten)]
    pub holdings: Holdings,
    /// What has crossed PCIe of the memory that is handed over, or None for a resume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub written_bytes: Option<u64>,
    pub gpu: Vec<record::Process>,
    pub fallbacks: Vec<Fallback>,
}

/// None if the sandbox has its GPU. It fails while that is neither there nor stored.
pub fn settled_record(bundle: &Bundle, id: &str) -> Result<Option<Record>> {
    let record = bundle.suspension().record();
    ensure!(
        record.as_ref().is_none_or(|record| record.stage == Stage::Suspended),
        "a suspend or resume of {id:?} has not finished; run `runsnap resume` first"
    );
    ensure!(
        !bundle.suspension().is_resume_due(),
        "the GPU of {id:?} is still being restored; try again when it is back"
    );
    Ok(record)
}

/// For a save that runsc does alone, and that would therefore lack what the host keeps of the GPU's state.
pub fn refuse_stock_save(context: &Context, sandbox_pid: i32) -> Result<()> {
    let is_its = |record: &Record| record.sandbox_pid == sandbox_pid && record.sandbox_start == start_time(sandbox_pid);
    let Some(Record { container, .. }) =
        Bundle::all(context).filter_map(|bundle| bundle.suspension().record()).find(is_its)
    else {
        return Ok(());
    };
    bail!(
        "the GPU of {container:?} is suspended, and this save would lack its state; run `runsnap resume` first, or take \
         a snapshot with `runsnap checkpoint` and no flag that gives a stock image"
    )
}
