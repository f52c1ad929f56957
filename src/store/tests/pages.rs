//! Children that store single pages.

use proptest::prelude::*;

use super::lineage::child_of;
use super::*;
use crate::error::Damage;
use crate::store::format::index::Index;
use crate::sys::MIB;

/// As a checkpoint that leaves its sandbox running. The stream has the files' second halves before their first ones.
fn write_memory(directory: &Path, options: Options, precopied: &[u8], files: &[&[u8]]) -> Result<(Totals, Vec<u8>)> {
    let writer = Writer::create(&Context::default(), directory, options)?;
    let scan = |bytes: &[u8]| {
        let file = file_with(bytes);
        writer.scan_memory(&file, &file.data_ranges()?, 3, &CancellationToken::new())
    };
    writer.tag_pages().and_then(|()| scan(precopied))?;
    let (mut stream, mut origins, mut expected) = (Stream::default(), Vec::new(), Vec::new());
    for (number, bytes) in files.iter().enumerate() {
        let (layout, half) = (scan(bytes)?, bytes.len() / PAGE / 2 * PAGE);
        for range in [half..bytes.len(), 0..half] {
            layout.append(range.start as u64..range.end as u64, &mut stream);
            origins.push((number, range.start as u64..range.end as u64));
            expected.extend(&bytes[range]);
        }
    }
    writer.add_memory("memory", stream, origins)?;
    Ok((writer.publish(RawFacts::new())?, expected))
}

fn index_of(directory: &Path) -> Index {
    Snapshot::open(&Context::default(), directory).unwrap().index
}

#[test]
fn a_changed_page_costs_itself_and_a_page_of_tags_in_whichever_file_it_is() {
    let ([parent, child], mut memory, mut file) = ([scratch(), scratch()], noise(1, 32 * MIB), noise(2, 8 * MIB));
    let (first, _) = write_memory(parent.path(), Options::default(), &[], &[&memory, &file]).unwrap();
    assert_eq!(first.sizes.image_bytes, 40 * MIB as u64);
    (0..20).for_each(|number| memory[number * (MIB + PAGE + 1)] ^= 1);
    file[MIB] ^= 1;
    let (totals, expected) =
        write_memory(child.path(), child_of(parent.path(), false), &[], &[&file, &memory]).unwrap();
    assert_eq!(totals.sizes.new_bytes as usize, (2 * 21 + 1) * PAGE);
    assert_eq!(totals.parent_id, Some(first.id));
    assert!(read(child.path(), "memory").unwrap() == expected);
}

#[test]
fn a_page_that_a_hook_has_wiped_is_in_no_pack() {
    let (directory, mut memory) = (scratch(), noise(1, 4 * MIB));
    let writer = Writer::create(&Context::default(), directory.path(), Options::default()).unwrap();
    writer.tag_pages().unwrap();
    writer.keep_no_wiped_pages();
    let scan = |bytes: &[u8]| {
        writer
            .scan_memory(
                &file_with(bytes),
                std::slice::from_ref(&(0..bytes.len() as u64)),
                2,
                &CancellationToken::new(),
            )
            .unwrap()
    };
    let (secret, all, mut stream) = (memory[MIB..][..PAGE].to_vec(), 0..memory.len() as u64, Stream::default());
    scan(&memory);
    memory[MIB..][..PAGE].fill(0);
    scan(&memory).append(all.clone(), &mut stream);
    writer.add_memory("memory", stream, vec![(0, all)]).and_then(|()| writer.publish(RawFacts::new())).unwrap();
    assert!(read(directory.path(), "memory").unwrap() == memory);
    assert!(
        files(directory.path()).iter().all(|file| std::fs::read(file).unwrap().chunks(PAGE).all(|page| page != secret))
    );
}

#[test]
fn scattered_changes_do_not_splinter_memory_without_end() {
    let (mut parent, mut memory) = (scratch(), noise(1, 2 * MIB));
    write_memory(parent.path(), Options::default(), &[], &[&memory]).unwrap();
    for generation in 0..120 {
        let child = scratch();
        (0..4).for_each(|number| memory[(generation * 4 + number) * 202 % 512 * PAGE] ^= 1);
        let (_, expected) = write_memory(child.path(), child_of(parent.path(), false), &[], &[&memory]).unwrap();
        let chunks = index_of(child.path()).streams["memory"].extents().count();
        assert!(chunks <= 8 * 32 && read(child.path(), "memory").unwrap() == expected, "{generation}: {chunks}");
        parent = child;
    }
}

