//! All that runsnap knows of runsc's wording. runsc exits with 128 whatever has failed, so only its words tell.

use anyhow::{Error, anyhow};

/// A failure of a runsc command that changes what we do next.
#[derive(Clone, Copy)]
pub enum Complaint {
    NoSuchContainer,
    AlreadyPaused,
    /// The sandbox has obeyed, and runsc could not note that in its record.
    RecordNotSaved,
    /// A save has paused the sandbox, and found a GPU that is still running.
    UnsavableMappings,
    /// The same, found while saving. runsc lists the CUDA processes only once, and the others run on until the pause.
    GpuInUse,
    HookFailed,
    /// The sentry trips over its own wait for a hook or the drop-in, and reports that with a stack trace.
    HookUnfinished,
    /// From `runsc wait --restore`, which also complains if there has been no restore.
    RestoreFailed,
}

impl Complaint {
    pub fn is_in(self, error: &Error) -> bool {
        let phrases: &[&str] = match self {
            Self::NoSuchContainer => &["does not exist"],
            Self::AlreadyPaused => &["in state paused"],
            Self::RecordNotSaved => &["saving container metadata"],
            Self::UnsavableMappings => &["unsavable mappings"],
            Self::GpuInUse => &["non-MemoryFile of type *nvproxy.", "nvproxy: object handle"],
            // The shorter words are in runsc's usage too.
            Self::HookFailed => &["failed to exec save/restore binary", "failed to wait for save/restore binary"],
            Self::HookUnfinished => &["waiter.ChannelNotifier"],
            Self::RestoreFailed => &["restore work failed", "loading failed"],
        };
        let text = error.to_string();
        phrases.iter().any(|phrase| text.contains(phrase))
    }
}

/// For `Complaint::HookFailed`.
pub fn explain_hook(error: Error) -> Error {
    let text = error.to_string();
    let remedy = if text.contains("timed out") {
        "raise --save-restore-exec-timeout"
    } else if text.contains("non-zero status") {
        "run it with `runsnap exec` to see why"
    } else {
        "check its path inside the container, its execute bit, and that its first line has no carriage return"
    };
    let cause = text.rsplit_once("save/restore binary: ").map_or(&*text, |(_, cause)| cause);
    anyhow!("the save hook failed: {cause}; {remedy}")
}

/// Takes the words of a failed cuda-checkpoint out of the quotes in which runsc buries them. `step` is what has
/// failed. Other errors are returned as they are.
pub fn explain_cuda(error: Error, step: &str) -> Error {
    let unquote = |text: &str| serde_json::Deserializer::from_str(text).into_iter::<String>().next()?.ok();
    let text = error.to_string();
    let outputs: Vec<_> = text.split("; output: ").skip(1).filter_map(unquote).collect();
    let lines: Vec<_> = outputs.iter().flat_map(|output| output.lines()).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() || !text.contains("cuda-checkpoint --toggle") {
        return error;
    }
    anyhow!("{step}: {}", lines.join("\n"))
}

#[derive(Debug, thiserror::Error)]
#[error("the container has the GPU hooks of an earlier release; start it afresh")]
pub struct OldHooks;

/// For the drop-in's own words, when `runsc exec` has run it.
pub fn explain_drop_in(error: Error) -> Error {
    match error.to_string().strip_prefix("runsc: ") {
        Some(words) if words.starts_with("unknown option") => OldHooks.into(),
        Some(words) => anyhow!("{words}"),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_toggles_output_is_taken_out() {
        let text = r#"runsc: checkpoint failed: "cuda-checkpoint --toggle for PID 7 in container \"a\"" failed with exit status 1; output: "Could not \"lock\"\n"
"cuda-checkpoint --toggle for PID 9 in container \"a\"" failed with exit status 1; output: "Left running\n""#;
        assert_eq!(explain_cuda(anyhow!(text), "it failed").to_string(), "it failed: Could not \"lock\"\nLeft running");
        assert_eq!(explain_cuda(anyhow!("disk full"), "it failed").to_string(), "disk full");
    }
}
