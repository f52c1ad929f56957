//! Checks every byte of every pack.

use std::ops::Range;

use anyhow::Result;
use crossbeam_channel::unbounded;

use super::job::Priority;
use super::loader::Loader;
use crate::error::Damage;
use crate::store::format::chunk::Check;
use crate::store::format::index::{Index, Pack};
use crate::store::format::stream::{ChunkId, Content, Extent, Stream};
use crate::store::sink::Sink;

/// Chunks in one load, and loads in flight: enough to keep the disk busy, whatever the size.
const GROUP: usize = 64;
const WINDOW: usize = 16;
/// A wrecked snapshot is not listed chunk by chunk.
const MAX_FINDINGS: usize = 100;

struct Nowhere(Check);

impl Sink for Nowhere {
    fn needs_hashes(&self) -> bool {
        self.0 == Check::Full
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn write_zeros(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}

/// Returns the damaged chunks, in the order of the index.
pub fn verify(loader: &Loader) -> Result<Vec<Damage>> {
    let count = loader.snapshot().chunk_count();
    loader
        .snapshot()
        .context
        .begin_phase("verify", loader.snapshot().index.chunks.iter().map(|chunk| u64::from(chunk.len)).sum());
    let groups = (0..count).step_by(GROUP).map(|first| first..count.min(first + GROUP));
    // A load reports one failure, so the chunks of a bad group are tried again singly.
    let bad_groups = find_damage(loader, groups)?;
    let bad_chunks = find_damage(loader, bad_groups.iter().flat_map(|(ids, _)| ids.clone()).map(|id| id..id + 1))?;
    // Storage that gave wrong bytes only once is still not to be trusted.
    let findings = if bad_chunks.is_empty() { bad_groups } else { bad_chunks };
    Ok(findings.into_iter().map(|(_, damage)| damage).collect())
}

/// Reads what a restore would, and fails where that would.
pub fn check_streams(loader: &Loader) -> Result<()> {
    let mut streams = loader.snapshot().streams().iter().filter(|(name, _)| !crate::store::is_tags_stream(name));
    streams.try_for_each(|(_, stream)| loader.load_and_wait(stream, 0..stream.len(), Nowhere(Check::Quick)))
}

/// The numbers of those among the wanted packs that have any damage, each with a place of it. One that its disk
/// cannot give counts too.
pub fn damaged_packs(loader: &Loader, is_wanted: impl Fn(&Pack) -> bool) -> Result<Vec<(u32, Damage)>> {
    let snapshot = loader.snapshot();
    let Index { packs, chunks, .. } = &snapshot.index;
    let start_of = |pack: usize| chunks.partition_point(|chunk| (chunk.pack as usize) < pack);
    let wanted = (0..packs.len()).filter(|pack| is_wanted(&packs[*pack]));
    let (mut groups, mut damaged) = (wanted.map(|pack| start_of(pack)..start_of(pack + 1)).peekable(), Vec::new());
    while groups.peek().is_some() {
        for (ids, error) in find_failures(loader, groups.by_ref(), Check::Quick)? {
            snapshot.context.check()?;
            let pack = chunks[ids.start].pack;
            let damage = error.downcast::<Damage>().or_else(|error| match snapshot.is_remote() {
                true => Err(error),
                false => Ok(Damage::new(&snapshot.pack_path(pack), 0, format!("{error:#}"))),
            });
            damaged.push((pack, damage?));
        }
    }
    Ok(damaged)
}

fn find_damage(loader: &Loader, groups: impl Iterator<Item = Range<usize>>) -> Result<Vec<(Range<usize>, Damage)>> {
    find_failures(loader, groups, Check::Full)?.into_iter().map(|(ids, error)| Ok((ids, error.downcast()?))).collect()
}

/// It ends early after a failure that is no damage.
fn find_failures(
    loader: &Loader,
    mut groups: impl Iterator<Item = Range<usize>>,
    check: Check,
) -> Result<Vec<(Range<usize>, anyhow::Error)>> {
    let (sender, outcomes) = unbounded();
    let (mut findings, mut in_flight) = (Vec::new(), 0);
    loop {
        while in_flight < WINDOW
            && findings.len() < MAX_FINDINGS
            && findings.iter().all(|(_, error): &(_, anyhow::Error)| error.is::<Damage>())
            && let Some(ids) = groups.next()
        {
            let mut stream = Stream::default();
            for id in ids.clone() {
                let len = loader.snapshot().index.chunks[id].len.into();
                stream.push(Extent { content: Content::Slice { chunk: id as ChunkId, offset: 0 }, len });
            }
            let sender = sender.clone();
            loader.load(&stream, 0..stream.len(), Priority::Background, Nowhere(check), move |outcome| {
                drop(sender.send((ids, outcome)))
            });
            in_flight += 1;
        }
        if in_flight == 0 {
            findings.sort_by_key(|(ids, _): &(Range<usize>, _)| ids.start);
            return Ok(findings);
        }
        in_flight -= 1;
        if let (ids, Err(error)) = outcomes.recv()? {
            findings.push((ids, error));
        }
    }
}
