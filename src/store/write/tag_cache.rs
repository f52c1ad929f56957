//! Recognising a stored chunk at the pause for less than its BLAKE3 costs.
//!
//! The tag is GMAC under a key that never leaves this process. Whatever two different chunks hold,
//! the chance that their tags agree is below 2^-110. Tags are never stored.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use parking_lot::Mutex;

use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::Buffer;
use crate::store::format::stream::ChunkId;

type Tag = [u8; 16];

pub struct TagCache {
    context: Context,
    key: LessSafeKey,
    known: Mutex<HashMap<Tag, ChunkId>>,
}

impl TagCache {
    /// None on a processor without the instructions that make it pay.
    pub fn new(context: &Context) -> Option<Self> {
        let key = UnboundKey::new(&AES_128_GCM, &crate::sys::files::random::<16>().ok()?).ok()?;
        is_x86_feature_detected!("pclmulqdq").then(|| Self {
            context: context.clone(),
            key: LessSafeKey::new(key),
            known: Mutex::default(),
        })
    }

    /// One nonce serves, since nobody sees a tag.
    fn tag(&self, content: &[u8]) -> Option<Tag> {
        let tag =
            self.key.seal_in_place_separate_tag(Nonce::assume_unique_for_key([0; 12]), Aad::from(content), &mut []);
        tag.ok()?.as_ref().try_into().ok()
    }

    /// The ids of a buffer's chunks. `store` gets the buffer with those that have not been seen.
    pub fn find_or_store(
        &self,
        buffer: Buffer,
        spans: &[Range<usize>],
        store: impl FnOnce(Buffer, &[Range<usize>]) -> Result<Vec<ChunkId>>,
    ) -> Result<Vec<ChunkId>> {
        let (mut ids, mut unseen, mut their_spans) = (vec![0; spans.len()], Vec::new(), Vec::new());
        for (number, span) in spans.iter().enumerate() {
            let tag = self.tag(&buffer[span.clone()]);
            if let Some(id) = tag.and_then(|tag| self.known.lock().get(&tag).copied()) {
                self.context.meter().add(Counter::Reused, span.len() as u64);
                ids[number] = id;
            } else {
                unseen.push((number, tag));
                their_spans.push(span.clone());
            }
        }
        for ((number, tag), id) in unseen.into_iter().zip(store(buffer, &their_spans)?) {
            self.known.lock().extend(tag.map(|tag| (tag, id)));
            ids[number] = id;
        }
        Ok(ids)
    }
}
