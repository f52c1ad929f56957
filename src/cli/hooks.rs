use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::Format;
use crate::gpu::programs;
use crate::runsc::additions::Programs;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Arguments {
    /// Where to put them; created if need be
    directory: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(Arguments { directory, format }: &Arguments) -> Result<u8> {
    let directory = std::path::absolute(directory)?;
    let write = || programs::install_current(Programs::Gpu, std::fs::create_dir_all(&directory).map(|()| &directory)?);
    write().with_context(|| {
        format!("cannot write to {}; choose a directory that you can write to", directory.display())
    })?;
    let files = Vec::from_iter(programs::names(Programs::Gpu).map(|name| directory.join(name).display().to_string()));
    format.print(&serde_json::json!({"files": files}), &files.join("\n"))
}
