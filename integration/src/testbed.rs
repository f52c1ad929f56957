//! A private runsc root with its bundles, which removes all that it started.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Conversation, Spec};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Tool {
    Runsc,
    Runsnap,
}

pub struct Testbed {
    directory: tempfile::TempDir,
    pub runsc: PathBuf,
    pub runsnap: PathBuf,
    pub globals: Vec<String>,
    /// Where commands find an S3 server.
    pub s3_port: Option<u16>,
    /// For every command.
    pub variables: Vec<(String, PathBuf)>,
}

/// Its output, if the command succeeds.
pub fn succeed(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}: {}", String::from_utf8_lossy(&stderr));
    Ok(String::from_utf8(stdout)?)
}

fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("runsnap-test-{}-{}-x", std::process::id(), NEXT.fetch_add(1, Relaxed))
}

impl Testbed {
    pub fn new() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "sandboxes need root; use the scripts in scripts/");
        let runsc =
            std::env::var_os("RUNSNAP_RUNSC").context("set RUNSNAP_RUNSC, or use the scripts in scripts/")?.into();
        // Not /tmp, which is often a tmpfs: the disk engine should meet a disk.
        let directory = tempfile::Builder::new().prefix("runsnap-").tempdir_in("/var/tmp")?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
        fs::create_dir(directory.path().join("tmp"))?;
        let root = format!("--root={}", directory.path().join("root").display());
        let globals = vec![root, "--network=none".into(), "--ignore-cgroups".into()];
        Ok(Self {
            directory,
            runsc,
            runsnap: crate::build_directory().join("runsnap"),
            globals,
            s3_port: None,
            variables: Vec::new(),
        })
    }

    /// Switches to a copy of runsc that may be changed, and returns its `gvisor-bin/`.
    pub fn use_own_runsc(&mut self) -> Result<PathBuf> {
        let (original, sidecars) = (self.runsc.canonicalize()?, self.path("gvisor-bin"));
        self.runsc = self.path("runsc");
        // By another process: a file that we have open for writing cannot be run by a thread that forks meanwhile.
        succeed(
            Command::new("cp").arg("-rL").args([&original, &original.with_file_name("gvisor-bin")]).arg(self.path("")),
        )?;
        fs::rename(self.path("").join(original.file_name().context("runsc has no name")?), &self.runsc)?;
        Ok(sidecars)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, tool: Tool, verb: &str) -> Command {
        let mut command = Command::new(if tool == Tool::Runsc { &self.runsc } else { &self.runsnap });
        command
            .env("RUNSNAP_RUNSC", &self.runsc)
            .env("RUNSNAP_STATE_DIR", self.path("state"))
            .env("TMPDIR", self.path("tmp"))
            .envs(self.variables.iter().cloned());
        if let Some(port) = self.s3_port {
            crate::S3::grant(&mut command, port);
        }
        command.args(&self.globals).arg(verb);
        command
    }

    pub fn bundle(&self, spec: &Spec) -> Result<PathBuf> {
        let bundle = self.path(&unique_name());
        fs::create_dir_all(bundle.join("rootfs"))?;
        fs::write(bundle.join("config.json"), spec.0.to_string())?;
        Ok(bundle)
    }

    /// Runs a verb that makes a container, without waiting for it.
    pub fn launch<S: AsRef<OsStr>>(&self, tool: Tool, verb: &str, bundle: &Path, flags: &[S]) -> Result<Sandbox<'_>> {
        self.launch_command(self.command(tool, verb).args(flags), bundle)
    }

    pub fn launch_command(&self, command: &mut Command, bundle: &Path) -> Result<Sandbox<'_>> {
        let id = unique_name();
        // A file, since the sandbox keeps a pipe open for as long as it lives.
        let errors = File::options().create(true).append(true).open(self.path(&format!("{id}.stderr")))?;
        command.arg("--bundle").arg(bundle).arg(&id).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors);
        let mut launcher = command.spawn()?;
        Ok(Sandbox {
            testbed: self,
            id,
            bundle: bundle.into(),
            conversation: Conversation::with(&mut launcher)?,
            launcher,
        })
    }

    /// A detached workload that is ready for commands.
    pub fn start(&self, tool: Tool, spec: &Spec) -> Result<Sandbox<'_>> {
        let mut sandbox = self.launch(tool, "run", &self.bundle(spec)?, &["--detach"])?.launched()?;
        sandbox.expect_ready().with_context(|| sandbox.errors())?;
        Ok(sandbox)
    }

    pub fn launch_restore(&self, tool: Tool, image: &Path, bundle: &Path, flags: &[&str]) -> Result<Sandbox<'_>> {
        let image = format!("--image-path={}", image.display());
        self.launch(tool, "restore", bundle, &[&[image.as_str()], flags].concat())
    }

    pub fn restore(&self, tool: Tool, image: &Path, bundle: &Path, flags: &[&str]) -> Result<Sandbox<'_>> {
        self.launch_restore(tool, image, bundle, &[&["--detach"], flags].concat())?.launched()
    }

    /// One of runsnap's verbs that take a directory.
    pub fn report(&self, verb: &str, snapshot: &Path) -> Result<Value> {
        Ok(serde_json::from_str(&succeed(self.command(Tool::Runsnap, verb).arg(snapshot).arg("--json"))?)?)
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        for point in mounts
            .lines()
            .filter_map(|line| line.split(' ').nth(1))
            .filter(|point| Path::new(point).starts_with(&self.directory))
        {
            let _ = nix::mount::umount2(point, nix::mount::MntFlags::MNT_DETACH);
        }
    }
}

/// A container, which is deleted when this is dropped.
pub struct Sandbox<'a> {
    testbed: &'a Testbed,
    pub id: String,
    pub bundle: PathBuf,
    pub launcher: Child,
    conversation: Conversation,
}

impl Sandbox<'_> {
    /// Waits for the command that made it to succeed.
    pub fn launched(mut self) -> Result<Self> {
        let status = self.launcher.wait()?;
        ensure!(status.success(), "the container did not start ({status}): {}", self.errors());
        Ok(self)
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(self.testbed.path(&format!("{}.stderr", self.id))).unwrap_or_default()
    }

    pub fn verb(&self, tool: Tool, verb: &str) -> Result<String> {
        succeed(self.testbed.command(tool, verb).arg(&self.id))
    }

    pub fn state(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.verb(Tool::Runsc, "state")?)?)
    }

    pub fn checkpoint_command(&self, tool: Tool, image: &Path, flags: &[&str]) -> Command {
        let mut command = self.testbed.command(tool, "checkpoint");
        command.arg("--image-path").arg(image).args(flags).arg(&self.id);
        command
    }

    /// Takes a snapshot with runsnap, and returns its report.
    pub fn snapshot(&self, image: &Path, flags: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&succeed(self.checkpoint_command(Tool::Runsnap, image, flags).arg("--json"))?)?)
    }
}

impl Deref for Sandbox<'_> {
    type Target = Conversation;

    fn deref(&self) -> &Conversation {
        &self.conversation
    }
}

impl DerefMut for Sandbox<'_> {
    fn deref_mut(&mut self) -> &mut Conversation {
        &mut self.conversation
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        let _ = self.testbed.command(Tool::Runsc, "delete").args(["--force", &self.id]).output();
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}
