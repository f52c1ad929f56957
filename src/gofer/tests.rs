//! The decoders against generated input, and the server against a client that misbehaves.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::datagram::{Request, decode};
use super::load::Load;
use super::urpc::Connection;
use super::*;
use crate::store::tests::{file_with, loader, noise, scratch, seeded, write};
use crate::sys::descriptors;
use crate::sys::shared_memory::SharedMemory;

const LIMITS: Limits = Limits { io_bytes: 4000, ranges: 4, parallel: 8 };
const SIZES: [u64; 2] = [10_000, 20_000];

fn encode(request: &Request, direction: Direction) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<u8>>();
    let mut bytes = words(
        &[request.min_completions, request.finalize.into(), 7, 7][..if direction == Direction::Read { 2 } else { 4 }],
    );
    for Submission { id, client_file, offset, ranges } in &request.submissions {
        let (file, count) = (*client_file as u32, ranges.len() as u32);
        bytes.extend(match direction {
            Direction::Read => words(&[*id, 7, *offset as u32, (offset >> 32) as u32, file, count]),
            Direction::Write => words(&[*id, file, count, 7]),
        });
        bytes.extend(ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_ne_bytes));
    }
    bytes
}

fn decode_bytes(bytes: &[u8], count: u32, direction: Direction) -> Result<Request> {
    let copy =
        |offset, out: &mut [u8]| bytes.get(offset..offset + out.len()).map(|part| out.copy_from_slice(part)).is_some();
    decode(copy, count, direction, LIMITS, &SIZES)
}

