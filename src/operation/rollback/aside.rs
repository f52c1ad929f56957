//! Replacing a container while its sandbox waits, paused and out of runsc's sight.
//!
//! That needs no second restore, so the way back is open whatever has stopped the first. runsc knows a container by
//! three names that come from its id: its record, its control socket, and the files of its overlays. The record goes
//! into the journal, where the next runsnap finds it if this one is killed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::AS_IT_WAS;
use crate::context::watchdog::Wait;
use crate::error::WorkloadStuck;
use crate::gofer::memory::FILESTORE;
use crate::operation::journal::{Journal, PendingUndo, ROLLBACK};
use crate::operation::recovery::{self, RESUME_TIMEOUT};
use crate::operation::restore::{self, Request, RestoreReport, watcher};
use crate::runsc::flags::Flags;
use crate::runsc::interfaces::Interfaces;
use crate::runsc::network::PacketSockets;
use crate::runsc::record::{self, Record};
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status, fifos};
use crate::sys::files::write_json;
use crate::sys::process::ExitWatch;

/// Directories of the journal. The record lies in the first until the new container is whole, and then in the second.
const KEPT: &str = "kept";
const GIVEN_UP: &str = "given-up";
const POLL: Duration = Duration::from_millis(20);

/// Written before anything is moved.
#[derive(Serialize, Deserialize)]
struct Plan {
    id: String,
    socket: PathBuf,
    interfaces: Option<Interfaces>,
}

struct Aside<'a> {
    runsc: &'a Runsc,
    journal: &'a Journal,
    plan: Plan,
}

pub async fn replace(
    runsc: &Runsc,
    journal: &Journal,
    old: &State,
    interfaces: Option<&Interfaces>,
    request: &Request,
) -> Result<RestoreReport> {
    let (id, context) = (&old.id, &runsc.context);
    let contents = Record::sandbox(runsc, id);
    let socket = contents.context("the container has been deleted")?.control_socket_path;
    let aside = Aside { runsc, journal, plan: Plan { id: id.clone(), socket, interfaces: interfaces.cloned() } };
    let held = &runsc.with_call_lock(journal.call_lock.clone());
    context.check()?;
    context.begin_phase("pause", 0);
    let advice = format!("the rollback has stalled, and `runsnap resume {id}` gives the container back");
    context.set_stall_advice(advice);
    journal.begin(id, (&journal.path.join("no-snapshot"), None), Duration::ZERO)?;
    let attempt = async {
        aside.hold_still(held, old).await?;
        aside.clear_the_way().context("cannot set the container aside")?;
        restore::run_to_the_end(runsc, request).await
    };
    let failure = match attempt.await {
        Ok(report) => {
            context.begin_phase("delete", 0);
            if let Err(error) = aside.give_up_old().await {
                tracing::warn!("the old sandbox of {id:?} is left to the next command: {error:#}");
            }
            return Ok(report);
        }
        Err(failure) => failure,
    };
    context.begin_phase("go back", 0);
    let go_back = async {
        aside.bring_back_old().await?;
        recovery::recover(held, journal, id).await
    };
    Err(match go_back.await {
        Ok(_) if journal.sandbox_lives() => failure.context(AS_IT_WAS),
        Ok(_) => failure.context(WorkloadStuck(format!("{id:?} has ended during the rollback, which had failed"))),
        Err(stuck) => {
            failure.context(WorkloadStuck(format!("{stuck:#}; run `runsnap resume {id}`; the rollback had failed")))
        }
    })
}

/// Ends a rollback that was killed, with the new container if that is whole, and otherwise with the old one. That is then
/// left paused, for the journal's own recovery.
pub async fn recover(runsc: &Runsc, journal: &Journal) -> Result<()> {
    let Ok(plan) = fs::read(journal.path.join(ROLLBACK)) else { return Ok(()) };
    let aside = Aside { runsc, journal, plan: serde_json::from_slice(&plan)? };
    let is_kept = aside.record_in(KEPT).exists();
    let is_replaced = aside.record_in(GIVEN_UP).exists()
        || (is_kept && (!journal.sandbox_lives() || aside.has_whole_successor().await));
    if is_replaced { aside.give_up_old().await } else { aside.bring_back_old().await }
}

