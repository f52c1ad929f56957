//! A save that plain runsc or the application starts, with only the gofer to run it.
//!
//! Nothing tells the gofer whether the save succeeded. So it checks the files itself, and publishes
//! before it answers the last Finalize, which is its last chance to fail the save.

mod checked_file;
mod progress;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use crossbeam_channel::bounded;
use parking_lot::Mutex;

use super::HOOK_FLAGS;
use super::preflight::check_space;
use crate::context::Context;
use crate::disk::Direction;
use crate::error::Stalled;
use crate::gofer::memory::Memory;
use crate::gofer::save::{Save, SaveObserver};
use crate::gofer::{self, Image, ImageFile, Kind, PAGES_METADATA_FILE, precopy};
use crate::host::own_headroom;
use crate::log::alarm::Alarm;
use crate::operation::suspend;
use crate::runsc::flags::Flags;
use crate::runsc::gofer_options::Preparation;
use crate::store::{Compression, Options, ParentCheck, Writer};
use crate::sys::confine::{Needs, confine};
use checked_file::CheckedFile;
use progress::Progress;

pub fn run(
    context: &Context,
    socket: &UnixStream,
    kind: Kind,
    directory: PathBuf,
    preparation: Preparation,
    alarm: Arc<Alarm>,
) -> Result<()> {
    let (progress, may_have_hook) = (Arc::new(Progress::start()?), kind == Kind::Sandbox && may_have_hook());
    for gap in confine(&Needs { directories: vec![directory.clone()], ..Needs::default() }) {
        alarm.note(&format!("warning: {gap}"));
    }
    let (socket, subject) = (socket.try_clone()?, directory.display().to_string());
    let (context, save) = (context.clone(), Mutex::default());
    let image = Standalone {
        context: context.clone(),
        kind,
        directory,
        preparation,
        may_have_hook,
        alarm: alarm.clone(),
        save,
        progress,
    };
    let outcome = context.run("save", subject, move |_| {
        gofer::serve(&socket, &image);
        image.progress.paused()?;
        image.save.lock().iter().for_each(|save| save.writer.discard());
        Ok(())
    });
    match outcome {
        // The end of this process hangs up on the sentry, which would wait for ever.
        Err(error) if error.is::<Stalled>() => alarm.raise(error),
        outcome => outcome?,
    }
    Ok(())
}

/// Only the `runsc checkpoint` that has started us can rule one out.
fn may_have_hook() -> bool {
    match Flags::of_process(nix::unistd::getppid().as_raw()) {
        Some((_, verb, words)) if verb == "checkpoint" => Flags::parse_verb(&words, |_| false).0.has(HOOK_FLAGS[0]),
        _ => true,
    }
}

struct Standalone {
    context: Context,
    kind: Kind,
    directory: PathBuf,
    preparation: Preparation,
    may_have_hook: bool,
    alarm: Arc<Alarm>,
    /// Made at the first Open: an annotation starts a gofer that may never be used.
    save: Mutex<Option<Save>>,
    progress: Arc<Progress>,
}

impl Standalone {
    fn begin(&self) -> Result<Save> {
        let (directory, Preparation { compression, parent }) = (self.directory.clone(), self.preparation.clone());
        let context = self.context.clone();
        let writer = self.progress.with_rights(move || {
            let mut options = Options::on_this_host(
                &context,
                Compression::or_setting(&context, compression)?,
                parent.as_deref(),
                // The container may end with this save.
                ParentCheck::Whole,
            )?;
            // We are in the sandbox's cgroup, and the sentry needs room as well.
            options.memory_limit = own_headroom().map(|room| room / 2);
            Writer::create(&context, &directory, options)
        })??;
        if self.may_have_hook {
            writer.keep_no_wiped_pages();
        }
        // Our confinement names the directory as it was, and a failure later on would cost the workload.
        let reached = writer.directory().map(|directory| directory.names()).transpose();
        reached.context("the directory has been replaced since the container started; start it again")?;
        Ok(Save { kind: self.kind, writer: Arc::new(writer), observer: self.progress.clone() })
    }

    /// At the second Open: the first may not tell the pid, and the third must not be refused.
    fn start_precopy(&self, writer: &Arc<Writer>) -> Result<()> {
        let Some(&pid) = self.progress.sandbox.get() else { return Ok(()) };
        let context = self.context.clone();
        self.progress.with_rights(move || suspend::refuse_stock_save(&context, pid))??;
        let Some(memory) = self.progress.with_rights(move || Memory::open(pid))? else { return Ok(()) };
        check_space(writer, &memory)?;
        if writer.may_write_early() {
            *self.progress.precopy.lock() = Some(precopy::start(writer.clone(), memory.into(), bounded(0).0)?);
        }
        Ok(())
    }
}

impl Image for Standalone {
    fn context(&self) -> &Context {
        &self.context
    }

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
        Ok(Arc::new(CheckedFile::open(name, save, self.progress.clone())?))
    }

    fn client_connected(&self, pid: i32) {
        self.progress.sandbox.get_or_init(|| pid);
    }

    fn report(&self, error: anyhow::Error) {
        if let Some(save) = &*self.save.lock() {
            save.writer.fail(&error);
        }
        self.alarm.raise(error.context(format!("the checkpoint into {} failed", self.directory.display())));
    }
}
