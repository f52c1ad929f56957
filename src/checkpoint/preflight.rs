//! What is checked before the workload is touched.

use anyhow::{Result, bail, ensure};
use runsc_hooks::control::{GROUP_TOGGLE, PROGRAMS_DIRECTORY};

use super::{CUDA_FLAGS, HOOK_FLAGS, Request};
use crate::runsc::bundle::Bundle;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, stock_image};

/// The container as it was found.
pub struct Subject {
    pub state: State,
    /// Empty if the bundle has been removed.
    pub spec: Spec,
    pub bundle: Option<Bundle>,
    pub runsc_version: String,
    /// For `runsc checkpoint`.
    pub flags: Flags,
    pub has_hook: bool,
    pub has_cuda_phase: bool,
}

impl Subject {
    pub fn is_paused(&self) -> bool {
        self.state.status == "paused"
    }
}

pub async fn check(runsc: &Runsc, request: &Request) -> Result<Subject> {
    let (runsc_version, state) = tokio::join!(runsc.version(), runsc.state(&request.id));
    let (runsc_version, state) = (runsc_version?, state?);
    let State { id, status, .. } = &state;
    ensure!(
        status == "running" || status == "paused",
        "the container {id:?} is {status}; only a running or paused one can be saved"
    );
    let directory = request.directory.display();
    ensure!(
        !stock_image::exists(&request.directory),
        "{directory} already holds an image; choose another directory or remove it"
    );

    let mut flags = cuda_flags(runsc, &state, &request.flags)?;
    // runsc would find no CUDA process this time, and forget those that it has to toggle back.
    let bundle = Bundle::of(&state)?;
    if status == "paused" && bundle.as_ref().is_some_and(|bundle| bundle.exchange().is_in_use(true)) {
        flags = flags.without(&CUDA_FLAGS);
    }
    // We drop zero pages on all cores, so the sentry need not look for them on one.
    if !flags.0.iter().any(|flag| flag.name == "exclude-committed-zero-pages") {
        flags = flags.with("exclude-committed-zero-pages", "false");
    }
    let is_given = |name| flags.value(name).is_some_and(|value| !value.is_empty());
    let (has_hook, has_cuda_phase) = (is_given(HOOK_FLAGS[0]), is_given(CUDA_FLAGS[0]));
    ensure!(!has_hook || status == "running", "a save hook cannot run in a paused container; resume {id:?} first");
    let spec = Spec::read(&state.bundle).unwrap_or(Spec(serde_json::Value::Null));
    let flags = flags.with("compression", "none");
    Ok(Subject { bundle, state, spec, runsc_version, flags, has_hook, has_cuda_phase })
}

/// Adds the drop-in, unless the user has named a program of their own.
pub fn cuda_flags(runsc: &Runsc, state: &State, flags: &Flags) -> Result<Flags> {
    if flags.value(CUDA_FLAGS[0]).is_some() {
        Ok(flags.clone())
    } else if Bundle::of(state)?.is_some() {
        Ok(flags.with(CUDA_FLAGS[0], format!("{PROGRAMS_DIRECTORY}/{GROUP_TOGGLE}")))
    } else if Spec::read(&state.bundle).is_ok_and(|spec| spec.has_gpus(&runsc.globals)) {
        bail!(
            "the container {:?} has GPUs but no cuda-checkpoint; start it with `runsnap run` or `runsnap create`, \
             or pass --cuda-checkpoint-path with the tool's path inside the container",
            state.id
        )
    } else {
        Ok(flags.clone())
    }
}
