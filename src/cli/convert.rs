//! `import` and `export`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::output::{Format, SnapshotArguments, size};
use super::prepare::StoreFlags;
use super::{Invocation, Show};
use crate::Snapshot;
use crate::context::Context;
use crate::disk::Restrictions;
use crate::operation::convert;
use crate::store::{Compression, Loader, Options, ParentCheck};
use crate::sys::paths::absolute_text_path;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Import {
    /// A directory that `runsc checkpoint` or `runsc fscheckpoint` wrote
    image: PathBuf,
    /// Where to write the snapshot; created if need be
    directory: PathBuf,
    #[command(flatten)]
    storing: StoreFlags,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    snapshot: SnapshotArguments,
    /// Where to write runsc's files; created if need be
    image: PathBuf,
}

pub fn import(
    invocation: &Invocation,
    Import { image, directory, storing: StoreFlags { parent, compression }, format }: Import,
) -> Result<u8> {
    let directory = absolute_text_path(&directory)?;
    let target = directory.clone();
    let import = move |context: &Context| {
        let options = Options::on_this_host(
            context,
            Compression::or_setting(context, compression)?,
            parent.as_deref(),
            ParentCheck::Whole,
        )?;
        convert::import(context, &image, &target, options)
    };
    let sizes =
        invocation.observe(Show::progress_bar(), |context| context.run("import", directory.display(), import))?.sizes;
    let text =
        format!("Imported {} into {}, as {}.", size(sizes.image_bytes), directory.display(), size(sizes.stored_bytes));
    let mut report = json!(sizes);
    report["snapshot"] = json!(directory);
    format.print(&report, &text)
}

pub fn export(invocation: &Invocation, Export { snapshot, image }: &Export) -> Result<u8> {
    let image = absolute_text_path(image)?;
    let target = image.clone();
    let files = invocation.observe(Show::progress_bar(), |context| {
        Snapshot::open(context, &snapshot.directory)?.run("export", move |snapshot| {
            convert::export(&Loader::start(snapshot.clone(), Restrictions::from_settings(&snapshot.context)?)?, &target)
        })
    })?;
    let text = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join("\n");
    snapshot.format.print(&json!({"stock_image": image, "files": files}), &text)
}
