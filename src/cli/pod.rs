//! The calls that gVisor's shim makes for a kubelet's pod.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use super::{Invocation, output};
use crate::gpu::bundle;
use crate::operation::pod::Pod;
use crate::operation::pod::starting::{self, Answer};
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;

/// None leaves the call to the verb's own code.
pub fn intercept(invocation: &Invocation, words: &[OsString]) -> Result<Option<u8>> {
    let verb = invocation.verb;
    if !["create", "start", "wait", "state", "kill", "delete"].contains(&verb) {
        return Ok(None);
    }
    let (flags, arguments) = Flags::parse_verb(words, |name| ["all", "force", "json"].contains(&name));
    let (Some(id), Ok(runsc)) = (arguments.first().and_then(|id| id.to_str()), invocation.runsc()) else {
        return Ok(None);
    };
    let answer = match (verb, Pod::of(&runsc, id)) {
        ("create", _) => {
            let bundle = bundle::user_bundle(&flags)?;
            let Some(spec) = Spec::read(&bundle).ok().filter(|spec| spec.pod().is_some()) else { return Ok(None) };
            let pid_file = flags.value("pid-file").map(PathBuf::from);
            invocation.run_on_container("create", id, async move |id| {
                starting::create(&runsc, id, spec, &bundle, pid_file.as_deref()).await
            })?
        }
        (_, None) => return Ok(None),
        ("start", _) => invocation.run_on_container("start", id, async move |id| starting::start(&runsc, id).await)?,
        ("wait", Some(pod)) if id == pod.sandbox && flags.0.is_empty() => {
            invocation.run_on_container("wait", id, async move |id| starting::wait_for_sandbox(&runsc, id).await)?
        }
        ("wait", Some(pod)) if pod.is_waiting(id) => {
            invocation.run_on_container("wait", id, async move |id| starting::wait_for_container(&runsc, id).await)?
        }
        (_, Some(pod)) => starting::answer(&runsc, pod, verb, id),
    };
    match answer {
        Answer::PassOn => Ok(None),
        Answer::Done(output) => output.map_or(Ok(0), |output| output::print_json(&output)).map(Some),
    }
}
