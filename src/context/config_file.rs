//! The config file, and the keys that it may have.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};

/// Each has the variable `RUNSNAP_` and its name in capitals.
pub const KEYS: [&str; 18] = [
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
    "log",
    "system_log",
    "metrics_file",
    "prune_grace",
    "pod_snapshots",
    "pod_quota",
    "pod_keep",
    "kubelet_dir",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigFile {
    pub path: PathBuf,
    /// A single value is a list of one.
    pub values: BTreeMap<String, Vec<String>>,
}

pub fn check_key(key: &str) -> Result<&'static str> {
    let distance = |known: &&str| strsim::damerau_levenshtein(&key.to_lowercase(), known);
    match KEYS.into_iter().min_by_key(distance).unwrap_or_default() {
        nearest if nearest == key => Ok(nearest),
        nearest => bail!("the key {key:?} is unknown; did you mean {nearest:?}?"),
    }
}

impl ConfigFile {
    pub fn parse(bytes: &[u8], path: PathBuf) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (key, value) in decode_text(bytes)?.parse::<toml::Table>()? {
            check_key(&key)?;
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
