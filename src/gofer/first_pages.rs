//! Learning which chunks a restored sandbox waits for, so that the next restore of its family reads those first.
//!
//! The lists are files in the state directory. Families may share one, which costs only the head start, and so
//! there is a fixed number of them and none has to be removed.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};

use parking_lot::Mutex;

use crate::context::Context;
use crate::store::ChunkKey;
use crate::sys::PAGE;
use crate::sys::files::read_up_to;

const FILES: u16 = 4096;
const MAX_CHUNKS: usize = PAGE / size_of::<ChunkKey>();

#[derive(Default)]
pub struct FirstPages {
    file: Option<File>,
    /// From earlier restores, the latest first.
    pub learned: Vec<ChunkKey>,
    awaited: Mutex<Vec<ChunkKey>>,
}

impl FirstPages {
    /// Without its file, nothing is learned.
    pub fn open(context: &Context, family: Option<&str>) -> Self {
        let open = |family: &str| {
            let directory = context.settings().state_directory()?.join("first-pages");
            let number = u16::from_le_bytes(blake3::hash(family.as_bytes()).as_bytes().as_chunks().0[0]) % FILES;
            DirBuilder::new().recursive(true).mode(0o711).create(&directory)?;
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(directory.join(number.to_string()))?;
            let mut bytes = [0; PAGE];
            let len = read_up_to(&file, &mut bytes, 0)?;
            std::io::Result::Ok(Self {
                file: Some(file),
                learned: bytes[..len].as_chunks().0.into(),
                ..Self::default()
            })
        };
        family.and_then(|family| open(family).ok()).unwrap_or_default()
    }

    pub fn note(&self, chunks: impl Iterator<Item = ChunkKey>) {
        add(&mut self.awaited.lock(), chunks);
    }

    /// A wait for a page that is being read already cannot be seen, so the earlier lists count too.
    pub fn save(&self) {
        let mut all = self.awaited.lock().clone();
        add(&mut all, self.learned.iter().copied());
        let _ = self.file.as_ref().filter(|_| all != self.learned).map(|file| file.write_all_at(all.as_flattened(), 0));
    }
}

fn add(list: &mut Vec<ChunkKey>, chunks: impl Iterator<Item = ChunkKey>) {
    for chunk in chunks {
        if list.len() == MAX_CHUNKS {
            return;
        } else if !list.contains(&chunk) {
            list.push(chunk);
        }
    }
}