impl Aside<'_> {
    fn record_in(&self, directory: &str) -> Record {
        Record::alone_in(&self.journal.path.join(directory), &self.plan.id)
    }

    fn record_in_place(&self) -> Record {
        Record::alone_in(&self.runsc.root(), &self.plan.id)
    }

    /// Beside its own place, which may be on another file system than the journal.
    fn moved_socket(&self) -> PathBuf {
        self.plan.socket.with_added_extension("aside")
    }

    async fn hold_still(&self, runsc: &Runsc, old: &State) -> Result<()> {
        if old.status == Status::Running {
            fifos::unblock_if_any(old.pid)?;
            self.journal.set_pending_undo(PendingUndo::Resume)?;
            self.journal.pause(runsc, &old.id).await?;
        }
        // A paused sandbox still answers packets, and would reset the new one's connections.
        if let Ok(sockets) = PacketSockets::of(old.pid) {
            self.journal.set_reconnect_pending(true)?;
            sockets.set_closed(true)?;
        }
        Ok(())
    }

    fn clear_the_way(&self) -> Result<()> {
        let (record, id) = (self.record_in_place(), &self.plan.id);
        let whole = record.read_whole()?;
        fs::create_dir_all(self.journal.path.join(KEPT))?;
        write_json(&self.journal.path, ROLLBACK, &self.plan)?;
        record.move_to(&self.record_in(KEPT))?;
        fs::rename(&self.plan.socket, self.moved_socket())?;
        // The sandbox has them open, and needs no name. Under another one, the new sandbox could read them.
        let (spec, bundle) = (Spec(whole["spec"].clone()), Path::new(whole["bundleDir"].as_str().unwrap_or("")));
        for directory in spec.bound_sources(bundle).chain([spec.root_in(bundle)]) {
            let _ = fs::remove_file(directory.join(format!("{FILESTORE}{id}")));
        }
        self.plan.interfaces.iter().try_for_each(Interfaces::put_back)
    }

    /// It can be repeated after any of its steps, as can the next.
    async fn bring_back_old(&self) -> Result<()> {
        let (kept, place) = (self.record_in(KEPT), self.record_in_place());
        if kept.exists() {
            if place.exists() {
                self.runsc.delete(&self.plan.id).await?;
            }
            self.plan.interfaces.iter().for_each(Interfaces::take_off);
            if self.moved_socket().exists() {
                fs::rename(self.moved_socket(), &self.plan.socket)?;
            }
            kept.move_to(&place)?;
        }
        let _ = fs::remove_file(self.journal.path.join(ROLLBACK));
        Ok(())
    }

    async fn give_up_old(&self) -> Result<()> {
        let (root, old, new) = (self.journal.path.join(GIVEN_UP), self.record_in(GIVEN_UP), self.record_in_place());
        if self.record_in(KEPT).exists() {
            fs::rename(self.journal.path.join(KEPT), &root)?;
        }
        let mut whole = old.read_whole()?;
        if new.exists() {
            new.change(|own| record::pass_cgroup_on(&mut whole, own))?;
        }
        // Its names now belong to the new container.
        whole["saver"]["rootDir"] = root.to_string_lossy().into();
        whole["sandbox"]["controlSocketPath"] = self.moved_socket().to_string_lossy().into();
        whole["goferMountConfs"] = Value::Null;
        old.change(|own| *own = whole)?;
        self.end_attached_runsc();
        self.runsc.with_global("root", root).delete(&self.plan.id).await?;
        Ok(fs::remove_file(self.journal.path.join(ROLLBACK))?)
    }

    /// When its sandbox ends, a `run` or `restore` without `--detach` deletes whatever has that id by then.
    fn end_attached_runsc(&self) {
        let parent = procfs::process::Process::new(self.journal.sandbox).and_then(|sentry| sentry.stat());
        let Some(pid) = parent.ok().map(|facts| facts.ppid).filter(|_| self.journal.sandbox_lives()) else { return };
        if let Ok(process) = ExitWatch::new(pid)
            && self.is_starter(pid)
        {
            process.kill();
        }
    }

    /// Whether that process is a `run` or a `restore` of this container.
    fn is_starter(&self, pid: i32) -> bool {
        Flags::of_process(pid).is_some_and(|(globals, verb, words)| {
            (verb == "run" || verb == "restore")
                && words.last().is_some_and(|id| *id == *self.plan.id)
                && globals.value("root").is_none_or(|root| Path::new(root).file_name() == self.runsc.root().file_name())
        })
    }

    /// The killed rollback's `runsc restore` goes on by itself.
    async fn has_whole_successor(&self) -> bool {
        let is_detached =
            |pid| Flags::of_process(pid).is_some_and(|(.., words)| words.contains(&"--detach=true".into()));
        let is_restoring = || {
            let mut all = procfs::process::all_processes().into_iter().flatten().flatten().map(|process| process.pid);
            all.any(|pid| pid != std::process::id() as i32 && self.is_starter(pid) && is_detached(pid))
        };
        let _wait = Wait::for_command(&self.runsc.context, "the restore of a killed rollback", RESUME_TIMEOUT);
        while is_restoring() {
            tokio::time::sleep(POLL).await;
        }
        let (runsc, id) = (self.runsc, &self.plan.id);
        if !self.record_in_place().exists() {
            return false;
        }
        match runsc.state(id).await.map(|state| state.status) {
            Ok(Status::Running) => watcher::wait(runsc, id).await.is_ok(),
            status => matches!(status, Ok(Status::Paused)),
        }
    }
}
