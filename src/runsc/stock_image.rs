//! Images that runsc wrote itself.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::job::OPTIONS_FILE;
use super::spec::{ADDED_ANNOTATION, Spec};

const STATE_FILE: &str = "checkpoint.img";
const MAGIC: &[u8] = b"gVisorSF";
const MAX_METADATA: u64 = 16 << 20;

/// Whether the directory is set up for runsc's own cloud storage.
pub fn is_remote(directory: &Path) -> bool {
    directory.join(OPTIONS_FILE).exists()
}

pub fn exists(directory: &Path) -> bool {
    directory.join(STATE_FILE).exists()
}

/// The digest of the programs that the named container was saved with. None also for a header
/// that cannot be read, which runsc will explain.
pub fn saved_programs(directory: &Path, container_name: Option<&str>) -> Option<String> {
    let mut file = File::open(directory.join(STATE_FILE)).ok()?;
    let mut header = [[0; 8]; 2];
    file.read_exact(header.as_flattened_mut()).ok().filter(|()| header[0] == MAGIC)?;
    let metadata = std::io::BufReader::new(file.take(u64::from_be_bytes(header[1]).min(MAX_METADATA)));
    let metadata: BTreeMap<String, String> = serde_json::from_reader(metadata).ok()?;
    let specs: BTreeMap<String, serde_json::Value> = serde_json::from_str(metadata.get("container_specs")?).ok()?;
    let saved = specs.into_values().map(Spec).find(|spec| spec.container_name() == container_name)?;
    saved.annotation(ADDED_ANNOTATION).map(String::from)
}
