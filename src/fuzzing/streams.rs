//! The streams that runsnap itself reads from a snapshot: page tags, and the list of GPU memory.

use std::sync::Arc;

use anyhow::Result;

use crate::context::Context;
use crate::gpu::hand_over::{MEMORY_STREAM, table};
use crate::store::format::chunk::Chunk;
use crate::store::format::index::Index;
use crate::store::format::stream::{Content, Extent, Stream};
use crate::store::{Manifest, Pack, PackName, Part, RemotePacks, Snapshot};
use crate::sys::PAGE;

const PAGES: u64 = 4;

struct InMemory(Vec<u8>);

impl RemotePacks for InMemory {
    fn read(&self, parts: &mut [Part], _: bool) -> Result<()> {
        for Part { offset, bytes, .. } in parts {
            bytes.copy_from_slice(&self.0[*offset as usize..][..bytes.len()]);
        }
        Ok(())
    }
}

/// A count, that many extents of memory in three bytes each, and then the start of the stream to parse.
pub fn streams(bytes: &[u8]) {
    let Some((extents, start)) =
        bytes.split_first().and_then(|(count, rest)| rest.split_at_checked(3 * usize::from(*count)))
    else {
        return;
    };
    let (mut content, len, mut memory) = (start.to_vec(), PAGES * PAGE as u64, Stream::default());
    content.resize(len as usize, 0);
    for &[place, size, shift] in extents.as_chunks().0 {
        let (offset, size) = (u64::from(place) * 64, (u64::from(size) + 1) << (shift % 40));
        memory.push(match shift < 128 {
            true => Extent { content: Content::Slice { chunk: 0, offset: offset as u32 }, len: size.min(len - offset) },
            false => Extent { content: Content::Zeros, len: size },
        });
    }
    let whole = |len| {
        let mut stream = Stream::default();
        stream.push(Extent { content: Content::Slice { chunk: 0, offset: 0 }, len });
        stream
    };
    let list = whole(len.min(start.len() as u64));
    let streams =
        [("pages.img", memory.clone()), ("pages.img.tags", whole(len)), (MEMORY_STREAM, memory), ("gpu-pieces", list)];
    let streams = streams.into_iter().map(|(name, stream)| (name.into(), stream)).collect();
    let index =
        Index { packs: vec![Pack { name: PackName(1), len }], chunks: vec![Chunk::of(&content)], streams }.encode();
    let (manifest, reach) = (Manifest::new(&index, Default::default(), Default::default()), |_: &[Pack]| {
        Ok(Arc::new(InMemory(content)) as _)
    });
    let Ok(snapshot) = Snapshot::remote(&Context::default(), "s3://b/x".into(), manifest, &index, reach) else {
        return;
    };
    let _ = crate::store::check_tags(&snapshot);
    assert!(table::read(&snapshot).iter().flatten().all(|entry| table::is_valid_len(entry.len)));
}
