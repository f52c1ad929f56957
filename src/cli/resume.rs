//! `resume`. It undoes a killed checkpoint, a pause and a suspend, in that order.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::output::{self, Format, TimelineFlag};
use super::verbs::{self, Verb};
use super::{Invocation, boolean};
use crate::gpu::bundle::Bundle;
use crate::operation::{recovery, suspend};
use crate::runsc::flags::Flags;
use crate::runsc::wrapper::{self, Streams};
use crate::runsc::{Runsc, State, Status};

#[derive(clap::Args)]
#[command(mut_args(boolean))]
pub struct Arguments {
    /// The container
    id: String,
    /// Wait this long, such as 10s, for room on the GPU
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    wait_for_room: Option<Duration>,
    #[command(flatten)]
    timeline: TimelineFlag,
    #[command(flatten)]
    format: Format,
}

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (flags, arguments) = Flags::parse_verb(words, |name| name == "json");
    let is_ours = flags.without(&["json", "wait-for-room", "timeline", "help", "h"]).0.is_empty();
    if !is_ours || (arguments.len() != 1 && !flags.has("help") && !flags.has("h")) {
        return invocation.pass_on();
    }
    let Verb::Resume(Arguments { id, wait_for_room, timeline, format }) = verbs::parse("resume", words)?.0 else {
        return invocation.pass_on();
    };
    let runsc = invocation.runsc()?;
    invocation.run_on_container_with("resume", &id, Some(&timeline), async move |id| {
        let recovered = recovery::before_resume(&runsc, id).await?;
        let mut suspended = state_if_suspended(&runsc, id).await;
        if !recovered && suspended.as_ref().is_none_or(|state| state.status == Status::Paused) {
            let status = wrapper::run(runsc.command("resume", &Flags::default(), id), &Streams::Ours).await?;
            recovery::after_resume(&runsc, id).await;
            if !status.success() {
                return Ok(wrapper::mirror(status));
            }
            suspended = state_if_suspended(&runsc, id).await;
        }
        let mut outcome = json!({"container": id, "recovered": recovered});
        if let Some(state) = suspended
            && let Some(report) = suspend::resume(&runsc, &state, wait_for_room.unwrap_or_default()).await?
        {
            super::suspend::tell("Resumed", &report);
            outcome = serde_json::to_value(report)?;
            outcome["recovered"] = recovered.into();
        }
        if format.json {
            output::print_outcome(&outcome);
        }
        Ok(0)
    })
}

/// It asks runsc only if some sandbox on this host is.
async fn state_if_suspended(runsc: &Runsc, id: &str) -> Option<State> {
    let is_suspended = |bundle: Bundle| bundle.suspension().record().is_some();
    let state = Bundle::all(&runsc.context).any(is_suspended).then(|| runsc.state(id))?.await.ok()?;
    Bundle::open(&state.bundle).is_some_and(is_suspended).then_some(state)
}
