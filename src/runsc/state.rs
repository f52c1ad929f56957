//! What `runsc state` says of a container.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct State {
    pub id: String,
    pub status: Status,
    pub pid: i32,
    pub bundle: PathBuf,
    pub annotations: Option<BTreeMap<String, String>>,
}

/// A container's status, as runsc lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It is being set up.
    Creating,
    /// It is set up, and its workload has not started.
    Created,
    /// Its workload runs.
    Running,
    /// Its workload is frozen until it is resumed.
    Paused,
    /// Its workload has ended.
    Stopped,
    /// One that this release does not know.
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for Status {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(out)
    }
}
