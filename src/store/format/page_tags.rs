//! Page tags: a keyed hash of each page of a stream of memory, by which a child finds the pages that have not changed.
//! They are a stream of their own, which only a child's writer reads.

use std::ops::Range;

use crate::sys::{MIB, PAGE, nh, ranges};

const SUFFIX: &str = ".tags";
/// The memory whose tags fill one page.
pub const REGION: u64 = MIB as u64;
const ENTRY: usize = 24;
/// The seed, and the number of entries.
pub const FIXED_LEN: usize = 40;

pub type Tag = [u8; 16];
/// Of a page that is zeros, or whose content is not known.
pub const NO_TAG: Tag = [0; 16];

pub fn stream_for(name: &str) -> String {
    format!("{name}{SUFFIX}")
}

pub fn is_tags_stream(name: &str) -> bool {
    name.ends_with(SUFFIX)
}

pub struct Tagger {
    pub seed: [u8; 32],
    key: Box<nh::Key>,
}

impl Tagger {
    pub fn new(seed: [u8; 32]) -> Self {
        let mut key = Box::new([[0; PAGE]; _]);
        blake3::Hasher::new_keyed(&seed).finalize_xof().fill(key.as_flattened_mut());
        Self { seed, key }
    }

    pub fn tag(&self, page: &[u8; PAGE]) -> Tag {
        twox_hash::XxHash3_128::oneshot(nh::hash(&self.key, page).map(u64::to_le_bytes).as_flattened()).to_be_bytes()
    }
}

/// A range of one of the files that a stream of memory was read from.
pub type Origin = (usize, Range<u64>);

/// Padded to whole pages. The origins are in the order of the stream.
pub fn encode_header(seed: &[u8; 32], origins: &[Origin]) -> Vec<u8> {
    let mut out = [&seed[..], &(origins.len() as u64).to_le_bytes()].concat();
    for (file, range) in origins {
        out.extend([*file as u64, range.start, ranges::len(range)].map(u64::to_le_bytes).as_flattened());
    }
    out.resize(out.len().next_multiple_of(PAGE), 0);
    out
}

/// The seed, and the length of the header without its padding.
pub fn decode_start(bytes: &[u8]) -> Option<([u8; 32], u64)> {
    let (seed, rest) = bytes.split_first_chunk()?;
    let count = u64::from_le_bytes(*rest.first_chunk()?);
    Some((*seed, count.checked_mul(ENTRY as u64)?.checked_add(FIXED_LEN as u64)?))
}

/// None unless they are whole pages that add up to `stream_len`.
pub fn decode_origins(entries: &[u8], stream_len: u64) -> Option<Vec<Origin>> {
    let decode = |entry: &[u8; ENTRY]| {
        let [file, start, len] = [0, 1, 2].map(|field| u64::from_le_bytes(entry.as_chunks().0[field]));
        let is_valid = (start | len).is_multiple_of(PAGE as u64) && start.max(len) < 1 << 62;
        is_valid.then(|| (file as usize, start..start + len))
    };
    let origins: Vec<Origin> = entries.as_chunks().0.iter().map(decode).collect::<Option<_>>()?;
    let total = origins.iter().try_fold(0u64, |total, (_, range)| total.checked_add(ranges::len(range)))?;
    (total == stream_len).then_some(origins)
}
