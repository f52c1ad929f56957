//! `create` and `run`.

use std::ffi::OsString;

use anyhow::Result;

use super::{Invocation, block_on};
use crate::runsc::bundle::{self, Bundle};
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::{programs, wrapper};

pub fn run(invocation: &Invocation, verb: &str, words: &[OsString]) -> Result<u8> {
    let (flags, arguments) = Flags::parse_verb(words, |_| false);
    let source = bundle::user_bundle(&flags)?;
    // What is wrong with the arguments or the spec is for runsc to say.
    let ([id], Ok(spec)) = (arguments.as_slice(), Spec::read(&source)) else { return invocation.pass_on() };
    if !spec.wants_additions(invocation.globals)? {
        return invocation.pass_on();
    }
    let (runsc, id) = (invocation.runsc()?, id.to_string_lossy());
    let bundle = Bundle::create(&runsc, spec, &source, programs::install_current)?;
    let status = block_on(async {
        let outcome = wrapper::run(runsc.command(verb, &flags.with("bundle", &bundle.path), &id)).await;
        if !outcome.as_ref().is_ok_and(|status| status.success()) {
            bundle.remove_unless_used(&runsc, &id).await;
        }
        outcome
    })?;
    Ok(wrapper::mirror(status))
}
