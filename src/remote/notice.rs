//! The objects by which a prune says which of the packs beside them are on their way out.
//! docs/internals/format.md says how readers and writers depend on them.

use std::collections::HashSet;

use anyhow::{Context as _, Result};

use super::bucket::Bucket;
use super::claim::MAX_LEN;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notice {
    /// Their snapshot has been removed, and a restore may still be reading them.
    Retired,
    /// Requests to delete them may be on their way, so nobody may come to rely on them.
    Deleting,
}

impl Notice {
    fn suffix(self) -> &'static str {
        match self {
            Self::Retired => ".retired",
            Self::Deleting => ".deleting",
        }
    }

    /// By an object's name.
    pub fn of(name: &str) -> Option<Self> {
        let is_id = |id: &str| id.len() == 16 && id.bytes().all(|c| c.is_ascii_hexdigit());
        let rest = name.strip_prefix("packs-")?;
        [Self::Retired, Self::Deleting].into_iter().find(|kind| rest.strip_suffix(kind.suffix()).is_some_and(is_id))
    }

    /// Returns the object's name.
    pub async fn post(self, place: &Bucket, packs: &[String]) -> Result<String> {
        let name = format!("packs-{:016x}{}", u64::from_ne_bytes(crate::sys::files::random()?), self.suffix());
        place.put(&name, serde_json::to_vec(packs)?.into()).await.map(|()| name)
    }

    /// The file names that one lists. There are none if it has gone.
    pub async fn read(place: &Bucket, name: &str) -> Result<HashSet<String>> {
        let packs = place.find(name, MAX_LEN).await?.map(|bytes| serde_json::from_slice(&bytes));
        let unreadable =
            || format!("cannot read {}/{name}; remove it if no prune or restore is running", place.address);
        Ok(packs.transpose().with_context(unreadable)?.unwrap_or_default())
    }
}
