//! A save hook that has failed. The sentry keeps the last hook that it was given, runs it at every
//! resume and restore, and kills a clone in which it fails. It cannot be removed, only replaced.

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
