//! Running runsc, and the specs that it is given. This knows nothing of the wire protocol.

pub mod additions;
pub mod call;
pub mod completeness;
pub mod control;
pub mod error_log;
pub mod fifos;
pub mod flags;
pub(crate) mod go_json;
pub mod gofer_options;
pub mod header;
pub mod host_files;
pub mod installation;
pub mod interfaces;
pub mod job;
pub mod limits;
pub mod listeners;
pub mod messages;
pub mod network;
pub mod pod_spec;
pub mod processes;
pub mod record;
pub mod requests;
pub mod sandbox_settings;
pub mod spec;
pub mod spec_difference;
mod state;
pub mod stock_image;
pub mod wrapper;

use crate::context::Context;
use crate::error::ErrorKind;
use crate::sys::files::identity;
use crate::sys::short_hash;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};

use call::{Call, CallLock};
use control::Control;
use flags::Flags;
use messages::Complaint;
pub use state::{State, Status};

/// The first release that lets another program be its checkpoint gofer.
const OLDEST_RELEASE: u32 = 20260721;
const INSTALL_HINT: &str = "install a current gVisor release, or name one in RUNSNAP_RUNSC";

#[derive(Clone)]
pub struct Runsc {
    pub context: Context,
    path: PathBuf,
    pub globals: Flags,
    call_lock: Option<Arc<CallLock>>,
    is_cancellable: bool,
    hidden_variables: Vec<String>,
}

