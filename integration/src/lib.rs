//! Running workloads in real sandboxes, for the tests, the demo and the benchmark.

mod cluster;
mod conversation;
mod daemon;
mod proxy;
mod s3;
mod spec;
mod testbed;

use std::path::{Path, PathBuf};

pub use cluster::Cluster;
pub use conversation::Conversation;
pub use daemon::{Daemon, free_port};
pub use proxy::{Fault, Link, Proxy};
pub use s3::{Mount, S3};
pub use spec::Spec;
pub use testbed::{Sandbox, Testbed, Tool, succeed};

/// The directory that holds the programs of this build.
pub fn build_directory() -> PathBuf {
    let program = std::env::current_exe().expect("cannot find this program");
    let directory = program.parent().expect("a program has a directory");
    directory.parent().filter(|_| directory.ends_with("deps")).unwrap_or(directory).into()
}

/// The files of a directory, sorted.
pub fn files_in(directory: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    files.sort();
    files
}

pub fn bytes_in(directory: &Path) -> u64 {
    files_in(directory).iter().flat_map(|file| file.metadata()).map(|facts| facts.len()).sum()
}
