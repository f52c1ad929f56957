//! The manifest: the file whose presence makes a directory a snapshot.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::index::Index;
use super::page_tags;
use super::stream::Stream;
use crate::error::{Damage, Incompatible};

pub const FILE_NAME: &str = "manifest.json";
/// Beside the snapshots in a bucket that share their packs.
pub const SHARED_PACKS: &str = ".packs";
pub const MAX_LEN: u64 = 1 << 20;
/// An index takes 77 bytes for a chunk of 256 KiB, so this allows for more than 13 TiB.
pub const MAX_INDEX: u64 = 4 << 30;
const FIRST_VERSION: u32 = 1;
/// The one that is written.
const VERSION: u32 = 2;
/// Every version starts so. The checksum follows, and covers the rest of the file.
const PREFIX: &str = "{\n  \"checksum\": \"";
const CHECKSUM_LEN: usize = 64;

/// What the writer's caller wants remembered. The store does not interpret it.
pub type RawFacts = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub index_blake3: String,
    pub index_bytes: u64,
    pub lineage: Lineage,
    #[serde(flatten)]
    pub ancestry: Ancestry,
    /// Whether its packs are in `SHARED_PACKS`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared_packs: bool,
    pub facts: RawFacts,
}

/// A snapshot's place among others. Format 1 has none of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ancestry {
    pub id: Option<String>,
    pub parent_id: Option<String>,
    /// That of its earliest ancestor, which may be itself.
    pub root_id: Option<String>,
    /// The most hard links that one of its packs had when it was written. Fewer show that snapshots have been removed.
    pub most_links: u64,
    /// How many of its first chunks its children have yet to read back, before they begin again at the last.
    pub unscrubbed_chunks: u64,
}

/// What the snapshot took from its parent. It is only ever shown.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// The length of the packs that are links to the parent's.
    pub shared_bytes: u64,
    /// The bytes in use that were inherited without being read.
    pub unread_bytes: u64,
}

/// How large a snapshot is, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Sizes {
    /// All that a restore gives back.
    pub image_bytes: u64,
    /// The part of that which is recorded as zeros.
    pub zero_bytes: u64,
    /// The length of its data files, the packs.
    pub stored_bytes: u64,
    /// The part of that which is not shared with the parent.
    pub new_bytes: u64,
    #[serde(flatten)]
    pub(crate) lineage: Lineage,
    /// What compression took off.
    pub compression_saved_bytes: u64,
}

impl Sizes {
    /// What a restore has to load.
    pub(crate) fn nonzero_bytes(&self) -> u64 {
        self.image_bytes - self.zero_bytes
    }

    pub(crate) fn of(index: &Index, lineage: Lineage) -> Self {
        let stored_bytes: u64 = index.packs.iter().map(|pack| pack.len).sum();
        let streams =
            index.streams.iter().filter(|(name, _)| !page_tags::is_tags_stream(name)).map(|(_, stream)| stream);
        let total = |measure: fn(&Stream) -> u64| streams.clone().map(measure).fold(0, u64::saturating_add);
        Self {
            image_bytes: total(Stream::len),
            zero_bytes: total(Stream::zero_bytes),
            stored_bytes,
            new_bytes: stored_bytes.saturating_sub(lineage.shared_bytes),
            lineage,
            compression_saved_bytes: index.chunks.iter().map(|chunk| u64::from(chunk.len) - chunk.size() as u64).sum(),
        }
    }
}

impl Manifest {
    pub fn new(index: &[u8], lineage: Lineage, facts: RawFacts) -> Self {
        let index_blake3 = blake3::hash(index).to_string();
        let ancestry = Ancestry::default();
        Self {
            version: VERSION,
            index_blake3,
            index_bytes: index.len() as u64,
            lineage,
            ancestry,
            shared_packs: false,
            facts,
        }
    }

    /// For format 1, the start of the index's hash.
    pub fn id(&self) -> String {
        self.ancestry.id.clone().unwrap_or_else(|| self.index_blake3.chars().take(16).collect())
    }

    pub fn root_id(&self) -> String {
        self.ancestry.root_id.clone().unwrap_or_else(|| self.id())
    }

    /// Decodes while it hashes, so that a false index costs no more memory than its well-formed part.
    pub fn read_index(&self, bytes: impl Read, len: u64, path: &Path) -> Result<Index, Damage> {
        if len != self.index_bytes || len > MAX_INDEX {
            return Err(Damage::new(
                path,
                0,
                format!("its length of {len} bytes is wrong, or above the limit of 4 GiB"),
            ));
        }
        let mut input = BufReader::with_capacity(1 << 18, Hashed(bytes.take(len), blake3::Hasher::new()));
        let index = Index::decode(&mut input).map_err(|bad| Damage::new(path, bad.offset, bad.problem))?;
        if input.get_ref().1.finalize().to_hex().as_str() != self.index_blake3 {
            return Err(Damage::new(path, 0, "it does not match the hash in the manifest"));
        }
        Ok(index)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(seal(&serde_json::to_string_pretty(self)?))
    }

    /// An encoded one, for a copy of its snapshot whose packs lie as `shared_packs` says.
    pub fn relocate(bytes: Vec<u8>, path: &Path, shared_packs: bool) -> Result<Vec<u8>> {
        let manifest = Self::decode(&bytes, path)?;
        if manifest.shared_packs == shared_packs { Ok(bytes) } else { Self { shared_packs, ..manifest }.encode() }
    }

    /// The checksum comes first, so that a flipped version digit counts as damage.
    pub fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        let damage = |problem: String| Damage::new(path, 0, problem);
        let parts = bytes.strip_prefix(PREFIX.as_bytes()).and_then(|rest| rest.split_at_checked(CHECKSUM_LEN));
        if parts.is_none_or(|(checksum, rest)| checksum != blake3::hash(rest).to_hex().as_bytes()) {
            return Err(damage("it does not match its checksum".into()).into());
        }
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(bytes).map_err(|error| damage(error.to_string()))?;
        if !(FIRST_VERSION..=VERSION).contains(&version) {
            let message = format!("{} has format version {version}; upgrade runsnap to open it", path.display());
            return Err(Incompatible(message).into());
        }
        Ok(serde_json::from_slice(bytes).map_err(|error| damage(error.to_string()))?)
    }
}

struct Hashed<R>(R, blake3::Hasher);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(bytes)?;
        self.1.update(&bytes[..count]);
        Ok(count)
    }
}

/// Puts a checksum field in front of the fields of a JSON object.
pub fn seal(object: &str) -> Vec<u8> {
    let rest = format!("\",{}\n", &object[1..]);
    format!("{PREFIX}{}{rest}", blake3::hash(rest.as_bytes())).into_bytes()
}
