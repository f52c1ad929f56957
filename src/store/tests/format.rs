use proptest::prelude::*;

use super::*;
use crate::error::{Damage, Incompatible};
use crate::store::format::chunk::{Check, Chunk};
use crate::store::format::codec::Codec;
use crate::store::format::index::Index;

/// Every kind of chunk and extent, in a few pages.
fn sample_streams() -> [(&'static str, Vec<u8>); 4] {
    let sparse = [noise(1, PAGE), vec![0; 3 * PAGE], noise(2, 100)].concat();
    [("empty", Vec::new()), ("sparse", sparse), ("text", text(3, 2 * PAGE)), ("weights", weights(4, 4 * PAGE))]
}

fn write_sample(directory: &Path) {
    let streams = sample_streams();
    let streams: Vec<_> = streams.iter().map(|(name, bytes)| (*name, bytes.as_slice())).collect();
    write(directory, Options { compression: Compression::Zstd, ..Options::default() }, &streams).unwrap();
}

fn findings(directory: &Path) -> Vec<Damage> {
    loader(directory).map_or_else(|error| vec![error.downcast().unwrap()], |loader| verify(&loader).unwrap())
}

#[test]
fn the_kept_snapshot_of_format_1_opens_whole() {
    let kept = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/tests/format-1"));
    let snapshot = Snapshot::open(&Context::default(), kept).unwrap();
    assert_eq!(
        snapshot.index.chunks.iter().map(|chunk| chunk.codec).collect::<Vec<_>>(),
        [Codec::None, Codec::Zstd, Codec::Planes]
    );
    assert!(snapshot.version() == 1 && findings(kept).is_empty());
    for (name, bytes) in sample_streams() {
        assert!(read(kept, name).unwrap() == bytes, "{name}");
    }
}

#[test]
fn any_flipped_cut_or_removed_file_is_named() {
    let directory = scratch();
    write_sample(directory.path());
    for path in files(directory.path()) {
        let original = std::fs::read(&path).unwrap();
        let is_named = || matches!(&findings(directory.path())[..], [damage] if damage.file == path);
        for offset in (0..original.len() as u64).step_by(if original.len() > PAGE { 97 } else { 1 }) {
            flip(&path, offset, (offset % 8) as u8);
            assert!(is_named(), "{path:?} at {offset}");
            flip(&path, offset, (offset % 8) as u8);
        }
        for len in [0, original.len() - 1, original.len() + 1] {
            File::options().write(true).open(&path).unwrap().set_len(len as u64).unwrap();
            assert!(is_named(), "{path:?} with {len} bytes");
        }
        std::fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(is_named(), "{path:?} as a FIFO");
        std::fs::remove_file(&path).and_then(|()| std::fs::write(&path, original)).unwrap();
    }
}

#[test]
fn a_later_format_is_incompatible_not_damaged() {
    let directory = scratch();
    std::fs::write(directory.path().join(MANIFEST_FILE), crate::store::format::manifest::seal(r#"{"version": 3}"#))
        .unwrap();
    assert!(Snapshot::open(&Context::default(), directory.path()).err().unwrap().is::<Incompatible>());
}

#[test]
fn a_chunk_that_decompresses_to_another_length_is_damage() {
    for (codec, mut bytes) in [(Codec::Zstd, text(1, 8 * PAGE)), (Codec::Planes, weights(1, 8 * PAGE))] {
        let mut chunk = Chunk::of(&bytes);
        chunk.compress(codec, &mut bytes);
        let open =
            |len| Chunk { len, ..chunk }.open(&bytes[..chunk.size()], Path::new("pack"), Check::Full, <[u8]>::len);
        assert_eq!(open(chunk.len).unwrap(), 8 * PAGE);
        for len in [7 * PAGE, 9 * PAGE] {
            assert!(open(len as u32).unwrap_err().problem.contains("length"));
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn an_altered_index_is_refused_or_stays_consistent(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/tests/format-1/index.bin")).unwrap();
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        if let Ok(index) = Index::decode(&mut &bytes[..]) {
            prop_assert!(index.chunks.iter().all(|chunk| chunk.span().end <= index.packs[chunk.pack as usize].len));
            prop_assert_eq!(Index::decode(&mut &*index.encode()), Ok(index));
        }
    }
}
