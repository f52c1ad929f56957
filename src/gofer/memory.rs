//! Finding a running sandbox's memory from the host.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use crate::sys::files::committed_bytes;
use crate::sys::files::identity;

const MAIN_MEMORY: &str = "/memfd:runsc-memory (deleted)";
/// How the names begin of the files that hold what is written to an overlay, in its root or in another directory.
const OVERLAY_FILES: [&str; 2] = [FILESTORE, "runsc-filestore-"];
/// With the sandbox's id after it, the file of an overlay that lies in the directory which it covers.
pub const FILESTORE: &str = ".gvisor.filestore.";

/// The sentry's memory files. They are only ever a source of guesses: what a snapshot holds is read from the files
/// that the sentry registers. The main one is first.
pub struct Memory(Vec<File>);

impl Memory {
    /// None unless we may open the main one.
    pub fn open(sentry_pid: i32) -> Option<Self> {
        let descriptors = fs::read_dir(format!("/proc/{sentry_pid}/fd")).ok()?.flatten().map(|entry| entry.path());
        let links: Vec<_> = descriptors.filter_map(|link| Some((fs::read_link(&link).ok()?, link))).collect();
        let open = |is_wanted: fn(&PathBuf) -> bool| {
            // The workload can give such a name to a FIFO, whose opening would block.
            let wanted = links.iter().filter(move |(target, link)| is_wanted(target) && link.is_file());
            wanted.flat_map(|(_, link)| File::open(link))
        };
        // For a moment after a restore there are two, and the old one is nearly empty.
        let main =
            open(|target| target.as_os_str() == MAIN_MEMORY).max_by_key(|file| committed_bytes(file).unwrap_or(0))?;
        let is_overlay = |target: &PathBuf| {
            let name = target.file_name().unwrap_or_default().to_string_lossy();
            OVERLAY_FILES.iter().any(|start| name.starts_with(start))
        };
        let mut seen = std::collections::HashSet::new();
        let is_new = |file: &File| file.metadata().is_ok_and(|metadata| seen.insert(identity(&metadata)));
        Some(Self([main].into_iter().chain(open(is_overlay).filter(is_new)).collect()))
    }

    pub fn main(&self) -> &File {
        &self.0[0]
    }

    pub fn overlays(&self) -> &[File] {
        &self.0[1..]
    }

    pub fn files(&self) -> &[File] {
        &self.0
    }

    pub fn committed_bytes(&self) -> io::Result<u64> {
        self.0.iter().map(committed_bytes).sum()
    }
}
