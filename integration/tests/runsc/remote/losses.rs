//! Objects that go missing or bad while a command relies on them.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::AtomicU32;

use super::*;

#[test]
fn a_checkpoint_whose_own_pack_has_gone_leaves_the_workload_running() {
    let cloud = Cloud::new();
    let mut sandbox = start(&cloud.testbed, "--dense 16");
    let expected = sandbox.confirm("check").unwrap();
    for (name, last) in [("early", "index.bin"), ("late", "manifest.json")] {
        let await_request = cloud.spoil_matching("PUT", last, Fault::Status(503));
        let checkpoint = cloud.checkpoint(&sandbox, name, &[]).stderr(Stdio::piped()).spawn().unwrap();
        await_request();
        cloud.delete(&format!("{name}/{}", cloud.largest_pack(name)));
        cloud.proxy.set(Link::default());
        let output = checkpoint.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("was removed or changed"), "{output:?}");
        assert_eq!((output.status.code(), &sandbox.confirm("check").unwrap()), (Some(128), &expected));
        assert!(!cloud.objects(name).contains_key("manifest.json"));
    }
}

#[test]
fn a_child_does_not_inherit_a_shared_pack_that_is_missing_among_thousands() {
    let cloud = Cloud::new();
    let (mut sandbox, crowd) = (start(&cloud.testbed, "--dense 48"), cloud.testbed.path("crowd"));
    succeed(&mut cloud.step(&sandbox, "1", None)).unwrap();
    cloud.delete(&format!("line/.packs/{}", cloud.largest_pack("line/.packs")));
    fs::create_dir(&crowd).unwrap();
    (0..5000).for_each(|number| fs::write(crowd.join(format!("{number:032x}.pack")), "x").unwrap());
    let place = format!("s3:{}", cloud.key("line/.packs"));
    let flags = ["copy", "--transfers=16", "--no-check-dest", "--s3-no-head", "--s3-no-check-bucket"];
    succeed(cloud.s3.rclone().args(flags).arg(&crowd).arg(place)).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    let report = json(&mut cloud.step(&sandbox, "2", Some("1")));
    assert!(fallbacks(&report).contains(&"parent_damaged"), "{report}");
    restored(&cloud.testbed, cloud.url("line/2").as_ref(), &sandbox.bundle, &expected);
}

#[test]
fn a_push_replaces_a_pack_that_has_the_right_name_and_wrong_bytes() {
    let cloud = Cloud::new();
    let (testbed, snapshot) = (&cloud.testbed, cloud.testbed.path("snapshot"));
    start(testbed, "--dense 16").snapshot(&snapshot, &[]).unwrap();
    let (pack, len) = largest_pack(&snapshot);
    let wrong = testbed.path(pack.file_name().unwrap().to_str().unwrap());
    fs::copy(pack, &wrong).map(|_| flip_bit(&wrong, len / 2)).unwrap();
    for (flag, first, place, second) in [
        ("--shared-packs=true", "line/1", "line/.packs", "line/2"),
        ("--shared-packs=false", "apart/1", "apart/1", "apart/2"),
        ("--shared-packs=false", "again/1", "again/1", "again/1"),
    ] {
        succeed(cloud.push(&snapshot, first).arg(flag)).unwrap();
        cloud.overwrite(place, &wrong);
        assert_eq!(number(&json(cloud.push(&snapshot, second).arg(flag)), "transferred_bytes"), len);
        testbed.report("verify", cloud.url(second).as_ref()).unwrap();
    }
}

