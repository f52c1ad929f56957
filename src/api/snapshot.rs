use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::disk::{IoMethod, Restrictions};
use crate::error::ErrorKind;
use crate::operation::facts::Facts;
use crate::remote::{self, Access, Address};
use crate::runsc::stock_image;
use crate::store::{self, Loader};
use crate::sys::paths::absolute_text_path;
use crate::{Context, Damage, Error, Sizes, TransferReport};

/// A snapshot whose manifest and index are verified. Its calls run under the context that has opened it.
///
/// It keeps the files of a directory open, so drop it to free the space of one that has been removed.
pub struct Snapshot(Arc<store::Snapshot>);

/// What a snapshot says about itself. It serializes to the report of `runsnap inspect --json`, which has more.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Its directory or URL.
    pub snapshot: PathBuf,
    /// Its own id, which stays the same when it is copied.
    pub id: String,
    /// That of the snapshot which was given as its parent.
    pub parent_id: Option<String>,
    /// When it was taken, in Unix milliseconds.
    pub created_ms: u64,
    /// Those that its checkpoint was given.
    pub labels: BTreeMap<String, String>,
    /// The version of its format.
    pub format_version: u32,
    /// How large it is.
    #[serde(flatten)]
    pub sizes: Sizes,
    pub(crate) packs: usize,
    pub(crate) chunks: usize,
    /// The length of each.
    pub(crate) streams: BTreeMap<String, u64>,
    pub(crate) facts: Facts,
}

impl Inspection {
    /// The id of the container that was saved. It is empty for an imported image.
    pub fn container(&self) -> &str {
        &self.facts.container_id
    }

    /// The release of runsc that has saved it, and that a restore needs.
    pub fn runsc_version(&self) -> &str {
        &self.facts.runsc_version
    }
}

/// What reading every byte of a snapshot has found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verification {
    /// Empty if it is intact. Of a wrecked snapshot it lists about the first hundred places.
    pub damage: Vec<Damage>,
    pub(crate) io: IoMethod,
}

impl Snapshot {
    /// Opens a directory, or a URL such as `s3://bucket/path` with the credentials in the provider's variables.
    pub fn open(context: &Context, location: impl AsRef<Path>) -> Result<Self, Error> {
        let (subject, location) = (remote::describe(location.as_ref()), location.as_ref().to_owned());
        let open = move |context: &Context| remote::open(context, &location, &Access::from_environment(context)?, None);
        Ok(Self(Arc::new(context.run("open", subject, open)?)))
    }

    /// Reads nothing more.
    pub fn inspect(&self) -> Result<Inspection, Error> {
        let Self(snapshot) = self;
        let facts = Facts::of(snapshot)?;
        Ok(Inspection {
            id: snapshot.manifest.id(),
            parent_id: snapshot.manifest.ancestry.parent_id.clone(),
            created_ms: facts.unix_milliseconds(),
            labels: facts.labels.clone(),
            snapshot: snapshot.path.clone(),
            format_version: snapshot.version(),
            sizes: snapshot.sizes(),
            packs: snapshot.pack_count(),
            chunks: snapshot.chunk_count(),
            streams: snapshot.streams().iter().map(|(name, stream)| (name.clone(), stream.len())).collect(),
            facts,
        })
    }

    /// Checks every byte against its hash. Damage is a finding here, and not an error.
    pub fn verify(&self) -> Result<Verification, Error> {
        Ok(self.run("verify", |snapshot| {
            let loader = Loader::start(snapshot.clone(), Restrictions::from_settings(&snapshot.context)?)?;
            let damage = store::verify(&loader)?;
            damage.iter().for_each(|damage| tracing::warn!("{damage}"));
            Ok(Verification { damage, io: loader.io_method() })
        })?)
    }

    /// Uploads a snapshot that is in a directory. One that has failed or was cancelled goes on where it was.
    ///
    /// The server copies shared data from the URL `parent`, or by default from any snapshot beside `url`.
    pub fn push(&self, url: &str, parent: Option<&str>) -> Result<TransferReport, Error> {
        self.push_with(url, parent, false)
    }

    /// The same, but the data goes beside `url`, where the snapshots under that prefix share it.
    pub fn push_shared(&self, url: &str, parent: Option<&str>) -> Result<TransferReport, Error> {
        self.push_with(url, parent, true)
    }

    fn push_with(&self, url: &str, parent: Option<&str>, shares_packs: bool) -> Result<TransferReport, Error> {
        let (address, parent) =
            (Address::require(url.as_ref())?, parent.map(|url| Address::require(url.as_ref())).transpose()?);
        Ok(self.run("push", move |snapshot| {
            absolute_text_path(&snapshot.path)?;
            let report = remote::push(
                snapshot,
                address.clone(),
                parent,
                shares_packs,
                &Access::from_environment(&snapshot.context)?,
            )?;
            tracing::info!(transferred_bytes = report.transferred_bytes, "pushed to {address}");
            Ok(report)
        })?)
    }

    pub(crate) fn sizes(&self) -> Sizes {
        self.0.sizes()
    }

    pub(crate) fn run<T: Send + 'static>(
        &self,
        name: &'static str,
        work: impl FnOnce(&Arc<store::Snapshot>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let snapshot = self.0.clone();
        self.0.context.run(name, self.0.path.display(), move |_| work(&snapshot))
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("Snapshot").field(&self.0.path).finish()
    }
}

/// Downloads and verifies the snapshot at `url`. One that has failed or was cancelled goes on where it was.
///
/// Shared data is linked from the directory `parent`, or by default from any snapshot beside `directory`.
pub fn pull(
    context: &Context,
    url: &str,
    directory: impl AsRef<Path>,
    parent: Option<&Path>,
) -> Result<TransferReport, Error> {
    let (address, directory) = (Address::require(url.as_ref())?, absolute_text_path(directory.as_ref())?);
    let parent = parent.map(PathBuf::from);
    Ok(context.run("pull", address.to_string(), move |context| {
        let shown = directory.display();
        ensure!(
            !stock_image::exists(&directory),
            ErrorKind::Exists.error(format!("{shown} already holds an image; choose another directory"))
        );
        let report =
            remote::pull(context, address, &directory, parent.as_deref(), &Access::from_environment(context)?)?;
        tracing::info!(transferred_bytes = report.transferred_bytes, "pulled into {shown}");
        Ok(report)
    })?)
}
