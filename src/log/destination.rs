//! Where the lines of the log go. A line that cannot be written at once is dropped, since a workload may be
//! paused meanwhile. That is why this is not `tracing-journald` or libc's `syslog`, which wait.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::SystemTime;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::error::printable;

const DAEMON_FACILITY: u32 = 3 * 8;
/// A pipe that has any room takes a write of less than a page whole.
const MAX_LINE: usize = 3900;

pub enum Destination {
    /// The socket that journald and every syslog daemon read.
    System(UnixDatagram),
    Text(File),
    /// runsc's `--debug-log-format`, with its key for the message.
    Json(File, &'static str),
}

impl Destination {
    /// It is connected now, since a confined gofer cannot.
    pub fn system(path: &str) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect(path).and(socket.set_nonblocking(true)).map(|()| Self::System(socket))
    }

    fn send(&self, level: Level, text: &str) {
        let (text, pid) = (one_line(text), std::process::id());
        let time = humantime::format_rfc3339_micros(SystemTime::now());
        match self {
            Self::System(socket) => {
                let severities = [(Level::ERROR, 3), (Level::WARN, 4), (Level::INFO, 6)];
                let severity =
                    severities.into_iter().find(|(known, _)| *known == level).map_or(7, |(_, number)| number);
                let _ = socket.send(format!("<{}>runsnap[{pid}]: {text}", DAEMON_FACILITY + severity).as_bytes());
            }
            Self::Text(file) => write_if_ready(file, &format!("{time} {level:>5} runsnap[{pid}] {text}")),
            Self::Json(file, key) => {
                let level = match level {
                    Level::ERROR | Level::WARN => "warning",
                    Level::INFO => "info",
                    _ => "debug",
                };
                let line = serde_json::json!({*key: format!("runsnap[{pid}] {text}"), "level": level, "time": time.to_string()});
                write_if_ready(file, &line.to_string());
            }
        }
    }
}

/// Some of the text may come from a sandbox, which must not forge a line.
pub fn one_line(text: &str) -> String {
    let mut line = printable(text.trim_end()).replace('\n', "\\n");
    line.truncate(line.floor_char_boundary(MAX_LINE));
    line
}

pub fn write_if_ready(mut file: &File, line: &str) {
    if poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1) {
        let _ = file.write_all(format!("{line}\n").as_bytes());
    }
}

/// It gets each event in one write.
pub struct Line<'a>(&'a Destination, Level);

impl Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(self.1, &String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> MakeWriter<'a> for Destination {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line(self, Level::INFO)
    }

    fn make_writer_for(&'a self, event: &Metadata) -> Line<'a> {
        Line(self, *event.level())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_log_gets_one_line_with_its_priority_and_is_never_waited_for() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let (daemon, mut bytes) = (UnixDatagram::bind(&path).unwrap(), [0; 100]);
        let log = Destination::system(path.to_str().unwrap()).unwrap();
        // Far more than the socket holds.
        (0..20_000).for_each(|_| log.send(Level::ERROR, "one\ntwo\x1b\n"));
        let count = daemon.recv(&mut bytes).unwrap();
        let expected = format!("<27>runsnap[{}]: one\\ntwo\\u{{1b}}", std::process::id());
        assert_eq!(str::from_utf8(&bytes[..count]).unwrap(), expected);
    }
}
