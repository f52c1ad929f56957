//! The start of `checkpoint.img`, in which the sentry says what it saved.

use std::collections::BTreeMap;

use super::spec::{ADDED_ANNOTATION, Spec};

const MAGIC: &[u8] = b"gVisorSF";
const PREAMBLE: u64 = 16;
const USUAL_LEN: u64 = 64 << 10;
/// runsc's own limit.
const MAX_METADATA: u64 = 16 << 20;

pub struct Header {
    metadata: BTreeMap<String, String>,
    /// Where the rest of the file starts.
    pub len: u64,
}

impl Header {
    /// `read` gives the first bytes of the file, or all of a shorter one. None if that is no header.
    pub fn read<E>(read: impl Fn(u64) -> Result<Vec<u8>, E>) -> Result<Option<Self>, E> {
        let start = read(USUAL_LEN)?;
        let announced = start.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk().copied());
        let Some(len) = announced.map(u64::from_be_bytes).filter(|len| *len <= MAX_METADATA) else { return Ok(None) };
        let bytes = if PREAMBLE + len <= USUAL_LEN { start } else { read(PREAMBLE + len)? };
        let metadata = bytes.get(PREAMBLE as usize..(PREAMBLE + len) as usize).map(serde_json::from_slice);
        Ok(metadata.and_then(Result::ok).map(|metadata| Self { metadata, len: PREAMBLE + len }))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    fn specs(&self) -> BTreeMap<String, serde_json::Value> {
        self.get("container_specs").and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The saved spec of the container that has this name in its pod. None if that could be one of several.
    pub fn spec(&self, container_name: Option<&str>) -> Option<Spec> {
        let mut all = self.specs().into_values().map(Spec).filter(|spec| spec.container_name() == container_name);
        all.next().filter(|_| all.next().is_none())
    }

    pub fn container_count(&self) -> usize {
        self.get("container_count").and_then(|count| count.parse().ok()).unwrap_or(1)
    }

    /// The digest of the programs that the container was saved with.
    pub fn programs(&self, container_name: Option<&str>) -> Option<String> {
        self.spec(container_name)?.annotation(ADDED_ANNOTATION).map(String::from)
    }
}
