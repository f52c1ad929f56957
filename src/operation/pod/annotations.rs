//! What a pod's author asks for. The author is not trusted with the node.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::runsc::spec::Spec;

pub const RESTORE_FROM: &str = "dev.runsnap.restore-from";
const SNAPSHOT: &str = "dev.runsnap.snapshot";
const READY: &str = "dev.runsnap.ready";
pub const IGNORE_PATHS: &str = "dev.runsnap.ignore-paths";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wish {
    RestoreFrom(String),
    /// Without `ready`, the application says when it is warm.
    Snapshot {
        name: String,
        ready: Option<Ready>,
        /// In its containers. What is mounted there does not decide which snapshot fits.
        #[serde(default)]
        ignored: Vec<PathBuf>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub port: u16,
    /// Without its first slash.
    pub path: String,
}

pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 128
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
}

impl Wish {
    pub fn of(spec: &Spec) -> Result<Option<Self>> {
        // YAML's block styles end in a line break.
        let [restore_from, snapshot, ready, paths] =
            [RESTORE_FROM, SNAPSHOT, READY, IGNORE_PATHS].map(|key| spec.annotation(key).map(str::trim));
        for (key, name) in [(RESTORE_FROM, restore_from), (SNAPSHOT, snapshot)] {
            ensure!(
                name.is_none_or(is_plain_name),
                "the annotation {key} is {:?}; use one plain name of letters, digits, dashes and dots",
                name.unwrap_or_default()
            );
        }
        let paths = paths.unwrap_or_default().split([',', '\n']).map(str::trim).filter(|path| !path.is_empty());
        let ignored = Vec::from_iter(paths.map(PathBuf::from));
        if let Some(path) = ignored.iter().find(|path| !path.is_absolute()) {
            bail!("the annotation {IGNORE_PATHS} has {path:?}; use paths as in mountPath, with commas between");
        }
        Ok(match (restore_from, snapshot) {
            (Some(_), Some(_)) => bail!("the pod has both {RESTORE_FROM} and {SNAPSHOT}; keep one of them"),
            (_, None) if ready.is_some() => bail!("the pod has {READY} without {SNAPSHOT}; add that, or drop this"),
            (Some(name), None) => Some(Self::RestoreFrom(name.into())),
            (None, Some(name)) => {
                Some(Self::Snapshot { name: name.into(), ready: ready.map(Ready::parse).transpose()?, ignored })
            }
            (None, None) => None,
        })
    }
}

impl Ready {
    fn parse(text: &str) -> Result<Self> {
        let (port, path) = text.split_once('/').unwrap_or((text, ""));
        match port.parse() {
            Ok(port @ 1..) if path.bytes().all(|c| c.is_ascii_graphic()) => Ok(Self { port, path: path.into() }),
            _ => {
                bail!("the annotation {READY} is {text:?}; use a port and a path of the pod's own, such as 8000/health")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn wish(annotations: serde_json::Value) -> Result<Option<Wish>> {
        Wish::of(&Spec(json!({"annotations": annotations})))
    }

    #[test]
    fn a_name_reaches_no_other_path_and_readiness_no_other_address() {
        for name in ["", ".", "..", "../other/x", "/etc", "a/b", "s3://bucket/x", "a b", "-a", "a%2fb"] {
            assert!(wish(json!({RESTORE_FROM: name})).is_err() && wish(json!({SNAPSHOT: name})).is_err(), "{name}");
        }
        for ready in ["http://10.0.0.1:80/", "host:80/x", "0/x", "70000", "80/a b", "80/a\r\nHost: x"] {
            assert!(wish(json!({SNAPSHOT: "a", READY: ready})).is_err(), "{ready}");
        }
        let ready = Some(Ready { port: 8000, path: "v1/health".into() });
        assert!(wish(json!({SNAPSHOT: "a", IGNORE_PATHS: "/a,logs"})).is_err());
        let found =
            wish(json!({SNAPSHOT: "llama-3.1\n", READY: " 8000/v1/health", IGNORE_PATHS: "/a/, /b\n/c\n"})).unwrap();
        let ignored = ["/a", "/b", "/c"].map(PathBuf::from).into();
        assert_eq!(found, Some(Wish::Snapshot { name: "llama-3.1".into(), ready, ignored }));
    }
}
