//! One `runsc checkpoint`, served from this process.
//!
//! The gofer that runsc starts only passes its socket here. So one writer outlives several runsc
//! calls, and its buffers do not count against the sandbox's memory limit.

use std::os::unix::net::UnixStream;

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
        let server = socket.map(|socket| tokio::task::spawn_blocking(move || gofer::serve(&socket, &image)));
        let outcome = finished.await;
        // Even if runsc was killed, the sentry goes on with the save, and hangs up when it ends.
        server?.await?;
        outcome.map(drop)
    }

    async fn receive_socket(&self) -> Result<UnixStream> {
        let (gofer, _) = self.listener.accept().await?;
        gofer.readable().await?;
        let mut received = descriptors::receive(&gofer.into_std()?, &mut [0])?;
        Ok(received.passed.pop().context("the checkpoint gofer died as it started")?.into())
    }
}
