//! A bundle of our own for a container: the user's spec with our additions, the programs,
//! and for a GPU the exchange directory. The user's bundle is never changed. Deleting the container runs
//! a `poststop` hook that removes ours.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use runsc_hooks::control::{GROUP_TOGGLE, PROGRAMS_DIRECTORY, RELEASE_FLAG, SEQUENTIAL_FILE};
use runsc_hooks::hand_over::PIECES_FILE;
use serde_json::json;

use super::exchange::Exchange;
use super::pending::Pending;
use super::programs;
use super::suspension::Suspension;
use crate::context::Context;
use crate::runsc::additions::Programs;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status, messages};
use crate::sys::paths::absolute_text_path;

/// Our `argv[0]` as that hook.
pub const CLEANUP_NAME: &str = "runsnap-cleanup";
const MARKER: &str = "runsnap-bundle";

pub struct Bundle {
    pub path: PathBuf,
    /// For the command that has made it.
    _pending: Option<Pending>,
}

/// Where each set of programs is kept. An image that plain runsc saved does not hold its own.
pub fn archived_programs(context: &Context, digest: &str) -> Result<PathBuf> {
    ensure!(
        digest.bytes().all(|c| c.is_ascii_hexdigit()),
        "the spec's annotation with the digest of runsnap's programs is malformed"
    );
    Ok(context.settings().state_directory()?.join("programs").join(digest))
}

fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// The bundle that runsc would use.
pub fn user_bundle(flags: &Flags) -> io::Result<PathBuf> {
    std::path::absolute(flags.value("bundle").filter(|path| !path.is_empty()).unwrap_or(".".as_ref()))
}

/// The bundle that a container was started from, before any additions.
pub fn user_bundle_of(state: &State) -> Result<PathBuf> {
    let Some(bundle) = Bundle::of_either_kind(state)? else {
        return Ok(state.bundle.clone());
    };
    let noted = fs::read_to_string(bundle.path.join(MARKER)).ok().filter(|path| !path.is_empty());
    noted.map(PathBuf::from).context("an earlier release has started the container, and not noted its bundle; name one")
}

impl Bundle {
    /// `saved` is the spec in the image, for a restore.
    pub fn create(
        runsc: &Runsc,
        id: &str,
        (mut spec, kind): (Spec, Programs),
        saved: Option<&Spec>,
        user_bundle: &Path,
        install: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let bundles = runsc.context.settings().state_directory()?.join("bundles");
        let hint = || {
            format!(
                "cannot set up runsnap's programs for the container in {}; run as root or set RUNSNAP_STATE_DIR",
                bundles.display()
            )
        };
        make_directory(&bundles, 0o711).with_context(hint)?;
        let pending = Pending::new(runsc, id).with_context(hint)?;
        let bundle = Self { path: bundles.join(&pending.name), _pending: Some(pending) };
        DirBuilder::new().mode(0o700).create(&bundle.path).with_context(hint)?;
        let fill = || -> Result<()> {
            fs::write(bundle.path.join(MARKER), user_bundle.as_os_str().as_encoded_bytes())?;
            // In a user namespace, runsc opens the mounts as the mapped user.
            make_directory(&bundle.path, if spec.mapped_root().is_some() { 0o711 } else { 0o700 })?;
            make_directory(&bundle.programs(), 0o755)?;
            install(&bundle.programs())?;
            programs::install_companions(&bundle.programs())?;
            let digest = bundle.archive_programs(kind, &runsc.context)?;
            let cleanup = json!({"path": absolute_text_path(runsc.context.settings().program())?, "args": [CLEANUP_NAME, absolute_text_path(&bundle.path)?]});
            spec.detach_from(user_bundle);
            spec.add(kind, &bundle.programs(), &bundle.exchange().path, &digest)?;
            if kind == Programs::Gpu {
                bundle.prepare_for_gpu(runsc, &mut spec, saved)?;
            }
            spec.add_poststop_hook(cleanup)?;
            spec.write(&bundle.path)
        };
        match { fill }() {
            Ok(()) => Ok(bundle),
            Err(error) => {
                let _ = bundle.remove();
                Err(error)
            }
        }
    }

    fn prepare_for_gpu(&self, runsc: &Runsc, spec: &mut Spec, saved: Option<&Spec>) -> Result<()> {
        make_directory(&self.exchange().path, 0o711)?;
        std::os::unix::fs::chown(self.exchange().path, spec.mapped_root(), None)?;
        if spec.obstacle_to_exchange(&runsc.globals).is_none() {
            // Without the mount, buffers stay in the sandbox's memory, and the report says so.
            let _ = self.exchange().mount(super::topology::common_node(&super::topology::of(spec)));
        }
        if spec.wants_hand_over()? && self.exchange().is_mounted() {
            fs::write(self.programs().join(PIECES_FILE), "")?;
            fs::set_permissions(self.programs().join(PIECES_FILE), Permissions::from_mode(0o644))?;
        }
        if saved.map_or_else(|| spec.needs_sharing_hints(&runsc.globals), Spec::has_sharing_hints) {
            spec.add_sharing_hints(&self.programs(), &self.exchange().path);
        }
        self.set_sequential(spec.toggles_in_turn())?;
        spec.preload(Programs::Gpu)
    }

