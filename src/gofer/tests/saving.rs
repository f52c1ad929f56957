use super::*;
use crate::gofer::save::{Save, SaveObserver};
use crate::store::Writer;

struct NoObserver;

impl SaveObserver for NoObserver {
    fn paused(&self) -> Result<()> {
        Ok(())
    }
}

/// Sends each list of ranges as one write, then finalizes. Returns why the save has failed.
fn failure(name: &str, writes: &[&[(u64, u64)]], truncate: bool) -> Option<String> {
    let (directory, memory) = (scratch(), file_with(&noise(1, 16384)));
    let writer = Arc::new(Writer::create(&Context::default(), directory.path(), Default::default()).unwrap());
    talk_to(&Save { kind: Kind::Sandbox, writer: writer.clone(), observer: Arc::new(NoObserver) }, |client| {
        let window = client.open(name, Direction::Write, &memory);
        if truncate {
            memory.set_len(4096).unwrap();
        }
        let send = |submissions: Vec<Submission>| {
            let (count, finalize) = (submissions.len() as u32, submissions.is_empty());
            let (errno, completions) = round_trip(
                &window,
                &encode(&Request { min_completions: count, finalize, submissions }, Direction::Write),
                count,
            );
            errno == 0 && completions.iter().all(|[.., errno]| *errno == 0)
        };
        let write = |ranges: &&[(u64, u64)]| Submission {
            id: 0,
            client_file: 0,
            offset: 0,
            ranges: ranges.iter().map(|(start, end)| *start..*end).collect(),
        };
        let succeeded = writes.iter().all(|ranges| send(vec![write(ranges)])) && send(Vec::new());
        assert_eq!(succeeded, writer.has_stream(name));
    });
    writer.check().err().map(|error| error.to_string())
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
