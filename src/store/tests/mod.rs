mod blocks;
mod format;
mod lineage;
mod pages;
mod power_cut;
mod remote_packs;
mod round_trip;
mod untrusted;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use proptest::test_runner::{Config, RngSeed};
use tokio_util::sync::CancellationToken;

use super::write::parent::Parent;
use super::*;
use crate::context::Context;
use crate::sys::PAGE;

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x72_75_6e),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    }
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/var/tmp").unwrap()
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Like bf16 weights: a random low byte, and a high byte with a few exponents.
pub fn weights(seed: u64, len: usize) -> Vec<u8> {
    noise(seed, len)
        .into_iter()
        .enumerate()
        .map(|(at, byte)| if at % 2 == 0 { byte } else { 0x3c | byte & 0x83 })
        .collect()
}

pub fn text(seed: u64, len: usize) -> Vec<u8> {
    noise(seed, len)
        .into_iter()
        .flat_map(|byte| format!("{{\"key\": {}}} ", byte % 50).into_bytes())
        .take(len)
        .collect()
}

/// A sparse file: zero pages at even positions become holes.
pub fn file_with(bytes: &[u8]) -> File {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(bytes.len() as u64).unwrap();
    for (number, page) in
        bytes.chunks(PAGE).enumerate().filter(|(number, page)| number % 2 == 1 || page.iter().any(|byte| *byte != 0))
    {
        file.write_all_at(page, (number * PAGE) as u64).unwrap();
    }
    file
}

pub fn write(directory: &Path, options: Options, streams: &[(&str, &[u8])]) -> Result<Totals> {
    let writer = Writer::create(&Context::default(), directory, options)?;
    streams
        .iter()
        .try_for_each(|(name, bytes)| writer.add_source(name, &file_with(bytes), &CancellationToken::new()))?;
    writer.publish(RawFacts::new())
}

pub fn loader(directory: &Path) -> Result<Loader> {
    Loader::start(Arc::new(Snapshot::open(&Context::default(), directory)?), Default::default())
}

pub fn read(directory: &Path, name: &str) -> Result<Vec<u8>> {
    let (file, mut bytes) = (tempfile::tempfile_in("/dev/shm")?, Vec::new());
    loader(directory)?.extract(name, file.try_clone()?)?;
    std::io::Read::read_to_end(&mut &file, &mut bytes)?;
    Ok(bytes)
}

pub fn files(directory: &Path) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn flip(path: &Path, offset: u64, bit: u8) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << bit], offset).unwrap();
}

/// As a disk does it, which leaves the file's time alone.
pub fn rot(path: &Path, offset: u64) {
    let time = path.metadata().unwrap().modified().unwrap();
    flip(path, offset, 0);
    File::open(path).unwrap().set_modified(time).unwrap();
}
