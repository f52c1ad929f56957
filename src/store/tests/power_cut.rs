//! Power cuts, simulated from the disk engine's history: what was synced stays, and any subset of
//! the rest reaches the disk, in any order and perhaps in part.

use std::collections::BTreeMap;
use std::fs;

use super::*;
use crate::disk::Restrictions;
use crate::disk::history::{Event, record};
use crate::sys::MIB;

struct Dice(blake3::OutputReader);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        usize::from_le_bytes(bytes) % limit
    }
}

/// The contents of the file that `history[0]` created.
fn contents(history: &[(String, Event)], dice: &mut Dice) -> Vec<u8> {
    let name = &history[0].0;
    let own = history[1..].iter().filter(|(file, _)| file == name).map(|(_, event)| event);
    let own: Vec<_> = own.take_while(|event| !matches!(event, Event::Created)).collect();
    // With syncs that overlap, the one that began first is the safe one to count.
    let ended = own.iter().filter(|event| matches!(event, Event::SyncEnded)).count();
    let beginnings = own.iter().enumerate().filter(|(_, event)| matches!(event, Event::SyncBegan));
    let (synced, unsynced) = own.split_at(beginnings.take(ended).last().map_or(0, |(at, _)| at));
    let mut unsynced = unsynced.to_vec();
    let mut survivors: Vec<_> = synced.iter().map(|event| (*event, false)).collect();
    for _ in 0..dice.below(unsynced.len() + 1) {
        survivors.push((unsynced.swap_remove(dice.below(unsynced.len())), dice.below(3) == 0));
    }
    let mut file = Vec::new();
    for (event, is_torn) in survivors {
        match event {
            Event::Reshaped(all) => file.clone_from(all),
            Event::Written { position, bytes } => {
                let (start, len) =
                    (*position as usize, if is_torn { dice.below(bytes.len() + 1) } else { bytes.len() });
                file.resize(file.len().max(start + len), 0);
                file[start..start + len].copy_from_slice(&bytes[..len]);
            }
            _ => {}
        }
    }
    file
}

/// Writes out what a disk could hold if the power failed after this history.
fn replay(history: &[(String, Event)], parent: &Path, target: &Path, dice: &mut Dice) {
    let synced = history.iter().rposition(|(_, event)| matches!(event, Event::EntriesSynced)).unwrap_or(0);
    // Each name with the place in the history at which its file began.
    let (mut in_memory, mut on_disk) = (BTreeMap::new(), BTreeMap::new());
    for (at, (name, event)) in history.iter().enumerate() {
        let changes = match event {
            Event::Created | Event::Linked => vec![(name, Some(at))],
            Event::Removed => vec![(name, None)],
            Event::Renamed(new) => vec![(new, in_memory[name]), (name, None)],
            _ => continue,
        };
        in_memory.extend(changes.clone());
        on_disk.extend(changes.into_iter().filter({
            let survives = at < synced || dice.below(2) == 0;
            move |_| survives
        }));
    }
    if history.iter().any(|(_, event)| matches!(event, Event::AncestorsSynced)) || dice.below(8) > 0 {
        for (name, began) in on_disk.into_iter().filter_map(|(name, began)| Some((name, began?))) {
            match history[began].1 {
                Event::Linked => fs::hard_link(parent.join(name), target.join(name)).unwrap(),
                _ => fs::write(target.join(name), contents(&history[began..], dice)).unwrap(),
            }
        }
    }
}

#[test]
fn a_power_cut_leaves_no_snapshot_or_a_whole_one_and_spares_the_parent() {
    for (seed, restrictions) in
        [Restrictions::default(), Restrictions { threads: true, buffered: true, direct: false }].into_iter().enumerate()
    {
        let (root, mut dice) = (scratch(), Dice(blake3::Hasher::new().update(&[seed as u8]).finalize_xof()));
        let [parent, child] = ["parent", "child"].map(|name| root.path().join(name));
        let old = noise(1, 4 * MIB);
        write(&parent, Options::default(), &[("pages", &old)]).unwrap();
        let new = [&old[..7 * MIB / 2], &noise(2, 4 * MIB)].concat();
        let mut history = record(&child, || {
            let parent = Some(
                Parent::new(Snapshot::open(&Context::default(), &parent).unwrap(), ParentCheck::Rolling, restrictions)
                    .unwrap(),
            );
            let writer =
                Writer::create(&Context::default(), &child, Options { restrictions, parent, ..Options::default() })
                    .unwrap();
            // A pre-copy that ends up unused, so that a pack is cut.
            writer
                .scan(&file_with(&noise(3, MIB)), std::slice::from_ref(&(0..MIB as u64)), 1, &CancellationToken::new())
                .unwrap();
            writer.add_source("pages", &file_with(&new), &CancellationToken::new()).unwrap();
            writer.publish(RawFacts::new()).unwrap();
        });
        let is_linked =
            |name: &String| history.iter().any(|(file, event)| file == name && matches!(event, Event::Linked));
        assert!(history.iter().any(|(name, _)| is_linked(name)));
        assert!(
            !history
                .iter()
                .any(|(name, event)| is_linked(name) && matches!(event, Event::Written { .. } | Event::Reshaped(_)))
        );

        // Whether there is a snapshot, and if so, whether it is whole.
        let mut cut = |history: &[(String, Event)]| {
            let disk = tempfile::tempdir_in(&root).unwrap();
            replay(history, &parent, disk.path(), &mut dice);
            let is_whole = || {
                read(disk.path(), "pages").is_ok_and(|found| found == new)
                    && verify(&loader(disk.path()).unwrap()).unwrap().is_empty()
            };
            disk.path().join(MANIFEST_FILE).exists().then(is_whole)
        };
        for len in (0..history.len()).cycle().take(6 * history.len()) {
            assert_ne!(cut(&history[..len]), Some(false), "after {len} of {} events", history.len());
        }
        assert!((0..10).all(|_| cut(&history) == Some(true)), "it was not durable when it was reported");
        assert!(read(&parent, "pages").unwrap() == old);

        // The simulation does find a missing sync.
        history.retain(|(name, event)| !(name.ends_with(".pack") && matches!(event, Event::SyncEnded)));
        assert!((0..20).any(|_| cut(&history) == Some(false)));
    }
}
