//! Checkpoints that begin again, because a process has started on the GPU.

use std::fs;
use std::path::{Path, PathBuf};

use runsnap_integration::{Testbed, Tool};

use crate::fake_gpu::*;
use crate::support::*;

const MAPPING: &str = "checkpoint failed: Can't save pma with non-MemoryFile of type *nvproxy.frontendFDMemmapFile:\n";
const OBJECT: &str = "checkpoint failed: nvproxy: object handle 0xc1d00001:0x5c000003 is not restorable\n";

/// Only a real GPU makes runsc say those, so this script fails one save for each line of a file.
fn complaining_runsc(testbed: &Testbed, complaints: &Path) -> PathBuf {
    let complaints = complaints.display();
    let steps = format!(
        r#""$runsc" "$@" || exit
        [ -s {complaints} ] || exit 0
        head -n 1 {complaints} >&2; sed -i 1d {complaints}; exit 128"#
    );
    runsc_with_detour(testbed, "checkpoint", &steps)
}

pub fn takes_three_attempts_at_most(testbed: &Testbed, snapshot: &Path, leaves_running: bool) {
    let (mut sandbox, expected) = start_spec(testbed, &spec_with_pieces(testbed, "--allocations 32"));
    let (complaints, flag) = (testbed.path("complaints"), format!("--leave-running={leaves_running}"));
    let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, snapshot, &[TOGGLE, &flag]);
    checkpoint.env("RUNSNAP_RUNSC", complaining_runsc(testbed, &complaints));

    fs::write(&complaints, [MAPPING, OBJECT, MAPPING, "unused"].concat()).unwrap();
    fails(&mut checkpoint, 128, &["began to use the GPU during the checkpoint", "checkpoint again"]);
    assert_eq!((lines(&complaints), sandbox.confirm("check").unwrap()), (vec!["unused".into()], expected.clone()));

    fs::write(&complaints, [MAPPING, OBJECT].concat()).unwrap();
    let report = json(&mut checkpoint);
    let repeats = fallbacks(&report).into_iter().filter(|kind| *kind == "repeated").count();
    assert_eq!((handed_over(&report), repeats), (vec![82], 2), "{report}");
    assert_eq!(status(&sandbox), if leaves_running { "running" } else { "stopped" });
    restored(testbed, snapshot, &sandbox.bundle, &expected);
    eventually("the keepers have ended", || keepers(testbed).is_empty());
}

#[test]
fn into_a_new_directory() {
    let testbed = with_fake_on_host(testbed());
    takes_three_attempts_at_most(&testbed, &testbed.path("snapshot"), false);
}

/// Each attempt must have let go of its lock.
#[test]
fn into_a_directory_that_exists() {
    let testbed = with_fake_on_host(testbed());
    fs::create_dir(testbed.path("snapshot")).unwrap();
    takes_three_attempts_at_most(&testbed, &testbed.path("snapshot"), true);
}
