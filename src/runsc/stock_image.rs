//! Images that runsc wrote itself.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::header::Header;

const STATE_FILE: &str = "checkpoint.img";
/// The files by which runsc knows an image.
pub const MARKERS: [&str; 3] = [STATE_FILE, "fscheckpoint.pb", "fscheckpoint.json"];

pub fn exists(directory: &Path) -> bool {
    MARKERS.iter().any(|name| directory.join(name).exists())
}

/// The images in the tree, all of which runsc takes for parts of one.
pub fn count_parts(directory: &Path) -> usize {
    let count = |entry: std::fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => count_parts(&entry.path()),
        _ => MARKERS.iter().any(|marker| entry.file_name().to_string_lossy().ends_with(marker)).into(),
    };
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(count).sum()
}

pub fn read_start(path: &Path, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(len).read_to_end(&mut bytes).map(|_| bytes)
}

/// None for a header that cannot be read, which runsc will explain.
pub fn header(directory: &Path) -> Option<Header> {
    Header::read(|len| read_start(&directory.join(STATE_FILE), len)).ok()?
}
