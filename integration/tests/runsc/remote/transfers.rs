use std::fs;
use std::os::unix::fs::MetadataExt;

use runsnap_integration::{bytes_in, files_in};

use super::*;

fn same_files(a: &Path, b: &Path) -> bool {
    let contents = |directory| {
        files_in(directory)
            .iter()
            .map(|file| (file.file_name().unwrap().to_owned(), fs::read(file).unwrap()))
            .collect::<Vec<_>>()
    };
    contents(a) == contents(b)
}

#[test]
fn a_snapshot_travels_whole_and_its_child_moves_only_what_is_new() {
    let cloud = Cloud::new();
    let (testbed, [parent, child, there]) =
        (&cloud.testbed, ["parent", "child", "there"].map(|name| cloud.testbed.path(name)));
    let mut sandbox = start(testbed, "--dense 192");
    sandbox.snapshot(&parent, &["--leave-running"]).unwrap();
    let expected = sandbox.confirm("mutate 1").unwrap();
    sandbox.snapshot(&child, &["--parent", parent.to_str().unwrap()]).unwrap();
    succeed(&mut cloud.push(&parent, "line/parent")).unwrap();
    succeed(&mut cloud.pull("line/parent", &there.join("parent"))).unwrap();
    assert!(
        same_files(&parent, &there.join("parent"))
            && files_in(&there.join("parent")).iter().all(|file| file.metadata().unwrap().mode() & 0o77 == 0)
    );

    cloud.proxy.set(Link::default());
    succeed(&mut cloud.push(&child, "line/child")).unwrap();
    succeed(cloud.push(&child, "apart/child").args(["--parent", &cloud.url("line/parent")])).unwrap();
    assert!(cloud.proxy.uploaded() / 2 < bytes_in(&child) / 20);
    cloud.proxy.set(Link::default());
    assert!(number(&json(&mut cloud.pull("apart/child", &there.join("child"))), "reused_bytes") > 180 * MIB);
    assert!(cloud.proxy.downloaded() < bytes_in(&child) / 20);
    assert!(same_files(&child, &there.join("child")));

    succeed(cloud.s3.rclone().arg("purge").arg(format!("s3:{}", cloud.key("line/parent")))).unwrap();
    let url = cloud.url("line/child");
    assert_eq!(testbed.report("verify", url.as_ref()).unwrap()["snapshot"], *url);
    assert_eq!(
        testbed.report("inspect", url.as_ref()).unwrap()["streams"],
        testbed.report("inspect", &child).unwrap()["streams"]
    );
    assert_eq!(testbed.report("replay", url.as_ref()).unwrap()["io"]["engine"], "network");
    restored(testbed, url.as_ref(), &sandbox.bundle, &expected);

    fails(&mut cloud.push(&parent, "line/child"), 128, &["already holds another snapshot"]);
    fails(&mut cloud.pull("line/child", &parent), 128, &["already holds a snapshot"]);
    assert_eq!(number(&json(&mut cloud.push(&child, "line/child")), "transferred_bytes"), 0);
}

#[test]
fn an_interrupted_transfer_is_no_snapshot_and_goes_on_where_it_was() {
    let cloud = Cloud::new();
    let (testbed, [snapshot, other, copy]) =
        (&cloud.testbed, ["snapshot", "other", "far/copy"].map(|name| cloud.testbed.path(name)));
    start(testbed, "--dense 128").snapshot(&snapshot, &[]).unwrap();
    start(testbed, "").snapshot(&other, &[]).unwrap();
    let largest = largest_pack(&snapshot).0.file_name().unwrap().display().to_string();
    cloud.spoil(move |line| (line.contains(&largest) && line.contains("partNumber=5")).then_some(Fault::Status(503)));
    fails(cloud.push(&snapshot, "a").env("RUNSNAP_STALL_SECONDS", "4"), 128, &["503", "try again"]);
    fails(testbed.command(Tool::Runsnap, "inspect").arg(cloud.url("a")), 128, &["not a snapshot"]);
    cloud.proxy.set(Link::default());
    fails(&mut cloud.push(&other, "a"), 128, &["or part of one"]);
    assert!(number(&json(&mut cloud.push(&snapshot, "a")), "resumed_bytes") > 20 * MIB);

    cloud.proxy.set(Link { bytes_per_second: Some(40e6), ..Link::default() });
    let mut pull = cloud.pull("a", &copy).spawn().unwrap();
    eventually("some has arrived", || bytes_in(&copy) > 40 * MIB);
    pull.kill().and_then(|()| pull.wait()).unwrap();
    fails(testbed.command(Tool::Runsnap, "inspect").arg(&copy), 128, &["not a snapshot"]);
    let (pack, len) = largest_pack(&copy);
    flip_bit(&pack, len - 1);
    cloud.proxy.set(Link::default());
    assert!(number(&json(&mut cloud.pull("a", &copy)), "resumed_bytes") > 35 * MIB && same_files(&snapshot, &copy));
}

