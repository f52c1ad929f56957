//! The start of `checkpoint.img`, in which the sentry says what it saved.

use std::collections::BTreeMap;

use super::additions::Programs;
use super::spec::Spec;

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

    pub fn specs(&self) -> impl Iterator<Item = Spec> + use<> {
        let all = self.get("container_specs").and_then(|text| serde_json::from_str::<BTreeMap<String, _>>(text).ok());
        all.unwrap_or_default().into_values().map(Spec)
    }

    /// Those of the containers that have this name in their pod.
    pub fn specs_named(&self, container_name: Option<&str>) -> impl Iterator<Item = Spec> {
        self.specs().filter(move |spec| spec.container_name() == container_name)
    }

    /// None if that could be one of several.
    pub fn spec(&self, container_name: Option<&str>) -> Option<Spec> {
        let mut all = self.specs_named(container_name);
        all.next().filter(|_| all.next().is_none())
    }

    pub fn container_count(&self) -> usize {
        self.get("container_count").and_then(|count| count.parse().ok()).unwrap_or(1)
    }

    /// The programs that the container was saved with, and their digest. Containers without a name cannot be told
    /// apart, so each of them is taken to have the library that any has.
    pub fn programs(&self, container_name: Option<&str>) -> Option<(Programs, String)> {
        let named: Vec<_> = self.specs_named(container_name).collect();
        let mut all = named.iter().filter_map(Spec::programs);
        let (programs, digest) = all.find(|(programs, _)| named.len() == 1 || *programs == Programs::Clones)?;
        Some((programs, digest.into()))
    }
}
