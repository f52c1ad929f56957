use super::*;
use crate::error::Damage;
use crate::store::format::stream::Content;
use crate::sys::MIB;

pub fn child_of(parent: &Path, verify: bool) -> Options {
    let check = if verify { ParentCheck::Whole } else { ParentCheck::Rolling };
    Options {
        parent: Some(
            Parent::new(Snapshot::open(&Context::default(), parent).unwrap(), check, Default::default()).unwrap(),
        ),
        ..Options::default()
    }
}

fn contents(directory: &Path) -> std::collections::BTreeMap<std::path::PathBuf, blake3::Hash> {
    files(directory).into_iter().map(|path| (path.clone(), blake3::hash(&std::fs::read(path).unwrap()))).collect()
}

#[test]
fn a_child_writes_what_changed_leaves_its_parent_alone_and_outlives_it() {
    let (parent, child, elsewhere) = (scratch(), scratch(), tempfile::tempdir_in("/dev/shm").unwrap());
    let mut memory = noise(1, 64 * MIB);
    write(parent.path(), Options::default(), &[("a", &memory)]).unwrap();
    let before = contents(parent.path());
    memory[5 * MIB] ^= 1;
    let Totals { sizes, written_bytes, .. } =
        write(child.path(), child_of(parent.path(), false), &[("a", &memory)]).unwrap();
    assert!(
        written_bytes < 2 * MIB as u64
            && sizes.new_bytes == written_bytes
            && sizes.lineage.unread_bytes > 62 * MIB as u64,
        "{sizes:?}"
    );
    let copied = write(elsewhere.path(), child_of(parent.path(), false), &[("a", &memory)]).unwrap();
    assert_eq!((copied.sizes.lineage.shared_bytes, copied.sizes.new_bytes), (0, 64 * MIB as u64));
    assert_eq!(contents(parent.path()), before);
    drop(parent);
    for snapshot in [child.path(), elsewhere.path()] {
        assert!(read(snapshot, "a").unwrap() == memory && verify(&loader(snapshot).unwrap()).unwrap().is_empty());
    }
}

#[test]
fn a_long_line_of_children_does_not_grow_when_their_parents_are_removed() {
    let (mut parent, mut memory) = (scratch(), weights(1, 48 * MIB));
    let zstd = |options| Options { compression: Compression::Zstd, ..options };
    let fresh = write(parent.path(), zstd(Options::default()), &[("a", &memory)]).unwrap().sizes.stored_bytes;
    for generation in 2..80 {
        let (start, child) = (generation * 7919 % 12000 * PAGE, scratch());
        memory[start..start + MIB / 2].copy_from_slice(&weights(generation as u64, MIB / 2));
        let stored =
            write(child.path(), zstd(child_of(parent.path(), false)), &[("a", &memory)]).unwrap().sizes.stored_bytes;
        assert!(stored < fresh * 13 / 10, "generation {generation}: {stored}");
        parent = child;
    }
    assert!(read(parent.path(), "a").unwrap() == memory);
}

#[test]
fn a_mostly_dead_pack_is_given_up_only_once_an_ancestor_has_gone() {
    let ([first, second, third, fourth], memory) = ([(); 4].map(|()| scratch()), noise(1, 24 * MIB));
    write(first.path(), Options::default(), &[("a", &memory)]).unwrap();
    let shared_and_stored = |child: &Path, parent: &Path| {
        let sizes = write(child, child_of(parent, false), &[("a", &memory[..6 * MIB])]).unwrap().sizes;
        [sizes.lineage.shared_bytes, sizes.stored_bytes].map(|bytes| bytes as usize / MIB)
    };
    assert_eq!(shared_and_stored(second.path(), first.path()), [24, 24]);
    assert_eq!(shared_and_stored(third.path(), second.path()), [24, 24]);
    drop(first);
    assert_eq!(shared_and_stored(fourth.path(), third.path()), [0, 6]);
    assert!(read(fourth.path(), "a").unwrap() == memory[..6 * MIB]);
}

#[test]
fn damage_in_a_parent_is_repaired_when_read_and_never_copied() {
    let (parent, memory) = (scratch(), noise(1, 80 * MIB));
    write(parent.path(), Options::default(), &[("a", &memory)]).unwrap();
    // Workers place their chunks in any order, so the stream's first need not be the pack's.
    let index = Snapshot::open(&Context::default(), parent.path()).unwrap().index;
    let Content::Slice { chunk, .. } = index.streams["a"].extents().next().unwrap().content else { panic!("zeros") };
    let first = index.chunks[chunk as usize];
    rot(&parent.path().join(index.packs[first.pack as usize].name.file_name()), u64::from(first.offset) + 100);

    let repaired = scratch();
    let sizes = write(repaired.path(), child_of(parent.path(), true), &[("a", &memory)]).unwrap().sizes;
    assert!(sizes.lineage.unread_bytes == 0 && sizes.lineage.shared_bytes > 40 * MIB as u64, "{sizes:?}");
    assert!(
        read(repaired.path(), "a").unwrap() == memory && verify(&loader(repaired.path()).unwrap()).unwrap().is_empty()
    );

    let error = write(scratch().path(), child_of(parent.path(), false), &[("a", &memory[..MIB])]).unwrap_err();
    assert!(error.is::<Damage>(), "{error:#}");
}

#[test]
fn a_chain_meets_damage_anywhere_within_one_lap() {
    let memory = noise(1, 24 * MIB);
    for place in [0, 50, 99] {
        let mut parent = scratch();
        write(parent.path(), Options::default(), &[("a", &memory)]).unwrap();
        let index = Snapshot::open(&Context::default(), parent.path()).unwrap().index;
        let chunk = index.chunks[index.chunks.len() * place / 100];
        rot(&parent.path().join(index.packs[chunk.pack as usize].name.file_name()), chunk.offset.into());
        let step = |_| {
            let child = scratch();
            let outcome = write(child.path(), child_of(parent.path(), false), &[("a", &memory)]);
            if outcome.is_ok() {
                let ancestry = Snapshot::open(&Context::default(), child.path()).unwrap().manifest.ancestry;
                assert_ne!(ancestry.unscrubbed_chunks, 0, "a lap has ended without meeting the damage");
            }
            outcome.map(|_| parent = child).err()
        };
        // A read takes whole chunks up to 2 MiB, so any two steps read more than that, or the rest of a pack.
        let error = (0..24 + index.packs.len()).find_map(step).expect("no step has met the damage");
        assert!(error.is::<Damage>(), "{error:#}");
    }
}

#[test]
fn reads_use_the_page_cache_when_it_is_warm_or_shared() {
    let directory = scratch();
    write(directory.path(), Options::default(), &[("a", &noise(1, 8 * MIB))]).unwrap();
    let is_direct = |loader: &Loader| verify(loader).map(|_| loader.io_method().direct).unwrap();
    let alone = loader(directory.path()).unwrap();
    assert!(is_direct(&alone));
    let second = loader(directory.path()).unwrap();
    assert!(!is_direct(&alone) && !is_direct(&second));
    assert_eq!(loader(directory.path()).unwrap().io_method().engine, "memory");
}
