//! `create` and `run`.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Invocation, output};
use crate::gpu::bundle::{self, Bundle};
use crate::gpu::programs;
use crate::operation::restore::Gofers;
use crate::runsc::flags::Flags;
use crate::runsc::network::{KEEP_FLAG, wants_keep_flag};
use crate::runsc::spec::Spec;
use crate::runsc::wrapper;
use crate::runsc::wrapper::Streams;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let verb = if invocation.verb == "run" { "run" } else { "create" };
    let (flags, arguments) = Flags::parse_verb(words, |name| name == "json");
    let (source, wants_json) = (bundle::user_bundle(&flags)?, flags.value("json").is_some() || flags.is_set("json"));
    // What is wrong with the arguments or the spec is for runsc to say.
    let ([id], spec) = (arguments.as_slice(), Spec::read(&source).ok()) else { return invocation.pass_on() };
    super::gated::await_rollback(invocation, &id.to_string_lossy())?;
    let gpu_hooks = spec.as_ref().map_or(Ok(false), |spec| spec.wants_additions(invocation.globals))?;
    let runsc = invocation.runsc()?;
    let keeps = |spec: &Spec| verb == "run" && spec.may_get_interfaces() && wants_keep_flag(&runsc, spec);
    let keep_flag = spec.as_ref().is_some_and(keeps).then_some(KEEP_FLAG);
    if !(gpu_hooks || wants_json || Gofers::restores_files(&flags) || spec.as_ref().is_some_and(Gofers::saves_itself)) {
        return invocation.pass_on_with(keep_flag);
    }
    let runsc = keep_flag.into_iter().fold(runsc, |runsc, flag| runsc.with_global(flag, "true"));
    let (id, prints_json) = (id.to_string_lossy(), flags.is_set("json"));
    let status = invocation.run_on_container(verb, &id, async move |id| {
        let mut gofers = Gofers::new(&runsc, &Streams::Ours, spec.as_ref())?;
        let theirs = gofers.serve_files(&flags.without(&["json"]))?;
        let add = |spec: &Spec| Bundle::create(&runsc, id, spec.clone(), None, &source, programs::install_current);
        let bundle = spec.as_ref().filter(|_| gpu_hooks).map(add).transpose()?;
        let theirs = bundle.iter().fold(theirs, |flags, bundle| flags.with("bundle", &bundle.path));
        let outcome = gofers.run(verb, &theirs, id).await;
        if let Some(bundle) = bundle.filter(|_| !outcome.as_ref().is_ok_and(|status| status.success())) {
            bundle.remove_unless_used(&runsc, id).await;
        }
        gofers.finish(false).await.and(outcome)
    })?;
    if prints_json && status.success() {
        output::print_outcome(&json!({"container": id, "gpu_hooks": gpu_hooks}));
    }
    Ok(wrapper::mirror(status))
}
