//! A server that a test has started, and that ends with it.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SIGTERM, kill};
use nix::unistd::Pid;

const GRACE: Duration = Duration::from_secs(3);

pub struct Daemon(Child);

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let log = std::fs::File::create(log)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        child.map(Self).with_context(|| format!("cannot run {command:?}; use the scripts in scripts/"))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let (began, _) = (Instant::now(), kill(Pid::from_raw(self.0.id() as i32), SIGTERM));
        while began.elapsed() < GRACE && self.0.try_wait().is_ok_and(|status| status.is_none()) {
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
