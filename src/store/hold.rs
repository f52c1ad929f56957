//! Keeping `prune` away from a snapshot that is in use, by a shared lock on its manifest.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::error::ErrorKind;

/// It lasts as long as any clone does.
#[derive(Clone)]
pub struct Hold {
    _manifest: Arc<File>,
}

impl Hold {
    /// `manifest` was opened at `path`. Where there are no locks nothing is held, and no prune can remove it.
    pub(super) fn take(manifest: File, path: &Path) -> Result<Self> {
        let is_free = !matches!(manifest.try_lock_shared(), Err(TryLockError::WouldBlock));
        let directory = path.parent().unwrap_or(path).display();
        ensure!(
            is_free && path.exists(),
            ErrorKind::NotFound.error(format!("{directory} is being removed; choose another snapshot"))
        );
        Ok(Self { _manifest: manifest.into() })
    }
}
