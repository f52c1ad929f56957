//! Checkpoints straight into a bucket.

use std::fs;

use nix::sys::signal::Signal;

use super::*;
use crate::fake_gpu::{TOGGLE, handed_over, spec_with_pieces, start_spec};

#[test]
fn a_checkpoint_streams_through_faults_and_its_child_sends_only_what_is_new() {
    let cloud = Cloud::new();
    let (testbed, mut sandbox) = (&cloud.testbed, start(&cloud.testbed, "--dense 128"));
    let first = sandbox.confirm("check").unwrap();
    cloud.spoil_often();
    let report = json(&mut cloud.checkpoint(&sandbox, "parent", &["--leave-running"]));
    assert_eq!((&report["snapshot"], &report["io"]["engine"]), (&cloud.url("parent").into(), &"network".into()));
    assert!(own_fallbacks(&report).is_empty() && number(&report, "scanned_bytes") > 200 * MIB, "{report}");
    cloud.proxy.set(Link::default());
    let objects = cloud.objects("parent");
    let (packs, others): (Vec<_>, Vec<_>) = objects.iter().partition(|(name, _)| name.ends_with(".pack"));
    assert_eq!((packs.iter().map(|(_, len)| **len).sum::<u64>(), others.len()), (number(&report, "stored_bytes"), 2));
    fails(&mut cloud.checkpoint(&sandbox, "parent", &[]), 128, &["already holds"]);

    let second = sandbox.confirm("mutate 1").unwrap();
    let report = json(&mut cloud.checkpoint(&sandbox, "child", &["--parent", &cloud.url("parent"), "--verify-parent"]));
    assert!(cloud.proxy.uploaded() < 8 * MIB && report["status"] == "stopped", "{report}");
    restored(testbed, cloud.url("parent").as_ref(), &sandbox.bundle, &first);
    let pruned = json(&mut cloud.prune("--keep-last=1"));
    assert_eq!((&pruned["removed"][0], cloud.bytes("parent")), (&cloud.url("parent").into(), 0));
    succeed(&mut cloud.pull("child", &testbed.path("copy"))).unwrap();
    restored(testbed, &testbed.path("copy"), &sandbox.bundle, &second);
}

#[test]
fn a_child_of_mostly_new_memory_moves_the_rest_out_of_its_parents_packs() {
    let cloud = Cloud::new();
    let mut sandbox = start(&cloud.testbed, "--dense 64");
    succeed(&mut cloud.checkpoint(&sandbox, "parent", &["--leave-running"])).unwrap();
    let expected = sandbox.confirm("mutate 70").unwrap();
    let report = json(&mut cloud.checkpoint(&sandbox, "child", &["--parent", &cloud.url("parent")]));
    assert!(number(&report, "stored_bytes") < cloud.bytes("parent") * 5 / 4, "{report}");
    cloud.testbed.report("verify", cloud.url("child").as_ref()).unwrap();
    restored(&cloud.testbed, cloud.url("child").as_ref(), &sandbox.bundle, &expected);
}

#[test]
fn gpu_memory_streams_too() {
    let cloud = Cloud::new();
    let (mut sandbox, expected) = start_spec(&cloud.testbed, &spec_with_pieces(&cloud.testbed, "--allocations 32"));
    let report = json(&mut cloud.checkpoint(&sandbox, "gpu", &[TOGGLE, "--leave-running"]));
    // The fake is driven by a hook.
    assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![82], vec!["no_precopy"]), "{report}");
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    restored(&cloud.testbed, cloud.url("gpu").as_ref(), &sandbox.bundle, &expected);
}

#[test]
fn a_checkpoint_that_is_repeated_can_claim_its_url_again() {
    let cloud = Cloud::new();
    crate::repeated::takes_three_attempts_at_most(&cloud.testbed, cloud.url("gpu").as_ref(), false);
}

