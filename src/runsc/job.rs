//! Making one runsc command use runsnap as its checkpoint gofer, with runsc's files untouched.
//!
//! runsc starts a gofer when the image directory holds `gcs_opts.json`, and takes its sidecars
//! from a directory that a variable can name. A job is a scratch directory with both. The gofer
//! then calls a socket beside that file for its instructions, so that no secret is ever written down.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tokio::net::UnixListener;

use super::Runsc;
use super::gofer_options::Options;
use super::installation::{GOFER, Installation, STOCK_GOFER};
use crate::sys::leftovers::Scratch;

pub const SIDECARS_VARIABLE: &str = "GVISOR_SIDECAR_BINARIES_DIR";
const SIDECARS: &str = "bin";

pub struct Job(Scratch);

/// An image directory of a job, with the socket to which its gofers connect.
pub struct GoferListener {
    pub directory: PathBuf,
    listener: UnixListener,
}

impl Job {
    pub fn create(runsc: &Runsc, scratch: &Path) -> Result<Self> {
        let installation = Installation::of(runsc)?;
        let build = || -> Result<Self> {
            let job = Self(Scratch::new(scratch)?);
            let links = job.0.path().join(SIDECARS);
            fs::create_dir(&links)?;
            // The sentry may be started as another user.
            for directory in [job.0.path(), &links] {
                fs::set_permissions(directory, Permissions::from_mode(0o711))?;
            }
            for entry in fs::read_dir(&installation.directory)? {
                let entry = entry?;
                if entry.file_name() != GOFER && entry.file_name() != STOCK_GOFER {
                    symlink(entry.path(), links.join(entry.file_name()))?;
                }
            }
            symlink(runsc.context.settings().program(), links.join(GOFER))?;
            symlink(installation.stock_gofer(), links.join(STOCK_GOFER))?;
            Ok(job)
        };
        build().with_context(|| {
            format!("cannot use {} for scratch files; make room there, or set TMPDIR", scratch.display())
        })
    }

    pub fn listen_for_gofers(&self, name: &str) -> Result<GoferListener> {
        let directory = self.0.path().join(name);
        let open = || -> Result<UnixListener> {
            DirBuilder::new().mode(0o700).create(&directory)?;
            Options::Ask.write(&directory)?;
            Ok(with_socket_path(&directory, |path| UnixListener::bind(path))?)
        };
        Ok(GoferListener {
            listener: open().with_context(|| format!("cannot set up {}", directory.display()))?,
            directory,
        })
    }

    pub fn with_sidecars(&self, mut command: Command) -> Command {
        command.env(SIDECARS_VARIABLE, self.0.path().join(SIDECARS));
        command
    }
}

impl GoferListener {
    pub async fn next_gofer(&self) -> io::Result<tokio::net::UnixStream> {
        Ok(self.listener.accept().await?.0)
    }
}

/// For the gofer. An image directory may come from anywhere, so it must be our own job's.
pub fn connect_to_command(directory: &Path) -> Result<UnixStream> {
    let sidecars = std::env::var_os(SIDECARS_VARIABLE).and_then(|path| fs::canonicalize(path).ok());
    ensure!(
        sidecars == Some(directory.with_file_name(SIDECARS)),
        "{} belongs to no runsnap command",
        directory.display()
    );
    Ok(with_socket_path(directory, |path| UnixStream::connect(path))?)
}

/// Calls `use_path` with a name for the listener's socket that fits the 108 bytes of an address.
fn with_socket_path<T>(directory: &Path, use_path: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(directory)?;
    use_path(&format!("/proc/self/fd/{}/socket", directory.as_raw_fd()))
}
