use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde_json::json;

use super::output::Format;
use super::{Invocation, Show};
use crate::operation::doctor::{self, Finding, Level};
use crate::sys::threads::block_on;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Arguments {
    /// Also measure this place for snapshots
    directory: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, Arguments { directory, format }: Arguments) -> Result<u8> {
    let findings = invocation.observe(Show::default(), |context| {
        context.run("doctor", "this host", move |context| {
            block_on(async { Ok(doctor::examine(context, directory.as_deref()).await) })
        })
    })?;
    let line = |Finding { check, level, finding, remedy }: &Finding| {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        let remedy = remedy.as_ref().map_or(String::new(), |remedy| format!("{:20}Remedy: {remedy}\n", ""));
        format!("{level:<8}{check:<12}{finding}\n{remedy}")
    };
    let ok = findings.iter().all(|finding| finding.level != Level::Problem);
    let (mut report, failure) = (
        json!({"ok": ok, "findings": findings}),
        (!ok).then(|| anyhow!("this host has a problem; its remedy is above")),
    );
    failure.iter().for_each(|error| report["error"] = super::output::describe(error));
    format.print(&report, &findings.iter().map(line).collect::<String>())?;
    failure.map_or(Ok(0), Err)
}