impl Runsc {
    /// The one that the settings name, with their flags.
    pub fn find(context: &Context) -> Result<Self> {
        let (settings, chosen) = (context.settings(), context.settings().path("runsc"));
        let words = settings.runsc_flags();
        let (globals, rest) = Flags::parse_global(&words);
        ensure!(
            rest.is_empty(),
            "{:?} is among runsc's global flags, and is not a flag; write each as --name=value",
            rest[0]
        );
        let name = chosen.as_deref().unwrap_or(Path::new("runsc"));
        let candidates = match name.components().count() {
            1 => {
                std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).map(|dir| dir.join(name)).collect()
            }
            _ => vec![name.to_owned()],
        };
        // runsnap may itself be installed under the name runsc.
        let own = std::fs::metadata(settings.program()).ok().as_ref().map(identity);
        let is_usable = |path: &PathBuf| {
            path.metadata().is_ok_and(|metadata| {
                metadata.is_file() && metadata.permissions().mode() & 0o111 != 0 && Some(identity(&metadata)) != own
            })
        };
        match candidates.into_iter().find(is_usable) {
            Some(path) => Ok(Self::at(context, path, globals)),
            None if chosen.is_some() => {
                bail!(
                    "{} is {name:?}, which does not name a runsc program; correct or unset it",
                    settings.origin("runsc")
                )
            }
            None => bail!("there is no runsc on PATH; {INSTALL_HINT}"),
        }
    }

    pub fn at(context: &Context, path: PathBuf, globals: Flags) -> Self {
        Self {
            context: context.clone(),
            path,
            globals,
            call_lock: None,
            is_cancellable: false,
            hidden_variables: Vec::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For calls that are meant to fail, and would mislead a reader of the caller's log.
    pub fn without_log(&self) -> Self {
        Self { globals: self.globals.without(&["log"]), ..self.clone() }
    }

    pub fn with_global(&self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        Self { globals: self.globals.with(name, value), ..self.clone() }
    }

    pub fn with_globals(&self, more: &Flags) -> Self {
        Self { globals: Flags([&self.globals.0[..], &more.0].concat()), ..self.clone() }
    }

    /// Whether this release takes those global flags.
    pub fn knows(&self, flags: &Flags) -> bool {
        let mut probe = Command::new(&self.path);
        probe.args(flags.words()).arg("--version").stdout(Stdio::null()).stderr(Stdio::null());
        probe.status().is_ok_and(|status| status.success())
    }

    /// For calls that only ask or wait. The others are seen to their end.
    pub fn cancellable(&self) -> Self {
        Self { is_cancellable: true, ..self.clone() }
    }

    pub fn with_call_lock(&self, call_lock: Arc<CallLock>) -> Self {
        Self { call_lock: Some(call_lock), ..self.clone() }
    }

    /// Keeps these variables from runsc, and so from its logs, its hooks and the sandbox.
    pub fn hiding(&self, names: impl Iterator<Item = String>) -> Self {
        Self { hidden_variables: names.collect(), ..self.clone() }
    }

    fn bare_command(&self) -> Command {
        self.with_environment(Command::new(&self.path))
    }

    /// Gives a command the environment that runsc gets.
    pub fn with_environment(&self, mut command: Command) -> Command {
        for name in &self.hidden_variables {
            command.env_remove(name);
        }
        command.envs(self.context.settings().environment());
        command
    }

    /// Where runsc keeps the state of its containers.
    pub fn root(&self) -> PathBuf {
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").filter(|path| !path.is_empty());
        let default = || Path::new(&runtime.unwrap_or("/var/run".into())).join("runsc");
        self.globals.value("root").filter(|path| !path.is_empty()).map_or_else(default, PathBuf::from)
    }

    pub fn command(&self, verb: &str, flags: &Flags, id: &str) -> Command {
        let mut command = self.bare_command();
        command.args(self.globals.words()).arg(verb).args(flags.words()).args(["--", id]);
        command
    }

    /// Ends when the last page is loaded, the GPU is back and the hook has run.
    pub(crate) fn wait_for_restore(&self, id: &str) -> Command {
        self.command("wait", &Flags::default().with("restore", "true"), id)
    }

    pub async fn start(&self, command: Command, extra: Duration) -> Result<Call> {
        let call = Call::start(&self.context, command, self.call_lock.as_deref(), extra).await?;
        Ok(if self.is_cancellable { call.cancelled_with(&self.context) } else { call })
    }

    pub async fn run(&self, command: Command) -> Result<Vec<u8>> {
        self.start(command, Duration::ZERO).await?.finish().await
    }

    pub async fn call(&self, verb: &str, id: &str) -> Result<Vec<u8>> {
        self.run(self.command(verb, &Flags::default(), id)).await
    }

    /// Whatever its status.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.run(self.command("delete", &Flags::default().with("force", "true"), id)).await.map(drop)
    }

    /// The output of a command that concerns no container.
    pub async fn ask(&self, words: &[&str]) -> Result<String> {
        let mut command = self.bare_command();
        command.args(words);
        Ok(String::from_utf8_lossy(&self.run(command).await?).into())
    }

    pub async fn state(&self, id: &str) -> Result<State> {
        self.state_within(id, Duration::ZERO).await
    }

    /// `extra` is how long it may take beyond the usual limit.
    pub async fn state_within(&self, id: &str, extra: Duration) -> Result<State> {
        let call = self.start(self.without_log().command("state", &Flags::default(), id), extra).await?;
        let output = match call.finish().await {
            Err(error) if Complaint::NoSuchContainer.is_in(&error) => {
                bail!(
                    ErrorKind::NotFound
                        .error(format!("there is no container {id:?}; check the id and --root with `runsnap list`"))
                )
            }
            output => output?,
        };
        let state: State = serde_json::from_slice(&output).context("cannot understand the output of `runsc state`")?;
        // runsc takes a sentry that is still exiting for a running one, and never looks at a paused one.
        let has_ended = matches!(state.status, Status::Running | Status::Paused) && Control::is_closed(self, &state.id);
        Ok(if has_ended { State { status: Status::Stopped, pid: -1, ..state } } else { state })
    }

    /// Like `state`, but without the cost of a command for an id that is plainly new.
    pub async fn existing(&self, id: &str) -> Option<State> {
        let is_its = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with(id);
        if std::fs::read_dir(self.root()).ok()?.flatten().any(is_its) { self.state(id).await.ok() } else { None }
    }

    /// Stays the same for as long as runsc's file and the processor's features do.
    pub fn host_digest(&self) -> Option<String> {
        let processors = std::io::BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?);
        let features =
            std::io::BufRead::lines(processors).map_while(Result::ok).find(|line| line.starts_with("flags"))?;
        let file = self.path.metadata().ok()?;
        let text = format!("{} {} {} {features}", file.len(), file.mtime(), file.mtime_nsec());
        Some(short_hash(text))
    }

    /// Fails if this runsc is too old.
    pub async fn version(&self) -> Result<String> {
        let output = self.ask(&["--version"]).await?;
        let version = output.lines().next().unwrap_or("").trim_start_matches("runsc version ").to_owned();
        // Release tags and Go's pseudo-versions both carry a date.
        let date = version.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.get(..8)?.parse::<u32>().ok());
        if date.map_or_else(|| self.sidecar_directory().is_err(), |date| date < OLDEST_RELEASE) {
            bail!("{} ({version}) is older than release-{OLDEST_RELEASE}.0; {INSTALL_HINT}", self.path.display());
        }
        Ok(version)
    }

    pub fn sidecar_directory(&self) -> Result<PathBuf> {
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
