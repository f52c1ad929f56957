//! What a manifest says about the host, the sandbox and the run.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::gpu::Buffers;
use crate::gpu::topology::Gpu;
use crate::store::{self, Snapshot};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub created: String,
    pub runsnap_version: String,
    pub runsc_version: String,
    pub kernel: String,
    pub container_id: String,
    /// Its name in a pod.
    pub container_name: Option<String>,
    /// Whether the container had our mounts. The snapshot then holds the programs.
    pub gpu_hooks: bool,
    pub gpus: Vec<Gpu>,
    pub gpu_buffers: Option<Buffers>,
}

impl Facts {
    pub fn of(snapshot: &Snapshot) -> Result<Self> {
        serde_json::from_value(snapshot.facts().clone().into()).context("the manifest's facts are malformed")
    }

    pub fn for_store(&self) -> Result<store::Facts> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }
}
