//! Settings that come from the environment, or else from the config file. Flags beat both.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};

const SYSTEM_FILE: &str = "/etc/runsnap/config.toml";
const FILE_BESIDE_PROGRAM: &str = "runsnap.toml";
/// Each has the variable `RUNSNAP_` and its name in capitals.
const KEYS: [&str; 10] = [
    "runsc",
    "runsc_flags",
    "state_dir",
    "io",
    "compression",
    "gpu_buffer",
    "stall_seconds",
    "cache_dir",
    "cache_size",
    "instance_metadata",
];

#[derive(Debug, Default, PartialEq)]
pub struct ConfigFile {
    path: PathBuf,
    /// A single value is a list of one.
    values: BTreeMap<String, Vec<String>>,
}

static FILE: OnceLock<ConfigFile> = OnceLock::new();

/// Reads the config file, if there is one.
pub fn load() -> Result<()> {
    let beside = std::env::current_exe().ok().map(|program| program.with_file_name(FILE_BESIDE_PROGRAM));
    let found = || beside.into_iter().chain([SYSTEM_FILE.into()]).find(|path| path.exists());
    if let Some(path) = variable("config").map(PathBuf::from).or_else(found) {
        let read = || ConfigFile::parse(&std::fs::read(&path)?, std::path::absolute(&path)?);
        let file = read().with_context(|| format!("cannot use the config file {}", path.display()))?;
        FILE.get_or_init(|| file);
    }
    Ok(())
}

impl ConfigFile {
    pub fn parse(bytes: &[u8], path: PathBuf) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (key, value) in decode_text(bytes)?.parse::<toml::Table>()? {
            if !KEYS.contains(&key.as_str()) {
                let distance = |known: &&str| strsim::damerau_levenshtein(&key.to_lowercase(), known);
                let nearest = KEYS.into_iter().min_by_key(distance).unwrap_or_default();
                bail!("the key {key:?} is unknown; did you mean {nearest:?}?");
            }
            let as_text = |value: &toml::Value| match value {
                toml::Value::String(text) => Ok(text.clone()),
                toml::Value::Integer(_) | toml::Value::Float(_) | toml::Value::Boolean(_) => Ok(value.to_string()),
                other => Err(anyhow!("{key} cannot be of the type {}; give it one plain value", other.type_str())),
            };
            let items = match &value {
                toml::Value::Array(items) if key == "runsc_flags" => {
                    items.iter().map(as_text).collect::<Result<_>>()?
                }
                _ if key == "runsc_flags" => as_text(&value)?.split_whitespace().map(String::from).collect(),
                _ => vec![as_text(&value)?],
            };
            values.insert(key, items);
        }
        Ok(Self { path, values })
    }
}

/// Editors on Windows save with a byte-order mark, and sometimes in UTF-16.
fn decode_text(bytes: &[u8]) -> Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    text.context("it is not text; save it as UTF-8")
}

fn variable_name(key: &str) -> String {
    format!("RUNSNAP_{}", key.to_uppercase())
}

fn variable(key: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(variable_name(key)).filter(|value| !value.is_empty())
}

fn in_file(key: &str) -> Option<(&'static Path, &'static [String])> {
    FILE.get().and_then(|file| Some((file.path.as_path(), file.values.get(key)?.as_slice())))
}

pub fn config_file() -> Option<&'static Path> {
    FILE.get().map(|file| file.path.as_path())
}

/// Where a key's value comes from, for messages.
pub fn origin(key: &str) -> String {
    match in_file(key) {
        Some((path, _)) if variable(key).is_none() => format!("{key} in {}", path.display()),
        _ => variable_name(key),
    }
}

pub fn value<T, E: Display>(key: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<Option<T>> {
    let text = variable(key).map(|text| text.to_string_lossy().into_owned());
    let text = text.or_else(|| in_file(key)?.1.first().cloned());
    text.map(|text| parse(text.trim()).map_err(|remedy| anyhow!("{} is {text:?}; {remedy}", origin(key)))).transpose()
}

/// Go's spellings, as in runsc's flags.
pub fn parse_boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("use true or false"),
    }
}

/// In the file, a path with a slash is relative to the file.
pub fn path(key: &str) -> Option<PathBuf> {
    variable(key).map(PathBuf::from).or_else(|| {
        let (file, values) = in_file(key)?;
        let path = values.first().filter(|path| !path.is_empty())?;
        let is_program_name = key == "runsc" && !path.contains('/');
        Some(if is_program_name { path.into() } else { file.parent()?.join(path) })
    })
}

pub fn words(key: &str) -> Vec<String> {
    let from_variable = variable(key).map(|text| text.to_string_lossy().split_whitespace().map(String::from).collect());
    from_variable.or_else(|| Some(in_file(key)?.1.to_vec())).unwrap_or_default()
}

pub fn state_directory() -> std::io::Result<PathBuf> {
    // Not under /run, which is often mounted `noexec`.
    std::path::absolute(path("state_dir").unwrap_or("/var/lib/runsnap".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: impl AsRef<[u8]>) -> Result<ConfigFile> {
        ConfigFile::parse(bytes.as_ref(), PathBuf::new())
    }

    #[test]
    fn marks_line_ends_and_spacing_change_nothing() {
        let plain = parse("runsc = '/a'\nstall_seconds = 5\nrunsc_flags = ['-a', '-b']\n").unwrap();
        assert_eq!(plain.values["stall_seconds"], ["5"]);
        let odd = "\u{feff}\r\n\t runsc='/a' # it\r\n\r\nstall_seconds\t=   5\r\nrunsc_flags = ' -a  -b'";
        assert_eq!(parse(odd).unwrap(), plain);
        assert_eq!(parse(odd.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), plain);
    }

    #[test]
    fn an_unknown_key_is_named_with_the_nearest() {
        for (key, nearest) in [("compresion", "compression"), ("GPU-buffer", "gpu_buffer"), ("runcs", "runsc")] {
            let error = parse(format!("{key} = 'x'")).unwrap_err().to_string();
            assert!(error.contains(&format!("{key:?}")) && error.contains(&format!("{nearest:?}")), "{error}");
        }
        assert!(parse("io = ['threads']").is_err() && parse("io =").is_err() && parse([0xff]).is_err());
    }
}
