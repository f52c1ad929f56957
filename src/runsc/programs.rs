//! The in-sandbox programs, as files for a mount.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use runsc_hooks::control::{DROP_IN, GROUP_TOGGLE, LIBRARY};

const TOOL_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tool"));
const LIBRARY_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload"));

pub const NAMES: [&str; 3] = [DROP_IN, GROUP_TOGGLE, LIBRARY];

/// The stream in which a snapshot keeps a program.
pub fn stream_name(program: &str) -> String {
    format!("program-{program}")
}

/// Puts a program in place in one step, so that nobody runs half of it.
pub fn install(directory: &Path, name: &str, fill: impl FnOnce(File) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(directory)?;
    fill(draft.as_file().try_clone()?)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
    draft.persist(directory.join(name))?;
    Ok(())
}

/// Writes out this build's programs.
pub fn install_current(directory: &Path) -> anyhow::Result<()> {
    let bytes = [TOOL_BYTES, TOOL_BYTES, LIBRARY_BYTES];
    NAMES
        .into_iter()
        .zip(bytes)
        .try_for_each(|(name, bytes)| install(directory, name, |mut file| Ok(file.write_all(bytes)?)))
}

pub fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    let copy_one =
        |name| install(to, name, |mut file| Ok(io::copy(&mut File::open(from.join(name))?, &mut file).map(drop)?));
    NAMES.into_iter().try_for_each(copy_one)
}

/// Names a set of programs by its contents.
pub fn digest(directory: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for name in NAMES {
        hasher.update(blake3::hash(&fs::read(directory.join(name))?).as_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
