//! The sentry's control socket, for the few calls that runsc has no verb for. docs/internals/protocol.md lists them.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Runsc;
use super::record::Record;
use crate::sys::descriptors;
use crate::sys::files::{open_place, path_of};

/// The sentry is untrusted. The largest real reply lists the mappings of all its processes.
const MAX_REPLY: u64 = 256 << 20;
const MAX_FILE: u64 = 1 << 20;

pub struct Control(UnixStream);

#[derive(Deserialize)]
struct Reply {
    success: bool,
    err: String,
    result: Box<RawValue>,
}

impl Control {
    pub fn connect(runsc: &Runsc, id: &str) -> Result<Self> {
        let sandbox = Record::sandbox(runsc, id);
        let path = sandbox.with_context(|| format!("runsc has no sandbox for {id:?}"))?.control_socket_path;
        // By a descriptor, since the path may be too long for a socket's address.
        let socket = open_place(&path).and_then(|place| UnixStream::connect(path_of(&place)));
        let socket = socket.with_context(|| format!("cannot reach the sandbox at {}", path.display()))?;
        socket.set_read_timeout(Some(2 * runsc.context.stall_limit()?))?;
        Ok(Self(socket))
    }

    /// Whether the sentry has closed its socket, as it does when it exits. A socket that is missing proves nothing.
    pub fn is_closed(runsc: &Runsc, id: &str) -> bool {
        let is_refusal = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        Self::connect(runsc, id).is_err_and(|error| error.downcast_ref().is_some_and(is_refusal))
    }

    pub fn call<T: DeserializeOwned>(&self, method: &str, argument: Value) -> Result<T> {
        self.call_with(method, argument, &[])
    }

    /// The start of a text file, as that container sees it.
    pub fn read_file(&self, container: &str, path: &str) -> Result<String> {
        let mut output = File::from(memfd_create("read", MFdFlags::MFD_CLOEXEC)?);
        let argument = json!({"container_id": container, "path": path, "size": MAX_FILE});
        self.call_with::<serde::de::IgnoredAny>("Fs.Read", argument, &[output.as_fd()])?;
        output.rewind()?;
        Ok(io::read_to_string(output.take(MAX_FILE))?)
    }

    fn call_with<T: DeserializeOwned>(&self, method: &str, argument: Value, files: &[BorrowedFd]) -> Result<T> {
        let round_trip = || {
            descriptors::send(&self.0, json!({"method": method, "arg": argument}).to_string().as_bytes(), files)?;
            let mut parser = serde_json::Deserializer::from_reader(BufReader::new((&self.0).take(MAX_REPLY)));
            let reply = Reply::deserialize(&mut parser)?;
            ensure!(reply.success, "{}", reply.err);
            Ok(serde_json::from_str(reply.result.get())?)
        };
        round_trip().with_context(|| format!("the sandbox's {method} has failed"))
    }

    /// A call without an argument or a result.
    pub fn invoke(&self, method: &str) -> Result<()> {
        self.call::<serde::de::IgnoredAny>(method, json!({})).map(drop)
    }
}
