//! Mounted object storage as the image directory.

use super::*;
use crate::fake_gpu::{TOGGLE, spec_with_pieces};

#[test]
fn rclone_mounts_take_snapshots_with_and_without_their_own_cache() {
    let cloud = Cloud::new();
    let testbed = &cloud.testbed;
    let mut sandbox =
        testbed.start(Tool::Runsnap, &spec_with_pieces(testbed, "--dense 160 --churn 8 --allocations 16")).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    for mode in ["off", "writes"] {
        let mount = cloud.s3.mount(&testbed.path(mode), &["--vfs-cache-mode", mode, "--vfs-write-back=0"]).unwrap();
        let [first, second] = ["first", "second"].map(|name| format!("{mode}/{name}"));
        let path = |name: &str| mount.path.join(cloud.key(name).strip_prefix("bucket/").unwrap());
        assert_eq!(
            sandbox.snapshot(&path(&first), &["--leave-running", TOGGLE]).unwrap()["io"]["engine"],
            "sequential"
        );
        if mode == "off" {
            // Exit 0 has meant that it is in the bucket.
            testbed.report("verify", cloud.url(&first).as_ref()).unwrap();
        }
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &path(&first), &[TOGGLE]), 128, &["already holds"]);
        // There are no hard links, so the child is written whole.
        let report = sandbox.snapshot(&path(&second), &[TOGGLE, "--parent", path(&first).to_str().unwrap()]).unwrap();
        assert_eq!(number(&report, "shared_bytes"), 0);
        sandbox = restored(testbed, &path(&second), &sandbox.bundle, &expected);
        eventually("the loader has ended", || gofers(testbed).is_empty());
    }
}

#[test]
fn a_file_system_without_rename_links_or_fallocate_gets_a_whole_snapshot() {
    use nix::libc::*;

    let testbed = testbed();
    let (sandbox, [stock, parent, child]) =
        (start(&testbed, "--dense 48"), ["stock", "parent", "child"].map(|name| testbed.path(name)));
    succeed(&mut sandbox.checkpoint_command(Tool::Runsc, &stock, &[])).unwrap();
    let missing = [SYS_rename, SYS_renameat, SYS_renameat2, SYS_link, SYS_linkat, SYS_fallocate];
    for (target, flags) in [(&parent, Vec::new()), (&child, vec!["--parent", parent.to_str().unwrap()])] {
        let mut import = testbed.command(Tool::Runsnap, "import");
        refuse_calls(&mut import, &missing, None, ENOSYS);
        succeed(import.args([&stock, target]).args(flags)).unwrap();
    }
    assert!(!child.join("manifest.json.draft").exists());
    testbed.restore(Tool::Runsnap, &child, &sandbox.bundle, &[]).unwrap().confirm("check").unwrap();
}
