//! The command's side of the gofers that a starting container reads its snapshots from.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinHandle;

use super::server::LoadRequest;
use crate::context::{Context, events};
use crate::error::Fallback;
use crate::error::{Incompatible, Stalled};
use crate::gofer::Kind;
use crate::log::alarm::Message;
use crate::operation::facts::Facts;
use crate::runsc::flags::Flags;
use crate::runsc::job::{GoferListener, Job};
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::runsc::{Runsc, gofer_options, wrapper};
use crate::store::{Hold, MANIFEST_FILE, Snapshot};
use crate::sys::descriptors;

const FILESYSTEM_FLAG: &str = "fs-restore-image-path";

pub struct Gofers<'a> {
    runsc: &'a Runsc,
    job: Option<Job>,
    streams: &'a Streams,
    /// Whether the container will have that standard error as its own.
    shares_stderr: bool,
    tasks: Vec<GoferTask>,
    fallbacks: Vec<Fallback>,
}

struct GoferTask {
    connection: Arc<OnceLock<UnixStream>>,
    is_done: Arc<AtomicBool>,
    task: JoinHandle<Result<Vec<Fallback>>>,
}

impl<'a> Gofers<'a> {
    /// `spec` is that of a container that is still to be created.
    pub fn new(runsc: &'a Runsc, streams: &'a Streams, spec: Option<&Spec>) -> Result<Self> {
        let shares_stderr = spec.is_some_and(|spec| spec.0["process"]["terminal"] != true);
        let mut gofers = Self { runsc, streams, job: None, shares_stderr, tasks: Vec::new(), fallbacks: Vec::new() };
        if spec.is_some_and(Self::saves_itself) {
            gofers.job()?;
        }
        Ok(gofers)
    }

    /// Whether the application can start checkpoints into a directory that is prepared for us.
    pub fn saves_itself(spec: &Spec) -> bool {
        spec.own_checkpoint_directories().any(gofer_options::is_prepared)
    }

    /// Whether the flags name a snapshot of file systems.
    pub fn restores_files(flags: &Flags) -> bool {
        flags.values(FILESYSTEM_FLAG).any(|path| Path::new(path).join(MANIFEST_FILE).exists())
    }

    /// Where a failure can be told after we have returned.
    pub fn container_stderr(&self) -> Option<File> {
        self.streams.stderr().filter(|_| self.shares_stderr)
    }

    fn job(&mut self) -> Result<&Job> {
        let job = self.job.take().map_or_else(|| Job::create(self.runsc, &std::env::temp_dir()), Ok)?;
        Ok(self.job.insert(job))
    }

