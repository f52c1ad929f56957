//! A vast SysV segment that is all but empty.

use nix::errno::Errno;
use nix::libc::{IPC_CREAT, IPC_PRIVATE, shmat, shmget};

pub fn touch(bytes: usize) -> nix::Result<()> {
    // SAFETY: the kernel chooses the address, and every write lies inside the segment.
    unsafe {
        let id = Errno::result(shmget(IPC_PRIVATE, bytes, IPC_CREAT | 0o600))?;
        let start = Errno::result(shmat(id, std::ptr::null(), 0) as isize)? as *mut u8;
        (0..16).for_each(|part| start.add(bytes / 16 * part).write_volatile(1));
    }
    Ok(())
}
