//! Where a stream's bytes go when it is loaded. Only verified bytes reach a sink, unless it verifies them itself.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;

/// Positions count from the start of the loaded range. Calls come from
/// several threads, in any order, and overlap only to repeat the same bytes.
pub trait Sink: Send + Sync {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()>;

    fn write_zeros(&self, range: Range<u64>) -> Result<()>;

    /// Whether its owner compares what it has got with `Snapshot::block_hashes` before any of it is used.
    fn verifies_itself(&self) -> bool {
        false
    }

    /// Whether each chunk is to be checked against its hash too, and not only against its checksum.
    fn needs_hashes(&self) -> bool {
        false
    }

    /// Once this fails, what has not been read yet is not.
    fn check_wanted(&self) -> Result<()> {
        Ok(())
    }
}

/// An empty file that takes a whole stream.
pub struct NewFile(pub File);

impl Sink for NewFile {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all_at(bytes, position)?)
    }

    fn write_zeros(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}
