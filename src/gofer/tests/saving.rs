use super::*;
use crate::gofer::save::{Save, SaveObserver};
use crate::store::Writer;

struct NoObserver;

impl SaveObserver for NoObserver {
    fn paused(&self) -> Result<()> {
        Ok(())
    }
}

fn new_save(directory: &std::path::Path) -> Save {
    let writer = Arc::new(Writer::create(&Context::default(), directory, Default::default()).unwrap());
    Save { kind: Kind::Sandbox, writer, observer: Arc::new(NoObserver) }
}

/// Sends each list of ranges as one write, then finalizes. Says whether all of that has succeeded.
fn write_file(window: &SharedMemory, writes: &[&[(u64, u64)]]) -> bool {
    let send = |submissions: Vec<Submission>| {
        let (count, finalize) = (submissions.len() as u32, submissions.is_empty());
        let request = encode(&Request { min_completions: count, finalize, submissions }, Direction::Write);
        let (errno, completions) = round_trip(window, &request, count);
        errno == 0 && completions.iter().all(|[.., errno]| *errno == 0)
    };
    let write = |ranges: &&[(u64, u64)]| Submission {
        id: 0,
        client_file: 0,
        offset: 0,
        ranges: ranges.iter().map(|(start, end)| *start..*end).collect(),
    };
    writes.iter().all(|ranges| send(vec![write(ranges)])) && send(Vec::new())
}

/// Why the save of one file has failed.
fn failure(name: &str, writes: &[&[(u64, u64)]], truncate: bool) -> Option<String> {
    let (directory, memory) = (scratch(), file_with(&noise(1, 16384)));
    let save = new_save(directory.path());
    talk_to(&save, |client| {
        let window = client.open(name, Direction::Write, &memory);
        if truncate {
            memory.set_len(4096).unwrap();
        }
        assert_eq!(write_file(&window, writes), save.writer.has_stream(name));
    });
    save.writer.check().err().map(|error| error.to_string())
}

#[test]
fn only_what_precedes_the_save_counts_as_early_whichever_file_comes_first() {
    for names in [[STATE_FILE, PAGES_FILE], [PAGES_FILE, STATE_FILE]] {
        let directory = scratch();
        let save = new_save(directory.path());
        save.writer.add_source("early", &file_with(&noise(9, 8192)), &Default::default()).unwrap();
        for (seed, name) in (1..).zip(names) {
            save.writer.await_writes();
            let memory = file_with(&noise(seed, 16384));
            talk_to(&save, |client| {
                assert!(write_file(&client.open(name, Direction::Write, &memory), &[&[(0, 16384)]]))
            });
        }
        assert_eq!(save.writer.publish(Default::default()).unwrap().early_bytes, 8192, "{names:?}");
    }
}

#[test]
fn bad_writes_fail_the_save() {
    assert_eq!(failure(PAGES_FILE, &[&[(0, 4096), (8192, 16384)]], false), None);
    for (name, writes, truncate, words) in [
        (PAGES_FILE, &[&[(0, 8192), (4096, 12288)][..]][..], false, "overlap"),
        (PAGES_FILE, &[&[(0, 16384)], &[(0, 4096)]], false, "more pages than it has"),
        (PAGES_FILE, &[&[(1, 4096)]], false, "part of a page"),
        (PAGES_FILE, &[&[(8192, 4096)]], false, "empty or outside"),
        (PAGES_FILE, &[&[(0, 16384)]], true, "has shrunk"),
        (STATE_FILE, &[&[(0, 16384)]], true, "has shrunk"),
    ] {
        let found = failure(name, writes, truncate).unwrap();
        assert!(found.contains(words), "{found}");
    }
}
