//! `push` and `pull`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::observe::with_progress;
use super::output::{Format, size, speed};
use crate::remote::{self, Access, Address, Moved};
use crate::runsc::stock_image;
use crate::store::Snapshot;
use crate::sys::paths::absolute_text_path;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Push {
    /// The snapshot's directory
    directory: PathBuf,
    /// s3://bucket/path, gs://bucket/path or az://container/path
    url: PathBuf,
    /// Where the server is to copy shared packs from; by default, any snapshot beside the URL
    #[arg(long, value_name = "URL")]
    parent: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Pull {
    /// s3://bucket/path, gs://bucket/path or az://container/path
    url: PathBuf,
    /// Where to write the snapshot; created if need be
    directory: PathBuf,
    /// Where to link shared packs from; by default, any snapshot beside the directory
    #[arg(long, value_name = "DIR")]
    parent: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn push(Push { directory, url, parent, format }: &Push) -> Result<u8> {
    let (address, parent) = (Address::require(url)?, parent.as_deref().map(Address::require).transpose()?);
    let snapshot = Snapshot::open(directory)?;
    run(format, &snapshot.path, &address, "Pushed", |access| remote::push(&snapshot, address.clone(), parent, access))
}

pub fn pull(Pull { url, directory, parent, format }: &Pull) -> Result<u8> {
    let (address, directory) = (Address::require(url)?, absolute_text_path(directory)?);
    ensure!(
        !stock_image::exists(&directory),
        "{} already holds an image; choose another directory",
        directory.display()
    );
    run(format, &directory, &address, "Pulled", |access| {
        remote::pull(address.clone(), &directory, parent.as_deref(), access)
    })
}

fn run(
    format: &Format,
    directory: &Path,
    address: &Address,
    verb: &str,
    transfer: impl FnOnce(&Access) -> Result<Moved>,
) -> Result<u8> {
    let (began, access) = (Instant::now(), Access::from_environment()?);
    let (moved, seconds) = (with_progress(|| transfer(&access))?, began.elapsed().as_secs_f64());
    let [reused, resumed] = [moved.reused_bytes, moved.resumed_bytes].map(size);
    let text = format!(
        "{verb} {}; {reused} came from a parent, and {resumed} was there already.",
        speed(moved.transferred_bytes, seconds)
    );
    let mut report = json!(moved);
    (report["snapshot"], report["url"], report["seconds"]) =
        (json!(directory), address.to_string().into(), seconds.into());
    format.print(&report, &text)
}
