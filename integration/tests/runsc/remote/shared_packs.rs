//! Snapshots in a bucket that share their packs, and pruning them.

use std::fs;
use std::process::Stdio;

use super::*;

#[test]
fn a_child_takes_only_what_is_new_and_a_prune_frees_what_nobody_uses() {
    let cloud = Cloud::new();
    let (testbed, mut sandbox) = (&cloud.testbed, start(&cloud.testbed, "--dense 64"));
    succeed(&mut cloud.step(&sandbox, "1", None)).unwrap();
    let (whole, second) = (cloud.bytes(""), sandbox.confirm("mutate 1").unwrap());
    succeed(&mut cloud.step(&sandbox, "2", Some("1"))).unwrap();
    assert!(cloud.bytes("") < whole + 6 * MIB && cloud.objects("line/2").len() == 2);
    let third = sandbox.confirm("mutate 100").unwrap();
    succeed(&mut cloud.step(&sandbox, "3", Some("2"))).unwrap();

    let (listing, before) = (cloud.listing(), cloud.bytes(""));
    let [one, two, three] = [0, 1, 2].map(|number| &listing["snapshots"][number]);
    assert_eq!((number(&listing, "total_bytes"), &two["parent_id"]), (before, &one["id"]), "{listing}");
    assert!(number(one, "frees_bytes") < 6 * MIB && number(three, "frees_bytes") > 60 * MIB, "{listing}");
    assert!(succeed(testbed.command(Tool::Runsnap, "snapshots").arg(cloud.url("line"))).unwrap().contains("\n· 2 "));
    let notes = testbed.path("notes.txt");
    fs::write(&notes, "").unwrap();
    ["line/1", "line/.packs"].iter().for_each(|name| cloud.overwrite(name, &notes));
    let planned = json(cloud.prune("--keep-last=1").arg("--dry-run"));
    assert_eq!(cloud.bytes(""), before);

    succeed(&mut cloud.prune("--keep-last=2")).unwrap();
    restored(testbed, cloud.url("line/2").as_ref(), &sandbox.bundle, &second);
    succeed(&mut cloud.prune("--keep-last=1")).unwrap();
    assert_eq!(before - cloud.bytes(""), number(&planned, "freed_bytes"));
    assert!(number(&planned, "freed_bytes") > 24 * MIB, "{planned}");
    restored(testbed, cloud.url("line/3").as_ref(), &sandbox.bundle, &third);
    succeed(&mut cloud.prune("--keep-last=0")).unwrap();
    assert_eq!(Vec::from_iter(cloud.objects("").keys()), ["line/.packs/notes.txt", "line/1/notes.txt"]);
}

#[test]
fn push_and_pull_cross_between_the_two_layouts() {
    let cloud = Cloud::new();
    let (testbed, [parent, child, copy]) =
        (&cloud.testbed, ["parent", "child", "far/copy"].map(|name| cloud.testbed.path(name)));
    let mut sandbox = start(testbed, "--dense 48");
    sandbox.snapshot(&parent, &["--leave-running"]).unwrap();
    let expected = sandbox.confirm("mutate 1").unwrap();
    sandbox.snapshot(&child, &["--leave-running", "--parent", parent.to_str().unwrap()]).unwrap();
    succeed(cloud.push(&parent, "line/1").arg("--shared-packs")).unwrap();
    let whole = cloud.bytes("");
    assert!(number(&json(cloud.push(&child, "line/2").arg("--shared-packs")), "reused_bytes") > 45 * MIB);
    assert_eq!(number(&json(cloud.push(&child, "line/2").arg("--shared-packs")), "transferred_bytes"), 0);
    assert!(cloud.bytes("") < whole + 6 * MIB);
    succeed(&mut cloud.pull("line/2", &copy)).unwrap();
    assert_eq!(fs::read(copy.join("manifest.json")).unwrap(), fs::read(child.join("manifest.json")).unwrap());

    cloud.proxy.set(Link::default());
    succeed(cloud.push(&child, "apart/a").args(["--parent", &cloud.url("line/1")])).unwrap();
    succeed(&mut cloud.checkpoint(&sandbox, "other/b", &["--shared-packs", "--parent", &cloud.url("apart/a")]))
        .unwrap();
    assert!(cloud.proxy.uploaded() < 12 * MIB);
    succeed(&mut cloud.prune("--keep-last=1")).unwrap();
    restored(testbed, cloud.url("other/b").as_ref(), &sandbox.bundle, &expected);

    let partial = testbed.path("partial");
    succeed(cloud.s3.rclone().arg("copy").arg(format!("s3:{}", cloud.key("other/b"))).arg(&partial)).unwrap();
    fails(testbed.command(Tool::Runsnap, "verify").arg(&partial), 121, &["runsnap pull"]);
    let pack = cloud.objects("other/.packs").pop_first().unwrap().0;
    cloud.delete(&format!("other/.packs/{pack}"));
    fails(
        testbed.command(Tool::Runsnap, "inspect").arg(cloud.url("other/b")),
        120,
        &[&format!(".packs/{pack}"), "missing"],
    );
}

