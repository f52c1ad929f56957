//! The in-sandbox programs, as files for a mount.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use runsc_hooks::control::{CLONE_FILE, CLONES_LIBRARY, DROP_IN, GROUP_TOGGLE, LIBRARY, NODE_SCRIPT};

use super::bundle::{Bundle, archived_programs};
use crate::context::Context;
use crate::error::{Damage, Incompatible};
use crate::runsc::Runsc;
use crate::runsc::additions::Programs;
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::store::{Snapshot, Writer};
use crate::sys::files::{install_program, random};
use crate::sys::short_hash;

const MAX_LEN: u64 = 64 << 20;
const TOOL_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tool"));
const LIBRARY_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload"));
const CLONES_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/clones"));
const NODE_BYTES: &[u8] = include_bytes!("../../runsc-hooks/src/clones/node.js");

/// Each with this build's bytes.
fn files(programs: Programs) -> &'static [(&'static str, &'static [u8])] {
    match programs {
        Programs::Gpu => &[(DROP_IN, TOOL_BYTES), (GROUP_TOGGLE, TOOL_BYTES), (LIBRARY, LIBRARY_BYTES)],
        Programs::Clones => &[(CLONES_LIBRARY, CLONES_BYTES)],
    }
}

pub fn names(programs: Programs) -> impl Iterator<Item = &'static str> {
    files(programs).iter().map(|(name, _)| *name)
}

/// The stream in which a snapshot keeps a program. Only one container of a pod has the GPU hooks, and needs no name.
fn stream_name(program: &str, container: Option<&str>) -> String {
    container.iter().fold(format!("program-{program}"), |stream, name| format!("{stream}-{}", short_hash(name)))
}

fn install(directory: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    install_program(directory, name, |mut file| Ok(file.write_all(bytes)?))
}

/// Writes out this build's programs.
pub fn install_current(programs: Programs, directory: &Path) -> Result<()> {
    files(programs).iter().try_for_each(|(name, bytes)| install(directory, name, bytes))
}

/// Writes out what either library looks for beside itself. No snapshot holds these, since a clone's number must be new.
pub fn install_companions(directory: &Path) -> Result<()> {
    install(directory, CLONE_FILE, &random::<4>()?).and_then(|()| install(directory, NODE_SCRIPT, NODE_BYTES))
}

pub fn are_in(programs: Programs, container: Option<&str>, snapshot: &Snapshot) -> bool {
    names(programs).all(|name| snapshot.streams().contains_key(&stream_name(name, container)))
}

/// Writes out the programs that a snapshot holds.
pub fn extract(programs: Programs, container: Option<&str>, snapshot: &Snapshot, directory: &Path) -> Result<()> {
    names(programs).try_for_each(|name| {
        let stream = stream_name(name, container);
        let too_large = || Damage::new(&snapshot.path, 0, format!("{stream} is above the limit of 64 MiB"));
        ensure!(snapshot.stream(&stream)?.len() <= MAX_LEN, too_large());
        install(directory, name, &snapshot.read(&stream, 0..MAX_LEN)?)
    })
}

/// Writes out the programs that have this digest, from wherever they are still to be had.
pub fn install_by_digest(
    context: &Context,
    directory: &Path,
    (programs, wanted): (Programs, &str),
    exported: Option<&Path>,
) -> Result<()> {
    let archive = archived_programs(context, wanted)?;
    let mut sources = exported.into_iter().chain([archive.as_path()]);
    match sources.find(|source| digest(programs, source).is_ok_and(|found| found == wanted)) {
        Some(source) => copy(programs, source, directory),
        None => install_current(programs, directory),
    }?;
    let remedy = || {
        format!(
            "the image was saved with the {} of another runsnap build; copy {} from the host that saved it",
            if programs == Programs::Gpu { "GPU hooks" } else { "library" },
            archive.display()
        )
    };
    ensure!(digest(programs, directory)? == wanted, Incompatible(remedy()));
    Ok(())
}

/// Stores a directory's programs in a snapshot.
pub fn store(programs: Programs, container: Option<&str>, directory: &Path, writer: &Writer) -> Result<()> {
    let streams = names(programs).map(|name| (stream_name(name, container), directory.join(name)));
    streams
        .filter(|(stream, _)| !writer.has_stream(stream))
        .try_for_each(|(stream, path)| writer.add_source(&stream, &File::open(path)?, &Default::default()))
}

/// The same for each container without GPU hooks in the sandbox that has this one.
pub fn store_libraries(runsc: &Runsc, id: &str, writer: &Writer) -> Result<()> {
    for bundle in Record::of_sandbox(runsc, id).iter().filter_map(|record| Bundle::open(&record.bundle_dir)) {
        let spec = Spec::of_running(&bundle.path);
        if let Some((Programs::Clones, _)) = spec.programs() {
            store(Programs::Clones, spec.container_name(), &bundle.programs(), writer)?;
        }
    }
    Ok(())
}

pub fn copy(programs: Programs, from: &Path, to: &Path) -> Result<()> {
    let copy_one = |name| {
        install_program(to, name, |mut file| Ok(io::copy(&mut File::open(from.join(name))?, &mut file).map(drop)?))
    };
    names(programs).try_for_each(copy_one)
}

/// Names a set of programs by its contents.
pub fn digest(programs: Programs, directory: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for name in names(programs) {
        hasher.update(blake3::hash(&crate::runsc::stock_image::read_start(&directory.join(name), MAX_LEN)?).as_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
