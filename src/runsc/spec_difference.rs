//! Naming the field in which a spec differs from the saved one, where runsc would print both whole.
//!
//! This must never refuse what runsc accepts, so it leaves out whatever runsc may have rewritten.

use std::collections::BTreeMap;
use std::path::Path;

use runsc_hooks::control::{EXCHANGE_DIRECTORY, PROGRAMS_DIRECTORY};
use serde_json::{Map, Value, json};

use super::spec::{Spec, items};
use crate::sys::short_hash;

/// Each field that must match, as a pointer, and whether its order is free.
const FIELDS: [(&str, bool); 19] = [
    ("/ociVersion", false),
    ("/root/readonly", false),
    ("/process/terminal", false),
    ("/process/cwd", false),
    ("/process/user/uid", false),
    ("/process/user/gid", false),
    ("/process/user/additionalGids", false),
    ("/process/rlimits", true),
    ("/process/noNewPrivileges", false),
    ("/process/apparmorProfile", false),
    ("/process/capabilities/bounding", true),
    ("/process/capabilities/effective", true),
    ("/process/capabilities/inheritable", true),
    ("/process/capabilities/permitted", true),
    ("/process/capabilities/ambient", true),
    ("/linux/sysctl", false),
    ("/linux/maskedPaths", false),
    ("/linux/readonlyPaths", false),
    ("/linux/rootfsPropagation", false),
];
const FREE_FLAGS: [&str; 3] = ["debug", "strace", "log-packets"];

/// Go writes no empty field, and reads a missing one as empty.
fn normal(value: &Value, unordered: bool) -> Value {
    match value {
        Value::Array(items) if !items.is_empty() => {
            let mut items: Vec<_> = items.iter().map(|item| normal(item, false)).collect();
            if unordered {
                items.sort_by_cached_key(Value::to_string);
            }
            items.into()
        }
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| (name.clone(), normal(value, false)));
            let fields: BTreeMap<_, _> = fields.filter(|(_, value)| !value.is_null()).collect();
            if fields.is_empty() { Value::Null } else { Map::from_iter(fields).into() }
        }
        _ if [json!([]), json!(""), json!(0), json!(false)].contains(value) => Value::Null,
        _ => value.clone(),
    }
}

/// Everything that is compared, by the name under which it is reported.
fn comparable(spec: &Spec) -> BTreeMap<String, Value> {
    let field = |(pointer, unordered): (&str, bool)| {
        (pointer[1..].replace('/', "."), normal(spec.0.pointer(pointer).unwrap_or(&Value::Null), unordered))
    };
    let mut fields = BTreeMap::from(FIELDS.map(field));
    for (number, argument) in items(&spec.0["process"]["args"]).enumerate() {
        let program = argument.as_str().filter(|_| number == 0).and_then(|path| Path::new(path).file_name()?.to_str());
        fields.insert(format!("process.args[{number}]"), program.map_or(argument.clone(), Value::from));
    }
    for (name, value) in spec.0["annotations"].as_object().into_iter().flatten() {
        if name
            .strip_prefix("dev.gvisor.flag.")
            .is_some_and(|flag| !FREE_FLAGS.iter().any(|free| flag.starts_with(free)))
        {
            fields.insert(format!("the annotation {name}"), value.clone());
        }
    }
    fields
}

/// The options of each mount, by its destination. runsc adds options of its own.
fn mounts(spec: &Spec) -> BTreeMap<&Path, Value> {
    fn mount(mount: &Value) -> Option<(&Path, Value)> {
        let options = items(&mount["options"])
            .filter(|option| !["overlayfs_stale_read", "bind", "rbind"].iter().any(|own| option == own));
        Some((Path::new(mount["destination"].as_str()?), normal(&options.cloned().collect(), true)))
    }
    let is_ours = |place: &Path| [PROGRAMS_DIRECTORY, EXCHANGE_DIRECTORY].iter().any(|ours| place == Path::new(ours));
    items(&spec.0["mounts"]).filter_map(mount).filter(|(place, _)| !is_ours(place)).collect()
}

/// Two new destinations could resolve to one that was saved twice.
fn has_no_repeats(spec: &Spec) -> bool {
    let mut seen = std::collections::HashSet::new();
    items(&spec.0["mounts"]).all(|mount| seen.insert(mount["destination"].as_str()))
}

/// The same for two specs that do not differ in what is compared.
pub fn digest(spec: &Spec) -> String {
    short_hash(json!([comparable(spec), mounts(spec)]).to_string())
}

