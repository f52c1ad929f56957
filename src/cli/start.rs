//! `start`, at which runsc sets up the sandbox's network.

use std::ffi::OsString;

use anyhow::Result;

use super::Invocation;
use crate::runsc::flags::Flags;
use crate::runsc::network::{KEEP_FLAG, wants_keep_flag};
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (runsc, (_, arguments)) = (invocation.runsc()?, Flags::parse_verb(words, |_| false));
    let record = arguments.first().and_then(|id| Record::find(&runsc, &id.to_string_lossy())?.read());
    let keeps = record.is_some_and(|record| wants_keep_flag(&runsc, &Spec::of_running(&record.bundle_dir)));
    invocation.pass_on_with(keeps.then_some(KEEP_FLAG))
}