#[test]
fn damaged_tags_are_refused_and_verify_parent_does_without_them() {
    let (parent, child, memory) = (scratch(), scratch(), noise(1, 2 * MIB));
    write_memory(parent.path(), Options::default(), &[], &[&memory]).unwrap();
    let pack = index_of(parent.path()).packs.pop().unwrap();
    rot(&parent.path().join(pack.name.file_name()), pack.len - 1);
    let error = write_memory(child.path(), child_of(parent.path(), false), &[], &[&memory]).unwrap_err();
    assert!(error.is::<Damage>(), "{error:#}");
    let (_, expected) = write_memory(child.path(), child_of(parent.path(), true), &[], &[&memory]).unwrap();
    assert!(
        read(child.path(), "memory").unwrap() == expected && verify(&loader(child.path()).unwrap()).unwrap().is_empty()
    );
}

/// Tags that do not fit, with checksums that are right.
#[test]
fn false_tags_are_damage() {
    let header = |fields: &[u64]| {
        [&[0; 32][..], &fields.iter().flat_map(|field| field.to_le_bytes()).collect::<Vec<_>>()].concat()
    };
    let page = PAGE as u64;
    for tags in [
        &[][..],
        &[u64::MAX],
        &[1 << 40],
        &[1, 0, 1, page],
        &[1, 0, 0, 2 * page],
        &[1, 0, 0u64.wrapping_sub(page), page],
        &[1, 0, 0, page],
    ] {
        let parent = scratch();
        write(parent.path(), Options::default(), &[("memory", &noise(1, PAGE)), ("memory.tags", &header(tags))])
            .unwrap();
        assert!(write(scratch().path(), child_of(parent.path(), false), &[]).unwrap_err().is::<Damage>(), "{tags:?}");
    }
}

#[test]
fn kept_snapshots_serve_as_parents() {
    let memory = [noise(1, PAGE), vec![0; PAGE], noise(2, 2 * PAGE)].concat();
    for (name, new_pages) in [("format-1", 5), ("format-2", 5), ("format-2-tags", 0)] {
        let (parent, child) = (scratch(), scratch());
        for file in files(&Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/tests")).join(name)) {
            let copy = parent.path().join(file.file_name().unwrap());
            std::fs::copy(&file, &copy).unwrap();
            std::fs::set_permissions(copy, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        }
        assert!(verify(&loader(parent.path()).unwrap()).unwrap().is_empty());
        let (totals, expected) = write_memory(child.path(), child_of(parent.path(), false), &[], &[&memory]).unwrap();
        assert_eq!((totals.written_bytes as usize / PAGE, totals.parent_id.unwrap().len()), (new_pages, 16), "{name}");
        assert!(read(child.path(), "memory").unwrap() == expected);
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    /// Each change overwrites, clears or copies a run of pages.
    #[test]
    fn any_line_of_changes_comes_back(
        generations in prop::collection::vec(prop::collection::vec((0..1500usize, 1..40usize, 0..3u8, 0..1500usize), 0..30), 2..5),
        zstd in any::<bool>(),
    ) {
        let (mut parent, mut memory) = (None::<tempfile::TempDir>, weights(1, 1600 * PAGE));
        for changes in generations {
            let (child, mut precopied) = (scratch(), Vec::new());
            for (number, (start, len, kind, other)) in changes.into_iter().enumerate() {
                let (start, len) = (start * PAGE, if number % 2 == 0 { PAGE } else { len * PAGE });
                match kind {
                    0 => memory[start..start + len].copy_from_slice(&noise(other as u64, len)),
                    1 => memory[start..start + len].fill(0),
                    _ => memory.copy_within(other * PAGE..other * PAGE + len, start),
                }
                if number == 5 {
                    precopied = memory.clone();
                }
            }
            let options = parent.as_ref().map_or_else(Options::default, |parent| child_of(parent.path(), false));
            let options = Options { compression: if zstd { Compression::Zstd } else { Compression::None }, ..options };
            let (_, expected) = write_memory(child.path(), options, &precopied, &[&memory]).unwrap();
            prop_assert!(read(child.path(), "memory").unwrap() == expected);
            prop_assert!(verify(&loader(child.path()).unwrap()).unwrap().is_empty());
            parent = Some(child);
        }
    }
}
