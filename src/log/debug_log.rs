//! runsc's `--debug-log`, to which we add our own lines.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::destination::Destination;
use crate::runsc::flags::Flags;

/// None unless the flags ask for one for this verb. `id` is the container's, if there is one.
pub fn open(globals: &Flags, verb: &str, id: &str) -> Result<Option<File>> {
    let Some(path) = path(globals, verb, id, SystemTime::now()) else { return Ok(None) };
    let open = || {
        path.parent().map(|parent| DirBuilder::new().recursive(true).mode(0o775).create(parent)).transpose()?;
        File::options().append(true).create(true).mode(0o644).open(&path)
    };
    open().map(Some).with_context(|| format!("cannot write the --debug-log {}; choose another", path.display()))
}

fn path(globals: &Flags, verb: &str, id: &str, now: SystemTime) -> Option<PathBuf> {
    let flag = |name| globals.value(name).map(|value| value.to_string_lossy()).filter(|value| !value.is_empty());
    let is_wanted = flag("debug-command").is_none_or(|list| {
        list.trim_start_matches('!').split(',').any(|listed| listed == verb) != list.starts_with('!')
    });
    let mut pattern = flag("debug-log").filter(|_| is_wanted)?.into_owned();
    if pattern.ends_with('/') {
        pattern += "runsnap.log.%TIMESTAMP%.%COMMAND%.txt";
    }
    let time = humantime::format_rfc3339_micros(now).to_string().replace(['-', ':', 'Z'], "").replace('T', "-");
    let variables = [("%TIMESTAMP%", &*time), ("%COMMAND%", verb), ("%ID%", id), ("%CID%", id), ("%TEST%", "")];
    Some(variables.into_iter().fold(pattern, |path, (name, value)| path.replace(name, value)).into())
}

pub fn destination(file: File, globals: &Flags) -> Destination {
    match globals.value("debug-log-format").and_then(|format| format.to_str()) {
        Some("json") => Destination::Json(file, "msg"),
        Some("json-k8s") => Destination::Json(file, "log"),
        _ => Destination::Text(file),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_follows_runscs_patterns_and_its_list_of_commands() {
        let path = |pattern: &str, commands: &str| {
            let globals = Flags::default().with("debug-log", pattern).with("debug-command", commands);
            path(&globals, "restore", "web", SystemTime::UNIX_EPOCH).map(|path| path.display().to_string())
        };
        assert_eq!(path("/logs/", "").unwrap(), "/logs/runsnap.log.19700101-000000.000000.restore.txt");
        assert_eq!(path("/logs/%CID%/%COMMAND%", "boot,restore").unwrap(), "/logs/web/restore");
        assert_eq!([path("/a", "boot"), path("/a", "!restore"), path("", "")], [None, None, None]);
        assert!(path("/a", "!boot").is_some());
    }
}
