use std::process::Command;

use runsnap_integration::{Tool, succeed};

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::support::*;

#[test]
fn the_tarball_and_the_deb_each_do_the_main_job() {
    let mut testbed = testbed();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/package");
    let built = succeed(Command::new(script).args([&testbed.path("packages"), &testbed.runsnap])).unwrap();
    let ([tarball, package], [local, root]) =
        ([0, 1].map(|line| built.lines().nth(line).unwrap()), ["local", "system"].map(|name| testbed.path(name)));
    [&local, &root].into_iter().for_each(|directory| std::fs::create_dir(directory).unwrap());
    succeed(Command::new("tar").args(["-xf", tarball, "-C"]).arg(&local)).unwrap();
    succeed(Command::new("dpkg-deb").args(["--extract", package]).arg(&root)).unwrap();
    for prefix in [local, root.join("usr")] {
        assert!(prefix.join("share/man/man1/runsnap.1.gz").exists());
        testbed.runsnap = prefix.join("bin/runsnap");
        let mut sandbox = testbed.start(Tool::Runsnap, &gpu_spec(&testbed, "--fake-gpu 16", KNOWN_DRIVER)).unwrap();
        let (expected, snapshot) = (sandbox.confirm("check").unwrap(), prefix.join("snapshot"));
        assert_eq!(sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()["gpu"][0]["buffer"], "host");
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}
