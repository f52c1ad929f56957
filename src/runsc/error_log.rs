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
    // runsc puts no line end between its objects.
    let messages = |line: String| {
        let objects = serde_json::Deserializer::from_str(&line).into_iter::<serde_json::Value>().map_while(Result::ok);
        objects.filter_map(|object| Some(object["msg"].as_str()?.trim().to_owned())).collect::<Vec<_>>()
    };
    let _ = log.seek(SeekFrom::Start(offset));
    BufReader::new(log).lines().map_while(Result::ok).flat_map(messages).collect::<Vec<_>>().join("\n")
}
