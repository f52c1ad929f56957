//! Snapshots made to do harm, with checksums that are right.

use std::fs;

use super::*;
use crate::error::Damage;
use crate::store::format::manifest::{Lineage, Manifest};

fn problem(directory: &Path) -> String {
    Snapshot::open(&Context::default(), directory).map(drop).unwrap_err().downcast::<Damage>().unwrap().problem
}

fn with_index(parts: &[&[u8]]) -> tempfile::TempDir {
    let (directory, index) = (scratch(), [b"RSNPINDX".as_slice(), &parts.concat()].concat());
    let manifest = Manifest::new(&index, Lineage::default(), RawFacts::new());
    fs::write(directory.path().join(MANIFEST_FILE), manifest.encode().unwrap()).unwrap();
    fs::write(directory.path().join("index.bin"), index).unwrap();
    directory
}

#[test]
fn names_cannot_leave_the_directory_and_counts_are_bounded() {
    let (none, one, many) = (0u32.to_le_bytes(), 1u32.to_le_bytes(), u32::MAX.to_le_bytes());
    for (parts, words) in [
        (&[&none[..], &one, b"\x04../x", &[0; 8]][..], "invalid name"),
        (&[&none, &one, b"\x03a/b", &[0; 8]], "invalid name"),
        (&[&none, &one, b"\x02\x1b[", &[0; 8]], "invalid name"),
        (&[&many], "packs"),
        (&[&none, &many], "streams"),
        (&[&none, &one, b"\x01a", &[0xff; 8], &many, &none, &[0xff; 8]], "too long"),
        (&[&none, &one, b"\x01a", &[0xff; 8], &many, &none, &[0; 8]], "empty"),
    ] {
        let found = problem(with_index(parts).path());
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn huge_files_are_refused_without_being_read() {
    let directory = with_index(&[]);
    let path = |name| directory.path().join(name);
    for (len, words) in [(4 << 30, "follow the last stream"), (1 << 40, "limit")] {
        let manifest = Manifest { index_bytes: len, ..Manifest::new(b"", Lineage::default(), RawFacts::new()) };
        fs::write(path(MANIFEST_FILE), manifest.encode().unwrap()).unwrap();
        File::options().write(true).open(path("index.bin")).unwrap().set_len(len).unwrap();
        assert!(problem(directory.path()).contains(words));
    }
    File::options().write(true).open(path(MANIFEST_FILE)).unwrap().set_len(1 << 40).unwrap();
    assert!(problem(directory.path()).contains("limit"));
}

#[test]
fn the_writer_publishes_nothing_that_the_reader_would_refuse() {
    let long_text = RawFacts::from_iter([("text".into(), "x".repeat(1 << 20).into())]);
    for (streams, len, facts, words) in [
        (1, 1 << 49, RawFacts::new(), "too long"),
        (1025, 1, RawFacts::new(), "1024 streams"),
        (1, 1, long_text, "1 MiB"),
    ] {
        let (directory, file) = (scratch(), file_with(&[]));
        let writer = Writer::create(&Context::default(), directory.path(), Options::default()).unwrap();
        file.set_len(len).unwrap();
        (0..streams)
            .for_each(|number| writer.add_source(&number.to_string(), &file, &CancellationToken::new()).unwrap());
        let error = writer.publish(facts).unwrap_err();
        assert!(error.to_string().contains(words) && !error.is::<Damage>(), "{error}");
        assert!(!directory.path().join(MANIFEST_FILE).exists());
    }
}

#[test]
fn links_and_pipes_are_never_opened() {
    let (directory, elsewhere) = (scratch(), scratch());
    write(directory.path(), Options::default(), &[("a", &noise(1, PAGE))]).unwrap();
    for file in files(directory.path()) {
        let moved = elsewhere.path().join("moved");
        fs::rename(&file, &moved).unwrap();
        std::os::unix::fs::symlink(&moved, &file).unwrap();
        assert!(problem(directory.path()).contains("not a regular file"));
        fs::remove_file(&file).unwrap();
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(problem(directory.path()).contains("not a regular file"));
        fs::rename(&moved, &file).unwrap();
    }
}
