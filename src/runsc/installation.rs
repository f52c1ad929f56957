//! runsnap as the checkpoint gofer in runsc's own `gvisor-bin/`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::Runsc;
use crate::sys::files::install_program;

pub const GOFER: &str = "checkpointgofer";
pub const STOCK_GOFER: &str = "checkpointgofer.stock";
/// The hashes of the copies of ours that may be in place, a line each.
const RECEIPT: &str = "checkpointgofer.runsnap";

pub struct Installation {
    pub directory: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Absent,
    Current,
    /// A copy of another build of runsnap.
    Outdated,
    /// It was installed, and an upgrade of gVisor has taken its place.
    Replaced,
}

fn digest(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}

impl Installation {
    pub fn of(runsc: &Runsc) -> Result<Self> {
        Ok(Self { directory: runsc.sidecar_directory()? })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Where the stock gofer is, or would be. It is cheap, so right after an upgrade it names the old one.
    pub fn stock_gofer(&self) -> PathBuf {
        self.path(if self.path(RECEIPT).exists() { STOCK_GOFER } else { GOFER })
    }

    pub fn hook(&self) -> Hook {
        let Ok(receipt) = fs::read_to_string(self.path(RECEIPT)) else { return Hook::Absent };
        match digest(&self.path(GOFER)) {
            Ok(found) if digest("/proc/self/exe".as_ref()).is_ok_and(|own| own == found) => Hook::Current,
            Ok(found) if receipt.lines().any(|line| line == found) => Hook::Outdated,
            _ => Hook::Replaced,
        }
    }

    /// Installs a copy, since an upgrade that writes through a link would overwrite runsnap itself.
    /// After each step runsc has a gofer, and running this again finishes the job.
    pub fn install(&self) -> Result<()> {
        self.change(|hook| {
            if hook == Hook::Current {
                return Ok(());
            }
            if hook != Hook::Outdated && self.path(GOFER).exists() {
                self.put(STOCK_GOFER, &self.path(GOFER))?;
            }
            let earlier = fs::read_to_string(self.path(RECEIPT)).unwrap_or_default();
            let receipt = format!("{earlier}{}\n", digest("/proc/self/exe".as_ref())?);
            install_program(&self.directory, RECEIPT, |mut file| {
                Ok(io::Write::write_all(&mut file, receipt.as_bytes())?)
            })?;
            self.put(GOFER, "/proc/self/exe".as_ref())
        })
    }

    pub fn undo(&self) -> Result<()> {
        self.change(|hook| {
            let has_stock = self.path(STOCK_GOFER).exists();
            match hook {
                Hook::Absent => return Ok(()),
                Hook::Replaced if self.path(GOFER).exists() && has_stock => fs::remove_file(self.path(STOCK_GOFER))?,
                _ if has_stock => fs::rename(self.path(STOCK_GOFER), self.path(GOFER))?,
                Hook::Replaced => {}
                Hook::Current | Hook::Outdated => fs::remove_file(self.path(GOFER))?,
            }
            Ok(fs::remove_file(self.path(RECEIPT))?)
        })
    }

    fn put(&self, name: &str, source: &Path) -> Result<()> {
        install_program(&self.directory, name, |mut file| {
            Ok(io::copy(&mut File::open(source)?, &mut file).and_then(|_| file.sync_all())?)
        })
    }

    fn change(&self, steps: impl FnOnce(Hook) -> Result<()>) -> Result<()> {
        let locked = || {
            let directory = File::open(&self.directory)?;
            directory.lock()?;
            steps(self.hook()).and_then(|()| Ok(directory.sync_all()?))
        };
        locked()
            .with_context(|| format!("cannot change {}; run as a user who can write there", self.directory.display()))
    }
}
