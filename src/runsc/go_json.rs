//! Reading a spec as leniently as Go does: field names in any case, bytes that are not UTF-8, and
//! anything after the first value.

use anyhow::{Context, Result};
use serde_json::Value;

/// The fields that runsnap reads or changes.
const FIELDS: &str = "\
    additionalGids ambient annotations apparmorProfile args bounding capabilities containerID cpu createContainer \
    cwd destination devices effective env gid gidMappings hard hooks hostID inheritable linux maskedPaths mounts \
    noNewPrivileges ociVersion options path period permitted poststop prestart process quota readonly readonlyPaths \
    resources rlimits root rootfsPropagation size soft source sysctl terminal type uid uidMappings user";
/// Their keys are data.
const MAPS: [&str; 2] = ["annotations", "sysctl"];

pub fn parse_spec(bytes: &[u8]) -> Result<Value> {
    let text = String::from_utf8_lossy(bytes);
    let mut values = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let mut spec = values.next().context("it is empty")??;
    respell(&mut spec);
    Ok(spec)
}

fn respell(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(respell),
        Value::Object(fields) => {
            for (name, mut value) in std::mem::take(fields) {
                let known = FIELDS.split(' ').find(|field| field.eq_ignore_ascii_case(&name));
                if known.is_some_and(|field| !MAPS.contains(&field)) {
                    respell(&mut value);
                }
                fields.insert(known.map_or(name, String::from), value);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_go_accepts_reads_the_same_and_unknown_fields_stay() {
        let odd = b"\xef\xbb\xbf\r\n{\"PROCESS\" :\t{\"Env\":[\"A=\xff\"]},\r\n\"Annotations\":{\"Path\":\"x\"},\"New\":{\"Root\":1}} rest";
        let expected = json!({"process": {"env": ["A=\u{fffd}"]}, "annotations": {"Path": "x"}, "New": {"Root": 1}});
        assert_eq!(parse_spec(odd).unwrap(), expected);
    }
}
