//! `resume`. It recovers from a killed checkpoint, and helps a container that stayed paused after
//! a checkpoint gets its GPU back here.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Invocation, output};
use crate::operation::recovery;
use crate::runsc::flags::Flags;
use crate::runsc::wrapper::{self, Streams};

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (flags, arguments) = Flags::parse_verb(words, |name| name == "json");
    let ([id], []) = (arguments.as_slice(), &*flags.without(&["json"]).0) else { return invocation.pass_on() };
    let runsc = invocation.runsc()?;
    invocation.run_on_container("resume", &id.to_string_lossy(), async move |id| {
        let recovered = recovery::before_resume(&runsc, id).await?;
        if !recovered {
            let status = wrapper::run(runsc.command("resume", &Flags::default(), id), &Streams::Ours).await?;
            recovery::after_resume(&runsc, id).await;
            if !status.success() {
                return Ok(wrapper::mirror(status));
            }
        }
        if flags.is_set("json") {
            output::print_outcome(&json!({"container": id, "recovered": recovered}));
        }
        Ok(0)
    })
}
