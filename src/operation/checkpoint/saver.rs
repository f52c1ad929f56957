//! One `runsc checkpoint`, served from this process.
//!
//! The gofer that runsc starts only passes its socket here. So one writer outlives several runsc
//! calls, and its buffers do not count against the sandbox's memory limit.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, bounded};
use parking_lot::Mutex;

use crate::error::Fallback;
use crate::gofer::refusal::Refusal;
use crate::gofer::{self, Image, Kind};
use crate::runsc::Runsc;
use crate::runsc::call::Killed;
use crate::runsc::flags::Flags;
use crate::runsc::job::{GoferListener, Job};
use crate::runsc::messages::Complaint;
use crate::sys::confine::{Needs, confine};
use crate::sys::{descriptors, process};

const OPENING_TIMEOUT: Duration = Duration::from_secs(5);
const TRIES: usize = 3;

/// The connection to the sentry, while there is one.
#[derive(Clone, Default)]
pub struct Line(Arc<Mutex<Option<Connected>>>);

struct Connected {
    socket: Arc<UnixStream>,
    /// Closes when the sentry has opened its files.
    opening: Receiver<()>,
}

impl Line {
    /// The sentry then gives up its save. While it opens its files, that would crash it.
    pub fn hang_up(&self) {
        if let Some(Connected { socket, opening }) = self.0.lock().take() {
            let _ = opening.recv_timeout(OPENING_TIMEOUT);
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub struct Saver {
    runsc: Runsc,
    id: String,
    job: Job,
    calls: AtomicUsize,
    /// What the hook and the CUDA phase may take.
    timeout: Duration,
    pub line: Line,
    /// What the confinement of the last gofer lacked.
    pub unconfined: Arc<Mutex<Vec<Fallback>>>,
}

impl Saver {
    pub fn new(runsc: &Runsc, id: &str, scratch: &Path, timeout: Duration) -> Result<Self> {
        let job = Job::create(runsc, scratch)?;
        Ok(Self {
            runsc: runsc.clone(),
            id: id.into(),
            calls: AtomicUsize::new(0),
            job,
            timeout,
            line: Line::default(),
            unconfined: Arc::default(),
        })
    }

    pub async fn save(&self, flags: &Flags, image: impl Image + Send + 'static, needs: Needs) -> Result<()> {
        self.save_with(&self.runsc, flags, image, needs).await
    }

    /// A save that is meant to fail. Succeeds if it got as far as the pause.
    pub async fn failing_save(&self, kind: Kind, flags: &Flags) -> Result<()> {
        let refusal = Refusal::new(&self.runsc.context, kind);
        match self.save_with(&self.runsc.without_log(), flags, refusal.clone(), Needs::default()).await {
            Err(error) if error.is::<Killed>() => Err(error),
            // A running GPU can make runsc give up after the pause but before it reaches us.
            Err(error) if refusal.reached_pause() || Complaint::UnsavableMappings.is_in(&error) => Ok(()),
            other => other,
        }
    }

    /// The same, for a step that may be repeated.
    pub async fn retry_failing_save(&self, kind: Kind, flags: &Flags) -> Result<()> {
        for _ in 1..TRIES {
            if self.failing_save(kind, flags).await.is_ok() {
                return Ok(());
            }
        }
        self.failing_save(kind, flags).await
    }

    /// The sentry goes on with a save whose runsc has died, and resuming it meanwhile can crash it
    /// or lose the GPU. Saves take turns, so one more ends only after that one.
    pub async fn wait_for_saves(&self) {
        let flags = Flags::default().with("leave-running", "true").with("compression", "none");
        let _ = self.retry_failing_save(Kind::Sandbox, &flags).await;
    }

    async fn save_with(
        &self,
        runsc: &Runsc,
        flags: &Flags,
        image: impl Image + Send + 'static,
        needs: Needs,
    ) -> Result<()> {
        // A listener for each call, so that the late gofer of a killed runsc is not taken for the next.
        let listener = self.job.listen_for_gofers(&self.calls.fetch_add(1, Relaxed).to_string())?;
        let command = runsc.command(image.kind().verb(), &flags.with("image-path", &listener.directory), &self.id);
        let call = runsc.start(self.job.with_sidecars(command), self.timeout).await?;
        let (pid, mut finished) = (call.pid(), std::pin::pin!(call.finish()));
        let socket = tokio::select! {
            outcome = &mut finished => return outcome.and(Err(anyhow!("runsc did not start its checkpoint gofer"))),
            socket = tokio::time::timeout(runsc.context.stall_limit()?, Self::receive_socket(&listener)) => socket,
        };
        let socket = socket.unwrap_or_else(|_| {
            if let Some(pid) = pid {
                process::kill_with_children(pid);
            }
            Err(anyhow!("the checkpoint gofer did not start in time"))
        });
        let server = socket.and_then(|socket| self.serve(socket, image, needs));
        let outcome = finished.await;
        // After a failed write the sentry leaves that file open, and so never hangs up.
        self.line.hang_up();
        match server {
            Ok(ended) => ended.await.map_or(Err(anyhow!("the gofer has crashed")), |()| outcome.map(drop)),
            Err(error) => outcome.context(format!("{error:#}")).and(Err(error)),
        }
    }

    /// On a thread of its own, since confinement is for good.
    fn serve(
        &self,
        (socket, standby): (UnixStream, UnixStream),
        image: impl Image + Send + 'static,
        needs: Needs,
    ) -> Result<tokio::sync::oneshot::Receiver<()>> {
        let (socket, (done, ended)) = (Arc::new(socket), tokio::sync::oneshot::channel());
        let (opened, opening) = bounded(0);
        *self.line.0.lock() = Some(Connected { socket: socket.clone(), opening });
        let unconfined = self.unconfined.clone();
        let server = move || {
            *unconfined.lock() = confine(&needs);
            gofer::serve_and_tell(&socket, &image, || drop((opened, descriptors::send(&standby, &[0], &[]))));
            drop(image);
            done.send(())
        };
        std::thread::Builder::new().name("gofer".into()).spawn(server).inspect_err(|_| self.line.hang_up())?;
        Ok(ended)
    }

    /// The sentry's socket, and that of the gofer which stands by.
    async fn receive_socket(listener: &GoferListener) -> Result<(UnixStream, UnixStream)> {
        loop {
            let gofer = listener.next_gofer().await?;
            let receive = || descriptors::receive(&gofer, &mut [0]);
            // One that died before it could send is reported by runsc.
            let received = gofer.async_io(tokio::io::Interest::READABLE, receive).await;
            if let Some(socket) = received.ok().and_then(|mut received| received.passed.pop()) {
                return Ok((socket.into(), gofer.into_std()?));
            }
        }
    }
}
