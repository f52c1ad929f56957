//! The in-sandbox programs, as files for a mount.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use runsc_hooks::control::{DROP_IN, GROUP_TOGGLE, LIBRARY};

use crate::context::Context;
use crate::error::{Damage, Incompatible};
use crate::store::{Snapshot, Writer};
use crate::sys::files::install_program;

const MAX_LEN: u64 = 64 << 20;
const TOOL_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tool"));
const LIBRARY_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload"));

pub const NAMES: [&str; 3] = [DROP_IN, GROUP_TOGGLE, LIBRARY];

/// The stream in which a snapshot keeps a program.
fn stream_name(program: &str) -> String {
    format!("program-{program}")
}

/// Writes out this build's programs.
pub fn install_current(directory: &Path) -> anyhow::Result<()> {
    let bytes = [TOOL_BYTES, TOOL_BYTES, LIBRARY_BYTES];
    NAMES
        .into_iter()
        .zip(bytes)
        .try_for_each(|(name, bytes)| install_program(directory, name, |mut file| Ok(file.write_all(bytes)?)))
}

/// Writes out the programs that a snapshot holds.
pub fn extract(snapshot: &Snapshot, directory: &Path) -> anyhow::Result<()> {
    NAMES.into_iter().try_for_each(|name| {
        let stream = stream_name(name);
        let too_large = || Damage::new(&snapshot.path, 0, format!("{stream} is above the limit of 64 MiB"));
        anyhow::ensure!(snapshot.stream(&stream)?.len() <= MAX_LEN, too_large());
        install_program(directory, name, |mut file| Ok(file.write_all(&snapshot.read(&stream, 0..MAX_LEN)?)?))
    })
}

/// Writes out the programs that have this digest, from wherever they are still to be had.
pub fn install_by_digest(
    context: &Context,
    directory: &Path,
    wanted: &str,
    exported: Option<&Path>,
) -> anyhow::Result<()> {
    let archive = super::bundle::archived_programs(context, wanted)?;
    match exported
        .into_iter()
        .chain([archive.as_path()])
        .find(|source| digest(source).is_ok_and(|found| found == wanted))
    {
        Some(source) => copy(source, directory),
        None => install_current(directory),
    }?;
    let remedy = || {
        format!(
            "the image was saved with the GPU hooks of another runsnap build; copy {} from the host that saved it",
            archive.display()
        )
    };
    anyhow::ensure!(digest(directory)? == wanted, Incompatible(remedy()));
    Ok(())
}

/// Stores a directory's programs in a snapshot.
pub fn store(directory: &Path, writer: &Writer) -> anyhow::Result<()> {
    NAMES.into_iter().try_for_each(|name| {
        writer.add_source(&stream_name(name), &File::open(directory.join(name))?, &Default::default())
    })
}

pub fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    let copy_one = |name| {
        install_program(to, name, |mut file| Ok(io::copy(&mut File::open(from.join(name))?, &mut file).map(drop)?))
    };
    NAMES.into_iter().try_for_each(copy_one)
}

/// Names a set of programs by its contents.
pub fn digest(directory: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for name in NAMES {
        hasher.update(blake3::hash(&crate::runsc::stock_image::read_start(&directory.join(name), MAX_LEN)?).as_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