#[test]
fn a_refusal_a_silence_a_signal_or_a_kill_leaves_the_workload_and_nothing_in_the_bucket() {
    let cloud = Cloud::new();
    // More than the buffers hold, so that the pause itself waits for the server.
    let mut sandbox = start(&cloud.testbed, "--dense 320");
    let expected = sandbox.confirm("check").unwrap();
    let all_is_well = |sandbox: &mut Sandbox| {
        assert_eq!((status(sandbox).as_str(), &sandbox.confirm("check").unwrap()), ("running", &expected));
        assert_eq!(cloud.objects(""), BTreeMap::new());
    };
    for (part, flags) in [("03.pack", &[][..]), ("index.bin", &["--shared-packs"]), ("manifest.json", &[])] {
        let _ = cloud.spoil_matching("PUT", part, Fault::Status(403));
        fails(&mut cloud.checkpoint(&sandbox, "a", flags), 128, &["credentials were refused"]);
        all_is_well(&mut sandbox);
    }
    let _ = cloud.spoil_matching("PUT", ".pack", Fault::Silence);
    fails(cloud.checkpoint(&sandbox, "a", &[]).env("RUNSNAP_STALL_SECONDS", "6"), 128, &[]);
    cloud.proxy.set(Link::default());
    all_is_well(&mut sandbox);

    for (sent, part) in [(Signal::SIGINT, ".pack"), (Signal::SIGKILL, "manifest.json")] {
        let await_request = cloud.spoil_matching("PUT", part, Fault::Silence);
        let mut checkpoint = cloud.checkpoint(&sandbox, "a", &[]).spawn().unwrap();
        await_request();
        let environment = |pid| fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let has_secret = |pid| String::from_utf8_lossy(&environment(pid)).contains(S3::SECRET);
        assert!(has_secret(checkpoint.id()) && !children(checkpoint.id()).into_iter().any(has_secret));
        signal(checkpoint.id(), sent);
        assert_eq!(exit_code(&mut checkpoint), (sent == Signal::SIGINT).then_some(128));
        cloud.proxy.set(Link::default());
        if sent == Signal::SIGKILL {
            fails(cloud.testbed.command(Tool::Runsnap, "inspect").arg(cloud.url("a")), 128, &["not a snapshot"]);
            sandbox.verb(Tool::Runsnap, "resume").unwrap();
        }
        all_is_well(&mut sandbox);
    }
}

#[test]
fn of_two_checkpoints_to_one_url_one_wins_and_the_other_goes_on() {
    let cloud = Cloud::new();
    let mut sandboxes = [0, 1].map(|_| start(&cloud.testbed, "--dense 8"));
    let answers = sandboxes.each_mut().map(|sandbox| sandbox.confirm("check").unwrap());
    cloud.proxy.set(Link { delay: std::time::Duration::from_millis(300), ..Link::default() });
    let running = sandboxes.each_ref().map(|sandbox| cloud.checkpoint(sandbox, "one", &[]).spawn().unwrap());
    let codes = running.map(|mut checkpoint| exit_code(&mut checkpoint).unwrap());
    cloud.proxy.set(Link::default());
    let winner = usize::from(codes[1] == 0);
    assert_eq!((codes[0] + codes[1], &sandboxes[1 - winner].confirm("check").unwrap()), (128, &answers[1 - winner]));
    restored(&cloud.testbed, cloud.url("one").as_ref(), &sandboxes[winner].bundle, &answers[winner]);
    assert_eq!(cloud.objects("one").len(), 3);
}

#[test]
fn a_hook_runs_before_anything_is_sent_and_what_cannot_work_is_refused() {
    let cloud = Cloud::new();
    let (testbed, spec) =
        (&cloud.testbed, with_log(&cloud.testbed, runsnap_integration::Spec::workload("--dense 8")).0);
    let (sandbox, local) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("local"));
    let hook = "--save-restore-exec-argv=/workload hook --log /log/calls";
    let report = json(&mut cloud.checkpoint(&sandbox, "a", &["--leave-running", hook]));
    assert_eq!((own_fallbacks(&report), number(&report, "precopied_bytes")), (vec!["no_precopy"], 0));

    let (in_bucket, in_directory) = (format!("--parent={}", cloud.url("a")), format!("--parent={}", local.display()));
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &local, &[&in_bucket]), 128, &["runsnap pull"]);
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &local, &["--shared-packs"]), 128, &["is for a URL"]);
    fails(&mut cloud.checkpoint(&sandbox, "b", &[&in_directory]), 128, &["runsnap push"]);
    fails(&mut cloud.checkpoint(&sandbox, "b", &["--parent", &cloud.url("none")]), 128, &["parent", "not a snapshot"]);
    fails(&mut cloud.checkpoint(&sandbox, "b", &["--compression=flate-best-speed"]), 128, &["cannot go to a URL"]);
    fails(&mut cloud.checkpoint(&sandbox, ".packs", &[]), 128, &["choose another name"]);
    assert_eq!((status(&sandbox).as_str(), cloud.bytes("")), ("running", cloud.bytes("a")));
}
