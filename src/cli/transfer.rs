//! `push` and `pull`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::output::{Format, size, speed};
use super::{Invocation, Show};
use crate::remote::Address;
use crate::sys::paths::absolute_text_path;
use crate::{Context, Error, Snapshot, TransferReport};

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
    /// Keep the data beside the URL, where snapshots under the same prefix share it
    #[arg(long)]
    shared_packs: bool,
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

pub fn push(invocation: &Invocation, Push { directory, url, parent, shared_packs, format }: &Push) -> Result<u8> {
    let parent = parent.as_ref().map(|url| url.to_string_lossy());
    run(invocation, format, (directory, url), "Pushed", |context, url| {
        let push = if *shared_packs { Snapshot::push_shared } else { Snapshot::push };
        push(&Snapshot::open(context, directory)?, url, parent.as_deref())
    })
}

pub fn pull(invocation: &Invocation, Pull { url, directory, parent, format }: &Pull) -> Result<u8> {
    run(invocation, format, (directory, url), "Pulled", |context, url| {
        crate::pull(context, url, directory, parent.as_deref())
    })
}

fn run(
    invocation: &Invocation,
    format: &Format,
    (directory, url): (&Path, &Path),
    verb: &str,
    transfer: impl FnOnce(&Context, &str) -> Result<TransferReport, Error>,
) -> Result<u8> {
    let (address, directory, began) = (Address::require(url)?, absolute_text_path(directory)?, Instant::now());
    let moved = invocation.observe(Show::progress_bar(), |context| Ok(transfer(context, &url.to_string_lossy())?))?;
    let seconds = began.elapsed().as_secs_f64();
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
