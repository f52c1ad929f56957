//! Streams of blocks, and format 2, which they came with.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::error::Damage;

/// Two different blocks, one of them twice, and zeros. They compress to next to nothing.
fn sample() -> Vec<u8> {
    [1, 0, 0, 2, 1].into_iter().flat_map(|byte| vec![byte; BLOCK]).collect()
}

fn hashes_of(bytes: &[u8]) -> Vec<Hash> {
    bytes.chunks(BLOCK).map(|block| blake3::hash(block).into()).collect()
}

/// Returns how many blocks it had to read.
fn write_blocks(directory: &Path, options: Options, bytes: &[u8]) -> usize {
    let (writer, read_bytes) = (Writer::create(&Context::default(), directory, options).unwrap(), AtomicUsize::new(0));
    let read = |offset, target: &mut [u8]| {
        read_bytes.fetch_add(target.len(), SeqCst);
        target.copy_from_slice(&bytes[offset as usize..][..target.len()]);
        Ok(())
    };
    let blocks = writer.store_blocks(&hashes_of(bytes), &writer.pool_for_blocks().unwrap(), 0, read).unwrap();
    writer.add_blocks("blocks", blocks).and_then(|()| writer.publish(RawFacts::new())).unwrap();
    read_bytes.into_inner() / BLOCK
}

#[test]
fn the_kept_snapshot_of_format_2_opens_whole() {
    let (kept, bytes) = (Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/tests/format-2")), sample());
    let loader = loader(kept).unwrap();
    assert!(loader.snapshot().version() == 2 && verify(&loader).unwrap().is_empty());
    assert_eq!(loader.snapshot().block_hashes("blocks", 0..bytes.len() as u64).unwrap(), hashes_of(&bytes));
    assert!(read(kept, "blocks").unwrap() == bytes);
}

#[test]
fn a_child_reads_only_the_blocks_that_are_new() {
    let ([parent, child], mut bytes) = ([scratch(), scratch()], [noise(1, 19 * BLOCK), vec![0; BLOCK]].concat());
    assert_eq!(write_blocks(parent.path(), Options::default(), &bytes), 19);
    [0, 7 * BLOCK, 9 * BLOCK - 1].into_iter().for_each(|at| bytes[at] ^= 1);
    let parent = Parent::new(
        Snapshot::open(&Context::default(), parent.path()).unwrap(),
        ParentCheck::Rolling,
        Default::default(),
    )
    .unwrap();
    assert_eq!(write_blocks(child.path(), Options { parent: Some(parent), ..Options::default() }, &bytes), 3);
    assert!(read(child.path(), "blocks").unwrap() == bytes);
}

#[test]
fn a_stream_that_is_cut_otherwise_has_no_block_hashes() {
    let directory = scratch();
    write(directory.path(), Options::default(), &[("pages", &noise(1, 4 * BLOCK))]).unwrap();
    let snapshot = Snapshot::open(&Context::default(), directory.path()).unwrap();
    assert!(snapshot.block_hashes("pages", 0..4 * BLOCK as u64).unwrap_err().is::<Damage>());
}
