//! Pods, for which gVisor's shim runs us in the place of runsc. docs/internals/pods.md has the design.
//!
//! Each pod has a `record`. Its `annotations` may ask for a snapshot from the `catalog`, which must have the pod's `shape`.
//! `starting` stands in the shim's calls, with `restoring` and `volumes`, and `taking` makes the snapshot of a pod that has started cold.

pub mod annotations;
mod catalog;
mod image;
mod record;
mod restoring;
mod saving;
mod shape;
pub mod starting;
pub mod taking;
mod volumes;

pub use catalog::check_settings;
pub use record::{Pod, kubelet_directory};
pub use saving::{check_for_snapshot, container_to_save};
pub use shape::Shape;
