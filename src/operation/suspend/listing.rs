//! Which sandboxes on this host are suspended, and what they hold.

use std::path::PathBuf;

use serde::Serialize;

use crate::context::Context;
use crate::gpu::bundle::Bundle;
use crate::gpu::suspension::{Record, Stage};
use crate::sys::process::start_time;

#[derive(Serialize)]
pub struct Holdings {
    /// What it had on its GPUs, and needs again.
    pub gpu_bytes: u64,
    pub host_memory_bytes: u64,
    pub storage_bytes: u64,
    /// None if the state is in host memory.
    pub image_path: Option<PathBuf>,
}

impl Holdings {
    pub(super) fn of(bundle: &Bundle, record: &Record) -> Self {
        let (in_memory, storage_bytes) =
            if record.is_in_memory { (record.copy_bytes, 0) } else { (0, record.copy_bytes) };
        Self {
            gpu_bytes: record.gpu_bytes,
            host_memory_bytes: in_memory + bundle.exchange().used_bytes().unwrap_or(0),
            storage_bytes,
            image_path: (!record.is_in_memory).then(|| record.copy.clone()),
        }
    }
}

#[derive(Serialize)]
pub struct Entry {
    pub container: String,
    pub root: PathBuf,
    pub status: &'static str,
    pub since: String,
    #[serde(flatten)]
    pub holdings: Holdings,
}

/// The oldest first.
pub fn list(context: &Context) -> Vec<Entry> {
    let entry = |bundle: Bundle| {
        let record = bundle.suspension().record()?;
        let status = match record.stage {
            _ if start_time(record.sandbox_pid) != record.sandbox_start => "stopped",
            Stage::Suspending => "suspending",
            Stage::Suspended => "suspended",
            Stage::Resuming => "resuming",
        };
        let holdings = Holdings::of(&bundle, &record);
        Some(Entry { container: record.container, root: record.root, status, since: record.since, holdings })
    };
    let mut entries: Vec<_> = Bundle::all(context).filter_map(entry).collect();
    entries.sort_by(|a, b| (&a.since, &a.container).cmp(&(&b.since, &b.container)));
    entries
}
