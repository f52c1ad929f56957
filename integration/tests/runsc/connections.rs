//! Sandboxes with a network of their own, and clients outside.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, succeed};

use crate::support::*;
use crate::veth::*;

fn server(veth: &Veth) -> Spec {
    veth.around(Spec::workload("--dense 64 --serve 80"))
}

fn replace<'a>(testbed: &'a Testbed, veth: &Veth, sandbox: Sandbox, snapshot: &Path) -> Sandbox<'a> {
    let bundle = sandbox.bundle.clone();
    drop(sandbox);
    veth.hide(true);
    veth.give_address();
    let clone = testbed.restore(Tool::Runsnap, snapshot, &bundle, &[]).unwrap();
    veth.hide(false);
    clone
}

#[test]
fn a_request_in_flight_is_answered_by_the_restored_sandbox() {
    let (testbed, veth) = (networked_testbed(), Veth::new(ADDRESS));
    let bundle = testbed.bundle(&server(&veth)).unwrap();
    let mut sandbox = testbed.launch(Tool::Runsnap, "create", &bundle, &[""; 0]).unwrap().launched().unwrap();
    sandbox.verb(Tool::Runsnap, "start").and_then(|_| sandbox.expect_ready()).unwrap();
    let mut client = veth.connect().unwrap();
    client.send("wait").unwrap();
    sandbox.snapshot(&testbed.path("earlier"), &["--leave-running"]).unwrap();
    for (generation, flag) in ["--direct=false", "--save-restore-exec-argv=/workload hook"].into_iter().enumerate() {
        let snapshot = testbed.path(&generation.to_string());
        assert_eq!(own_fallbacks(&sandbox.snapshot(&snapshot, &[flag]).unwrap()), [""; 0]);
        sandbox = replace(&testbed, &veth, sandbox, &snapshot);
    }
    sandbox.confirm("release").unwrap();
    assert_eq!(client.read().unwrap(), "0");
    assert!(client.is_intact() && veth.connect().unwrap().is_intact());
}

#[test]
fn an_upload_loses_no_byte() {
    let (testbed, veth, is_over) = (networked_testbed(), Veth::new(ADDRESS), AtomicBool::new(false));
    let mut sandbox = testbed.start(Tool::Runsnap, &server(&veth)).unwrap();
    let mut client = veth.connect().unwrap();
    let _last = std::thread::scope(|scope| {
        scope.spawn(|| {
            // Bounded, so that a failure below ends the test.
            for _ in (0..10_000).take_while(|_| !is_over.load(SeqCst)) {
                client.send(&"x".repeat(99)).unwrap();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        for generation in 0..3 {
            let snapshot = testbed.path(&generation.to_string());
            // As Docker does it.
            (generation == 1).then(|| sandbox.verb(Tool::Runsnap, "pause").unwrap());
            sandbox.snapshot(&snapshot, &[]).unwrap();
            (generation == 1).then(|| sandbox.verb(Tool::Runsnap, "resume").unwrap());
            sandbox = replace(&testbed, &veth, sandbox, &snapshot);
            std::thread::sleep(Duration::from_millis(700));
        }
        is_over.store(true, SeqCst);
        sandbox
    });
    assert!(client.is_intact());
}

#[test]
fn after_a_failed_checkpoint_the_connections_go_on() {
    let (testbed, veth) = (networked_testbed(), Veth::new(ADDRESS));
    veth.fix_neighbour();
    let sandbox = testbed.start(Tool::Runsnap, &veth.around(Spec::workload("--dense 512 --serve 80"))).unwrap();
    let (mut client, snapshot) = (veth.connect().unwrap(), testbed.path("snapshot"));
    for (is_paused, is_killed) in [(false, false), (true, false), (false, true)] {
        is_paused.then(|| sandbox.verb(Tool::Runsnap, "pause").unwrap());
        let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]).spawn().unwrap();
        eventually("it is well under way", || packs(&snapshot).len() > 3);
        signal(checkpoint.id(), if is_killed { nix::sys::signal::SIGKILL } else { nix::sys::signal::SIGTERM });
        assert_eq!(exit_code(&mut checkpoint), (!is_killed).then_some(128));
        (is_paused || is_killed).then(|| sandbox.verb(Tool::Runsnap, "resume").unwrap());
        assert!(client.is_intact() && veth.connect().unwrap().is_intact());
    }
}

#[test]
fn a_clone_does_not_take_over_the_connections_of_an_original_that_went_on() {
    let (testbed, veth, snapshot) = (networked_testbed(), Veth::new(ADDRESS), "snapshot");
    let (original, snapshot) = (testbed.start(Tool::Runsnap, &server(&veth)).unwrap(), testbed.path(snapshot));
    let mut client = veth.connect().unwrap();
    assert!(client.is_intact());
    original.snapshot(&snapshot, &["--leave-running"]).unwrap();
    let elsewhere = Veth::new("10.77.0.3");
    let _other = testbed.restore(Tool::Runsnap, &snapshot, &testbed.bundle(&server(&elsewhere)).unwrap(), &[]).unwrap();
    assert!(elsewhere.connect().unwrap().is_intact());

    // Killed outright, so that the client still believes in its connection.
    signal(number(&original.state().unwrap(), "pid") as u32, nix::sys::signal::SIGKILL);
    let clone = replace(&testbed, &veth, original, &snapshot);
    assert!(!client.is_intact());
    let mut client = veth.connect().unwrap();
    assert!(client.is_intact());
    clone.snapshot(&testbed.path("next"), &[]).unwrap();
    let _next = replace(&testbed, &veth, clone, &testbed.path("next"));
    assert!(client.is_intact());
}

#[test]
fn a_sandbox_of_plain_runsc_is_told_that_it_loses_them() {
    let (testbed, veth) = (networked_testbed(), Veth::new(ADDRESS));
    let (sandbox, snapshot) = (testbed.start(Tool::Runsc, &server(&veth)).unwrap(), testbed.path("snapshot"));
    succeed(&mut sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("first"), &["--leave-running"])).unwrap();
    let words = ["warning", "TCP connections", "--allow-connected-on-save"];
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]), 0, &words);
    let _clone = replace(&testbed, &veth, sandbox, &snapshot);
    assert!(veth.connect().unwrap().is_intact());
}

#[test]
fn a_clone_with_fixed_arp_entries_keeps_its_network_and_says_what_it_shares() {
    let (testbed, veth) = (networked_testbed(), Veth::new(ADDRESS));
    veth.fix_neighbour();
    let (original, snapshot) = (testbed.start(Tool::Runsnap, &server(&veth)).unwrap(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &["--leave-running"]).unwrap();
    let clone = replace(&testbed, &veth, original, &snapshot);
    assert!(veth.connect().unwrap().is_intact() && clone.errors().contains("fixed ARP entries"), "{}", clone.errors());
}
