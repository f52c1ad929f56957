//! A damaged byte is named, and never reaches the application.

use runsnap_integration::Tool;

use crate::support::*;

#[test]
fn a_flipped_bit_is_located_and_the_workload_never_sees_it() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, "--dense 128"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let (pack, len) = largest_pack(&snapshot);
    flip_bit(&pack, len / 2);
    let pack = pack.to_str().unwrap();

    let message = fails(testbed.command(Tool::Runsnap, "verify").arg(&snapshot), 120, &[pack]);
    let offset: u64 = message.split_once("at offset ").unwrap().1.split(':').next().unwrap().parse().unwrap();
    assert!((offset..offset + MIB).contains(&(len / 2)), "{message}");
    fails(testbed.command(Tool::Runsnap, "replay").arg(&snapshot), 120, &[pack]);

    for flags in [&["--background=false", "--detach"][..], &[]] {
        let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &original.bundle, flags).unwrap();
        // A workload that saw the page would answer `corrupt`.
        assert_eq!(clone.ask_or_end("check").unwrap(), None);
        assert_eq!(clone.launcher.wait().unwrap().code(), Some(120));
        assert!(clone.errors().contains(pack), "{}", clone.errors());
    }
}

#[test]
fn damage_found_after_a_detached_restore_ends_the_sandbox_and_is_logged() {
    let mut testbed = testbed();
    let log = testbed.path("log.json");
    testbed.globals.push(format!("--log={}", log.display()));
    let (original, snapshot) = (start(&testbed, "--dense 256"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let (pack, len) = largest_pack(&snapshot);
    flip_bit(&pack, len - MIB);
    let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &original.bundle, &["--detach"]).unwrap();
    assert_eq!(clone.ask_or_end("check").unwrap(), None);
    assert!(lines(&log).iter().any(|line| line.contains(pack.to_str().unwrap())));
    eventually("the cause is on the container's standard error", || clone.errors().contains(pack.to_str().unwrap()));
}

#[test]
fn a_missing_pack_or_manifest_is_refused_before_any_container_exists() {
    let testbed = testbed();
    let (original, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    original.snapshot(&snapshot, &[]).unwrap();
    let pack = largest_pack(&snapshot).0;
    for (file, status, words) in [(pack, 120, "is missing"), (snapshot.join("manifest.json"), 128, "not a snapshot")] {
        std::fs::remove_file(file).unwrap();
        let mut restore = testbed.command(Tool::Runsnap, "restore");
        fails(
            restore.arg("--bundle").arg(&original.bundle).arg("--image-path").arg(&snapshot).arg("clone"),
            status,
            &[words],
        );
        fails(testbed.command(Tool::Runsc, "state").arg("clone"), 128, &["does not exist"]);
    }
}
