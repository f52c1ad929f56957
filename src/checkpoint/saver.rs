//! One `runsc checkpoint`, served from this process.
//!
//! The gofer that runsc starts only passes its socket here. So one writer outlives several runsc
//! calls, and its buffers do not count against the sandbox's memory limit.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::UnixListener;

use crate::gofer::{self, Image};
use crate::runsc::flags::Flags;
use crate::runsc::job::{Job, Order, with_socket_path};
use crate::runsc::{Runsc, run_quietly};
use crate::sys::descriptors;

pub struct Saver<'a> {
    runsc: &'a Runsc,
    id: String,
    job: Job,
    listener: UnixListener,
}

impl<'a> Saver<'a> {
    pub fn new(runsc: &'a Runsc, id: &str) -> Result<Self> {
        let job = Job::create(runsc, |directory| Order::HandOver { directory })?;
        let listener = with_socket_path(&job.directory(), |path| UnixListener::bind(path))
            .context("cannot listen for the gofer")?;
        Ok(Self { runsc, id: id.into(), job, listener })
    }

    pub async fn save(&self, flags: &Flags, image: impl Image + Send + 'static) -> Result<()> {
        self.save_with(self.runsc, flags, image).await
    }

    /// For a save that is meant to fail.
    pub async fn save_in_vain(&self, flags: &Flags, image: impl Image + Send + 'static) -> Result<()> {
        self.save_with(&self.runsc.without_log(), flags, image).await
    }

    async fn save_with(&self, runsc: &Runsc, flags: &Flags, image: impl Image + Send + 'static) -> Result<()> {
        let mut finished = std::pin::pin!(run_quietly(self.job.command(runsc, "checkpoint", flags, &self.id)));
        let socket = tokio::select! {
            outcome = &mut finished => return outcome.and(Err(anyhow::anyhow!("runsc did not start its checkpoint gofer"))),
            socket = self.receive_socket() => socket,
        };
        let serve = |socket: Arc<UnixStream>| {
            (socket.clone(), tokio::task::spawn_blocking(move || gofer::serve(&socket, &image)))
        };
        let server = socket.map(Arc::new).map(serve);
        let outcome = finished.await;
        let (socket, server) = server?;
        // After a failed write the sentry leaves that file open, and so never hangs up.
        let _ = socket.shutdown(std::net::Shutdown::Both);
        server.await?;
        outcome.map(drop)
    }

    async fn receive_socket(&self) -> Result<UnixStream> {
        let gofer = self.listener.accept().await?.0.into_std()?;
        // Sending is the gofer's next system call, so blocking here holds nothing up.
        gofer.set_nonblocking(false)?;
        let mut received = descriptors::receive(&gofer, &mut [0])?;
        Ok(received.passed.pop().context("the checkpoint gofer died as it started")?.into())
    }
}