#[test]
fn a_prune_spares_what_a_running_checkpoint_has_written_and_inherits() {
    let cloud = Cloud::new();
    let mut sandbox = start(&cloud.testbed, "--dense 64");
    succeed(&mut cloud.step(&sandbox, "1", None)).unwrap();
    let expected = sandbox.confirm("mutate 10").unwrap();
    let await_index = cloud.spoil_matching("PUT", "2/index.bin", Fault::Status(503));
    let mut checkpoint = cloud.step(&sandbox, "2", Some("1")).spawn().unwrap();
    await_index();
    assert_eq!(json(&mut cloud.prune("--keep-last=0"))["kept"], 0);
    cloud.proxy.set(Link::default());
    assert_eq!(exit_code(&mut checkpoint), Some(0));
    cloud.testbed.report("verify", cloud.url("line/2").as_ref()).unwrap();
    restored(&cloud.testbed, cloud.url("line/2").as_ref(), &sandbox.bundle, &expected);
}

#[test]
fn the_next_prune_finishes_one_that_was_killed_and_none_guesses_at_a_damaged_index() {
    let cloud = Cloud::new();
    let (testbed, sandbox) = (&cloud.testbed, start(&cloud.testbed, "--dense 8"));
    ["1", "2", "3"].iter().for_each(|name| drop(succeed(&mut cloud.step(&sandbox, name, None)).unwrap()));
    let await_notice = cloud.spoil_matching("PUT", ".retired", Fault::Silence);
    let mut prune = cloud.prune("--keep-last=2").stdout(Stdio::null()).spawn().unwrap();
    await_notice();
    prune.kill().and_then(|()| prune.wait()).unwrap();
    cloud.proxy.set(Link::default());
    assert!(cloud.objects("line/.packs").contains_key("lock") && cloud.listing()["snapshots"][2].is_null());
    fails(&mut cloud.step(&sandbox, "1", None), 128, &["is being removed"]);
    succeed(cloud.prune("--keep-last=2").env("RUNSNAP_STALL_SECONDS", "12")).unwrap();
    assert_eq!((cloud.bytes("line/1"), cloud.bytes("")), (0, number(&cloud.listing(), "total_bytes")));

    let (index, packs) = (testbed.path("index.bin"), cloud.objects("line/.packs"));
    fs::write(&index, "RSNPINDX cut short").unwrap();
    cloud.overwrite("line/3", &index);
    fails(&mut cloud.prune("--keep-last=0"), 120, &["no shared pack", "line/3/index.bin"]);
    assert_eq!(
        BTreeMap::from_iter(cloud.objects("line/.packs").into_iter().filter(|one| one.0.ends_with(".pack"))),
        packs
    );
}
