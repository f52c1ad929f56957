//! A save hook that has failed. The sentry keeps the last hook that it was given, runs it at every
//! resume and restore, and kills a clone in which it fails. It cannot be removed, only replaced.

use anyhow::Error;
use runsc_hooks::control::{DROP_IN, PROGRAMS_DIRECTORY};

use super::HOOK_FLAGS;
use super::saver::Saver;
use crate::gofer::Kind;
use crate::runsc::flags::Flags;

pub const STUCK: &str = "a save hook that has failed is stuck to this sandbox, which has no /bin/true to replace it, and \
                         would kill a clone or fail a resume; checkpoint it with a --save-restore-exec-argv that works";

/// The hook has failed at a resume, and has been replaced. The container runs.
#[derive(Debug, thiserror::Error)]
#[error("the hook did not resume the workload, which runs without that")]
pub struct ResumeFailed;

pub fn has_failed(error: &Error) -> bool {
    // The shorter words are in runsc's usage too.
    ["exec", "wait for"].iter().any(|verb| error.to_string().contains(&format!("failed to {verb} save/restore binary")))
}

pub fn explain(error: Error) -> Error {
    let text = error.to_string();
    let remedy = if text.contains("timed out") {
        "raise --save-restore-exec-timeout"
    } else if text.contains("non-zero status") {
        "run it with `runsnap exec` to see why"
    } else {
        "check its path inside the container, its execute bit, and that its first line has no carriage return"
    };
    let cause = text.rsplit_once("save/restore binary: ").map_or(&*text, |(_, cause)| cause);
    anyhow::anyhow!("the save hook failed: {cause}; {remedy}")
}

/// Puts a program that does nothing in the hook's place. Says whether the container has one.
pub async fn replace(saver: &Saver) -> bool {
    let drop_in = format!("{PROGRAMS_DIRECTORY}/{DROP_IN} --help");
    for harmless in ["/bin/true", "/usr/bin/true", &drop_in, "/bin/sh -c :", "/lib64/ld-linux-x86-64.so.2 --version"] {
        let flags = Flags::default().with("leave-running", "true").with("compression", "none");
        if saver.failing_save(Kind::Sandbox, &flags.with(HOOK_FLAGS[0], harmless)).await.is_ok() {
            return true;
        }
    }
    false
}
