//! `create` and `run`.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Invocation, output};
use crate::gpu::bundle;
use crate::operation::create::Plan;
use crate::operation::restore::Gofers;
use crate::runsc::additions::Programs;
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper;
use crate::runsc::wrapper::Streams;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let verb = if invocation.verb == "run" { "run" } else { "create" };
    let (flags, arguments) = Flags::parse_verb(words, |name| name == "json");
    let (source, wants_json) = (bundle::user_bundle(&flags)?, flags.value("json").is_some() || flags.is_set("json"));
    // What is wrong with the arguments or the spec is for runsc to say.
    let [id] = arguments.as_slice() else { return invocation.pass_on() };
    super::gated::await_rollback(invocation, &id.to_string_lossy())?;
    let spec = match Spec::read(&source) {
        Err(_) if !wants_json => return invocation.pass_on(),
        spec => spec?,
    };
    let runsc = invocation.runsc()?;
    let plan = Plan::new(&runsc, verb, &spec, &source)?;
    if !(plan.programs.is_some() || wants_json || Gofers::restores_files(&flags) || Gofers::saves_itself(&spec)) {
        return invocation.pass_on_with(&plan.globals);
    }
    let (id, prints_json, gpu_hooks) =
        (id.to_string_lossy(), flags.is_set("json"), plan.programs == Some(Programs::Gpu));
    let status = invocation.run_on_container(verb, &id, async move |id| {
        plan.carry_out(&runsc, id, (&spec, &source), &flags.without(&["json"]), &Streams::Ours).await
    })?;
    if prints_json && status.success() {
        output::print_outcome(&json!({"container": id, "gpu_hooks": gpu_hooks}));
    }
    Ok(wrapper::mirror(status))
}
