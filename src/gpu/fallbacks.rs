//! What to tell the user about a CUDA process that did not get the fastest path.

use runsc_hooks::control::Fallback as Cause;

use super::record::Process;
use crate::fallback::Fallback;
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
    let remedy = "start the container as root, outside a pod, and without --overlay2=all or mapped users";
    Fallback::new(NO_HOST_BUFFER, cause, remedy).slow()
}

/// `has_known_cause` says that the lack of a host buffer has been listed already.
pub fn of_processes(processes: &[Process], has_known_cause: bool) -> Vec<Fallback> {
    let of_process = |Process { pid, fallback, .. }: &Process| {
        let about = |kind, cause, remedy| Fallback::new(kind, format!("CUDA process {pid} {cause}"), remedy);
        Some(match (*fallback)? {
            Cause::NoLibrary => about(
                "library_not_loaded",
                "has not loaded runsnap's library, so it takes the slow path and is not checked for shared GPU memory",
                "have whatever starts it keep /dev/.runsnap/librunsnap-preload.so in LD_PRELOAD",
            )
            .slow(),
            Cause::NotRecognised => about(
                "buffer_not_recognised",
                "takes the slow path, because runsnap does not recognise the buffer that its driver makes",
                REPORT_IT,
            )
            .slow(),
            Cause::NoMemcpy => {
                about("no_memcpy", "has a driver whose copies runsnap cannot speed up or overlap", REPORT_IT).slow()
            }
            Cause::NoHostBuffer if has_known_cause => return None,
            Cause::NoHostBuffer => about(
                NO_HOST_BUFFER,
                "has its buffer in the sandbox's memory, because it got no file from the host",
                "checkpoint as root with --gpu-buffer=host, and let the process open one more file",
            )
            .slow(),
            Cause::NoGuard => about(
                "no_overlap",
                "had to wait until its whole buffer was loaded",
                "let it start one more thread, and take the snapshot again",
            ),
        })
    };
    processes.iter().filter_map(of_process).collect()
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
