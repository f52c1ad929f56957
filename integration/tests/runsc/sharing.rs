//! Several runsnap processes on one host.

use std::fs;

use nix::sys::signal::Signal;
use runsnap_integration::Tool;

use crate::support::*;

#[test]
fn a_checkpoint_yields_only_to_a_restore_that_moves_and_never_in_its_pause() {
    let testbed = testbed();
    let (large, small, first) = (start(&testbed, "--dense 1024"), start(&testbed, "--dense 32"), testbed.path("first"));
    large.snapshot(&first, &[]).unwrap();
    let timeline = testbed.path("timeline.json");
    let yields = |name: &str, flag: &str| {
        small.snapshot(&testbed.path(name), &[flag, "--timeline", timeline.to_str().unwrap()]).unwrap();
        fs::read_to_string(&timeline).unwrap().contains("yield to restores")
    };
    // A restore may be over before the checkpoint has begun.
    assert!((0..8).any(|attempt| {
        let _clone = testbed.restore(Tool::Runsnap, &first, &large.bundle, &[]).unwrap();
        yields(&format!("moving-{attempt}"), "--leave-running")
    }));

    let _clone = testbed.restore(Tool::Runsnap, &first, &large.bundle, &[]).unwrap();
    let loaders = gofers(&testbed);
    loaders.iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
    std::thread::sleep(std::time::Duration::from_millis(300));
    let to_a_stopped_one = yields("standing", "--leave-running");
    loaders.iter().for_each(|pid| signal(*pid, Signal::SIGCONT));
    assert!(!to_a_stopped_one && !yields("paused", "--direct=false"));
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
