//! Starting the process that keeps handed-over GPU memory, and that process's body.

use std::ffi::OsString;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use nix::sys::signal::{SigSet, Signal};
use runsc_hooks::tool::device_map::Pair;
use serde::{Deserialize, Serialize};

use super::helper::{self, Helper};
use super::restore::server::LoadRequest;
use crate::context::Context;
use crate::disk::Restrictions;
use crate::error::Incompatible;
use crate::gpu::hand_over::keeper::{self, ControlFile, Keeper};
use crate::gpu::hand_over::messages::{self, News};
use crate::gpu::hand_over::table;
use crate::log::Timeline;
use crate::log::alarm::{Alarm, Message};
use crate::remote;
use crate::runsc::Runsc;
use crate::store::Loader;
use crate::sys::cuda::Driver;
use crate::sys::descriptors;

/// Our `argv[0]` in that role.
pub const NAME: &str = "runsnap-gpu-keeper";
/// Not that of the gofers, which read the other streams.
const LOADER_GROUP: u64 = 1;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Checkpoint {
        sentry_pid: i32,
        leaves_running: bool,
    },
    /// The keeper allocates nothing before it has had one more message, and reports as a gofer does.
    Restore {
        request: Box<LoadRequest>,
        device_map: Vec<Pair>,
        /// Whether the command listens until the pieces are back, and not only until they are loaded.
        is_awaited: bool,
    },
}

/// `bundle` is ours, and `stderr` the container's.
pub fn spawn(
    runsc: &Runsc,
    id: &str,
    stderr: Option<File>,
    bundle: &Path,
    task: &Task,
) -> Result<(Helper, UnixStream)> {
    let ((ours, theirs), sign_of_life) = (UnixStream::pair()?, keeper::sign_of_life(bundle)?);
    // It must see the container's GPUs, whichever this command was meant to see.
    let helper = helper::spawn_with(NAME, runsc, id, stderr, |command| {
        command.stdin(OwnedFd::from(theirs)).env_remove("CUDA_VISIBLE_DEVICES")
    });
    let helper = helper.context("cannot start the process that keeps GPU memory")?;
    messages::send(&ours, &(bundle, task), Some(sign_of_life.as_fd()))?;
    Ok((helper, ours))
}

pub fn run(words: &[OsString]) -> Result<()> {
    // It may have the only copy of a workload's GPU memory, and it ends by itself with that need.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    // Out of the way of `pkill -9 runsnap`.
    nix::sys::prctl::set_name(c"gpu-keeper")?;
    crate::sys::files::raise_open_file_limit();
    crate::sys::files::grow_descriptor_table();
    let command = UnixStream::from(descriptors::inherited(0)?);
    let ((bundle, task), sign_of_life) = messages::receive::<(PathBuf, Task)>(&command)?;
    // Until our exit.
    std::mem::forget(sign_of_life);
    let control = ControlFile::open(bundle);
    match task {
        Task::Checkpoint { sentry_pid, leaves_running } => {
            let serve = || {
                let control = control?;
                let alarm = helper::alarm(&helper::arguments(words)?.0, None);
                let keeper = Keeper::for_checkpoint(&control, sentry_pid, leaves_running, command.try_clone()?)?;
                serve_and_leave(keeper, &alarm)
            };
            serve().or_else(|error| messages::send(&command, &News::Obstacle(format!("{error:#}")), None))
        }
        Task::Restore { request, device_map, is_awaited } => {
            let timeline = request.wants_timeline.then(Timeline::start);
            let runsc = helper::arguments_with(words, timeline.clone())?.0;
            let alarm = helper::alarm(&runsc, Some(command.try_clone()?));
            let restore = Restore {
                context: runsc.context,
                request: *request,
                device_map,
                is_awaited,
                alarm: alarm.clone(),
                command,
                timeline,
            };
            control.and_then(|control| restore.serve(&control)).map_err(|error| alarm.raise(error)).or(Ok(()))
        }
    }
}

/// Our exit frees the GPU faster than the driver's calls would.
fn serve_and_leave(keeper: Keeper, alarm: &Alarm) -> Result<()> {
    std::mem::ManuallyDrop::new(keeper).serve(&|error| alarm.raise(error))
}

struct Restore {
    context: Context,
    request: LoadRequest,
    device_map: Vec<Pair>,
    is_awaited: bool,
    alarm: Arc<Alarm>,
    command: UnixStream,
    timeline: Option<Timeline>,
}

impl Restore {
    fn serve(self, control: &ControlFile) -> Result<()> {
        let LoadRequest { snapshot: path, access, cache, .. } = &self.request;
        let (path, access, cache) = (path.clone(), access.clone().unwrap_or_default(), cache.clone());
        let open = move |context: &Context| {
            let snapshot = remote::open(context, &path, &access, cache.as_ref())?;
            let (entries, restrictions) = (table::read(&snapshot)?, Restrictions::from_settings(context)?);
            let on_gpu = crate::gpu::hand_over::sizes(&snapshot).1;
            let loader = Loader::start_in_group(snapshot.into(), restrictions, LOADER_GROUP, on_gpu)?;
            // While the driver starts, since pinning would do it afterwards.
            loader.pool().populate();
            Ok((entries, loader))
        };
        let (opened, driver) = std::thread::scope(|scope| {
            let driver = scope.spawn(Driver::start);
            (
                self.context.run("open", self.request.snapshot.display(), open),
                driver.join().unwrap_or_else(|_| Err(anyhow!("libcuda is too old"))),
            )
        });
        let (mut entries, loader) = opened?;
        let driver = driver.map_err(|error| {
            Incompatible(format!(
                "this snapshot's GPU memory is loaded by the host, and {error:#}; install the driver's libraries there"
            ))
        })?;
        for entry in &mut entries {
            entry.gpu = self.device_map.iter().find(|[old, _]| *old == entry.gpu).map_or(entry.gpu, |[_, new]| *new);
        }
        let ((pieces, supply), alarm) = (crossbeam_channel::unbounded(), self.alarm.clone());
        let keeper = Keeper::for_restore(driver, control, supply, entries.iter().map(|entry| entry.len).sum())?;
        let load = move || {
            let (command, verified) = (self.command.try_clone(), pieces.clone());
            let outcome = self.context.run("load GPU memory", self.request.snapshot.display(), move |_| {
                let await_permission = || messages::receive::<()>(&command?).map(drop);
                keeper::fill(driver, &loader, &entries, await_permission, |piece| drop(verified.send(Ok(piece))))
            });
            if let Err(error) = outcome {
                let text = format!("{error:#}");
                // First, so that the command has the cause before the sandbox ends.
                self.alarm.raise(error);
                let _ = pieces.send(Err(anyhow!(text)));
            }
            self.alarm.tell_timeline(self.timeline.as_ref());
            self.alarm.tell(&Message::Done);
            (!self.is_awaited).then(|| self.command.shutdown(Shutdown::Write))
        };
        std::thread::Builder::new().name("gpu-load".into()).spawn(load)?;
        serve_and_leave(keeper, &alarm)
    }
}
