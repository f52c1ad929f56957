//! The prefix of a bucket in which pods keep their snapshots.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use object_store::ObjectStoreExt;

use super::bucket::{Bucket, Use};
use super::{Access, Address};
use crate::context::Context;

/// After this, its holder is taken for dead.
const CLAIM_LIFETIME: Duration = Duration::from_secs(3600);
const TOUCH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Folder(Bucket);

impl Folder {
    pub fn connect(context: &Context, address: Address, access: &Access) -> Result<Self> {
        Bucket::connect(context, address, access, Use::Download).map(Self)
    }

    /// The objects at any depth under a path, each with its path from our prefix on, its size and its time.
    pub fn list(&self, under: &Path) -> Result<Vec<(PathBuf, u64, SystemTime)>> {
        let objects = self.0.wait(self.0.at(self.0.key(&under.to_string_lossy())).everything())?;
        let describe = |object: object_store::ObjectMeta| {
            let path = Path::new(object.location.as_ref()).strip_prefix(self.0.address.prefix.as_ref()).ok()?.into();
            Some((path, object.size, object.last_modified.into()))
        };
        Ok(objects.into_iter().filter_map(describe).collect())
    }

    /// Of those who try at once, one succeeds, by a conditional write.
    pub fn claim(&self, name: &str) -> Result<bool> {
        let held = self.0.wait(self.0.store.head(&self.0.key(name))).ok();
        if held.is_some_and(|held| SystemTime::from(held.last_modified).elapsed().is_ok_and(|age| age > CLAIM_LIFETIME))
        {
            self.release(name)?;
        }
        self.0.wait(self.0.create(name, crate::sys::files::random::<16>()?.to_vec().into()))
    }

    pub fn release(&self, name: &str) -> Result<()> {
        self.0.wait(self.0.remove([name]))
    }

    /// Writes a small object, whose time is all that counts. It gives up soon, since a pod is waiting to start.
    pub fn touch(&self, name: &str) -> Result<()> {
        self.0.wait(async { tokio::time::timeout(TOUCH_TIMEOUT, self.0.put(name, "\n".into())).await? })
    }
}
