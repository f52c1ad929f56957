//! Reading a paused sandbox's memory through a mapping, which costs small pages a quarter of what `pread` does.

use std::fs::File;
use std::io;

use crate::store::Source;
use crate::sys::shared_memory::{Advice, SharedMemory};
use crate::sys::{self, bus_errors, files};

/// With more, `pread` keeps up with any disk, and each unmapping would interrupt them all.
const MAX_CORES: usize = 4;

/// Only for ranges that have data, since reading a hole would allocate it.
pub struct MappedSource(SharedMemory);

impl MappedSource {
    /// None where `pread` is the better way. Without the handler, the sandbox could end us by truncating its file.
    pub fn new(file: &File) -> Option<Self> {
        let suits = sys::cores() <= MAX_CORES && bus_errors::is_installed() && files::is_on_tmpfs(file);
        suits.then(|| SharedMemory::map(file, file.metadata()?.len() as usize))?.ok().map(Self)
    }
}

impl Source for MappedSource {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn fill(&self, bytes: &mut [u8], position: u64) -> io::Result<()> {
        let (Self(memory), span) = (self, position as usize..position as usize + bytes.len());
        if span.end > memory.len() {
            return Err(io::Error::other("the file has grown"));
        }
        // Where this fails, the copy faults the pages in, or fails too.
        let _ = memory.advise(span.clone(), Advice::Map);
        let outcome = memory.try_read(span.start, bytes).map_err(|_| io::Error::other("the file has shrunk"));
        let _ = memory.advise(span, Advice::Unmap);
        outcome
    }
}
