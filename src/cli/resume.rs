//! `resume`. A container that stayed paused after a checkpoint gets its GPU back here.

use std::ffi::OsString;

use anyhow::Result;

use super::{Invocation, block_on};
use crate::runsc::bundle::Bundle;
use crate::runsc::wrapper;

pub fn run(invocation: &Invocation, words: &[OsString]) -> Result<u8> {
    let (runsc, [id]) = (invocation.runsc()?, words) else { return invocation.pass_on() };
    let status = block_on(async {
        let mut resume = std::process::Command::new(runsc.path());
        resume.args(invocation.words);
        let status = wrapper::run(resume).await?;
        if let Ok(state) = runsc.state(&id.to_string_lossy()).await
            && let Ok(Some(bundle)) = Bundle::of(&state)
        {
            let _ = bundle.exchange().tidy(&state.status);
        }
        Ok(status)
    })?;
    Ok(wrapper::mirror(status))
}
