//! A record of what reached storage and when it was synced, from which tests simulate power cuts.
//! Outside the tests nothing is recorded.

use std::path::Path;

#[cfg_attr(not(test), expect(dead_code))]
pub enum Event {
    Created,
    Linked,
    Removed,
    Renamed(String),
    Written {
        position: u64,
        bytes: Vec<u8>,
    },
    /// Its length or its layout has changed, and this is now all of it.
    Reshaped(Vec<u8>),
    /// A sync covers only what had ended when it began.
    SyncBegan,
    SyncEnded,
    EntriesSynced,
    AncestorsSynced,
}

#[cfg(not(test))]
pub(super) fn note(_: &Path, _: impl FnOnce() -> Event) {}

#[cfg(test)]
pub use recording::{note, record};

#[cfg(test)]
mod recording {
    use std::collections::BTreeMap;
    use std::path::PathBuf;

    use parking_lot::Mutex;

    use super::*;

    type History = Vec<(String, Event)>;

    static HISTORIES: Mutex<BTreeMap<PathBuf, History>> = Mutex::new(BTreeMap::new());

    pub fn note(path: &Path, event: impl FnOnce() -> Event) {
        for (directory, history) in HISTORIES.lock().iter_mut() {
            if let Ok(name) = path.strip_prefix(directory) {
                return history.push((name.display().to_string(), event()));
            }
        }
    }

    /// What `work` did in the directory, each event with its file's name.
    pub fn record(directory: &Path, work: impl FnOnce()) -> History {
        HISTORIES.lock().insert(directory.into(), Vec::new());
        work();
        HISTORIES.lock().remove(directory).unwrap()
    }
}
