//! The command line of NVIDIA's `cuda-checkpoint`.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::device_map::{self, Pair};
use crate::control::{RELEASE_FLAG, RESUME_FLAG, SUSPEND_FLAG};
use crate::hand_over::LEND_FLAG;

/// CRIU looks for `--action` in this text.
pub const HELP: &str = "\
Suspends and resumes the CUDA state of a process. This is runsnap's drop-in for NVIDIA's tool.

Operations, one of:
  --get-state            print running, locked, checkpointed or failed
  --action ACTION        make one transition: lock, checkpoint, restore or unlock
  --toggle               go from running to checkpointed, or back
  --get-restore-tid      print the id of the driver's thread in the process
  --launch-job, -j COMMAND...
                         run a command, in a CUDA job if NVIDIA's tool is on PATH
  --help, -h             print this text

Options:
  --pid, -p PID          the process
  --timeout, -t MS       give up a lock after this long; 0 is never
  --device-map, -d MAP   restore onto other GPUs: GPU-old=GPU-new,... Unnamed GPUs are filled in
  --keep-buffer          keep the preload library's buffer after a restore, for the next cycle
";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Help,
    GetState,
    GetThread,
    Toggle,
    Lock,
    Checkpoint,
    Restore,
    Unlock,
    /// The command starts at this word.
    LaunchJob(usize),
    ReleaseDeadBuffers,
    LendPieces,
    SuspendAll,
    ResumeAll,
}

#[derive(Debug, PartialEq)]
pub struct Arguments {
    pub operation: Operation,
    pub pid: u64,
    pub timeout_ms: Option<u32>,
    pub device_map: Vec<Pair>,
    pub keep_buffer: bool,
}

pub fn parse(words: &[String]) -> Result<Arguments, String> {
    let mut parsed =
        Arguments { operation: Operation::Help, pid: 0, timeout_ms: None, device_map: Vec::new(), keep_buffer: false };
    let mut operations = Vec::new();
    let (count, mut words) = (words.len(), words.iter().map(String::as_str));
    while let Some(word) = words.next() {
        let (flag, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let mut value = || attached.or_else(|| words.next()).ok_or_else(|| format!("{flag} needs a value"));
        let invalid = |wanted| format!("{flag} takes {wanted}");
        match flag {
            "--help" | "-h" => return Ok(parsed),
            "--launch-job" | "-j" => {
                if attached.is_some() || words.len() == 0 {
                    return Err(invalid("a command, after a space"));
                }
                operations.push(Operation::LaunchJob(count - words.len()));
                break;
            }
            RELEASE_FLAG => operations.push(Operation::ReleaseDeadBuffers),
            LEND_FLAG => operations.push(Operation::LendPieces),
            SUSPEND_FLAG => operations.push(Operation::SuspendAll),
            RESUME_FLAG => operations.push(Operation::ResumeAll),
            "--get-state" => operations.push(Operation::GetState),
            "--get-restore-tid" => operations.push(Operation::GetThread),
            "--toggle" => operations.push(Operation::Toggle),
            "--action" => operations.push(match value()? {
                "lock" => Operation::Lock,
                "checkpoint" => Operation::Checkpoint,
                "restore" => Operation::Restore,
                "unlock" => Operation::Unlock,
                _ => return Err(invalid("lock, checkpoint, restore or unlock")),
            }),
            "--pid" | "-p" => {
                let pid = value()?.parse::<i32>().ok().filter(|pid| *pid > 0);
                parsed.pid = pid.ok_or_else(|| invalid("a process id"))? as u64;
            }
            "--timeout" | "-t" => parsed.timeout_ms = Some(value()?.parse().map_err(|_| invalid("milliseconds"))?),
            "--device-map" | "-d" => {
                parsed.device_map = device_map::parse(value()?).ok_or_else(|| invalid("GPU-old=GPU-new,..."))?;
            }
            "--keep-buffer" => parsed.keep_buffer = true,
            _ => return Err(format!("unknown option {word}")),
        }
    }
    match operations[..] {
        [
            operation @ (Operation::LaunchJob(_)
            | Operation::ReleaseDeadBuffers
            | Operation::LendPieces
            | Operation::SuspendAll
            | Operation::ResumeAll),
        ] => Ok(Arguments { operation, ..parsed }),
        [_] if parsed.pid == 0 => Err("--pid is required".into()),
        [operation] => Ok(Arguments { operation, ..parsed }),
        _ => Err("give exactly one operation".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Result<Arguments, String> {
        parse(&line.split_whitespace().map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn long_short_and_attached_spellings_agree() {
        let long = parse_line("--action lock --pid 7 --timeout 50").unwrap();
        assert_eq!((long.operation, long.pid, long.timeout_ms), (Operation::Lock, 7, Some(50)));
        assert_eq!(parse_line("-t 50 -p 7 --action=lock").unwrap(), long);
    }

    #[test]
    fn mistakes_are_named() {
        for (line, named) in [
            ("--toggle", "--pid"),
            ("--toggle --pid -1", "process id"),
            ("--toggle --pid", "needs a value"),
            ("--pid 1", "one operation"),
            ("--toggle --get-state -p 1", "one operation"),
            ("--action fly -p 1", "unlock"),
            ("--fly", "--fly"),
            ("--launch-job", "a command"),
            ("--toggle -j true", "one operation"),
        ] {
            assert!(parse_line(line).unwrap_err().contains(named), "{line}");
        }
    }
}
