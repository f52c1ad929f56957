//! Recognising a stored chunk at the pause for less than its BLAKE3 costs.
//!
//! The tag is GMAC under a key that never leaves this process. Whatever two different chunks hold,
//! the chance that their tags agree is below 2^-110. Tags are never stored.

use std::collections::HashMap;

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use parking_lot::Mutex;

use crate::store::format::stream::ChunkId;

pub type Tag = [u8; 16];

pub struct TagCache {
    key: LessSafeKey,
    known: Mutex<HashMap<Tag, ChunkId>>,
}

impl TagCache {
    /// None on a processor without the instructions that make it pay.
    pub fn new() -> Option<Self> {
        let key = UnboundKey::new(&AES_128_GCM, &crate::sys::files::random::<16>().ok()?).ok()?;
        is_x86_feature_detected!("pclmulqdq").then(|| Self { key: LessSafeKey::new(key), known: Mutex::default() })
    }

    /// One nonce serves, since nobody sees a tag.
    pub fn tag(&self, content: &[u8]) -> Option<Tag> {
        let tag =
            self.key.seal_in_place_separate_tag(Nonce::assume_unique_for_key([0; 12]), Aad::from(content), &mut []);
        tag.ok()?.as_ref().try_into().ok()
    }

    pub fn find(&self, tag: &Tag) -> Option<ChunkId> {
        self.known.lock().get(tag).copied()
    }

    pub fn learn(&self, tag: Tag, id: ChunkId) {
        self.known.lock().insert(tag, id);
    }
}
