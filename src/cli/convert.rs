//! `import` and `export`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::observe::with_progress;
use super::output::{Format, SnapshotArguments, size};
use super::prepare::StoreFlags;
use crate::operation::convert;
use crate::store::{Compression, Options};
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

pub fn import(Import { image, directory, storing: StoreFlags { parent, compression }, format }: &Import) -> Result<u8> {
    let directory = absolute_text_path(directory)?;
    let options = Options::on_this_host(Compression::or_setting(*compression)?, parent.as_deref(), false)?;
    let sizes = with_progress(|| convert::import(image, &directory, options))?.sizes;
    let text =
        format!("Imported {} into {}, as {}.", size(sizes.image_bytes), directory.display(), size(sizes.stored_bytes));
    let mut report = json!(sizes);
    report["snapshot"] = json!(directory);
    format.print(&report, &text)
}

pub fn export(Export { snapshot, image }: &Export) -> Result<u8> {
    let (loader, image) = (snapshot.loader()?, absolute_text_path(image)?);
    let files = with_progress(|| convert::export(&loader, &image))?;
    let text = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join("\n");
    snapshot.format.print(&json!({"stock_image": image, "files": files}), &text)
}
