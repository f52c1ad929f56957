//! Pods, for which gVisor's shim runs us in the place of runsc. docs/internals/pods.md has the design.
//!
//! Each pod has a `record`. Its `annotations` may ask for a snapshot from the `catalog`, which must have the pod's `shape`.
//! That covers its `image`, its `environment` and its `mounts`. `starting` stands in the shim's calls, with `restoring`,
//! `waiting` and `volumes`, and `taking` makes the snapshot of a pod that has started cold, behind a `guard`.

pub mod annotations;
mod catalog;
mod environment;
mod guard;
mod image;
mod mounts;
mod record;
mod restoring;
mod saving;
mod settled;
mod shape;
pub mod starting;
pub mod taking;
mod tree;
mod volumes;
pub mod waiting;

pub use catalog::check_settings;
pub use record::{Pod, kubelet_directory};
pub use saving::{check_for_snapshot, container_to_save};
pub use shape::Shape;