#[test]
fn throttling_errors_dropped_connections_and_short_bodies_are_outlasted() {
    let cloud = Cloud::new();
    let (mut sandbox, [snapshot, copy]) =
        (start(&cloud.testbed, "--dense 128"), ["snapshot", "far/copy"].map(|name| cloud.testbed.path(name)));
    let expected = sandbox.confirm("check").unwrap();
    sandbox.snapshot(&snapshot, &[]).unwrap();
    cloud.spoil_often();
    succeed(&mut cloud.push(&snapshot, "a")).unwrap();
    succeed(&mut cloud.pull("a", &copy)).unwrap();
    assert!(same_files(&snapshot, &copy));
    restored(&cloud.testbed, cloud.url("a").as_ref(), &sandbox.bundle, &expected);
}

#[test]
fn each_failure_has_its_own_error_and_none_shows_a_secret() {
    let cloud = Cloud::new();
    let (testbed, [snapshot, copy]) = (&cloud.testbed, ["snapshot", "far/copy"].map(|name| cloud.testbed.path(name)));
    start(testbed, "--dense 16").snapshot(&snapshot, &[]).unwrap();
    succeed(&mut cloud.push(&snapshot, "a")).unwrap();
    let refuses = |command: &mut Command, status, words: &[&str]| {
        let message = fails(command, status, words);
        assert!(!message.contains(S3::KEY) && !message.contains("hidden") && message.len() < 600, "{message}");
    };
    for mut command in [cloud.push(&snapshot, "b"), cloud.pull("a", &copy)] {
        refuses(
            command.env("AWS_SECRET_ACCESS_KEY", "wrong-but-hidden"),
            128,
            &["credentials were refused", "AWS_SECRET_ACCESS_KEY"],
        );
    }
    refuses(testbed.command(Tool::Runsnap, "pull").arg("s3://nothing/a").arg(&copy), 128, &["no bucket \"nothing\""]);
    let sandbox = start(testbed, "");
    refuses(
        cloud.checkpoint(&sandbox, "c", &[]).env("AWS_SECRET_ACCESS_KEY", "wrong-but-hidden"),
        128,
        &["were refused"],
    );
    refuses(&mut sandbox.checkpoint_command(Tool::Runsnap, "s3://nothing/a".as_ref(), &[]), 128, &["no bucket"]);
    cloud.spoil(|_| Some(Fault::Silence));
    refuses(cloud.pull("a", &copy).env("RUNSNAP_STALL_SECONDS", "2"), 128, &["has failed", "endpoint"]);
    cloud.proxy.set(Link::default());

    let (pack, len) = largest_pack(&snapshot);
    let name = pack.file_name().unwrap().to_str().unwrap();
    flip_bit(&pack, len / 2);
    refuses(&mut cloud.push(&snapshot, "apart/d"), 120, &[pack.to_str().unwrap()]);
    cloud.overwrite("a", &pack);
    refuses(
        testbed.command(Tool::Runsnap, "verify").arg(cloud.url("a")),
        120,
        &[&cloud.url("a"), name, "do not match"],
    );
    refuses(&mut cloud.pull("a", &copy), 120, &[name, "do not match"]);
    fs::write(&pack, "short").unwrap();
    cloud.overwrite("a", &pack);
    refuses(&mut cloud.pull("a", &copy), 120, &[name, "5 bytes instead of"]);
    succeed(cloud.s3.rclone().arg("deletefile").arg(format!("s3:{}/{name}", cloud.key("a")))).unwrap();
    refuses(&mut cloud.pull("a", &copy), 120, &[name, "is missing"]);
    assert!(!copy.join("manifest.json").exists());
}

#[test]
fn of_two_pushes_to_one_url_one_wins() {
    let cloud = Cloud::new();
    let snapshots = ["a", "b"].map(|name| cloud.testbed.path(name));
    snapshots.iter().for_each(|snapshot| drop(start(&cloud.testbed, "--dense 8").snapshot(snapshot, &[]).unwrap()));
    // Both have found the prefix empty before either writes.
    cloud.proxy.set(Link { delay: std::time::Duration::from_millis(300), ..Link::default() });
    let pushes = snapshots
        .each_ref()
        .map(|snapshot| cloud.push(snapshot, "one").stdout(std::process::Stdio::null()).spawn().unwrap());
    let codes = pushes.map(|mut push| exit_code(&mut push).unwrap());
    assert_eq!(codes[0] + codes[1], 128);
    succeed(&mut cloud.pull("one", &cloud.testbed.path("far/copy"))).unwrap();
    assert!(same_files(&snapshots[usize::from(codes[1] == 0)], &cloud.testbed.path("far/copy")));
}

#[test]
fn a_push_does_not_try_a_silent_server_again() {
    let (cloud, parts) = (Cloud::new(), Arc::new(Mutex::new(Vec::<String>::new())));
    let snapshot = cloud.testbed.path("snapshot");
    start(&cloud.testbed, "--dense 16").snapshot(&snapshot, &[]).unwrap();
    let unanswered = parts.clone();
    cloud.spoil(move |line| {
        let mut unanswered = unanswered.lock().unwrap();
        (line.contains("partNumber") || !unanswered.is_empty())
            .then(|| unanswered.push(line.into()))
            .map(|()| Fault::Silence)
    });
    fails(cloud.push(&snapshot, "a").env("RUNSNAP_STALL_SECONDS", "3"), 128, &["has failed", "try again"]);
    assert_eq!(parts.lock().unwrap().len(), 1, "{parts:?}");
}
