//! `exec`. A process that is given an environment of its own still gets the preload library.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;

use anyhow::Result;
use nix::sys::memfd::{MFdFlags, memfd_create};
use runsc_hooks::control::NO_PRELOAD;
use serde_json::json;

use super::Invocation;
use crate::gpu::bundle::Bundle;
use crate::operation::gate::{self, Gate};
use crate::runsc::additions::Programs;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::{go_json, wrapper};
use crate::sys::files::path_of;
use crate::sys::threads::block_on;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (mut flags, rest) = Flags::parse_exec(words);
    let with_library = |entry: &str| Programs::Gpu.with_library(entry);
    let sets_preload = flags.values("env").any(|entry| entry.to_str().and_then(with_library).is_some())
        && flags.values("env").all(|entry| entry != NO_PRELOAD);
    let Some(id) = rest.iter().find(|word| *word != "--") else { return invocation.pass_on() };
    // Only until it is open, since the command may run for days.
    Gate::of(&invocation.runsc()?, &id.to_string_lossy()).pass(&gate::STATUS);
    super::gated::finish_killed_operations(invocation, &id.to_string_lossy())?;
    if !(sets_preload || flags.value("process").is_some()) || !Bundle::any_exists(&invocation.context) {
        return invocation.pass_on();
    }
    let runsc = invocation.runsc()?;
    // What is wrong with the container or the arguments is for runsc to say.
    let bundle = block_on(async { Bundle::of(&runsc.state(&id.to_string_lossy()).await?) });
    let (Ok(Some(_)), Ok(process)) = (bundle, flags.value("process").map(process_with_library).transpose()) else {
        return invocation.pass_on();
    };
    for flag in flags.0.iter_mut().filter(|flag| flag.name == "env") {
        if let Some(entry) = flag.value.as_ref().and_then(|entry| with_library(entry.to_str()?)) {
            flag.value = Some(entry.into());
        }
    }
    if let Some(file) = &process {
        flags = flags.with("process", path_of(file));
    }
    let words: Vec<_> =
        runsc.globals.words().chain(["exec".into()]).chain(flags.words()).chain(rest.to_vec()).collect();
    Err(wrapper::hand_over(&runsc, &words))
}

/// A nameless copy that runsc inherits, since an environment often holds secrets.
fn process_with_library(path: &std::ffi::OsStr) -> Result<File> {
    let bytes = std::fs::read(path)?;
    let mut copy = File::from(memfd_create("process.json", MFdFlags::empty())?);
    let edit = || {
        let mut spec = Spec(go_json::parse_spec(&[b"{\"process\":", &bytes[..], b"}"].concat())?);
        spec.preload(Programs::Gpu).map(|()| json!(spec.0["process"]).to_string().into_bytes())
    };
    // The original may have been a pipe, so runsc gets even a malformed one from us.
    copy.write_all(&edit().unwrap_or_else(|_| bytes.clone()))?;
    Ok(copy)
}
