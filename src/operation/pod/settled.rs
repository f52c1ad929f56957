//! The state of a warm pod's volumes, which is the one that its replicas must find.

use std::time::Duration;

use anyhow::{Result, bail};

use super::annotations::IGNORE_PATHS;
use super::mounts::{Contents, Mounts};
use super::record::Pod;
use super::tree::Deadline;
use crate::host::digests::Digests;
use crate::runsc::{Runsc, host_files};
use crate::sys::files::write_json;

const AT_START: &str = "contents.json";
/// A pod hardly runs during its save, so one that writes a log has to be given the time for its next line.
const WATCH: Duration = Duration::from_secs(5);

pub struct Volumes {
    digests: Digests,
    /// For each container.
    noted: Vec<(Mounts, Contents)>,
    /// By a container that still runs.
    were_written: bool,
}

pub fn note_at_start(pod: &Pod, id: &str, contents: &Contents) -> Result<()> {
    write_json(&pod.directory_of(id)?, AT_START, contents)
}

impl Volumes {
    /// Puts it into the pod's shape, since the pod may have filled a cache there.
    pub fn note(runsc: &Runsc, pod: &Pod) -> Result<Self> {
        let mut volumes = Self { digests: Digests::open(&runsc.context), noted: Vec::new(), were_written: false };
        let written = pod.sentry_pid(runsc).map(host_files::claimed_inodes).unwrap_or_default();
        for container in &pod.containers {
            let (mounts, before) =
                (&container.inputs.mounts, std::fs::read(pod.directory_of(&container.id)?.join(AT_START))?);
            let (before, now) = (serde_json::from_slice(&before)?, mounts.read(&volumes.digests, Deadline(None))?);
            if let Some(path) = mounts.outside_change([&before, &now], container.member.is_init, &written) {
                bail!(
                    "{path} has changed since the pod started, which may have read either version; if that does not matter, name it in {IGNORE_PATHS}"
                );
            }
            volumes.were_written |= !container.member.is_init && now.first_difference(&before).is_some();
            volumes.noted.push((mounts.clone(), now));
        }
        let (_lock, mut current) = Pod::lock(runsc, &pod.sandbox)?;
        for (container, (_, contents)) in current.containers.iter_mut().zip(&volumes.noted) {
            container.member.volumes = Some(contents.digest());
        }
        current.save().map(|()| volumes)
    }

    /// After the save.
    pub fn check_again(&self) -> Result<()> {
        if self.were_written {
            std::thread::sleep(WATCH);
        }
        for (mounts, noted) in &self.noted {
            if let Some(path) = mounts.read(&self.digests, Deadline(None))?.first_difference(noted) {
                bail!(
                    "{path} keeps changing, so that no replica would find it the same; if that does not matter, name it in {IGNORE_PATHS}"
                );
            }
        }
        Ok(())
    }
}
