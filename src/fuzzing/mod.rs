//! One entry for each parser of untrusted input, for the fuzz targets in integration/fuzz. Each
//! takes any bytes, and panics only if the parser has accepted something unsound.

mod streams;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::disk::Direction;
use crate::gofer::datagram::{self, Limits};
use crate::operation::pod::annotations::Wish;
use crate::remote::Address;
use crate::runsc::additions::Programs;
use crate::runsc::completeness::{self, Sample};
use crate::runsc::flags::Flags;
use crate::runsc::requests::Packet;
use crate::runsc::spec::Spec;
use crate::runsc::{go_json, listeners, spec_difference};
use crate::store::format::index::Index;
use crate::store::format::manifest::{self, Manifest};
pub use streams::streams;

pub fn message(bytes: &[u8]) {
    let (mut client, server) = UnixStream::pair().unwrap();
    client.write_all(&bytes[..bytes.len().min(1 << 16)]).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    client.shutdown(std::net::Shutdown::Read).unwrap();
    let mut connection = crate::gofer::urpc::Connection::new(&server);
    while let Ok(Some(call)) = connection.receive() {
        assert!(call.descriptors.is_empty() && call.method.len() + call.arg.get().len() < bytes.len());
    }
}

pub fn datagram(bytes: &[u8]) {
    const SIZES: [u64; 2] = [1 << 20, 1 << 46];
    let [count, direction, bytes @ ..] = bytes else { return };
    let direction = if direction % 2 == 0 { Direction::Read } else { Direction::Write };
    let copy = |at, out: &mut [u8]| bytes.get(at..at + out.len()).map(|part| out.copy_from_slice(part)).is_some();
    let limits = Limits { io_bytes: 1 << 24, ranges: 8, parallel: 8 };
    let Ok(request) = datagram::decode(copy, (*count).into(), direction, limits, &SIZES) else { return };
    for submission in request.submissions {
        assert!(submission.id < 8 && crate::sys::ranges::total(&submission.ranges) <= 1 << 24);
        assert!(
            submission.ranges.iter().all(|range| range.start < range.end && range.end <= SIZES[submission.client_file])
        );
    }
}

pub fn manifest(bytes: &[u8]) {
    // A fuzzer would never guess the checksum.
    let sealed = str::from_utf8(bytes).ok().filter(|text| text.starts_with('{')).map(manifest::seal);
    if let Ok(manifest) = Manifest::decode(sealed.as_deref().unwrap_or(bytes), Path::new("manifest.json")) {
        assert!([1, 2].contains(&manifest.version));
        assert_eq!(Manifest::decode(&manifest.encode().unwrap(), "".as_ref()).unwrap().id(), manifest.id());
        let _ = serde_json::from_value::<crate::operation::facts::Facts>(manifest.facts.into());
    }
}

pub fn index(mut bytes: &[u8]) {
    if let Ok(index) = Index::decode(&mut bytes) {
        assert!(index.streams.keys().all(|name| Path::new(name).file_name().is_some_and(|file| file == name.as_str())));
        let sizes = manifest::Sizes::of(&index, Default::default());
        assert!(sizes.zero_bytes <= sizes.image_bytes);
        assert_eq!(Index::decode(&mut &*index.encode()), Ok(index));
    }
}

/// Words are separated by zero bytes.
pub fn command_line(bytes: &[u8]) {
    let words: Vec<_> = bytes.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect();
    let (globals, rest) = Flags::parse_global(&words);
    if let [verb, words @ ..] = rest {
        // What we pass on must mean to runsc what it meant to us.
        let respelled: Vec<_> = globals.words().chain(["--".into(), verb.clone()]).collect();
        assert_eq!(Flags::parse_global(&respelled), (globals, std::slice::from_ref(verb)));
        let _ = crate::cli::verbs::parse(&verb.to_string_lossy(), words);
    }
}

pub fn config(bytes: &[u8]) {
    let _ = crate::context::config_file::ConfigFile::parse(bytes, Default::default());
}

