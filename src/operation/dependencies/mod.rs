//! What a snapshot leans on and does not hold. docs/internals/dependencies.md has the design.
//!
//! Two questions are asked of this record. `checking` asks whether a restore would be wrong, and refuses what is known
//! to differ. A pod's `Shape` asks whether it is what a cold start would give, and in doubt says no.

pub mod checking;
pub mod recording;
mod usage;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::pod::Shape;
use crate::host::digests::Extent;
use crate::runsc::limits::Limits;
use crate::runsc::sandbox_settings::SandboxSettings;
use crate::runsc::spec::Spec;

/// Ends each refusal.
pub const OVERRULE: &str = "or overrule this with --restore-spec-validation=ignore before the verb";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Dependencies {
    /// Of runsc's file and the processor. Where it is the same, a restore need not ask runsc.
    pub host_digest: Option<String>,
    /// Of the spec as the user wrote it. Where it is the same, what runsc made of it is too.
    pub spec_digest: Option<String>,
    pub sandbox_settings: Option<SandboxSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<ContainerFiles>,
    /// What earlier releases wrote in that one's place: by path, the length that the file must have at least.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub host_files: BTreeMap<String, u64>,
    /// For a pod of a kubelet's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Shape>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerFiles {
    pub container_name: Option<String>,
    pub in_pod: bool,
    /// By their paths in the container.
    pub paths: BTreeMap<String, FileInUse>,
}

impl ContainerFiles {
    fn are_about(&self, spec: &Spec) -> bool {
        spec.is_container(self.container_name.as_deref(), self.in_pod)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FileInUse {
    pub usage: Usage,
    pub len: u64,
    /// Where it is the same, the file need not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<String>,
    /// None if the file had changed before it could be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Extent::is_whole")]
    pub extent: Extent,
    /// If the workload has seen the host's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inode: Option<u64>,
    /// For a log: its user, its group and its mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<[u32; 3]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    /// It only has to exist, as does a directory.
    #[default]
    Name,
    /// It is only added to, so an empty one will do.
    Log,
    /// It must begin with the same bytes.
    Read,
    /// It is changed in place, as a database is. It must be the same, and no other sandbox's.
    Data,
    /// Its path had come to lead to another file, so no restore can give the workload its own again.
    Replaced,
}
