use std::fs;
use std::path::Path;

use runsnap_integration::{Sandbox, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{TOGGLE, keepers, remove_unused_gpu_memory, spec_with_pieces, with_fake_on_host};
use crate::support::*;

fn tree(path: &Path) -> (usize, u64) {
    let own = path.symlink_metadata().unwrap();
    let below = if own.is_dir() { files_in(path) } else { Vec::new() };
    below
        .iter()
        .map(|path| tree(path))
        .fold((1, if own.is_file() { own.len() } else { 0 }), |a, b| (a.0 + b.0, a.1 + b.1))
}

/// Processes, mounts, files, and then the sandbox's descriptors and KiB on the disk, which vary a little.
fn census(testbed: &Testbed, sandbox: &Sandbox) -> ([usize; 3], [u64; 2]) {
    succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &sandbox.id])).unwrap();
    eventually("the loader has ended", || gofers(testbed).is_empty() && keepers(testbed).is_empty());
    remove_unused_gpu_memory(testbed);
    let root = testbed.path("");
    let mounts =
        lines(Path::new("/proc/self/mounts")).iter().filter(|line| line.contains(root.to_str().unwrap())).count();
    let (files, bytes) = ["root", "state", "tmp"]
        .map(|name| tree(&testbed.path(name)))
        .into_iter()
        .fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
    let descriptors = files_in(Path::new(&format!("/proc/{}/fd", sandbox.state().unwrap()["pid"]))).len();
    ([processes(testbed).len(), mounts, files], [descriptors as u64, bytes >> 10])
}

#[test]
fn cycles_leak_no_descriptor_mount_process_or_disk_space() {
    let testbed = with_fake_on_host(testbed());
    let mut sandbox = testbed.start(Tool::Runsnap, &spec_with_pieces(&testbed, "--dense 16 --allocations 16")).unwrap();
    let (expected, snapshot, mut first) = (sandbox.confirm("check").unwrap(), testbed.path("snapshot"), None);
    for cycle in 0..super::setting("RUNSNAP_CYCLES", 6) {
        sandbox.snapshot(&snapshot, &[TOGGLE, "--leave-running"]).unwrap();
        fs::remove_dir_all(&snapshot).unwrap();
        let stored = number(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap(), "stored_bytes");
        sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        fs::remove_dir_all(&snapshot).unwrap();
        let (exact, rough) = census(&testbed, &sandbox);
        let (first_exact, first_rough, first_stored) = *first.get_or_insert((exact, rough, stored));
        println!("cycle {cycle}: {exact:?} {rough:?}, stored {stored}");
        assert_eq!(exact, first_exact);
        assert!(rough.iter().zip(first_rough).all(|(now, first)| *now <= first + 4) && stored < first_stored + 4 * MIB);
    }
}