fn shown(value: &Value) -> String {
    let text = if value.is_null() { "not set".into() } else { value.to_string() };
    if text.chars().count() > 80 { text.chars().take(77).chain("...".chars()).collect() } else { text }
}

/// What `first` leaves to runsc, for two specs that runsc has both written.
pub fn in_rarer_fields(saved: &Spec, new: &Spec) -> Option<String> {
    let fields = |spec: &Spec| {
        let (linux, annotations) = (&spec.0["linux"], spec.0["annotations"].as_object().into_iter().flatten());
        let is_compared = |name: &str| {
            name.starts_with("dev.gvisor.spec.") && !name.ends_with(".source") && !name.ends_with(".options")
        };
        let annotations = annotations.filter(|(name, _)| is_compared(name));
        let devices = spec.device_paths().filter(|path| !path.starts_with("/dev/nvidia"));
        [
            ("linux.seccomp", linux["seccomp"].clone()),
            ("linux.devices", devices.collect()),
            ("linux.namespaces", items(&linux["namespaces"]).map(|namespace| namespace["type"].clone()).collect()),
            ("linux.uidMappings", linux["uidMappings"].clone()),
            ("linux.gidMappings", linux["gidMappings"].clone()),
            ("annotations", annotations.map(|(name, value)| (name, value.clone())).collect()),
        ]
        .map(|(name, value)| (name, normal(&value, true)))
    };
    fields(saved).iter().zip(fields(new)).find_map(|((name, saved), (_, new))| differs(name, saved, &new))
}

fn differs(name: &str, saved: &Value, new: &Value) -> Option<String> {
    (saved != new).then(|| format!("{name} was {} and is now {}", shown(saved), shown(new)))
}

pub fn first(saved: &Spec, new: &Spec) -> Option<String> {
    let [before, after] = [saved, new].map(comparable);
    let in_field = before.keys().chain(after.keys()).find_map(|name| {
        differs(name, before.get(name).unwrap_or(&Value::Null), after.get(name).unwrap_or(&Value::Null))
    });
    in_field.or_else(|| {
        let [before, after] = [saved, new].map(mounts);
        // runsc saves destinations with their links resolved, so only a count proves a difference.
        let only_in = |these: &BTreeMap<&Path, Value>, those: &BTreeMap<&Path, Value>| -> Vec<String> {
            these.keys().filter(|place| !those.contains_key(*place)).map(|place| place.display().to_string()).collect()
        };
        match (only_in(&before, &after), only_in(&after, &before)) {
            (gone, new) if gone.len() > new.len() => {
                Some(format!("mounts lacks one at {}", shown(&gone.join(" or ").into())))
            }
            (gone, new) if gone.len() < new.len() && has_no_repeats(saved) => {
                Some(format!("mounts has a new one at {}", shown(&new.join(" or ").into())))
            }
            _ => before.iter().find_map(|(place, options)| {
                differs(&format!("the list of options of the mount at {}", place.display()), options, after.get(place)?)
            }),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_runsc_would_refuse_is_named() {
        let saved = json!({
            "process": {"args": ["/bin/app", "-v"], "cwd": "/", "capabilities": {"bounding": ["A", "B"]}},
            "mounts": [{"destination": "/usr/lib", "options": ["ro", "overlayfs_stale_read"]}, {"destination": "/b"}],
        });
        let with = |pointer: &str, value: Value| {
            let mut new = saved.clone();
            *new.pointer_mut(pointer).unwrap() = value;
            first(&Spec(saved.clone()), &Spec(new))
        };
        let same = json!({"args": ["/opt/app", "-v"], "cwd": "/", "terminal": false, "user": {"uid": 0}, "env": ["A=1"], "capabilities": {"bounding": ["B", "A"], "ambient": []}});
        assert_eq!(with("/process", same), None);
        assert_eq!(with("/mounts/0", json!({"destination": "/lib", "options": ["ro"]})), None);
        assert_eq!(with("/mounts/0", json!({"destination": "/usr/lib/", "options": ["rbind", "ro"]})), None);
        assert_eq!(with("/process/args/1", json!("-q")).unwrap(), r#"process.args[1] was "-v" and is now "-q""#);
        assert!(with("/mounts/0/options", json!(["rw"])).unwrap().contains("mount at /usr/lib was [\"ro\"]"));
        assert!(with("/mounts", json!([{"destination": "/b"}])).unwrap().contains("lacks one at \"/usr/lib\""));
    }
}
