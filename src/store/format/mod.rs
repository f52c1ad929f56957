//! What is on disk. docs/internals/format.md describes it.

pub mod block;
pub mod chunk;
pub mod chunker;
pub mod codec;
pub mod index;
pub mod manifest;
pub mod page_tags;
pub mod stream;
