//! The three calls of `AsyncFileServer`: Open, RegisterClientFile and Close.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::flipcall::Window;
use super::urpc::{Call, Connection};
use super::{ClientFile, Image, ImageFile, Limits, PAGES_FILE, session};
use crate::disk::Direction;

/// The main memory file, and one more for each file-backed overlay or tmpfs.
const MAX_CLIENT_FILES: usize = 4096;
const MAX_CLIENT_FILE_SIZE: u64 = 1 << 46;
/// The sentry gives up at its first refused call; a client that goes on is flooding us.
const MAX_REFUSALS: usize = 32;

#[derive(Deserialize)]
struct Open {
    path: String,
    mode: u32,
}

#[derive(Deserialize)]
struct Register {
    handle: usize,
    size: u64,
    #[serde(default)]
    writable: bool,
    settings: Option<Vec<Setting>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Setting {
    start: u64,
    end: u64,
    property: u32,
}

#[derive(Deserialize)]
struct Close {
    handle: usize,
}

struct OpenFile<'scope> {
    file: Arc<dyn ImageFile>,
    window: Arc<Window>,
    file_sizes: Arc<Mutex<Vec<u64>>>,
    thread: Option<ScopedJoinHandle<'scope, ()>>,
}

impl Drop for OpenFile<'_> {
    fn drop(&mut self) {
        self.window.shut_down();
        self.file.abandon();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Server<'scope, 'env> {
    image: &'env dyn Image,
    scope: &'scope Scope<'scope, 'env>,
    /// Indexed by handle. A closed file keeps its name here, so that it is not opened again.
    files: Vec<(&'static str, Option<OpenFile<'scope>>)>,
}

pub(super) fn open_result(handle: usize, limits: Limits, window: &Window) -> Value {
    json!({
        "handle": handle,
        "max_io_bytes": limits.io_bytes,
        "max_ranges": limits.ranges,
        "max_parallel": limits.parallel,
        "packet_window_offset": 0,
        "packet_window_length": window.len(),
    })
}

/// Serves until the client hangs up. Failures go to `Image::report`.
pub fn serve(socket: &UnixStream, image: &dyn Image) {
    serve_and_tell(socket, image, || ());
}

/// Calls `opened` once the sentry has the last of its files, or else at the end.
pub fn serve_and_tell(socket: &UnixStream, image: &dyn Image, opened: impl FnOnce()) {
    let mut opened = Some(opened);
    let mut tell = || opened.take().map_or((), |opened| opened());
    std::thread::scope(|scope| {
        if let Err(error) = (Server { image, scope, files: Vec::new() }).answer_calls(socket, &mut tell) {
            image.report(error);
        }
        // The sentry waits for ever unless it sees the hang-up.
        let _ = socket.shutdown(std::net::Shutdown::Both);
        tell();
    });
}

impl Server<'_, '_> {
    fn answer_calls(&mut self, socket: &UnixStream, opened: &mut dyn FnMut()) -> Result<()> {
        let mut connection = Connection::new(socket);
        let (mut refusals, mut client) = (0, None);
        while let Some(call) = connection.receive()? {
            if client.is_none() {
                client = connection.client().inspect(|pid| self.image.client_connected(*pid));
            }
            let sent = match self.answer(call) {
                Ok((result, window)) => connection.succeed(result, window.as_ref().map(AsFd::as_fd).as_slice()),
                Err(error) => {
                    let text = format!("{error:#}");
                    self.image.context().log_for_sandbox(format_args!("refused a call: {text}"));
                    self.image.report(error);
                    refusals += 1;
                    connection.fail(&text)
                }
            };
            if self.files.last().is_some_and(|(name, _)| *name == PAGES_FILE) {
                opened();
            }
            if sent.is_err() || refusals >= MAX_REFUSALS {
                break;
            }
        }
        Ok(())
    }

    fn answer(&mut self, mut call: Call) -> Result<(Value, Option<File>)> {
        let argument = call.arg.get();
        match call.method.strip_prefix("AsyncFileServer.") {
            Some("Open") => self.open(&serde_json::from_str(argument)?).map(|(result, file)| (result, Some(file))),
            Some("RegisterClientFile") => {
                let file = call.descriptors.pop().filter(|_| call.descriptors.is_empty());
                let file = file.context("RegisterClientFile takes exactly one descriptor")?;
                Ok((json!({"handle": self.register(serde_json::from_str(argument)?, file.into())?}), None))
            }
            Some("Close") => {
                let Close { handle } = serde_json::from_str(argument)?;
                self.files.get_mut(handle).and_then(|(_, file)| file.take()).context("no such open file")?;
                Ok((json!({}), None))
            }
            _ => bail!("unknown method"),
        }
    }

    fn open(&mut self, Open { path, mode }: &Open) -> Result<(Value, File)> {
        let unknown = || anyhow!("{:?} is not a file of a checkpoint", path.chars().take(100).collect::<String>());
        let name = self.image.kind().files().iter().copied().find(|name| name == path).ok_or_else(unknown)?;
        let allowed_mode = if self.image.direction() == Direction::Read { 1 } else { 2 };
        ensure!(*mode == allowed_mode, "{name} cannot be opened in mode {mode} here");
        ensure!(self.files.iter().all(|(opened, _)| *opened != name), "{name} has been opened before");

        let file = self.image.open(name)?;
        let limits = file.limits();
        let (window, window_file) = Window::create(limits.datagram_capacity())?;
        let result = open_result(self.files.len(), limits, &window);
        let mut open = OpenFile { file, window: Arc::new(window), file_sizes: Arc::default(), thread: None };
        let (image, file, window, sizes) =
            (self.image, open.file.clone(), open.window.clone(), open.file_sizes.clone());
        let session = move || session::run(image, &*file, &window, &sizes);
        open.thread = Some(Builder::new().name(name.into()).spawn_scoped(self.scope, session)?);
        self.files.push((name, Some(open)));
        Ok((result, window_file))
    }

    fn register(&self, Register { handle, size, writable, settings }: Register, file: File) -> Result<usize> {
        let (name, open) = self.files.get(handle).context("no such open file")?;
        let open = open.as_ref().with_context(|| {
            format!("{name} was closed after a failed read; check the snapshot with `runsnap verify`")
        })?;
        ensure!(writable == (self.image.direction() == Direction::Read), "a client file has the wrong direction");
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "a client file is not a regular file");
        ensure!(
            size <= metadata.len().min(MAX_CLIENT_FILE_SIZE),
            "a client file is smaller than the {size} bytes claimed"
        );
        let count = open.file_sizes.lock().len();
        ensure!(count < MAX_CLIENT_FILES, "more than {MAX_CLIENT_FILES} client files");
        let check = |Setting { start, end, property }| {
            ensure!(start <= end && end <= size && matches!(property, 1 | 2), "a client file has an invalid setting");
            Ok((start..end, property == 1))
        };
        let page_advice = settings.into_iter().flatten().map(check).collect::<Result<_>>()?;
        open.file.register(ClientFile { file, size, page_advice })?;
        open.file_sizes.lock().push(size);
        Ok(count)
    }
}