#[test]
fn a_prune_that_comes_back_after_its_lock_has_run_out_deletes_nothing_that_a_push_relies_on() {
    let cloud = Cloud::new();
    let (testbed, snapshot) = (&cloud.testbed, cloud.testbed.path("snapshot"));
    start(testbed, "--dense 8").snapshot(&snapshot, &[]).unwrap();
    succeed(cloud.push(&snapshot, "line/1").arg("--shared-packs")).unwrap();
    // Only the prune is cut off, from its first request to delete after the snapshot has gone.
    let (own_way, is_cut) = (Proxy::start(cloud.s3.port, Link::default()).unwrap(), Arc::new(AtomicBool::new(false)));
    let (theirs, mut has_swept) = (is_cut.clone(), false);
    let choose = move |line: &str| {
        has_swept |= line.starts_with("PUT") && line.contains(".deleting");
        let is_deleting = line.starts_with("DELETE") || line.contains("?delete");
        (theirs.fetch_or(has_swept && is_deleting, SeqCst) || theirs.load(SeqCst)).then_some(Fault::Dropped)
    };
    own_way.set(Link { fault: Some(Box::new(choose)), ..Link::default() });
    let mut prune = cloud.prune("--keep-last=0");
    S3::grant(&mut prune, own_way.port);
    let mut prune = prune.spawn().unwrap();
    eventually("the prune is cut off", || is_cut.load(SeqCst));
    let mut push = cloud.push(&snapshot, "line/2");
    fails(push.arg("--shared-packs").env("RUNSNAP_STALL_SECONDS", "8"), 128, &["may still be deleting"]);
    own_way.set(Link::default());
    exit_code(&mut prune);
    succeed(&mut cloud.prune("--keep-last=1")).unwrap();
    succeed(&mut push).unwrap();
    testbed.report("verify", cloud.url("line/2").as_ref()).unwrap();
}

#[test]
fn a_snapshot_under_a_removals_mark_neither_counts_nor_goes_for_that() {
    let cloud = Cloud::new();
    let (sandbox, mark) = (start(&cloud.testbed, ""), cloud.testbed.path("manifest.json.removed"));
    ["1", "2", "3"].iter().for_each(|name| drop(succeed(&mut cloud.step(&sandbox, name, None)).unwrap()));
    fs::write(&mark, "\n").unwrap();
    cloud.overwrite("line/3", &mark);
    for removed in ["line/1", "line/2"] {
        assert_eq!(json(&mut cloud.prune("--keep-last=1"))["removed"], serde_json::json!([cloud.url(removed)]));
    }
    cloud.testbed.report("verify", cloud.url("line/3").as_ref()).unwrap();
}

#[test]
fn a_restore_that_is_under_way_outlasts_the_prune_of_its_snapshot() {
    let cloud = Cloud::new();
    let (testbed, mut sandbox) = (&cloud.testbed, start(&cloud.testbed, "--dense 32"));
    let expected = sandbox.confirm("check").unwrap();
    for flag in ["--shared-packs=true", "--shared-packs=false"] {
        succeed(&mut cloud.checkpoint(&sandbox, "line/1", &["--leave-running", flag])).unwrap();
        // The command reads the index first, and then the gofer.
        let opened = Arc::new(AtomicU32::new(0));
        let theirs = opened.clone();
        cloud.spoil(move |line| {
            let is_loading = theirs.load(SeqCst) >= 2 && line.contains(".pack ");
            theirs.fetch_add((is_loading || line.starts_with("GET") && line.contains("/index.bin")).into(), SeqCst);
            is_loading.then_some(Fault::Status(503))
        });
        let restore =
            testbed.launch_restore(Tool::Runsnap, cloud.url("line/1").as_ref(), &sandbox.bundle, &["--detach"]);
        eventually("the gofer asks for pages", || opened.load(SeqCst) > 2);
        let report = json(cloud.prune("--keep-last=0").env_remove("RUNSNAP_PRUNE_GRACE"));
        assert!(number(&report, "pending_bytes") > 32 * MIB && number(&report, "kept") == 0, "{report}");
        cloud.proxy.set(Link::default());
        assert_eq!(restore.unwrap().launched().unwrap().confirm("check").unwrap(), expected);
        succeed(&mut cloud.prune("--keep-last=0")).unwrap();
        assert_eq!(cloud.objects(""), BTreeMap::new());
    }
}
