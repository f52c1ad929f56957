//! Learning which chunks a restored sandbox waits for, so that the next restore of its family reads those first.
//!
//! Each list is a page of one file in the state directory. Families may share a page, which costs only the head
//! start, and so the file has a fixed size and nothing has to be removed.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;

use crate::context::Context;
use crate::store::ChunkKey;
use crate::sys::PAGE;
use crate::sys::files::open_state_file;

const LISTS: u64 = 4096;
const MAX_CHUNKS: usize = PAGE / size_of::<ChunkKey>();

#[derive(Default)]
pub struct FirstPages {
    /// With the position of this family's list.
    file: Option<(File, u64)>,
    /// From earlier restores, the latest first.
    pub learned: Vec<ChunkKey>,
    awaited: Mutex<Vec<ChunkKey>>,
}

impl FirstPages {
    /// Without its file, nothing is learned.
    pub fn open(context: &Context, family: Option<&str>) -> Self {
        let open = |family: &str| {
            let directory = context.settings().state_directory()?;
            let number = u64::from_le_bytes(blake3::hash(family.as_bytes()).as_bytes().as_chunks().0[0]) % LISTS;
            let file = open_state_file(&directory, "first-pages")?;
            let (mut bytes, position) = ([0; PAGE], number * PAGE as u64);
            file.set_len(LISTS * PAGE as u64).and_then(|()| file.read_exact_at(&mut bytes, position))?;
            let learned = bytes.as_chunks().0.iter().copied().filter(|key| *key != ChunkKey::default()).collect();
            std::io::Result::Ok(Self { file: Some((file, position)), learned, ..Self::default() })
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
        let _ = self
            .file
            .as_ref()
            .filter(|_| all != self.learned)
            .map(|(file, position)| file.write_all_at(all.as_flattened(), *position));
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
