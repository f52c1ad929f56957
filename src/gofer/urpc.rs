//! urpc: JSON objects on a Unix socket, back to back, with descriptors on their first byte.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::sys::descriptors;

/// The largest real call lists one setting of 60 bytes for each GiB of memory.
const MAX_MESSAGE: u64 = 4 << 20;
const MAX_DESCRIPTORS: usize = 128;

#[derive(Deserialize)]
pub struct Call {
    pub method: String,
    pub arg: Box<RawValue>,
    #[serde(skip)]
    pub descriptors: Vec<OwnedFd>,
}

struct Incoming<'a> {
    socket: &'a UnixStream,
    descriptors: Vec<OwnedFd>,
    sender: Option<i32>,
}

impl Read for Incoming<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let descriptors::Received { count, passed, sender } = descriptors::receive(self.socket, bytes)?;
        self.sender = self.sender.or(sender);
        self.descriptors.extend(passed);
        if self.descriptors.len() > MAX_DESCRIPTORS {
            return Err(io::Error::other("too many descriptors"));
        }
        Ok(count)
    }
}

pub struct Connection<'a>(BufReader<Incoming<'a>>);

impl<'a> Connection<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        let _ = setsockopt(socket, sockopt::PassCred, &true);
        // A client that does not read its replies must not hold us.
        let _ = socket.set_write_timeout(Some(std::time::Duration::from_secs(10)));
        Self(BufReader::new(Incoming { socket, descriptors: Vec::new(), sender: None }))
    }

    /// The process that makes the calls. The first call may not tell.
    pub fn client(&self) -> Option<i32> {
        self.0.get_ref().sender
    }

    /// None when the client has hung up between calls.
    pub fn receive(&mut self) -> Result<Option<Call>> {
        match self.0.fill_buf() {
            Ok([]) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(None),
            other => other?,
        };
        let mut parser = serde_json::Deserializer::from_reader(self.0.by_ref().take(MAX_MESSAGE));
        let call = Call::deserialize(&mut parser).context("the sandbox sent a malformed or oversized call")?;
        Ok(Some(Call { descriptors: std::mem::take(&mut self.0.get_mut().descriptors), ..call }))
    }

    pub fn succeed(&self, result: Value, descriptors: &[BorrowedFd]) -> io::Result<()> {
        self.send(&json!({"success": true, "err": "", "result": result}), descriptors)
    }

    pub fn fail(&self, text: &str) -> io::Result<()> {
        self.send(&json!({"success": false, "err": text, "result": null}), &[])
    }

    /// No newline: the client would take it for the first byte of the next reply.
    fn send(&self, reply: &Value, descriptors: &[BorrowedFd]) -> io::Result<()> {
        descriptors::send(self.0.get_ref().socket, reply.to_string().as_bytes(), descriptors)
    }
}
