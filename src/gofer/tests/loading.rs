use parking_lot::Mutex;

use super::*;
use crate::gofer::load::Load;
use crate::store::tests::{loader, write};

/// Serves a state file of 5000 bytes and two pages, and returns what the server reported.
fn with_server(talk: impl FnOnce(&Client)) -> Vec<String> {
    let (directory, errors) = (scratch(), Mutex::new(Vec::new()));
    write(directory.path(), Default::default(), &[(STATE_FILE, &noise(1, 5000)), (PAGES_FILE, &noise(2, 8192))])
        .unwrap();
    let on_error = |error: anyhow::Error| errors.lock().push(format!("{error:#}"));
    let image = Load {
        allocates_zeros: false,
        first_pages: Default::default(),
        kind: Kind::Sandbox,
        loader: Arc::new(loader(directory.path()).unwrap()),
        on_client: &|_| (),
        on_error: &on_error,
    };
    talk_to(&image, talk);
    errors.lock().clone()
}

fn reads(reads: &[(u32, u64, Range<u64>)], min_completions: u32) -> Vec<u8> {
    let submission = |(id, offset, range): &(u32, u64, Range<u64>)| Submission {
        id: *id,
        client_file: 0,
        offset: *offset,
        ranges: vec![range.clone()],
    };
    encode(
        &Request { min_completions, finalize: false, submissions: reads.iter().map(submission).collect() },
        Direction::Read,
    )
}

#[test]
fn reads_across_and_past_the_end_say_so() {
    let memory = file_with(&[0xee; 12288]);
    let errors = with_server(|client| {
        let request = reads(&[(0, 0, 0..4096), (1, 4096, 4096..8192), (2, 8192, 8192..12288)], 3);
        let (errno, mut completions) = round_trip(&client.open(STATE_FILE, Direction::Read, &memory), &request, 3);
        completions.sort();
        assert_eq!((errno, completions), (0, vec![[0, 4096, 0], [1, 904, -1], [2, 0, -1]]));
    });
    let mut found = Vec::new();
    std::io::Read::read_to_end(&mut &memory, &mut found).unwrap();
    assert!(errors.is_empty() && found == [noise(1, 5000), vec![0xee; 7288]].concat());
}

#[test]
fn bad_requests_are_fatal_for_their_file() {
    for (request, count, words) in [
        (reads(&[(0, 0, 0..10), (0, 0, 10..20)], 1), 2, "reused the id"),
        (reads(&[(0, 0, 0..10), (1, 10, 9..20)], 1), 2, "overlap"),
        (reads(&[(0, 0, u64::MAX - 1..u64::MAX)], 1), 1, "outside its file"),
        (reads(&[(0, 0, 0..10)], 2), 1, "waits for more"),
        (reads(&[(4, 0, 0..10)], 1), 1, "out of range"),
        (reads(&[(0, 0, 4000..4097)], 1), 1, "outside its file"),
        (reads(&[(0, u64::MAX, 0..10)], 1), 1, "negative"),
        (reads(&[], 0), u32::MAX, "submissions"),
    ] {
        let errors = with_server(|client| {
            assert_eq!(
                round_trip(&client.open(STATE_FILE, Direction::Read, &file_with(&[1; 4096])), &request, count),
                (EIO, Vec::new())
            );
            client.call("Close", json!({"handle": 0}), &[]).unwrap();
        });
        assert!(errors[0].contains(words), "{errors:?}");
    }
}

