//! Where a stream's bytes come from when it is stored.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::Snapshot;
use crate::sys::files;

/// A pass reads each byte at most once, from several threads and in any order, into a buffer of its own.
/// So the bytes may change meanwhile, and need not be there a second time.
pub trait Source: Sync {
    fn size(&self) -> io::Result<u64>;

    /// Ascending, and page-aligned but for the last end. The rest is zeros, and is not read.
    fn data_ranges(&self) -> io::Result<Vec<Range<u64>>> {
        Ok(std::iter::once(0..self.size()?).collect())
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> io::Result<()>;
}

/// By `pread`, because reading a hole through a mapping would allocate it.
impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn data_ranges(&self) -> io::Result<Vec<Range<u64>>> {
        files::data_ranges(self)
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> io::Result<()> {
        let is_whole = files::read_up_to(self, bytes, position)? == bytes.len();
        if is_whole { Ok(()) } else { Err(io::Error::other("the file has shrunk")) }
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(position as usize..).unwrap_or_default(), bytes)
    }
}

/// A stream of another snapshot, by its name.
impl Source for (&Snapshot, &str) {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.stream(self.1).map_err(io::Error::other)?.len())
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> io::Result<()> {
        self.0.read_into(self.1, position, bytes).map_err(io::Error::other)
    }
}
