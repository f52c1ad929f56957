//! What to tell the user about a CUDA process that did not get the fastest path.

use runsc_hooks::control::Fallback as Cause;

use super::record::Process;
use crate::error::Fallback;
use crate::host::huge_pages;

const NO_HOST_BUFFER: &str = "no_host_buffer";
const REPORT_IT: &str = "start the container with a newer runsnap, or report this driver version to its maintainers";

pub fn other_tool() -> Fallback {
    Fallback::new(
        "other_cuda_tool",
        "--cuda-checkpoint-path names another tool than runsnap's, which leaves the buffer to the driver and \
         does not look for shared GPU memory",
        "start the container with runsnap, and drop that flag",
    )
    .slow()
}

pub fn plain_drop_in() -> Fallback {
    let cause = "--cuda-checkpoint-path names the plain drop-in, which keeps the GPU buffer in the sandbox's memory";
    Fallback::new(NO_HOST_BUFFER, cause, "drop that flag").slow()
}

pub fn sandbox_buffer_was_chosen() -> Fallback {
    Fallback::new(NO_HOST_BUFFER, "the GPU buffer was set to be in the sandbox", "checkpoint with --gpu-buffer=host")
}

pub fn no_exchange(cause: &str) -> Fallback {
    let cause = format!("the GPU buffer is in the sandbox's memory, because {cause}");
    let remedy = "start the container as root, and without --overlay2=all or mapped users";
    Fallback::new(NO_HOST_BUFFER, cause, remedy).slow()
}

/// For processes that have pieces and have handed none over.
pub fn no_hand_over(processes: &[Process], cause: &str) -> Option<Fallback> {
    let has_kept_pieces = processes.iter().any(|process| process.piece_bytes > 0)
        && processes.iter().all(|process| process.handed_over_bytes == 0);
    let cause = format!("the driver copies all GPU memory through a buffer of the same size, because {cause}");
    let remedy = "checkpoint a running container as root, with libcuda on the host and 2 GiB of the GPU's memory free";
    has_kept_pieces.then(|| Fallback::new("no_hand_over", cause, remedy).slow())
}

/// `has_known_cause` says that the lack of a host buffer has been listed already.
pub fn of_processes(processes: &[Process], has_known_cause: bool) -> Vec<Fallback> {
    let in_sandbox = processes.iter().filter(|process| process.buffer == "sandbox" && !has_known_cause);
    let without_file = in_sandbox.map(|Process { pid, .. }| {
        let cause =
            format!("CUDA process {pid} has its buffer in the sandbox's memory, having got no file from the host");
        let remedy = "checkpoint as root with --gpu-buffer=host, and let the process open one more file";
        Fallback::new(NO_HOST_BUFFER, cause, remedy).slow()
    });
    without_file.chain(processes.iter().filter_map(in_library)).collect()
}

fn in_library(process: &Process) -> Option<Fallback> {
    let (kind, cause, remedy, slow) = match process.fallback? {
        Cause::NoLibrary => (
            "library_not_loaded",
            "has not loaded runsnap's library, so it takes the slow path",
            "have whatever starts it keep /dev/.runsnap/librunsnap-preload.so in LD_PRELOAD",
            true,
        ),
        Cause::NotRecognised => (
            "buffer_not_recognised",
            "takes the slow path, because runsnap does not recognise the buffer that its driver makes",
            REPORT_IT,
            true,
        ),
        Cause::NoMemcpy => {
            ("no_memcpy", "has a driver whose copies runsnap cannot speed up or overlap", REPORT_IT, true)
        }
        Cause::NoZeroSkipping => (
            "no_zero_skipping",
            "has a driver that uses its buffer without memcpy too, so zeros take time and memory",
            REPORT_IT,
            process.zero_bytes > process.buffer_bytes / 2,
        ),
        Cause::NoGuard => (
            "no_overlap",
            "had to wait until its whole buffer was loaded",
            "let it start one more thread, and take the snapshot again",
            false,
        ),
    };
    Some(Fallback {
        slow,
        warning: slow,
        ..Fallback::new(kind, format!("CUDA process {} {cause}", process.pid), remedy)
    })
}

pub fn lacks_host_buffer(listed: &[Fallback]) -> bool {
    listed.iter().any(|fallback| fallback.kind == NO_HOST_BUFFER)
}

/// For buffers on the host. `missed_before` is `huge_pages::missed_bytes` from before they were filled.
pub fn of_huge_pages(buffer_bytes: u64, missed_before: u64) -> Option<Fallback> {
    let is_denied = huge_pages::mode("/".as_ref()).is_err();
    let is_short = huge_pages::missed_bytes().saturating_sub(missed_before) > buffer_bytes / 2;
    (buffer_bytes > 0 && (is_denied || is_short)).then(|| huge_pages::refused().slow())
}
