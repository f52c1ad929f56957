//! Which of a pod's `emptyDir` volumes its sandbox can hold, and so have in its snapshot.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::record::Pod;
use crate::runsc::Runsc;
use crate::runsc::spec::Spec;

/// The pod's `emptyDir` volumes that hold nothing but what an earlier sandbox has left, which is removed.
pub fn empty_volumes(pod_directory: &Path) -> Vec<PathBuf> {
    let inside = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_left_over = |file: PathBuf| {
        file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(crate::gofer::memory::FILESTORE))
            && fs::remove_file(file).is_ok()
    };
    let mut volumes: Vec<_> = inside(&pod_directory.join("volumes/kubernetes.io~empty-dir")).collect();
    volumes.retain(|volume| inside(volume).all(is_left_over));
    volumes.sort();
    volumes
}

/// A `subPath` leads to the host's directory, past what the sandbox holds.
pub fn check_volumes(runsc: &Runsc, pod: &Pod, spec: &Spec) -> Result<()> {
    let is_part_of = |source: &Path, volume: &Path| {
        source.ancestors().nth(2).is_some_and(|parts| {
            parts.ends_with(Path::new("volume-subpaths").join(volume.file_name().unwrap_or_default()))
        })
    };
    if spec.mount_sources().any(|source| pod.volumes.iter().any(|volume| is_part_of(&source, volume))) {
        let cause = "a container mounts a subPath of one";
        pod.note_setback(|setbacks| setbacks.volumes = Some(cause.into()))?;
        pod.end_sandbox(runsc);
        bail!("the pod starts again with its emptyDir volumes on the host, because {cause}");
    }
    Ok(())
}
