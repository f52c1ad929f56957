//! What is checked before the workload is touched.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use runsc_hooks::control::{GROUP_TOGGLE, PROGRAMS_DIRECTORY};

use super::{CUDA_FLAGS, HOOK_FLAGS, Request};
use crate::error::ErrorKind;
use crate::gofer::Kind;
use crate::gofer::memory::Memory;
use crate::gpu::bundle::Bundle;
use crate::gpu::driver;
use crate::host::{can_swap, headroom_of, own_headroom};
use crate::operation::suspend;
use crate::runsc::flags::Flags;
use crate::runsc::sandbox_settings::flags_of_sandbox;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status, stock_image};
use crate::store::{Snapshot, Writer};
use crate::sys::MIB;
use crate::sys::files::is_on_tmpfs;

/// runsc's default for a hook, and the drop-in's longest wait for a copy.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);
/// The sentry's two write buffers. Encoding its state takes more besides.
const SAVE_MEMORY: u64 = 16 * MIB as u64;

/// The container as it was found.
pub struct Container {
    pub state: State,
    pub spec: Spec,
    pub bundle: Option<Bundle>,
    /// If its GPU is suspended, what that has stored.
    pub suspended_copy: Option<Arc<Snapshot>>,
    pub runsc_version: String,
    /// The global flags that its sandbox was started with.
    pub sandbox_flags: Option<Flags>,
    /// For `runsc checkpoint`.
    pub flags: Flags,
    pub has_hook: bool,
    pub has_cuda_phase: bool,
    /// What those two may take.
    pub timeout: Duration,
}

impl Container {
    pub fn is_paused(&self) -> bool {
        self.state.status == Status::Paused
    }
}

pub fn check_status(State { id, status, .. }: &State) -> Result<()> {
    ensure!(
        matches!(status, Status::Running | Status::Paused),
        "the container {id:?} is {status}; only a running or paused one can be saved"
    );
    Ok(())
}

pub fn check(runsc: &Runsc, request: &Request, state: State, runsc_version: String) -> Result<Container> {
    check_status(&state)?;
    let directory = request.directory.display();
    ensure!(
        !stock_image::exists(&request.directory),
        ErrorKind::Exists.error(format!("{directory} already holds an image; choose another directory or remove it"))
    );
    check_headroom(&state)?;
    let spec = Spec::of_running(&state.bundle);
    let (mut flags, mut bundle, mut suspended_copy) = (request.flags.clone(), None, None);
    if request.kind == Kind::Sandbox {
        bundle = Bundle::of(&state)?;
        let suspended = bundle.as_ref().map(|bundle| suspend::settled_record(bundle, &state.id)).transpose()?.flatten();
        suspended_copy =
            suspended.map(|record| Snapshot::open(&runsc.context, &record.copy).map(Arc::new)).transpose()?;
        ensure!(
            suspended_copy.is_some() || !bundle.as_ref().is_some_and(|bundle| bundle.exchange().has_pieces_away()),
            "the GPU memory of {:?} is still with an earlier checkpoint; resume the container first",
            state.id
        );
        flags = with_cuda_tool(runsc, &state, &spec, bundle.as_ref(), &flags)?;
        // runsc would find no CUDA process this time, and forget those that it has to toggle back.
        let is_in_use = || bundle.as_ref().is_some_and(|bundle| bundle.exchange().is_in_use(true));
        if suspended_copy.is_some() || (state.status == Status::Paused && is_in_use()) {
            flags = flags.without(&CUDA_FLAGS);
        }
        // We drop zero pages on all cores, so the sentry need not look for them on one.
        flags = flags.with_default("exclude-committed-zero-pages", "false").with("compression", "none");
    }
    let is_given = |name| flags.value(name).is_some_and(|value| !value.is_empty());
    let (has_hook, has_cuda_phase) = (is_given(HOOK_FLAGS[0]), is_given(CUDA_FLAGS[0]));
    ensure!(
        !has_hook || state.status == Status::Running,
        "a save hook cannot run in a paused container; resume {:?} first",
        state.id
    );
    // A value that we cannot read is runsc's to enforce or to reject.
    let parse =
        |text: &std::ffi::OsStr| humantime::parse_duration(&text.to_string_lossy()).unwrap_or(STEP_TIMEOUT * 1000);
    let for_hook = has_hook.then(|| flags.value(HOOK_FLAGS[1]).map_or(STEP_TIMEOUT, parse));
    let timeout = for_hook.unwrap_or_default().saturating_add(STEP_TIMEOUT * has_cuda_phase.into());
    let sandbox_flags = flags_of_sandbox(state.pid);
    Ok(Container {
        sandbox_flags,
        bundle,
        suspended_copy,
        state,
        spec,
        runsc_version,
        flags,
        has_hook,
        has_cuda_phase,
        timeout,
    })
}

/// A save makes the sandbox's own process grow, and at its limit that kills it.
fn check_headroom(State { id, pid, .. }: &State) -> Result<()> {
    let headroom = headroom_of(*pid).unwrap_or(u64::MAX);
    ensure!(
        headroom >= SAVE_MEMORY || can_swap(*pid),
        "the container {id:?} is within {} MiB of its memory limit, and saving it would get it killed; \
         raise the limit by 64 MiB or more with `runsnap update`",
        headroom.div_ceil(MIB as u64)
    );
    Ok(())
}

/// Zeros, repeats, a parent and compression can make it fit, so in doubt it is measured.
pub fn check_space(writer: &Writer, memory: &Memory) -> Result<()> {
    let Some(directory) = writer.directory() else { return Ok(()) };
    let free_memory =
        if is_on_tmpfs(&directory.handle) && !can_swap(std::process::id() as i32) { own_headroom() } else { None };
    let room = directory.free_bytes().into_iter().chain(free_memory).min();
    let size = memory.committed_bytes()?;
    if let Some(room) = room.filter(|room| *room < size) {
        writer.context().begin_phase("measure", size);
        ensure!(
            !writer.needs_more_than(room, memory.files())?,
            ErrorKind::NoSpace.error(format!(
                "No space left in {}: it has room for {} MiB, which is too little for {} MiB of memory and files; \
             free some space or choose another directory",
                directory.path.display(),
                room / MIB as u64,
                size / MIB as u64
            ))
        );
    }
    Ok(())
}

/// Adds the drop-in, unless the user has named a program of their own.
pub fn with_cuda_tool(
    runsc: &Runsc,
    state: &State,
    spec: &Spec,
    bundle: Option<&Bundle>,
    flags: &Flags,
) -> Result<Flags> {
    let has_gpus = spec.has_gpus(&runsc.globals);
    if flags.value(CUDA_FLAGS[0]).is_some() {
        Ok(flags.clone())
    } else if bundle.is_some() {
        if has_gpus
            && let Some(version) = driver::version(Path::new("/"))
            && let Some(obstacle) = driver::obstacle_to_checkpoint(&version)
        {
            bail!(obstacle);
        }
        Ok(flags.with(CUDA_FLAGS[0], format!("{PROGRAMS_DIRECTORY}/{GROUP_TOGGLE}")))
    } else if has_gpus {
        bail!(
            "the container {:?} has GPUs but no cuda-checkpoint; start it with `runsnap run` or `runsnap create`, \
             or pass --cuda-checkpoint-path with the tool's path inside the container",
            state.id
        )
    } else {
        Ok(flags.clone())
    }
}
