//! Where a user says that a snapshot is: a directory or a URL.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://"));
    scheme.is_some_and(|(scheme, _)| !scheme.is_empty() && scheme.bytes().all(|c| c.is_ascii_alphanumeric()))
        && !path.exists()
}

/// Paths go into JSON, so they must be text.
pub fn absolute_text_path(path: &Path) -> Result<PathBuf> {
    ensure!(!is_url(path), "{} is a URL, where a directory is needed; use `runsnap push` or `pull`", path.display());
    let path = std::path::absolute(path)?;
    ensure!(path.to_str().is_some(), "{} is not valid UTF-8; choose another name", path.display());
    Ok(path)
}
