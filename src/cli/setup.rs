use anyhow::Result;
use serde_json::json;

use super::output::Format;
use super::{Invocation, Show};
use crate::runsc::installation::{GOFER, Installation};
use crate::sys::threads::block_on;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Arguments {
    /// Put the stock gofer back
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, Arguments { undo, format }: Arguments) -> Result<u8> {
    let runsc = invocation.runsc()?;
    let asked = runsc.clone();
    invocation.observe(Show::default(), |context| {
        context.run("setup", runsc.path().display(), move |_| block_on(asked.version()))
    })?;
    let installation = Installation::of(&runsc)?;
    let (before, gofer) = (installation.hook(), installation.directory.join(GOFER));
    if undo { installation.undo() } else { installation.install() }?;
    let (after, gofer) = (installation.hook(), gofer.display().to_string());
    let text = match undo {
        true => format!("{gofer} is as gVisor installed it."),
        false => {
            format!("{gofer} is runsnap. Plain runsc uses it for each directory that `runsnap prepare` has been given.")
        }
    };
    format.print(&json!({"gofer": gofer, "installed": !undo, "changed": before != after}), &text)
}
