//! GPU memory that the driver takes into a checkpoint and does not bring back.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use crate::channel::Special;
use crate::control::{LIBRARY, PROGRAMS_DIRECTORY};

/// libcuda 580 restores a process that has exported an IPC handle. 595 kills it at the checkpoint.
const LAST_VERSION_SAFE_FOR_EXPORTS: u64 = 13_000;
const FOR_A_HAND_OVER: &str = ". Or let `runsnap checkpoint` take it, with the container running, the exporters alive and in \
                               its network namespace, libcuda on the host, and 2 GiB of the GPU's memory free";

/// In a process's environment, the word of its user that it needs no check.
pub const SHARES_NOTHING: &str = "RUNSNAP_SHARED_GPU_MEMORY=none";

/// For a process without the library.
pub fn of_unchecked(pid: u64, name: &str) -> String {
    format!(
        "Process {pid} ({name}) has not loaded runsnap's library, so nothing can tell whether it shares GPU memory, which \
         the driver would lose; have whatever starts it keep {PROGRAMS_DIRECTORY}/{LIBRARY} in LD_PRELOAD, or if it shares \
         none, start it with {SHARES_NOTHING}"
    )
}

pub fn of_suspended(pid: u64) -> String {
    format!(
        "The GPU of process ID {pid} is suspended, and this save would lack its state; run `runsnap resume` first, or \
         use `runsnap checkpoint`"
    )
}

pub struct Process {
    pub pid: u64,
    pub name: String,
    /// None without the library.
    pub memory: Option<Vec<Special>>,
    pub driver_version: u64,
}

/// Why these processes must not be checkpointed.
pub fn reason(processes: &[Process]) -> Option<String> {
    // An export does no harm by itself, but its importer may be a process that we cannot look into.
    let importer_may_be_hidden = processes.iter().any(|process| process.memory.is_none());
    let is_fatal = |process: &Process, kind: &Special| match kind {
        Special::IpcExport => importer_may_be_hidden || process.driver_version > LAST_VERSION_SAFE_FOR_EXPORTS,
        Special::HandleExport => importer_may_be_hidden,
        _ => true,
    };
    let all = || processes.iter().flat_map(|process| process.memory.iter().flatten().map(move |kind| (process, kind)));
    all().find(|(process, kind)| is_fatal(process, kind))?;
    let describe = |(Process { pid, name, .. }, kind): (&Process, &Special)| {
        let has = match kind {
            Special::Managed => "has managed memory (cudaMallocManaged)",
            Special::IpcImport => "has opened another's GPU memory (CUDA IPC)",
            Special::IpcExport => "has exported GPU memory (CUDA IPC)",
            Special::HandleImport => "has imported GPU memory by a shareable handle",
            Special::HandleExport => "has exported GPU memory by a shareable handle",
            Special::FabricExport => "has exported GPU memory by a fabric handle",
            Special::ImportedPiece => "has opened another's GPU memory, which needs a hand-over",
            Special::Multicast => "has a multicast object",
        };
        format!("process {pid} ({name}) {has}")
    };
    Some(format!(
        "The driver cannot restore shared or managed GPU memory, and {}; free that memory or end those processes, \
         then checkpoint again{}",
        all().map(describe).collect::<Vec<_>>().join(", "),
        if all().all(|(_, kind)| *kind == Special::ImportedPiece) { FOR_A_HAND_OVER } else { "" }
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(driver_version: u64, memory: &[Option<Special>]) -> Option<String> {
        let process = |(pid, kind): (u64, &Option<Special>)| Process {
            pid,
            name: "app".into(),
            memory: kind.map(|kind| vec![kind]),
            driver_version,
        };
        reason(&(1..).zip(memory).map(process).collect::<Vec<_>>())
    }

    #[test]
    fn an_export_alone_is_refused_only_where_it_can_do_harm() {
        assert_eq!(judge(13_000, &[Some(Special::IpcExport), Some(Special::HandleExport)]), None);
        assert_eq!(judge(13_020, &[Some(Special::HandleExport)]), None);
        assert!(judge(13_020, &[Some(Special::IpcExport)]).is_some());
        assert!(judge(13_000, &[Some(Special::HandleExport), None]).is_some());
        assert_eq!(judge(13_020, &[None, None]), None);
    }

    #[test]
    fn both_ends_of_an_import_are_named() {
        let reason = judge(13_000, &[Some(Special::IpcExport), Some(Special::IpcImport)]).unwrap();
        assert!(reason.contains("process 1 (app) has exported") && reason.contains("process 2 (app) has opened"));
    }
}
