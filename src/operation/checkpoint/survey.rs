//! Finding out, beside the save, what the workload has that a snapshot does not hold.

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::preflight::Container;
use crate::error::Fallback;
use crate::gofer::Kind;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::host_files::{self, HostFiles};
use crate::runsc::record::Record;
use crate::sys::threads::Background;

#[derive(Default)]
pub struct Findings {
    pub host_files: HostFiles,
    pub exec_processes: Option<Fallback>,
    /// In a kubelet's pod, a file in use that no other pod will have.
    pub dated_file: Option<std::path::PathBuf>,
}

pub struct Survey {
    /// The save drops this once it has paused the sandbox.
    pub go_on: Option<Sender<()>>,
    /// Closes when that has been found out which a save would disturb.
    answered: Receiver<()>,
    work: Option<Background<Findings>>,
}

impl Survey {
    pub async fn await_answers(&self) -> Result<()> {
        let answered = self.answered.clone();
        Ok(tokio::task::spawn_blocking(move || answered.recv().unwrap_or_default()).await?)
    }

    /// After the save.
    pub fn finish(&mut self) -> Result<Findings> {
        self.work.take().context("the survey has ended")?.finish()
    }
}

#[derive(Deserialize)]
struct Process {
    pid: i32,
    ppid: i32,
    cmd: String,
}

/// What cannot be found out is left out. With `counts_pages`, the sentry also learns which pages are resident. It then
/// saves them unread, zeros too, which spares it mapping them, and tells a restore of the zeros that the GPU's driver has
/// pinned. It asks about every page of its file, holes too.
pub fn start(
    runsc: &Runsc,
    kind: Kind,
    Container { state, spec, .. }: &Container,
    counts_pages: bool,
) -> Result<Survey> {
    let ((go_on, paused), (asking, answered)) = (bounded::<()>(0), bounded::<()>(0));
    // A snapshot of file systems has no processes.
    let is_wanted = kind == Kind::Sandbox;
    let (runsc, id, pid, bundle, spec) =
        (runsc.clone(), state.id.clone(), state.pid, state.bundle.clone(), spec.clone());
    let work = Background::spawn("survey", move |_| {
        let Some(Ok(control)) = is_wanted.then(|| Control::connect(&runsc, &id)) else { return Findings::default() };
        let file_gofer =
            Record::exact(&runsc, &id).and_then(|record| record.read()).map_or(0, |record| record.gofer_pid);
        let exec_processes = control.call("containerManager.Processes", id.into()).ok().and_then(started_by_exec);
        let _ = counts_pages.then(|| control.call::<IgnoredAny>("Usage.Collect", serde_json::json!({"Full": true})));
        let mapped = host_files::mapped_inodes(pid);
        drop((asking, control));
        let _ = paused.recv();
        Findings {
            host_files: host_files::in_use(pid, file_gofer, &spec, &bundle, &mapped),
            exec_processes,
            dated_file: spec.pod().and_then(|_| host_files::in_dated_directory(pid)),
        }
    })?;
    Ok(Survey { go_on: Some(go_on), answered, work: Some(work) })
}

/// They have no parent, like the container's first process.
fn started_by_exec(mut processes: Vec<Process>) -> Option<Fallback> {
    processes.retain(|process| process.ppid == 0);
    processes.sort_by_key(|process| process.pid);
    let names: Vec<_> =
        processes.iter().skip(1).take(8).map(|Process { pid, cmd, .. }| format!("{pid} ({cmd:.32})")).collect();
    let cause = format!("a restore kills the processes that `exec` has started, here {}", names.join(", "));
    let remedy = "start what must survive from the container's own process";
    (!names.is_empty()).then(|| Fallback::new("exec_processes", cause, remedy).warning())
}
