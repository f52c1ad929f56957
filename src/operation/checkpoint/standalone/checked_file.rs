//! A file that keeps what is needed to check it. The last one to be finalized publishes the snapshot.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::progress::Progress;
use crate::gofer::save::{Save, SaveObserver};
use crate::gofer::{ClientFile, Completer, Image, ImageFile, Limits, Submission};
use crate::operation::facts::Facts;
use crate::runsc::completeness::{self, Sample};
use crate::sys::ranges;

pub struct CheckedFile {
    name: &'static str,
    file: Arc<dyn ImageFile>,
    save: Save,
    progress: Arc<Progress>,
    seen: Mutex<(Vec<File>, Sample)>,
}

impl CheckedFile {
    pub fn open(name: &'static str, save: Save, progress: Arc<Progress>) -> Result<Self> {
        Ok(Self { name, file: save.open(name)?, save, progress, seen: Mutex::default() })
    }
}

impl ImageFile for CheckedFile {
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
            start.resize(kept + wanted.min(ranges::len(range)) as usize, 0);
            // If this fails, so does the write.
            let _ = files[submission.client_file].read_exact_at(&mut start[kept..], range.start);
            *len += ranges::len(range);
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
        let facts = Facts {
            kind: *kind,
            runsc_version: header.as_ref().and_then(|header| header.get("runsc_version")).unwrap_or_default().into(),
            container_id: self.progress.sandbox.get().and_then(|pid| container_id(*pid)).unwrap_or_default(),
            unconfirmed: true,
            ..Facts::for_writer(writer)
        };
        writer.publish(facts.for_store()?).map(drop)
    }
}

/// The sentry's last argument.
fn container_id(sentry: i32) -> Option<String> {
    procfs::process::Process::new(sentry).ok()?.cmdline().ok()?.pop()
}
