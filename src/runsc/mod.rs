//! Running runsc, and the specs that it is given. This knows nothing of the wire protocol.

pub mod bundle;
pub mod flags;
pub mod job;
pub mod programs;
pub mod spec;
pub mod stock_image;
pub mod wrapper;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;

use flags::Flags;

/// The first release that lets another program be its checkpoint gofer.
const OLDEST_RELEASE: u32 = 20260721;
const INSTALL_HINT: &str = "install a current gVisor release, or name one in RUNSNAP_RUNSC";

#[derive(Clone)]
pub struct Runsc {
    path: PathBuf,
    pub globals: Flags,
}

#[derive(Deserialize)]
pub struct State {
    pub id: String,
    pub status: String,
    pub pid: i32,
    pub bundle: PathBuf,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Runsc {
    pub fn find(globals: Flags) -> Result<Self> {
        let chosen = std::env::var_os("RUNSNAP_RUNSC").filter(|name| !name.is_empty());
        let name = Path::new(chosen.as_deref().unwrap_or(OsStr::new("runsc")));
        let candidates = match name.components().count() {
            1 => {
                std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).map(|dir| dir.join(name)).collect()
            }
            _ => vec![name.to_owned()],
        };
        // runsnap may itself be installed under the name runsc.
        let identity = |facts: &std::fs::Metadata| (facts.dev(), facts.ino());
        let own = std::fs::metadata("/proc/self/exe").ok().as_ref().map(identity);
        let is_usable = |path: &PathBuf| {
            path.metadata().is_ok_and(|facts| {
                facts.is_file() && facts.permissions().mode() & 0o111 != 0 && Some(identity(&facts)) != own
            })
        };
        match candidates.into_iter().find(is_usable) {
            Some(path) => Ok(Self { path, globals }),
            None if chosen.is_some() => {
                bail!("RUNSNAP_RUNSC={} does not name a runsc program; correct or unset it", name.display())
            }
            None => bail!("there is no runsc on PATH; {INSTALL_HINT}"),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For calls that are meant to fail, and would mislead a reader of the caller's log.
    pub fn without_log(&self) -> Self {
        Self { globals: self.globals.without(&["log"]), ..self.clone() }
    }

    pub fn command(&self, verb: &str, flags: &Flags, id: &str) -> Command {
        let mut command = Command::new(&self.path);
        command.args(self.globals.words()).arg(verb).args(flags.words()).args(["--", id]);
        command
    }

    pub async fn call(&self, verb: &str, id: &str) -> Result<Vec<u8>> {
        run_quietly(self.command(verb, &Flags::default(), id)).await
    }

    pub async fn state(&self, id: &str) -> Result<State> {
        let output = self.without_log().call("state", id).await.map_err(|error| match error.to_string() {
            text if text.contains("does not exist") => {
                anyhow!("there is no container {id:?}; check the id and --root with `runsnap list`")
            }
            _ => error,
        })?;
        serde_json::from_slice(&output).context("cannot understand the output of `runsc state`")
    }

    /// Fails if this runsc is too old.
    pub async fn version(&self) -> Result<String> {
        let mut command = Command::new(&self.path);
        command.arg("--version");
        let output = run_quietly(command).await?;
        let version = String::from_utf8_lossy(&output)
            .lines()
            .next()
            .unwrap_or("")
            .trim_start_matches("runsc version ")
            .to_owned();
        // Release tags and Go's pseudo-versions both carry a date.
        let date = version.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.get(..8)?.parse::<u32>().ok());
        if date.map_or_else(|| self.sidecar_directory().is_err(), |date| date < OLDEST_RELEASE) {
            bail!("{} ({version}) is older than release-{OLDEST_RELEASE}.0; {INSTALL_HINT}", self.path.display());
        }
        Ok(version)
    }

    fn sidecar_directory(&self) -> Result<PathBuf> {
        let directory = match std::env::var_os(job::SIDECARS_VARIABLE).filter(|value| !value.is_empty()) {
            Some(directory) => directory.into(),
            None => self.path.canonicalize()?.with_file_name("gvisor-bin"),
        };
        directory.canonicalize().map_err(|_| {
            anyhow!(
                "{} is missing, so runsc is incomplete or older than release-{OLDEST_RELEASE}.0; {INSTALL_HINT}",
                directory.display()
            )
        })
    }
}

/// Runs a short runsc command, and turns its complaint into an error.
pub async fn run_quietly(mut command: Command) -> Result<Vec<u8>> {
    // In its own group, Ctrl-C reaches us alone, and we decide how the step ends.
    command.process_group(0).stdin(Stdio::null());
    let program = Path::new(command.get_program()).display().to_string();
    let output =
        tokio::process::Command::from(command).output().await.with_context(|| format!("cannot run {program}"))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(output.stdout),
        "" => bail!("runsc ended with {}", output.status),
        complaint => bail!("runsc: {complaint}"),
    }
}

/// Appends an error to a `--log` file in runsc's format, which is where container engines look.
pub fn log_error(mut log: impl Write, message: &str) {
    let time = humantime::format_rfc3339_nanos(std::time::SystemTime::now()).to_string();
    let line = serde_json::json!({"msg": message, "level": "error", "time": time});
    let _ = log.write_all(format!("{line}\n").as_bytes());
}