#[test]
fn bad_calls_are_refused_and_the_server_goes_on() {
    with_server(|client| {
        let memory = file_with(&[1; 4096]);
        client.open(STATE_FILE, Direction::Read, &memory);
        let register =
            |size, writable, settings| json!({"handle": 0, "size": size, "writable": writable, "settings": settings});
        for (method, argument, words) in [
            ("Open", json!({"path": "../manifest.json", "mode": 1}), "not a file of a checkpoint"),
            ("Open", json!({"path": PAGES_FILE, "mode": 2}), "mode 2"),
            ("Open", json!({"path": STATE_FILE, "mode": 1}), "opened before"),
            ("Open", json!({"path": PAGES_METADATA_FILE, "mode": 1}), "lacks the stream"),
            ("Open", json!({"path": "multitar.img", "mode": 1}), "not a file of a checkpoint"),
            ("Open", json!(7), "invalid type"),
            ("RegisterClientFile", register(4097, true, json!(null)), "smaller than"),
            ("RegisterClientFile", register(4096, false, json!(null)), "wrong direction"),
            (
                "RegisterClientFile",
                register(4096, true, json!([{"Start": 0, "End": 8192, "Property": 1}])),
                "invalid setting",
            ),
            ("Close", json!({"handle": 9}), "no such"),
            ("Format", json!({}), "unknown method"),
        ] {
            let refusal = client.call(method, argument, &[memory.as_fd()]).unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
        assert!(client.call("RegisterClientFile", register(4096, true, json!(null)), &[]).is_err());
        client.call("Close", json!({"handle": 0}), &[]).unwrap();
    });
}

#[test]
fn memory_that_is_truncated_in_use_fails_the_read() {
    let errors = with_server(|client| {
        let memory = file_with(&[0; 8192]);
        let window = client.open(PAGES_FILE, Direction::Read, &memory);
        memory.set_len(0).unwrap();
        assert_eq!(round_trip(&window, &reads(&[(0, 0, 0..8192)], 1), 1), (0, vec![[0, 0, EIO]]));
    });
    assert!(errors[0].contains("has shrunk"), "{errors:?}");
}

#[test]
fn a_window_that_is_rewritten_while_it_is_read_never_lets_a_bad_range_through() {
    let memory = file_with(&[0xee; 8192]);
    let mut refusals = 0;
    for _ in 0..50 {
        let errors = with_server(|client| {
            let (window, done) =
                (client.open(STATE_FILE, Direction::Read, &memory), std::sync::atomic::AtomicBool::new(false));
            std::thread::scope(|scope| {
                // The end of the range.
                scope.spawn(|| {
                    [100u64, 1 << 20]
                        .iter()
                        .cycle()
                        .take_while(|_| !done.load(SeqCst))
                        .for_each(|end| window.write(56, &end.to_ne_bytes()))
                });
                (0..10_000).find(|_| round_trip(&window, &reads(&[(0, 0, 0..100)], 1), 1).0 != 0);
                done.store(true, SeqCst);
            });
        });
        assert!(errors.iter().all(|error| error.contains("outside its file")), "{errors:?}");
        refusals += errors.len();
    }
    let mut found = Vec::new();
    std::io::Read::read_to_end(&mut &memory, &mut found).unwrap();
    assert!(refusals > 0 && found == [noise(1, 100), vec![0xee; 8092]].concat());
}

#[test]
fn floods_are_cut_off() {
    let errors = with_server(|client| {
        let window = client.open(STATE_FILE, Direction::Read, &file_with(&[1; 4096]));
        assert!((0..20_000).any(|_| round_trip(&window, &reads(&[], 0), 0).0 == EIO));
    });
    assert!(errors[0].contains("floods"), "{errors:?}");
    for (start, repeated, words) in
        [("", r#"{"method":"x","arg":0}"#, "unknown method"), (r#"{"method":""#, "aaaaaaaaaaaaaaaa", "oversized")]
    {
        let errors = with_server(|client| {
            let (mut socket, burst) = (&client.0, repeated.repeat(1000));
            socket.write_all(start.as_bytes()).unwrap();
            assert!((0..10_000).any(|_| socket.write_all(burst.as_bytes()).is_err()));
        });
        assert!(errors.len() <= 32 && errors[0].contains(words), "{errors:?}");
    }
}