fn requests() -> impl Strategy<Value = (bool, Vec<Submission>)> {
    let ranges = prop::collection::vec((0..9000u64, 1..=1000u64).prop_map(|(start, len)| start..start + len), 1..=4);
    any::<bool>().prop_flat_map(move |reading| {
        let submission = (0..8u32, 0..2usize, 0..if reading { 1u64 << 62 } else { 1 }, ranges.clone());
        let submission =
            submission.prop_map(|(id, client_file, offset, ranges)| Submission { id, client_file, offset, ranges });
        (Just(reading), prop::collection::vec(submission, 0..=8))
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_request_decodes_to_itself_and_an_altered_one_stays_within_the_limits(
        (reading, submissions) in requests(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        extra in 0..3u32,
    ) {
        let direction = if reading { Direction::Read } else { Direction::Write };
        let (count, request) = (submissions.len() as u32, Request { min_completions: 1, finalize: !reading && extra == 1, submissions });
        let mut bytes = encode(&request, direction);
        prop_assert_eq!(decode_bytes(&bytes, count, direction).unwrap(), request);
        prop_assert!(decode_bytes(&bytes[..bytes.len() - 1], count, direction).is_err());

        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        for Submission { id, client_file, offset, ranges } in decode_bytes(&bytes, count + extra / 2, direction).into_iter().flat_map(|r| r.submissions) {
            prop_assert!(id < 8 && offset < 1 << 63 && (1..=4).contains(&ranges.len()) && crate::ranges::total(&ranges) <= 4000);
            prop_assert!(ranges.iter().all(|range| range.start < range.end && range.end <= SIZES[client_file]));
        }
    }

    #[test]
    fn calls_are_found_wherever_the_stream_is_split(paths in prop::collection::vec(".*", 1..4), piece in 1..40usize, garbage in ".{0,20}") {
        let (mut client, server) = UnixStream::pair().unwrap();
        let text: String = paths.iter().map(|path| json!({"method": "M", "arg": {"path": path}}).to_string()).collect();
        let sender = std::thread::spawn(move || format!("{text}]{garbage}").as_bytes().chunks(piece).try_for_each(|part| client.write_all(part)));
        let mut connection = Connection::new(&server);
        for path in paths {
            let call = connection.receive().unwrap().unwrap();
            prop_assert_eq!(serde_json::from_str::<Value>(call.arg.get()).unwrap(), json!({"path": path}));
        }
        prop_assert!(connection.receive().is_err());
        sender.join().unwrap().unwrap();
    }
}

struct Client(UnixStream);

impl Client {
    fn call(&self, method: &str, argument: Value, passed: &[BorrowedFd]) -> Result<(Value, Option<File>), String> {
        let call = json!({"method": format!("AsyncFileServer.{method}"), "arg": argument});
        descriptors::send(&self.0, call.to_string().as_bytes(), passed).unwrap();
        let mut bytes = [0; 4096];
        let mut received = descriptors::receive(&self.0, &mut bytes).unwrap();
        let reply: Value = serde_json::from_slice(&bytes[..received.count]).unwrap();
        if reply["success"] == true {
            Ok((reply["result"].clone(), received.passed.pop().map(File::from)))
        } else {
            Err(reply["err"].to_string())
        }
    }

    /// Opens the state file for reading into `memory`, and returns its window after the handshake.
    fn open(&self, memory: &File) -> SharedMemory {
        let (result, file) = self.call("Open", json!({"path": STATE_FILE, "mode": 1}), &[]).unwrap();
        assert!(file.as_ref().unwrap().set_len(0).is_err(), "the window can be truncated");
        let window =
            SharedMemory::map(&file.unwrap(), result["packet_window_length"].as_u64().unwrap() as usize).unwrap();
        let size = memory.metadata().unwrap().len();
        self.call(
            "RegisterClientFile",
            json!({"handle": 0, "size": size, "writable": true, "settings": null}),
            &[memory.as_fd()],
        )
        .unwrap();
        exchange(&window, b"{}\n", 3);
        window
    }
}

/// Returns the reply's errno and its completions.
fn exchange(window: &SharedMemory, datagram: &[u8], count: u32) -> (i32, Vec<[i32; 3]>) {
    window.write(16, datagram);
    window.word(4).store(count, SeqCst);
    window.word(0).store(1, SeqCst);
    window.wake(0);
    while window.word(0).load(SeqCst) == 1 {
        window.wait(0, 1, std::time::Duration::from_secs(1));
    }
    let word = |offset| window.word(offset).load(SeqCst) as i32;
    (word(16), (0..word(4) as usize).map(|number| [0, 4, 8].map(|field| word(24 + 12 * number + field))).collect())
}

/// Serves a state file of 5000 bytes, and returns what the server reported.
fn with_server(talk: impl FnOnce(&Client)) -> Vec<String> {
    let (directory, errors) = (scratch(), Mutex::new(Vec::new()));
    write(directory.path(), Default::default(), &[(STATE_FILE, &noise(1, 5000))]).unwrap();
    let on_error = |error: anyhow::Error| errors.lock().push(format!("{error:#}"));
    let image = Load { loader: Arc::new(loader(directory.path()).unwrap()), on_client: &|_| (), on_error: &on_error };
    let (client, server) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| serve(&server, &image));
        talk(&Client(client));
    });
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
        let (errno, mut completions) = exchange(&client.open(&memory), &request, 3);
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
        (reads(&[(0, 0, 0..10)], 2), 1, "waits for more"),
        (reads(&[(4, 0, 0..10)], 1), 1, "out of range"),
        (reads(&[(0, 0, 4000..4097)], 1), 1, "outside its file"),
        (reads(&[(0, u64::MAX, 0..10)], 1), 1, "negative"),
        (reads(&[], 0), u32::MAX, "submissions"),
    ] {
        let errors = with_server(|client| {
            assert_eq!(exchange(&client.open(&file_with(&[1; 4096])), &request, count), (nix::libc::EIO, Vec::new()));
            client.call("Close", json!({"handle": 0}), &[]).unwrap();
        });
        assert!(errors[0].contains(words), "{errors:?}");
    }
}

#[test]
fn bad_calls_are_refused_and_the_server_goes_on() {
    with_server(|client| {
        let memory = file_with(&[1; 4096]);
        client.open(&memory);
        let register =
            |size, writable, settings| json!({"handle": 0, "size": size, "writable": writable, "settings": settings});
        for (method, argument, words) in [
            ("Open", json!({"path": "../manifest.json", "mode": 1}), "not a file of a checkpoint"),
            ("Open", json!({"path": PAGES_FILE, "mode": 2}), "mode 2"),
            ("Open", json!({"path": STATE_FILE, "mode": 1}), "opened before"),
            ("Open", json!({"path": PAGES_FILE, "mode": 1}), "lacks the stream"),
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
