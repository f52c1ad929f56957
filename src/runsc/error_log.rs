//! runsc's `--log` file, which is where container engines look for the cause of a failure.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};

pub fn open(path: &std::ffi::OsStr) -> Option<File> {
    File::options().append(true).create(true).open(path).ok()
}

/// In runsc's format.
pub fn append(mut log: impl Write, message: &str) {
    let time = humantime::format_rfc3339_nanos(std::time::SystemTime::now()).to_string();
    let line = serde_json::json!({"msg": message, "level": "error", "time": time});
    let _ = log.write_all(crate::error::printable_json(&format!("{line}\n")).as_bytes());
}

/// The errors from that offset on, a line each.
pub fn read_from(mut log: File, offset: u64) -> String {
    let message =
        |line: String| Some(serde_json::from_str::<serde_json::Value>(&line).ok()?["msg"].as_str()?.to_owned());
    let _ = log.seek(SeekFrom::Start(offset));
    BufReader::new(log).lines().map_while(Result::ok).filter_map(message).collect::<Vec<_>>().join("\n")
}
