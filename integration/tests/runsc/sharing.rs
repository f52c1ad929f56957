//! Several runsnap processes on one host.

use std::fs;

use nix::sys::signal::Signal;
use runsnap_integration::Tool;

use crate::support::*;

#[test]
fn a_checkpoint_yields_to_a_restore_and_goes_on_when_that_dies() {
    let testbed = testbed();
    let (large, small, [first, second, third]) =
        (start(&testbed, "--dense 512"), start(&testbed, "--dense 32"), ["a", "b", "c"].map(|name| testbed.path(name)));
    large.snapshot(&first, &[]).unwrap();
    let _clone = testbed.launch_restore(Tool::Runsnap, &first, &large.bundle, &["--detach"]).unwrap();
    let has_seat = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("Seccomp:\t2"))
    };
    eventually("the loader works", || gofers(&testbed).iter().any(has_seat));
    let loader = gofers(&testbed)[0];
    signal(loader, Signal::SIGSTOP);

    let timeline = testbed.path("timeline.json");
    let mut checkpoint =
        small.checkpoint_command(Tool::Runsnap, &second, &["--timeline", timeline.to_str().unwrap()]).spawn().unwrap();
    eventually("it is paused", || status(&small) == "paused");
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(packs(&second).is_empty());
    signal(loader, Signal::SIGKILL);
    assert_eq!(exit_code(&mut checkpoint), Some(0));
    assert!(fs::read_to_string(&timeline).unwrap().contains("yield to restores"));
    start(&testbed, "--dense 32").snapshot(&third, &["--timeline", timeline.to_str().unwrap()]).unwrap();
    assert!(!fs::read_to_string(&timeline).unwrap().contains("yield to restores"));
}

#[test]
fn many_checkpoints_at_once_are_all_whole() {
    let testbed = testbed();
    let mut sandboxes: Vec<_> = (0..8).map(|_| start(&testbed, "--dense 64")).collect();
    let expected: Vec<_> = sandboxes.iter_mut().map(|sandbox| sandbox.confirm("check").unwrap()).collect();
    let checkpoints = sandboxes
        .iter()
        .map(|sandbox| sandbox.checkpoint_command(Tool::Runsnap, &testbed.path(&sandbox.id), &[]).spawn().unwrap());
    assert!(checkpoints.collect::<Vec<_>>().iter_mut().all(|checkpoint| exit_code(checkpoint) == Some(0)));
    for (sandbox, expected) in sandboxes.iter().zip(expected) {
        restored(&testbed, &testbed.path(&sandbox.id), &sandbox.bundle, &expected);
    }
}
