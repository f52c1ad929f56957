//! Streams of equal blocks, for memory that is hashed where it lies and never cut by its content.

use std::sync::LazyLock;

use crate::sys::KIB;

/// Each block is one whole chunk, or zeros.
pub const BLOCK: usize = 512 * KIB;

pub type Hash = [u8; 32];

pub static HASH_OF_ZEROS: LazyLock<Hash> = LazyLock::new(|| blake3::hash(&vec![0; BLOCK]).into());
