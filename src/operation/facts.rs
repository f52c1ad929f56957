//! What a manifest says about the host, the sandbox and the run.

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::dependencies::Dependencies;
use super::labels::Labels;
use super::order::Uptime;
use crate::error::Fallback;
use crate::error::{Damage, Incompatible};
use crate::gofer::Kind;
use crate::gpu::Buffers;
use crate::gpu::hand_over::HandOver;
use crate::gpu::topology::Gpu;
use crate::runsc::network::Network;
use crate::runsc::spec::Spec;
use crate::store::{self, Snapshot};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub kind: Kind,
    pub created: String,
    /// The same in Unix milliseconds. Format 1 lacks it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_ms: Option<u64>,
    /// Its parent's time, if the clock has been set back since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uptime: Option<Uptime>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Whether it is the copy of a suspended GPU, which its container needs and no restore can use.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gpu_copy: bool,
    pub runsnap_version: String,
    pub runsc_version: String,
    pub kernel: String,
    pub container_id: String,
    /// Its name in a pod.
    pub container_name: Option<String>,
    /// Whether it is not its sandbox's first container. The facts about a container are those of the one with the GPUs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_pod: bool,
    /// Whether the container had the GPU hooks. The snapshot then holds them.
    pub gpu_hooks: bool,
    pub gpus: Vec<Gpu>,
    pub driver_version: Option<String>,
    pub gpu_buffers: Option<Buffers>,
    /// Whether it holds GPU memory that was handed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_hand_over: Option<HandOver>,
    /// Whether the GPU was suspended already, so that runsc will not bring it back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gpu_suspended: bool,
    /// At least the host memory that the driver will pin again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_pinned_bytes: Option<u64>,
    /// Whether `--cuda-checkpoint-sequential` was given, which holds for the restore too.
    pub cuda_sequential: bool,
    /// What the GPU's checkpoint did without, and so its restore will.
    pub gpu_fallbacks: Vec<Fallback>,
    /// The network on which the original went on with the connections that this holds.
    pub contested_network: Option<Network>,
    /// What a restore puts into the sandbox's memory: without zeros, GPU buffers, or files that go to a disk.
    pub memory_bytes: u64,
    #[serde(flatten)]
    pub dependencies: Dependencies,
    /// Whether it was published without seeing runsc's exit status.
    pub unconfirmed: bool,
}

impl Facts {
    /// What does not depend on the container.
    pub fn of_this_run() -> Self {
        let kernel = nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into());
        let now = SystemTime::now();
        Self {
            created: humantime::format_rfc3339_seconds(now).to_string(),
            created_ms: Some(unix_milliseconds(now)),
            uptime: Uptime::now(),
            runsnap_version: env!("CARGO_PKG_VERSION").into(),
            kernel: kernel.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The same for what that writer is about to publish.
    pub fn for_writer(writer: &store::Writer) -> Self {
        let own = Self::of_this_run();
        let parent = writer.parent_facts().and_then(|facts| serde_json::from_value::<Self>(facts.clone().into()).ok());
        Self { follows_ms: parent.map(|parent| parent.earliest_ms()).filter(|time| *time >= own.earliest_ms()), ..own }
    }

    /// Its time, but never before its ancestors'.
    pub fn earliest_ms(&self) -> u64 {
        self.unix_milliseconds().max(self.follows_ms.map_or(0, |time| time.saturating_add(1)))
    }

    pub fn of(snapshot: &Snapshot) -> Result<Self> {
        Self::in_manifest(&snapshot.manifest, &snapshot.path)
    }

    pub fn in_manifest(manifest: &store::Manifest, directory: &std::path::Path) -> Result<Self> {
        let damage = |error| Damage::new(&directory.join(store::MANIFEST_FILE), 0, format!("in its facts, {error}"));
        Ok(serde_json::from_value(manifest.facts.clone().into()).map_err(damage)?)
    }

    /// To the second for format 1.
    pub fn unix_milliseconds(&self) -> u64 {
        self.created_ms.unwrap_or_else(|| humantime::parse_rfc3339(&self.created).map_or(0, unix_milliseconds))
    }

    pub fn require_kind(&self, wanted: Kind, snapshot: &std::path::Path) -> Result<()> {
        let (content, flag) = match self.kind {
            Kind::Sandbox => ("a sandbox", "--image-path"),
            Kind::Filesystem => ("file systems", "--fs-restore-image-path"),
        };
        anyhow::ensure!(
            self.kind == wanted,
            Incompatible(format!("{} is a snapshot of {content}; pass it in {flag}", snapshot.display()))
        );
        Ok(())
    }

    /// Whether that is the spec of the container that these are about.
    pub fn are_about(&self, spec: &Spec) -> bool {
        spec.is_container(self.container_name.as_deref(), self.in_pod)
    }

    /// None unless the snapshot holds at least one.
    pub fn stored_gpu_buffers(&self) -> Option<&Buffers> {
        self.gpu_buffers.as_ref().filter(|buffers| !buffers.slots.is_empty())
    }

    /// Whether it holds GPU state that only `runsnap restore` brings back.
    pub fn has_gpu_state_on_host(&self) -> bool {
        self.stored_gpu_buffers().is_some() || self.gpu_hand_over.is_some() || self.gpu_suspended
    }

    pub fn for_store(&self) -> Result<store::RawFacts> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }
}

pub fn unix_milliseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