/// Two specs, separated by a zero byte.
pub fn spec(bytes: &[u8]) {
    let specs: Vec<_> = bytes.split(|byte| *byte == 0).take(2).flat_map(go_json::parse_spec).map(Spec).collect();
    for (saved, new) in specs.iter().zip(specs.iter().rev()) {
        assert_eq!(spec_difference::first(new, new), None);
        let _ = (spec_difference::first(saved, new), new.wants_gpu_hooks(&Flags::default()), new.mapped_root());
        let _ = spec_difference::in_rarer_fields(saved, new);
        let mut changed = new.clone();
        let _ = changed.preload(Programs::Clones).map(|()| changed.unload(Programs::Clones));
        changed.detach_from(Path::new("/bundle"));
        let _ = changed
            .add(Programs::Gpu, Path::new("/p"), Path::new("/x"), "digest")
            .and_then(|()| changed.add_poststop_hook(0.into()));
    }
}

/// A spec as a pod's author can shape it, a packet for that pod, or a line about one of its sockets.
pub fn pod(bytes: &[u8]) {
    let _ = (Packet::parse(bytes).map(|packet| packet.port), listeners::listener_in(&String::from_utf8_lossy(bytes)));
    let Ok(mut spec) = go_json::parse_spec(bytes).map(Spec) else { return };
    if let Ok(Some(Wish::RestoreFrom(name) | Wish::Snapshot { name, .. })) = Wish::of(&spec) {
        assert_eq!(Path::new(&name).file_name(), Some(name.as_ref()));
    }
    if spec.pod().is_some() {
        spec.make_restorable(bytes.len().is_multiple_of(2));
        let _ = (spec.hold_volume("data", "/volume".as_ref()), spec.validated_digest(), spec.environment().count());
        let _ = spec.shared_by_replicas();
    }
}

/// A URL, and then variables as `NAME=VALUE`, with zero bytes between. Nothing is sent.
pub fn cloud_settings(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut words = text.split('\0');
    let Some(Ok(Some(address))) = words.next().map(|url| Address::parse(url.as_ref())) else { return };
    assert_eq!(Address::require(address.to_string().as_ref()).unwrap(), address);
    for (name, value) in
        crate::remote::checked_variables(address.provider, words.filter_map(|word| word.split_once('=')))
    {
        // The client library panics on a value that cannot go into a request.
        if name.ends_with("ENDPOINT_URL") || name.ends_with("STORAGE_ENDPOINT") {
            format!("{value}/bucket/key").parse::<http::Uri>().unwrap();
        } else if name.ends_with("TOKEN") || name.ends_with("KEY_ID") {
            value.parse::<http::HeaderValue>().unwrap();
        }
    }
}

/// The start of `checkpoint.img`, whose length is in the first two bytes, and then `pages_meta.img`.
pub fn stock_image(bytes: &[u8]) {
    let Some((len, rest)) = bytes.split_first_chunk() else { return };
    let (state, metadata) = rest.split_at(rest.len().min(u16::from_le_bytes(*len).into()));
    let [state, metadata] = [state, metadata].map(|bytes| Sample { start: bytes.into(), len: bytes.len() as u64 });
    if let Ok(Some(header)) =
        completeness::check(|name| Some(if name == "checkpoint.img" { &state } else { &metadata }))
    {
        assert!(header.len <= state.len);
        let _ = header.programs(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seeds include each input that a fuzzer has ever found fault with.
    #[test]
    fn every_seed_and_each_start_of_it_is_parsed_soundly() {
        type Target = fn(&[u8]);
        let targets: [(_, Target); _] = [
            ("message", message),
            ("datagram", datagram),
            ("manifest", manifest),
            ("index", index),
            ("command_line", command_line),
            ("config", config),
            ("spec", spec),
            ("pod", pod),
            ("streams", streams),
            ("cloud_settings", cloud_settings),
            ("stock_image", stock_image),
        ];
        for (name, target) in targets {
            let seeds = crate::store::tests::files(
                &Path::new(env!("CARGO_MANIFEST_DIR")).join("integration/fuzz/seeds").join(name),
            );
            assert!(!seeds.is_empty());
            for bytes in seeds.iter().map(|seed| std::fs::read(seed).unwrap()) {
                (0..=bytes.len()).for_each(|len| target(&bytes[..len]));
            }
        }
    }
}
