//! A save that plain runsc or the application starts, with only the gofer to run it.
//!
//! Nothing tells the gofer whether the save succeeded. So it checks the files itself, and publishes
//! before it answers the last Finalize, which is its last chance to fail the save.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;

use super::preflight::check_space;
use crate::alarm::Alarm;
use crate::disk::{Direction, Restrictions};
use crate::facts::Facts;
use crate::gofer::save::{Companion, Save};
use crate::gofer::{
    self, ClientFile, Completer, Image, ImageFile, Kind, Limits, PAGES_METADATA_FILE, Submission, memory, precopy,
};
use crate::host::{Role, Seat};
use crate::runsc::completeness::{self, Sample};
use crate::runsc::gofer_options::Preparation;
use crate::store::{Compression, Options, Parent, Writer};
use crate::sys::confine::{Needs, confine};
use crate::workers::Background;

pub fn run(
    socket: &UnixStream,
    kind: Kind,
    directory: PathBuf,
    preparation: Preparation,
    alarm: Arc<Alarm>,
) -> Result<()> {
    // The sandbox's pid is known only after it has spoken, so one thread keeps its rights until then.
    let (errands, inbox) = bounded::<Errand>(0);
    std::thread::Builder::new().spawn(move || inbox.into_iter().for_each(|errand| errand()))?;
    let _watchdog = alarm.watch(socket)?;
    confine(&Needs { directories: vec![directory.clone()], network: false });
    let progress = Arc::new(Progress { errands: Mutex::new(Some(errands)), ..Progress::default() });
    let image = Standalone { kind, directory, preparation, alarm, save: Mutex::default(), progress };
    gofer::serve(socket, &image);
    image.progress.paused()?;
    image.save.lock().iter().for_each(|save| save.writer.discard());
    Ok(())
}

type Errand = Box<dyn FnOnce() + Send>;

struct Standalone {
    kind: Kind,
    directory: PathBuf,
    preparation: Preparation,
    alarm: Arc<Alarm>,
    /// Made at the first Open: an annotation starts a gofer that may never be used.
    save: Mutex<Option<Save>>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    errands: Mutex<Option<Sender<Errand>>>,
    sandbox: OnceLock<i32>,
    precopy: Mutex<Option<Background<()>>>,
    /// Each file that was opened, and once it is finalized, what is needed to check it.
    files: Mutex<BTreeMap<&'static str, Option<Sample>>>,
}

impl Progress {
    fn with_rights<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, outcome) = bounded(1);
        let errands = self.errands.lock().clone().context("a file was opened after the pause")?;
        errands.send(Box::new(move || drop(sender.send(work())))).ok().context("a thread of the gofer has crashed")?;
        Ok(outcome.recv()?)
    }
}

impl Companion for Progress {
    fn paused(&self) -> Result<()> {
        self.errands.lock().take();
        self.precopy.lock().take();
        Ok(())
    }

    fn before_release(&self) -> Result<()> {
        Ok(())
    }
}

impl Standalone {
    fn begin(&self) -> Result<Save> {
        let (directory, Preparation { compression, parent }) = (self.directory.clone(), self.preparation.clone());
        let writer = self.progress.with_rights(move || {
            let restrictions = Restrictions::from_settings()?;
            let parent = parent
                .map(|path| Parent::open(&path, false, restrictions))
                .transpose()
                .context("cannot use the parent")?;
            // We are in the sandbox's cgroup, and the sentry needs room as well.
            let memory_limit =
                crate::host::memory_headroom(Path::new("/"), std::process::id() as i32).map(|room| room / 2);
            Writer::create(
                &directory,
                Options {
                    restrictions,
                    compression: Compression::or_setting(compression)?,
                    parent,
                    memory_limit,
                    seat: Seat::take(Role::Checkpoint),
                },
            )
        })??;
        // Our confinement names the directory as it was, and a failure later on would cost the workload.
        let reached = writer.directory().names();
        reached.context("the directory has been replaced since the container started; start it again")?;
        Ok(Save { kind: self.kind, writer: Arc::new(writer), companion: self.progress.clone() })
    }

