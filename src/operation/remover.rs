//! Removing snapshots that nobody has open, from a directory or a bucket.

use std::io::ErrorKind::NotFound;
use std::path::Path;

use anyhow::{Context as _, Result};

use crate::context::Context;
use crate::remote::{self, Access, Address, Which};
use crate::store::removal::Removal;
use crate::store::{self, DRAFT_MANIFEST, peek_manifest};

pub struct Remover {
    context: Context,
    bucket: Option<remote::Removal>,
}

impl Remover {
    /// For the snapshots under that directory or URL.
    pub fn new(context: &Context, root: &Path) -> Result<Self> {
        let connect = |address| remote::Removal::connect(context, address, &Access::from_environment(context)?);
        Ok(Self { context: context.clone(), bucket: Address::parse(root)?.map(connect).transpose()? })
    }

    /// Whether a removed snapshot's packs stay for a while.
    pub fn has_grace(&self) -> bool {
        self.bucket.as_ref().is_some_and(|bucket| !bucket.grace.is_zero())
    }

    /// False if it is in use, or another has taken its place.
    pub fn remove(&mut self, path: &Path, which: Which) -> Result<bool> {
        let begin = if matches!(which, Which::Damaged) { Removal::of_damaged } else { Removal::of_snapshot };
        let in_directory = || match (begin(path), which) {
            // Another prune was faster, and the directory may hold a new snapshot by now.
            (Err(error), _) if error.kind() == NotFound => Ok(true),
            (Ok(Some(_)), Which::WithId(id)) if peek_manifest(&self.context, path)?.id() != id => Ok(false),
            (Ok(_), Which::Unfinished) => Ok(false),
            (removal, _) => anyhow::Ok(removal?.map(Removal::finish).transpose()?.is_some()),
        };
        match &mut self.bucket {
            Some(bucket) => bucket.remove(path, which),
            None => in_directory()
                .with_context(|| format!("cannot remove {}; check its permissions and its storage", path.display())),
        }
    }

    /// For one of a listing's `remains`.
    pub fn remove_remains(&mut self, path: &Path) -> Result<()> {
        if let Some(bucket) = &mut self.bucket {
            return bucket.remove_remains(path);
        }
        if path.join(DRAFT_MANIFEST).exists() {
            store::remove_unfinished(&self.context, path);
            let _ = std::fs::remove_dir(path);
        }
        let _ = Removal::of_remains(path).ok().flatten().map(Removal::finish);
        Ok(())
    }

    /// Returns the bytes of the packs that it has deleted from a bucket.
    pub fn finish(self) -> Result<u64> {
        self.bucket.map_or(Ok(0), remote::Removal::sweep)
    }
}
