use std::ffi::OsString;

use anyhow::Result;

use super::Invocation;
use crate::operation::create::flags_for_start;
use crate::runsc::flags::Flags;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (runsc, (_, arguments)) = (invocation.runsc()?, Flags::parse_verb(words, |_| false));
    let flags = arguments.first().map(|id| flags_for_start(&runsc, &id.to_string_lossy()));
    invocation.pass_on_with(&flags.unwrap_or_default())
}
