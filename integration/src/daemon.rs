//! A server that a test has started, and that ends with it.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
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

/// For a server that takes its port as a number. It is below those that the kernel gives out, so no connection takes it first.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + ((std::process::id() % 120 * 100 + NEXT.fetch_add(1, Relaxed)) % 12_000) as u16;
    std::iter::repeat_with(next)
        .take(12_000)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("no port is free")
}
