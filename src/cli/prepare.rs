use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;

use super::output::Format;
use super::{Invocation, Show};
use crate::context::Context;
use crate::disk::Directory;
use crate::runsc::gofer_options::{self, Options, Preparation};
use crate::runsc::installation::{Hook, Installation};
use crate::runsc::stock_image;
use crate::store::{Compression, Parent, Snapshot};
use crate::sys::paths::absolute_text_path;

#[derive(clap::Args)]
pub struct StoreFlags {
    /// An earlier snapshot, whose chunks are linked instead of written again
    #[arg(long, value_name = "DIR")]
    pub parent: Option<PathBuf>,
    /// auto, none or zstd
    #[arg(long, value_name = "WHEN", value_parser = Compression::parse)]
    pub compression: Option<Compression>,
}

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Arguments {
    /// For a snapshot to come, or one that plain runsc is to restore; created if need be
    directory: PathBuf,
    #[command(flatten)]
    storing: StoreFlags,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, Arguments { directory, storing, format }: Arguments) -> Result<u8> {
    let path = absolute_text_path(&directory)?;
    let (shown, theirs) = (path.display(), path.clone());
    invocation.observe(Show::default(), |context| {
        context.run("prepare", &shown, move |context| prepare(context, &theirs, storing))
    })?;
    let hook = invocation.runsc().and_then(|runsc| Installation::of(&runsc)).map(|installation| installation.hook());
    let is_installed = matches!(hook, Ok(Hook::Current | Hook::Outdated));
    let advice = if is_installed { "" } else { " Plain runsc also needs `runsnap setup`." };
    format.print(&json!({"directory": path, "hook_installed": is_installed}), &format!("{shown} is prepared.{advice}"))
}

fn prepare(context: &Context, path: &Path, StoreFlags { parent, compression }: StoreFlags) -> Result<()> {
    let shown = path.display();
    ensure!(
        !stock_image::exists(path),
        "{shown} holds an image of runsc's; choose another directory, or use `runsnap import`"
    );
    ensure!(
        !gofer_options::is_for_stock_gofer(path),
        "{shown} has a gcs_opts.json for cloud storage; choose another directory"
    );
    let parent = parent
        .map(|parent| Snapshot::open(context, &parent).map(|parent| parent.path.clone()))
        .transpose()
        .context(Parent::UNUSABLE)?;
    let write = || {
        let directory = Directory::ensure(context, path)?;
        Options::Store(Preparation { compression, parent }).write(path)?;
        anyhow::Ok(directory.sync().and_then(|()| directory.sync_ancestors())?)
    };
    write().with_context(|| format!("cannot write to {shown}; choose a directory that you can write to"))
}