    /// Returns the image directory to give runsc. The gofer gets its request once `check` has passed.
    pub fn serve(
        &mut self,
        kind: Kind,
        (mut load_request, hold): (LoadRequest, Option<Hold>),
        check: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<PathBuf> {
        let listener = self.job()?.listen_for_gofers(kind.verb())?;
        load_request.wants_progress = kind == Kind::Sandbox;
        load_request.wants_timeline = kind == Kind::Sandbox && events::wants_timeline();
        load_request.version = Some(env!("CARGO_PKG_VERSION").into());
        let (directory, connection, is_done) = (listener.directory.clone(), Arc::default(), Arc::default());
        let shared = (Arc::clone(&connection), Arc::clone(&is_done));
        let talk =
            talk_to_gofer(self.runsc.context.clone(), listener, load_request, check, self.container_stderr(), shared);
        let task = tokio::spawn(async move { (talk.await, hold).0 });
        self.tasks.push(GoferTask { connection, is_done, task });
        Ok(directory)
    }

    /// Hears the reports of a keeper that loads GPU memory.
    pub fn listen_to(&mut self, keeper: UnixStream) -> Result<()> {
        let (connection, is_done) = (Arc::new(OnceLock::from(keeper.try_clone()?)), Arc::<AtomicBool>::default());
        keeper.set_nonblocking(true)?;
        let task = tokio::spawn(hear_reports(self.runsc.context.clone(), keeper, is_done.clone()));
        self.tasks.push(GoferTask { connection, is_done, task });
        Ok(())
    }

    /// Right after `listen_to`: waits until that keeper has loaded everything.
    pub async fn await_keeper(&mut self) -> Result<()> {
        let Some(GoferTask { task, .. }) = self.tasks.pop() else { return Ok(()) };
        tokio::select! {
            heard = task => heard?.map(|fallbacks| self.fallbacks.extend(fallbacks)),
            cancelled = self.runsc.context.cancelled() => Err(cancelled),
        }
    }

    /// Puts a gofer in the place of a snapshot of file systems.
    pub fn serve_files(&mut self, flags: &Flags) -> Result<Flags> {
        let Some(path) = flags.value(FILESYSTEM_FLAG).filter(|_| Self::restores_files(flags)) else {
            return Ok(flags.clone());
        };
        ensure!(
            flags.values(FILESYSTEM_FLAG).count() == 1,
            "runsc cannot combine a snapshot with another --{FILESYSTEM_FLAG}; convert it with `runsnap export`"
        );
        let snapshot = Snapshot::open(&self.runsc.context, path.as_ref())?;
        Facts::of(&snapshot)?.require_kind(Kind::Filesystem, &snapshot.path)?;
        let load_request = LoadRequest { snapshot: snapshot.path.clone(), ..LoadRequest::default() };
        Ok(flags
            .with(FILESYSTEM_FLAG, self.serve(Kind::Filesystem, (load_request, snapshot.hold()), async { Ok(()) })?))
    }

    pub async fn run(&self, verb: &str, flags: &Flags, id: &str) -> Result<ExitStatus> {
        let command = self.runsc.command(verb, flags, id);
        wrapper::run(self.job.iter().fold(command, |command, job| job.with_sidecars(command)), self.streams).await
    }

    /// Whether a gofer has yet to say that it is done.
    pub fn is_loading(&self) -> bool {
        self.tasks.iter().any(|task| !task.is_done.load(Relaxed))
    }

    /// Fails with the gofers' first failure so far, or with `wait`, until the last page is loaded.
    /// Any later one they report themselves. Returns what they have had to do without.
    pub async fn finish(self, wait: bool) -> Result<Vec<Fallback>> {
        let mut fallbacks = self.fallbacks;
        for GoferTask { connection, task, .. } in self.tasks {
            let Some(connection) = connection.get() else { continue };
            if !wait {
                let _ = connection.shutdown(Shutdown::Read);
            }
            fallbacks.extend(task.await??);
        }
        Ok(fallbacks)
    }
}

async fn talk_to_gofer(
    context: Context,
    listener: GoferListener,
    load_request: LoadRequest,
    check: impl Future<Output = Result<()>>,
    stderr: Option<File>,
    (shared, is_done): (Arc<OnceLock<UnixStream>>, Arc<AtomicBool>),
) -> Result<Vec<Fallback>> {
    let (gofer, checked) = tokio::join!(listener.next_gofer(), check);
    let gofer = gofer?.into_std()?;
    let _ = shared.set(gofer.try_clone()?);
    checked.inspect_err(|_| drop(gofer.shutdown(Shutdown::Both)))?;
    let line = serde_json::to_string(&load_request)? + "\n";
    // A request is far smaller than the socket's buffer.
    descriptors::send(&gofer, line.as_bytes(), stderr.as_ref().map(AsFd::as_fd).as_slice())?;
    drop(stderr);
    hear_reports(context, gofer, is_done).await
}

pub async fn hear_reports(context: Context, gofer: UnixStream, is_done: Arc<AtomicBool>) -> Result<Vec<Fallback>> {
    let (mut lines, mut outcome) = (BufReader::new(tokio::net::UnixStream::from_std(gofer)?).lines(), Ok(()));
    let mut fallbacks = Vec::new();
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line) {
            Ok(Message::Damage(damage)) => outcome = Err(damage.into()),
            Ok(Message::Incompatible(text)) => outcome = Err(Incompatible(text).into()),
            Ok(Message::Stalled(text)) => outcome = Err(Stalled(text).into()),
            Ok(Message::Failure(text)) => outcome = Err(anyhow!(text)),
            Ok(Message::Fallbacks(more)) => fallbacks.extend(more),
            Ok(Message::Done) => is_done.store(true, Relaxed),
            Ok(Message::Readings(readings)) => context.meter().mirror(&readings),
            Ok(Message::Timeline(intervals)) => {
                intervals.into_iter().for_each(|interval| context.add_to_timeline(interval))
            }
            // The gofer was killed in the middle of a line.
            Err(_) => {}
        }
    }
    outcome.map(|()| fallbacks)
}
