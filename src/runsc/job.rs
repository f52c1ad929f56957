//! Making one runsc command use runsnap as its checkpoint gofer, with runsc's files untouched.
//!
//! runsc starts a gofer when the image directory holds `gcs_opts.json`, and takes its sidecars
//! from a directory that a variable can name. A job is a scratch directory with both.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Runsc;
use super::flags::Flags;

pub const SIDECARS_VARIABLE: &str = "GVISOR_SIDECAR_BINARIES_DIR";
pub const OPTIONS_FILE: &str = "gcs_opts.json";
const GOFER: &str = "checkpointgofer";
/// runsc's `argv[0]` for its gofer.
pub const GOFER_NAME: &str = "runsc-checkpointgofer";

/// The content of the options file.
#[derive(Serialize, Deserialize)]
pub struct Options {
    pub runsnap: Order,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Pass the sentry's socket to the process that listens in the job's directory.
    HandOver { directory: PathBuf },
    /// Serve a snapshot from here, inside the sandbox's cgroup, and leave any error in `directory`.
    Restore { directory: PathBuf, snapshot: PathBuf, gpu_bundle: Option<PathBuf> },
}

pub struct Job(tempfile::TempDir);

impl Job {
    /// `order` is given the job's private directory.
    pub fn create(runsc: &Runsc, order: impl FnOnce(PathBuf) -> Order) -> Result<Self> {
        let sidecars = runsc.sidecar_directory()?;
        let build = || -> Result<Self> {
            let job = Self(tempfile::Builder::new().prefix("runsnap-").tempdir()?);
            let links = job.0.path().join("bin");
            fs::create_dir(&links)?;
            // The sentry may be started as another user.
            for directory in [job.0.path(), &links] {
                fs::set_permissions(directory, Permissions::from_mode(0o711))?;
            }
            for entry in fs::read_dir(sidecars)? {
                let entry = entry?;
                if entry.file_name() != GOFER {
                    symlink(entry.path(), links.join(entry.file_name()))?;
                }
            }
            symlink(std::env::current_exe()?, links.join(GOFER))?;
            DirBuilder::new().mode(0o700).create(job.directory())?;
            let options = serde_json::to_vec(&Options { runsnap: order(job.directory()) })?;
            fs::write(job.directory().join(OPTIONS_FILE), options)?;
            Ok(job)
        };
        build().with_context(|| format!("cannot use {} for scratch files; set TMPDIR", std::env::temp_dir().display()))
    }

    pub fn directory(&self) -> PathBuf {
        self.0.path().join("image")
    }

    pub fn command(&self, runsc: &Runsc, verb: &str, flags: &Flags, id: &str) -> Command {
        let mut command = runsc.command(verb, &flags.with("image-path", self.directory()), id);
        command.env(SIDECARS_VARIABLE, self.0.path().join("bin"));
        command
    }
}

/// Calls `use_path` with a name for the job's socket that fits the 108 bytes of an address.
pub fn with_socket_path<T>(directory: &Path, use_path: impl FnOnce(&str) -> std::io::Result<T>) -> std::io::Result<T> {
    let directory = File::open(directory)?;
    use_path(&format!("/proc/self/fd/{}/socket", directory.as_raw_fd()))
}
