use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::round_trip::Collector;
use super::*;
use crate::sys::MIB;

/// A directory that counts what is read from it, and can be made to refuse.
struct Counted {
    directory: tempfile::TempDir,
    bytes: AtomicU64,
    is_down: AtomicBool,
}

impl RemotePacks for Counted {
    fn read(&self, parts: &mut [Part], _: bool) -> Result<()> {
        anyhow::ensure!(!self.is_down.load(SeqCst), "it is down");
        for Part { pack, offset, bytes } in parts {
            File::open(self.directory.path().join(pack.name.file_name()))?.read_exact_at(bytes, *offset)?;
            self.bytes.fetch_add(bytes.len() as u64, SeqCst);
        }
        Ok(())
    }
}

fn served(memory: &[u8]) -> (Loader, Arc<Counted>) {
    let source = Arc::new(Counted { directory: scratch(), bytes: 0.into(), is_down: false.into() });
    let path = source.directory.path();
    write(path, Options::default(), &[("a", memory)]).unwrap();
    let [index, manifest] = Snapshot::open(&Context::default(), path).unwrap().descriptions().unwrap();
    let manifest = Manifest::decode(&manifest, path).unwrap();
    let snapshot =
        Snapshot::remote(&Context::default(), path.into(), manifest, &index, |_| Ok(source.clone())).unwrap();
    (Loader::start(snapshot.into(), Default::default()).unwrap(), source)
}

fn load(loader: &Loader, range: std::ops::Range<usize>) -> Result<Vec<u8>> {
    let (collector, stream) = (Collector::of(range.len()), loader.snapshot().stream("a")?);
    loader.load_and_wait(stream, range.start as u64..range.end as u64, collector.clone())?;
    Ok(collector.bytes())
}

#[test]
fn a_chunk_across_two_loads_is_fetched_once() {
    let (memory, step) = (noise(1, 24 * MIB), 3 * MIB);
    let (loader, source) = served(&memory);
    let parts =
        crate::sys::threads::in_parallel(8, |number| load(&loader, number * step..(number + 1) * step).unwrap());
    assert!(parts.concat() == memory);
    assert_eq!(source.bytes.load(SeqCst), memory.len() as u64);
}

#[test]
fn a_load_does_not_depend_on_its_neighbour() {
    let (memory, cut) = (noise(1, 4 * MIB), 2 * MIB + 1);
    let (loader, source) = served(&memory);
    source.is_down.store(true, SeqCst);
    assert!(load(&loader, 0..cut).is_err());
    source.is_down.store(false, SeqCst);
    assert!(load(&loader, cut..memory.len()).unwrap() == memory[cut..]);
}