    pub fn open(path: &Path) -> Option<Self> {
        path.join(MARKER).is_file().then(|| Self::at(path.into()))
    }

    pub(super) fn at(path: PathBuf) -> Self {
        Self { path, _pending: None }
    }

    /// Ours, if the container was created with GPU hooks.
    pub fn of(state: &State) -> Result<Option<Self>> {
        if !state.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(Programs::Gpu.annotation())) {
            return Ok(None);
        }
        let gone = || {
            format!(
                "{} is gone, and with it the container's GPU hooks; start the container again",
                state.bundle.display()
            )
        };
        Self::open(&state.bundle).with_context(gone).map(Some)
    }

    /// The same, or that of a container with only the library for clones.
    pub fn of_either_kind(state: &State) -> Result<Option<Self>> {
        Ok(Self::of(state)?.or_else(|| Self::open(&state.bundle)))
    }

    /// Those of all the containers with GPU hooks on this host.
    pub fn all(context: &Context) -> impl Iterator<Item = Self> + use<> {
        let entries = context.settings().state_directory().and_then(|state| fs::read_dir(state.join("bundles")));
        entries.into_iter().flatten().flatten().map(|entry| Self::at(entry.path())).filter(Self::has_gpu_hooks)
    }

    pub fn has_gpu_hooks(&self) -> bool {
        self.programs().join(GROUP_TOGGLE).exists()
    }

    pub fn any_exists(context: &Context) -> bool {
        Self::all(context).next().is_some()
    }

    /// Frees the GPU buffers of processes that have died. Only the sandbox knows which those are.
    pub async fn release_dead_buffers(runsc: &Runsc, state: &State) {
        let Ok(Some(bundle)) = Self::of(state) else { return };
        if state.status == Status::Stopped {
            let _ = bundle.exchange().tidy(state.status);
        } else if state.status == Status::Running && bundle.exchange().holds_buffers() {
            Self::run_drop_in(runsc, &state.id, RELEASE_FLAG).await;
        }
    }

    /// The drop-in of an older release lacks the flag, so its failure counts for nothing.
    pub async fn run_drop_in(runsc: &Runsc, id: &str, flag: &str) {
        let _ = Self::call_drop_in(runsc, id, flag, Duration::ZERO).await;
    }

    /// `extra` is how long it may take beyond the usual limit.
    pub async fn call_drop_in(runsc: &Runsc, id: &str, flag: &str, extra: Duration) -> Result<()> {
        let words = ["--user=0:0", "--cwd=/", "--cap=CAP_SYS_PTRACE", "--cap=CAP_KILL", "--cap=CAP_DAC_OVERRIDE"];
        let flags = Flags::parse_exec(&words.map(Into::into)).0;
        let mut command = runsc.without_log().command("exec", &flags, id);
        command.args([&format!("{PROGRAMS_DIRECTORY}/{GROUP_TOGGLE}"), flag]);
        runsc.start(command, extra).await?.finish().await.map(drop).map_err(messages::explain_drop_in)
    }

    /// Frees the GPU buffers that a container does not need in its present state.
    pub async fn tidy_exchange(runsc: &Runsc, id: &str) {
        if let Ok(state) = runsc.state(id).await
            && let Ok(Some(bundle)) = Self::of(&state)
        {
            Self::release_dead_buffers(runsc, &state).await;
            let _ = bundle.exchange().tidy(state.status);
        }
    }

    /// Whether its large allocations are made of pieces.
    pub fn has_pieces(&self) -> bool {
        self.programs().join(PIECES_FILE).exists()
    }

    pub fn is_sequential(&self) -> bool {
        self.programs().join(SEQUENTIAL_FILE).exists()
    }

    /// Tells the drop-in, since runsc does not.
    pub fn set_sequential(&self, sequential: bool) -> io::Result<()> {
        let marker = self.programs().join(SEQUENTIAL_FILE);
        match (sequential, self.is_sequential()) {
            (true, false) => fs::write(marker, ""),
            (false, true) => fs::remove_file(marker),
            _ => Ok(()),
        }
    }

    pub fn programs(&self) -> PathBuf {
        self.path.join("programs")
    }

    pub fn exchange(&self) -> Exchange {
        Exchange::in_bundle(&self.path)
    }

    pub fn suspension(&self) -> Suspension {
        Suspension::in_bundle(&self.path)
    }

    fn archive_programs(&self, kind: Programs, context: &Context) -> Result<String> {
        let digest = programs::digest(kind, &self.programs())?;
        let archive = archived_programs(context, &digest)?;
        if programs::digest(kind, &archive).ok().as_ref() != Some(&digest) {
            make_directory(&archive, 0o700)?;
            programs::copy(kind, &self.programs(), &archive)?;
        }
        Ok(digest)
    }

    /// For after a runsc command that failed, perhaps too early to run the hook.
    pub async fn remove_unless_used(self, runsc: &Runsc, id: &str) {
        if self.path.exists() && !runsc.state(id).await.is_ok_and(|state| state.bundle == self.path) {
            let _ = self.remove();
        }
    }

    pub fn remove(self) -> Result<()> {
        self.exchange().unmount();
        self.suspension().remove();
        fs::remove_dir_all(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}
