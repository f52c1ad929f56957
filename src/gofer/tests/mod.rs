//! A stand-in for the sentry, which can misbehave.

mod decoding;
mod loading;
mod saving;

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use nix::libc::EIO;
use serde_json::{Value, json};

use super::datagram::Request;
use super::*;
use crate::store::tests::{file_with, noise, scratch};
use crate::sys::descriptors;
use crate::sys::shared_memory::SharedMemory;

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

    /// Opens a file with `memory` as its client file, and returns its window after the handshake.
    fn open(&self, name: &str, direction: Direction, memory: &File) -> SharedMemory {
        let (result, file) = self.call("Open", json!({"path": name, "mode": direction as u8 + 1}), &[]).unwrap();
        assert!(file.as_ref().unwrap().set_len(0).is_err(), "the window can be truncated");
        let window =
            SharedMemory::map(&file.unwrap(), result["packet_window_length"].as_u64().unwrap() as usize).unwrap();
        let size = memory.metadata().unwrap().len();
        self.call(
            "RegisterClientFile",
            json!({"handle": 0, "size": size, "writable": direction == Direction::Read, "settings": null}),
            &[memory.as_fd()],
        )
        .unwrap();
        round_trip(&window, b"{}\n", 3);
        window
    }
}

/// Returns the reply's errno and its completions.
fn round_trip(window: &SharedMemory, datagram: &[u8], count: u32) -> (i32, Vec<[i32; 3]>) {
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

fn talk_to(image: &dyn Image, talk: impl FnOnce(&Client)) {
    let (client, server) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| serve(&server, image));
        talk(&Client(client));
    });
}
