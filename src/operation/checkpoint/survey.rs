//! Finding out, beside the save, what the workload has that a snapshot does not hold.

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Request;
use super::preflight::Container;
use crate::error::Fallback;
use crate::gofer::Kind;
use crate::operation::dependencies::recording::{Draft, Recorder};
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::limits::Limits;
use crate::sys::threads::Background;

#[derive(Default)]
pub struct Findings {
    pub files: Draft,
    pub limits: Option<Limits>,
    pub fallbacks: Vec<Fallback>,
    /// In a kubelet's pod, a file in use that no other pod will have.
    pub dated_file: Option<std::path::PathBuf>,
}

pub struct Survey {
    /// The save drops this once it has paused the sandbox.
    pub go_on: Option<Sender<()>>,
    /// Closes when that has been found out which a save would disturb.
    answered: Receiver<()>,
    work: Option<Background<Option<(Findings, Recorder, Control)>>>,
}

impl Survey {
    pub async fn await_answers(&self) -> Result<()> {
        let answered = self.answered.clone();
        Ok(tokio::task::spawn_blocking(move || answered.recv().unwrap_or_default()).await?)
    }

    /// After the save, while the sandbox is still paused.
    pub fn finish(&mut self) -> Result<Findings> {
        let Some((mut findings, recorder, control)) = self.work.take().context("the survey has ended")?.finish()?
        else {
            return Ok(Findings::default());
        };
        findings.files = recorder.look(&control);
        findings.fallbacks.append(&mut findings.files.fallbacks);
        Ok(findings)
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
    request: &Request,
    Container { state, spec, .. }: &Container,
    counts_pages: bool,
) -> Result<Survey> {
    let ((go_on, paused), (asking, answered)) = (bounded::<()>(0), bounded::<()>(0));
    // A snapshot of file systems has no processes.
    let (is_wanted, ends) = (request.kind == Kind::Sandbox, !request.leave_running);
    let (runsc, id, pid, is_pod) = (runsc.clone(), state.id.clone(), state.pid, spec.pod().is_some());
    let work = Background::spawn("survey", move |_| {
        let control = is_wanted.then(|| Control::connect(&runsc, &id).ok())??;
        let mut recorder = Recorder::new(&runsc, &id, pid, ends);
        let limits = Limits::seen_in(&control, &id, pid);
        recorder.read_ahead();
        let exec_processes = control.call("containerManager.Processes", id.into()).ok().and_then(started_by_exec);
        let _ = counts_pages.then(|| control.call::<IgnoredAny>("Usage.Collect", serde_json::json!({"Full": true})));
        drop(asking);
        let _ = paused.recv();
        recorder.list();
        let dated_file = recorder.dated_file().filter(|_| is_pod).map(Into::into);
        let fallbacks = exec_processes.into_iter().collect();
        Some((Findings { limits, fallbacks, dated_file, ..Findings::default() }, recorder, control))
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
