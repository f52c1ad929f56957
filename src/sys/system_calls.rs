//! The system calls that a gofer may make. Any other fails with ENOSYS, which libc takes for an old kernel.

use std::collections::BTreeMap;

use nix::libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

const MEMORY: &[i64] = &[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_mincore, SYS_memfd_create];
const THREADS: &[i64] = &[
    SYS_futex,
    SYS_exit,
    SYS_exit_group,
    SYS_set_robust_list,
    SYS_rseq,
    SYS_sched_yield,
    SYS_sched_getaffinity,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
    SYS_restart_syscall,
];
const QUESTIONS: &[i64] = &[
    SYS_getpid,
    SYS_gettid,
    SYS_getuid,
    SYS_geteuid,
    SYS_getgid,
    SYS_getegid,
    SYS_getcwd,
    SYS_uname,
    SYS_sysinfo,
    SYS_getrandom,
    SYS_clock_gettime,
    SYS_gettimeofday,
    SYS_time,
    SYS_clock_nanosleep,
    SYS_nanosleep,
    SYS_getrusage,
    SYS_capget,
    SYS_pidfd_open,
];
const DESCRIPTORS: &[i64] = &[
    SYS_read,
    SYS_write,
    SYS_readv,
    SYS_writev,
    SYS_pread64,
    SYS_pwrite64,
    SYS_preadv,
    SYS_pwritev,
    SYS_lseek,
    SYS_close,
    SYS_poll,
    SYS_ppoll,
    SYS_eventfd2,
    SYS_io_uring_enter,
    SYS_sendto,
    SYS_recvfrom,
    SYS_sendmsg,
    SYS_recvmsg,
    SYS_shutdown,
    SYS_setsockopt,
    SYS_getsockopt,
];
/// Landlock limits where.
const FILES: &[i64] = &[
    SYS_openat,
    SYS_fstat,
    SYS_newfstatat,
    SYS_statx,
    SYS_stat,
    SYS_lstat,
    SYS_fstatfs,
    SYS_statfs,
    SYS_getdents64,
    SYS_readlink,
    SYS_ftruncate,
    SYS_fallocate,
    SYS_fsync,
    SYS_fdatasync,
    SYS_flock,
    SYS_fadvise64,
    SYS_copy_file_range,
    SYS_unlink,
    SYS_unlinkat,
    SYS_rmdir,
    SYS_rename,
    SYS_renameat,
    SYS_renameat2,
    SYS_CACHESTAT,
];
/// The resolver loads libraries, and the cache makes its directory.
const NETWORK: &[i64] = &[
    SYS_connect,
    SYS_bind,
    SYS_getsockname,
    SYS_getpeername,
    SYS_sendmmsg,
    SYS_epoll_create1,
    SYS_epoll_ctl,
    SYS_epoll_wait,
    SYS_epoll_pwait,
    SYS_access,
    SYS_mmap,
    SYS_mprotect,
    SYS_mkdir,
];
/// A ring can do what this filter forbids, unless its maker restricts it, as ours does.
const NEW_RINGS: &[i64] = &[SYS_io_uring_setup, SYS_io_uring_register];
const SYS_CACHESTAT: i64 = 451;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

fn condition(argument: u8, operator: SeccompCmpOp, value: i32) -> Result<SeccompRule, seccompiler::BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value as u32 as u64)?])
}

fn one_of(argument: u8, values: &[i32]) -> Result<Vec<SeccompRule>, seccompiler::BackendError> {
    values.iter().map(|value| condition(argument, SeccompCmpOp::Eq, *value)).collect()
}

fn masked(argument: u8, mask: i32, value: i32) -> Result<Vec<SeccompRule>, seccompiler::BackendError> {
    Ok(vec![condition(argument, SeccompCmpOp::MaskedEq(mask as u64), value)?])
}

fn compile(rules: Rules, other: SeccompAction, listed: SeccompAction) -> Result<BpfProgram, seccompiler::Error> {
    Ok(BpfProgram::try_from(SeccompFilter::new(rules, other, listed, TargetArch::x86_64)?)?)
}

/// For the calling thread, and those that it starts later.
pub fn restrict(network: bool, new_rings: bool) -> Result<(), seccompiler::Error> {
    let file_controls =
        [F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_ADD_SEALS, F_GET_SEALS, F_OFD_GETLK, F_OFD_SETLK];
    let mut rules = Rules::from([
        (SYS_clone, masked(0, CLONE_THREAD, CLONE_THREAD)?),
        (SYS_tgkill, one_of(0, &[std::process::id() as i32])?),
        (SYS_prlimit64, one_of(0, &[0])?),
        (SYS_prctl, one_of(0, &[PR_SET_NAME, PR_GET_NAME, PR_SET_NO_NEW_PRIVS])?),
        (SYS_fcntl, one_of(1, &file_controls)?),
        (SYS_ioctl, one_of(1, &[FIONBIO as i32, FIONREAD as i32])?),
        (SYS_mmap, masked(2, PROT_EXEC, 0)?),
        (SYS_mprotect, masked(2, PROT_EXEC, 0)?),
        // A further filter can only take more away.
        (SYS_seccomp, Vec::new()),
    ]);
    let mut plain = vec![MEMORY, THREADS, QUESTIONS, DESCRIPTORS, FILES];
    plain.extend(new_rings.then_some(NEW_RINGS));
    if network {
        plain.push(NETWORK);
        // No Unix sockets: root can reach a container engine through one.
        rules.insert(SYS_socket, one_of(0, &[AF_INET, AF_INET6, AF_NETLINK])?);
        rules.insert(SYS_socketpair, masked(1, 0xf, SOCK_STREAM)?);
        // `futimens` alone, since Landlock does not limit the setting of times by name.
        rules.insert(
            SYS_utimensat,
            vec![SeccompRule::new(vec![SeccompCondition::new(1, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, 0)?])?],
        );
    }
    rules.extend(plain.concat().into_iter().map(|call| (call, Vec::new())));
    seccompiler::apply_filter(&compile(rules, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow)?)
}

/// For all threads, once the process has its ring.
pub fn forbid_new_rings() -> Result<(), seccompiler::Error> {
    let rules = NEW_RINGS.iter().map(|call| (*call, Vec::new())).collect();
    seccompiler::apply_filter_all_threads(&compile(rules, SeccompAction::Allow, SeccompAction::Errno(ENOSYS as u32))?)
}
