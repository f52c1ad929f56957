//! Removing the bundles of interrupted commands, which got no container, and those of an earlier boot.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::bundle::Bundle;
use crate::context::Context;
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::record::Record;
use crate::sys::leftovers::{abandoned, until_locked};
use crate::sys::short_hash;

/// The container that a bundle is being made for.
#[derive(Serialize, Deserialize)]
struct Purpose {
    root: PathBuf,
    id: String,
}

/// The note of a bundle in the making. It has the bundle's name, and goes when this is dropped.
pub struct Pending {
    pub name: std::ffi::OsString,
    _note: tempfile::NamedTempFile,
}

/// The start of a bundle's name: a mark of the host, and one of its boot.
fn this_boot() -> [String; 2] {
    let host = nix::sys::utsname::uname().map(|names| names.nodename().to_string_lossy().into_owned());
    [&host.unwrap_or_default(), crate::sys::boot_id().unwrap_or_default()]
        .map(|text| short_hash(text)[..6].to_owned() + "-")
}

impl Pending {
    pub fn new(runsc: &Runsc, id: &str) -> Result<Self> {
        let notes = runsc.context.settings().state_directory()?.join("pending");
        DirBuilder::new().recursive(true).mode(0o711).create(&notes)?;
        let prefix = this_boot().concat();
        let note = until_locked(
            || tempfile::Builder::new().prefix(&prefix).rand_bytes(16).tempfile_in(&notes),
            |note| note.as_file(),
        )?;
        serde_json::to_writer(&note, &Purpose { root: std::path::absolute(runsc.root())?, id: id.into() })?;
        Ok(Self { name: note.path().file_name().unwrap_or_default().into(), _note: note })
    }
}

/// `is_hidden` knows of containers whose record is not in its place.
pub fn sweep_bundles(context: &Context, is_hidden: fn(&Runsc, &str) -> bool) {
    let Ok(state) = context.settings().state_directory() else { return };
    // A host that goes down runs no hook. A container may show us a boot of its own, so the time has to agree.
    let ([host, boot], uptime) = (this_boot(), nix::sys::sysinfo::sysinfo().map(|facts| facts.uptime()));
    for entry in fs::read_dir(state.join("bundles")).into_iter().flatten().flatten() {
        let is_older = || {
            entry.metadata().ok()?.modified().ok()?.elapsed().ok().zip(uptime.ok()).map(|(age, uptime)| age > uptime)
        };
        if entry.file_name().to_string_lossy().strip_prefix(&host).is_some_and(|rest| !rest.starts_with(&boot))
            && is_older() == Some(true)
        {
            let _ = Bundle::at(entry.path()).remove();
        }
    }
    for (note, lock) in abandoned(&state.join("pending"), "") {
        let path = state.join("bundles").join(note.file_name().unwrap_or_default());
        let is_used = serde_json::from_reader(io::BufReader::new(&lock)).is_ok_and(|Purpose { root, id }| {
            let runsc = Runsc::at(context, PathBuf::new(), Flags::default().with("root", root));
            is_hidden(&runsc, &id)
                || Record::exact(&runsc, &id)
                    .is_some_and(|record| record.read().is_none_or(|contents| contents.bundle_dir == path))
        });
        // The note of a used one stays, since runsc may have been killed too early to run our hook at `delete`.
        if !is_used && (!path.exists() || Bundle::at(path).remove().is_ok()) {
            let _ = fs::remove_file(note);
        }
    }
}
