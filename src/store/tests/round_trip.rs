use std::ops::Range;

use parking_lot::Mutex;
use proptest::prelude::*;

use super::*;
use crate::disk::Restrictions;
use crate::sys::MIB;

/// Runs of zeros, weights, text, repeats and noise, and how much to cut off the end.
type Recipe = (Vec<(u8, usize, u64)>, usize);

fn recipes() -> impl Strategy<Value = Recipe> {
    (prop::collection::vec((0..6u8, prop_oneof![1..4usize, 1..900usize], 0..4u64), 0..10), 0..PAGE)
}

fn build((runs, cut): Recipe) -> Vec<u8> {
    let run = |(kind, pages, seed): (u8, usize, u64)| match kind {
        0 => vec![0; pages * PAGE],
        1 => weights(seed, pages * PAGE),
        2 => text(seed, pages.min(100) * PAGE),
        3 => noise(seed, PAGE).repeat(pages),
        _ => noise(seed, pages * PAGE),
    };
    let bytes = runs.into_iter().map(run).collect::<Vec<_>>().concat();
    bytes[..bytes.len().saturating_sub(cut)].to_vec()
}

pub struct Collector(Mutex<Vec<u8>>);

impl Collector {
    pub fn of(len: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(vec![0xee; len])))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.lock().clone()
    }
}

impl Sink for Arc<Collector> {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.0.lock()[position as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        self.0.lock()[range.start as usize..range.end as usize].fill(0);
        Ok(())
    }
}

fn whole(bytes: &[u8]) -> Vec<Range<u64>> {
    std::iter::once(0..bytes.len() as u64).collect()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn any_memory_comes_back_whatever_was_precopied(
        (memory, stale) in (recipes(), recipes()),
        (threads, buffered, zstd, on_tmpfs) in any::<(bool, bool, bool, bool)>(),
        bounds in any::<[prop::sample::Index; 2]>(),
    ) {
        let (memory, stale) = (build(memory), build(stale));
        let directory = if on_tmpfs { tempfile::tempdir_in("/dev/shm").unwrap() } else { scratch() };
        let compression = if zstd { Compression::Zstd } else { Compression::None };
        let options = Options { restrictions: Restrictions { threads, buffered, direct: false }, compression, ..Options::default() };
        let (writer, go_on) = (Writer::create(&Context::default(), directory.path(), options).unwrap(), CancellationToken::new());
        let earlier = [&stale[..stale.len() / PAGE * PAGE], &memory[..memory.len() / 2]].concat();
        writer.scan(&file_with(&earlier), &whole(&earlier), 3, &go_on).unwrap();
        writer.add_source("memory", &file_with(&memory), &go_on).unwrap();
        let totals = writer.publish(RawFacts::new()).unwrap();

        let nonzero = memory.chunks(PAGE).filter(|page| page.iter().any(|byte| *byte != 0)).count() * PAGE;
        prop_assert!(totals.sizes.stored_bytes <= nonzero as u64);
        prop_assert!(read(directory.path(), "memory").unwrap() == memory);
        let loader = loader(directory.path()).unwrap();
        prop_assert!(verify(&loader).unwrap().is_empty());
        prop_assert_eq!(files(directory.path()).len(), loader.snapshot().pack_count() + 2);

        let [a, b] = bounds.map(|bound| bound.index(memory.len() + 1));
        let (part, collector) = (a.min(b)..a.max(b), Collector::of(a.abs_diff(b)));
        loader.load_and_wait(loader.snapshot().stream("memory").unwrap(), part.start as u64..part.end as u64, collector.clone()).unwrap();
        prop_assert!(collector.bytes() == memory[part]);
    }
}

#[test]
fn chunks_depend_on_content_alone_not_on_threads_position_or_zeros() {
    let (directory, memory) = (scratch(), noise(1, 40 * MIB));
    let (writer, go_on) =
        (Writer::create(&Context::default(), directory.path(), Options::default()).unwrap(), CancellationToken::new());
    writer.scan(&file_with(&memory), &whole(&memory), 1, &go_on).unwrap();
    let spread: Vec<u8> = memory.chunks(7 * PAGE).flat_map(|run| [run, &[0; PAGE]].concat()).collect();
    writer.scan(&file_with(&spread), &whole(&spread), 5, &go_on).unwrap();
    assert_eq!(writer.written_bytes(), 40 * MIB as u64);

    let shifted = [noise(2, 3 * PAGE), memory].concat();
    writer.scan(&file_with(&shifted), &whole(&shifted), 5, &go_on).unwrap();
    assert!(writer.written_bytes() < 42 * MIB as u64);
}

#[test]
fn each_kind_of_data_gets_its_codec_and_repeats_are_stored_once() {
    use crate::store::format::codec::Codec;
    for (bytes, codec, most) in [
        (noise(1, 8 * MIB), Codec::None, 1.0),
        (weights(1, 8 * MIB), Codec::Planes, 0.72),
        (text(1, 8 * MIB), Codec::Zstd, 0.3),
    ] {
        let (directory, options) = (scratch(), Options { compression: Compression::Zstd, ..Options::default() });
        let stored = write(directory.path(), options, &[("a", &bytes), ("b", &bytes)]).unwrap().sizes.stored_bytes;
        assert!(stored as f64 <= most * bytes.len() as f64, "{codec:?}: {stored}");
        assert_eq!(Snapshot::open(&Context::default(), directory.path()).unwrap().index.chunks[0].codec, codec);
    }
}

#[test]
fn an_unpublished_snapshot_leaves_only_what_was_there() {
    let directory = scratch();
    let (theirs, leftover) = (directory.path().join("notes.pack"), directory.path().join(format!("{:032x}.pack", 7)));
    [&theirs, &leftover].iter().for_each(|path| std::fs::write(path, "x").unwrap());
    for path in [directory.path().into(), directory.path().join("new/nested")] {
        let writer = Writer::create(&Context::default(), &path, Options::default()).unwrap();
        writer.add_source("a", &file_with(&noise(1, MIB)), &CancellationToken::new()).unwrap();
        writer.fail(&anyhow::anyhow!("no luck"));
        assert_eq!(writer.publish(RawFacts::new()).unwrap_err().to_string(), "no luck");
    }
    assert_eq!(files(directory.path()), [theirs]);
}

/// Like memory on a device that is freed as it is drained.
struct ReadOnce(parking_lot::Mutex<Vec<Option<u8>>>);

impl Source for ReadOnce {
    fn size(&self) -> std::io::Result<u64> {
        Ok(self.0.lock().len() as u64)
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> std::io::Result<()> {
        let left = &mut self.0.lock()[position as usize..];
        bytes.iter_mut().zip(left).for_each(|(byte, left)| *byte = left.take().expect("read twice"));
        Ok(())
    }
}

#[test]
fn a_source_need_not_be_a_file_or_be_there_twice() {
    let (directory, memory) = (scratch(), [weights(1, 5 * MIB), vec![0; MIB], noise(2, 3 * MIB + 5)].concat());
    let writer = Writer::create(&Context::default(), directory.path(), Options::default()).unwrap();
    let source = ReadOnce(memory.iter().copied().map(Some).collect::<Vec<_>>().into());
    writer.add_source("a", &source, &CancellationToken::new()).unwrap();
    assert_eq!(writer.publish(RawFacts::new()).unwrap().sizes.zero_bytes, MIB as u64);
    assert!(read(directory.path(), "a").unwrap() == memory);
}
