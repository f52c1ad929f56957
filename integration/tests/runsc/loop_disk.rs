//! A real ext4 on a loop device, which can be frozen or lose its power.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use runsnap_integration::{Testbed, succeed};

use crate::support::{MIB, eventually};

pub struct LoopDisk {
    image: PathBuf,
    pub path: PathBuf,
}

impl LoopDisk {
    pub fn new(testbed: &Testbed, mib: u64) -> Self {
        let disk = Self { image: testbed.path("disk.img"), path: testbed.path("disk") };
        File::create(&disk.image).unwrap().set_len(mib * MIB).unwrap();
        fs::create_dir_all(&disk.path).unwrap();
        succeed(Command::new("mkfs.ext4").args(["-q", "-F", "-m0", "-b4096"]).arg(&disk.image)).unwrap();
        disk.mount();
        disk
    }

    fn mount(&self) {
        succeed(Command::new("mount").arg("-oloop").arg(&self.image).arg(&self.path)).unwrap();
    }

    /// Every write then blocks, and no signal ends it.
    pub fn freeze(&self) {
        succeed(Command::new("fsfreeze").arg("--freeze").arg(&self.path)).unwrap();
    }

    pub fn thaw(&self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.path).output();
    }

    /// Drops whatever has not been synced. Until `reboot`, all I/O fails.
    #[allow(unsafe_code)]
    pub fn cut_power(&self) {
        const EXT4_IOC_SHUTDOWN: u64 = 0x8004_587d;
        const WITHOUT_FLUSHING_THE_LOG: u32 = 2;
        let root = File::open(&self.path).unwrap();
        // SAFETY: the call reads one u32, which outlives it.
        assert_eq!(unsafe { nix::libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &WITHOUT_FLUSHING_THE_LOG) }, 0);
    }

    pub fn reboot(&self) {
        eventually("the disk is unmounted", || nix::mount::umount(&self.path).is_ok());
        // Another test's mount namespace may pin the dead file system, which a mount of the same file would get again.
        let copy = self.image.with_added_extension("copy");
        succeed(Command::new("cp").arg("--sparse=always").args([&self.image, &copy])).unwrap();
        std::fs::rename(copy, &self.image).unwrap();
        self.mount();
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        self.thaw();
        let _ = nix::mount::umount2(&self.path, nix::mount::MntFlags::MNT_DETACH);
    }
}