    /// At the second Open: the first may not tell the pid, and the third must not be refused.
    fn start_precopy(&self, writer: &Arc<Writer>) -> Result<()> {
        let Some(&pid) = self.progress.sandbox.get() else { return Ok(()) };
        let Some(memory) = self.progress.with_rights(move || memory::open_main_memory(pid))? else { return Ok(()) };
        check_space(writer, &memory)?;
        *self.progress.precopy.lock() =
            writer.can_shed().then(|| precopy::start(writer.clone(), memory, false, bounded(0).0)).transpose()?;
        Ok(())
    }
}

impl Image for Standalone {
    fn direction(&self) -> Direction {
        Direction::Write
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>> {
        let mut slot = self.save.lock();
        let save = slot.clone().map_or_else(|| self.begin(), Ok).context("runsnap")?;
        *slot = Some(save.clone());
        drop(slot);
        // Listed first, so that a refusal here cannot leave the other files looking like a whole image.
        self.progress.files.lock().insert(name, None);
        if name == PAGES_METADATA_FILE && self.kind == Kind::Sandbox {
            self.start_precopy(&save.writer).context("runsnap")?;
        }
        Ok(Arc::new(Checked {
            name,
            file: save.open(name)?,
            save,
            progress: self.progress.clone(),
            seen: Mutex::default(),
        }))
    }

    fn met_client(&self, pid: i32) {
        self.progress.sandbox.get_or_init(|| pid);
    }

    fn report(&self, error: anyhow::Error) {
        self.save.lock().iter().for_each(|save| save.writer.fail(format!("{error:#}")));
        self.alarm.raise(error.context(format!("the checkpoint into {} failed", self.directory.display())));
    }
}

struct Checked {
    name: &'static str,
    file: Arc<dyn ImageFile>,
    save: Save,
    progress: Arc<Progress>,
    seen: Mutex<(Vec<File>, Sample)>,
}

impl ImageFile for Checked {
    fn limits(&self) -> Limits {
        self.file.limits()
    }

    fn register(&self, client: ClientFile) -> Result<()> {
        self.seen.lock().0.push(client.file.try_clone()?);
        self.file.register(client)
    }

    fn submit(&self, submission: Submission, completer: Completer) {
        let (files, Sample { start, len }) = &mut *self.seen.lock();
        for range in &submission.ranges {
            let (kept, wanted) = (start.len(), completeness::sample_len(self.name).saturating_sub(*len));
            start.resize(kept + wanted.min(crate::ranges::len(range)) as usize, 0);
            // If this fails, so does the write.
            let _ = files[submission.client_file].read_exact_at(&mut start[kept..], range.start);
            *len += crate::ranges::len(range);
        }
        self.file.submit(submission, completer);
    }

    fn finalize(&self) -> Result<()> {
        self.file.finalize()?;
        let mut files = self.progress.files.lock();
        files.insert(self.name, Some(std::mem::take(&mut self.seen.lock().1)));
        let finalized =
            files.iter().map(|(name, sample)| Some((*name, sample.as_ref()?))).collect::<Option<BTreeMap<_, _>>>();
        let Some(files) = finalized else { return Ok(()) };
        self.progress.paused()?;
        let Save { kind, writer, .. } = &self.save;
        ensure!(kind.is_whole(|name| files.contains_key(name)), "runsc did not write a whole image");
        let header = completeness::check(|name| files.get(name).copied()).context("runsc's save was incomplete")?;
        let arguments =
            self.progress.sandbox.get().and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
        let facts = Facts {
            kind: *kind,
            runsc_version: header.as_ref().and_then(|header| header.get("runsc_version")).unwrap_or_default().into(),
            container_id: arguments
                .as_deref()
                .and_then(|text| text.split_terminator('\0').next_back())
                .unwrap_or_default()
                .into(),
            unconfirmed: true,
            ..Facts::of_this_run()
        };
        writer.publish(facts.for_store()?).map(drop)
    }
}
