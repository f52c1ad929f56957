//! Ties between processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use procfs::process::{Process, Stat, StatFlags};

/// Kills the child when the spawning thread dies, so that killing a wrapper kills what it wraps.
pub fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, which neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
}

/// Watches a process that is not our child. It is not fooled by a reused pid.
pub struct ExitWatch(OwnedFd);

impl ExitWatch {
    pub fn new(pid: i32) -> io::Result<Self> {
        // SAFETY: pidfd_open takes two integers and touches no memory.
        let number = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the kernel has just created the descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(number as RawFd) }))
    }

    /// One of that process's descriptors, which shares its flags with the original.
    pub fn copy_descriptor(&self, number: RawFd) -> nix::Result<OwnedFd> {
        // SAFETY: pidfd_getfd takes three integers and touches no memory.
        let copy = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_getfd, self.0.as_raw_fd(), number, 0) })?;
        // SAFETY: the kernel has just created the descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
    }

    pub fn kill(&self) {
        // SAFETY: with a null `info`, pidfd_send_signal touches no memory.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), libc::SIGKILL, 0usize, 0) };
    }

    pub fn exits_within(&self, time: Duration) -> bool {
        loop {
            let timeout = PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) {
                Err(Errno::EINTR) => {}
                ready => return ready.is_ok_and(|count| count > 0),
            }
        }
    }
}

/// Raises a signal with its default action.
pub fn die_by_signal(signal: i32) {
    // SAFETY: restoring the default action installs no handler of ours.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

pub fn signal_thread(pid: i32, thread: i32, signal: Signal) {
    // SAFETY: tgkill takes three integers and touches no memory.
    unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, signal as i32) };
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok()
}

/// Whether a child that has just been spawned has died before it could start its program.
pub fn died_before_exec(pid: u32) -> bool {
    let wanted = StatFlags::PF_EXITING | StatFlags::PF_FORKNOEXEC;
    stat(pid as i32).is_some_and(|stat| StatFlags::from_bits_retain(stat.flags).contains(wanted))
}

/// When a process began, which tells it from a later one with the same pid. None once it has ended.
pub fn start_time(pid: i32) -> Option<u64> {
    stat(pid).filter(|stat| stat.state != 'Z').map(|stat| stat.starttime)
}

pub fn children(pid: i32) -> Vec<i32> {
    let threads = Process::new(pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    threads.flat_map(|thread| thread.children()).flatten().map(|child| child as i32).collect()
}

/// Kills a child of ours that has not been waited for, and its own children.
pub fn kill_with_children(pid: u32) {
    for pid in children(pid as i32).into_iter().chain([pid as i32]) {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL);
    }
}
