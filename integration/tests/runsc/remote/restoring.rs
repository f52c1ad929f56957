use std::fs;

use runsnap_integration::{Sandbox, Spec, bytes_in, files_in};

use super::*;
use crate::fake_gpu::{TOGGLE, spec_with_pieces};

/// Pushes a snapshot of the workload to the URL `a`.
fn pushed<'a>(cloud: &'a Cloud, spec: &Spec, flags: &[&str]) -> (Sandbox<'a>, String) {
    let (mut sandbox, snapshot) = (cloud.testbed.start(Tool::Runsnap, spec).unwrap(), cloud.testbed.path("snapshot"));
    let expected = sandbox.confirm("check").unwrap();
    sandbox.snapshot(&snapshot, flags).unwrap();
    succeed(&mut cloud.push(&snapshot, "a")).unwrap();
    (sandbox, expected)
}

#[test]
fn the_workload_answers_while_its_pages_arrive_and_no_secret_gets_out() {
    let mut cloud = Cloud::new();
    let logs = cloud.testbed.path("logs");
    cloud.testbed.globals.extend([
        "--debug".into(),
        format!("--debug-log={}/", logs.display()),
        format!("--log={}/log", logs.display()),
    ]);
    fs::create_dir(&logs).unwrap();
    let (original, expected) = pushed(&cloud, &Spec::workload("--dense 512"), &[]);
    cloud.proxy.set(Link { bytes_per_second: Some(40e6), ..Link::default() });
    let mut clone = cloud.testbed.restore(Tool::Runsnap, cloud.url("a").as_ref(), &original.bundle, &[]).unwrap();
    clone.confirm("peek").unwrap();
    assert!(cloud.proxy.downloaded() < 256 * MIB, "{}", cloud.proxy.downloaded());

    assert!(bytes_in(&logs) > 0, "there is no log to search");
    let environments = processes(&cloud.testbed).into_iter().map(|pid| format!("/proc/{pid}/environ").into());
    let places: Vec<_> = environments
        .chain([logs, cloud.testbed.path("root")].iter().flat_map(|directory| files_in(directory)))
        .collect();
    assert!(!gofers(&cloud.testbed).is_empty());
    assert!(
        places.iter().all(|place| !String::from_utf8_lossy(&fs::read(place).unwrap_or_default()).contains(S3::SECRET))
    );
    cloud.proxy.set(Link::default());
    assert_eq!(clone.confirm("check").unwrap(), expected);
}

#[test]
fn restores_share_one_download_through_a_cache_that_heals_and_has_a_limit() {
    let cloud = Cloud::new();
    let (testbed, url, cache) = (&cloud.testbed, cloud.url("a"), cloud.testbed.path("cache"));
    let (original, expected) = pushed(&cloud, &spec_with_pieces(testbed, "--dense 96 --allocations 16"), &[TOGGLE]);
    let launch = |flag| {
        testbed
            .launch_restore(
                Tool::Runsnap,
                url.as_ref(),
                &original.bundle,
                &["--detach", "--cache-dir", cache.to_str().unwrap(), flag],
            )
            .unwrap()
    };
    let downloaded_by = |count| {
        cloud.proxy.set(Link { bytes_per_second: Some(100e6), ..Link::default() });
        let clones: Vec<_> = (0..count).map(|_| launch("--json=false")).collect();
        clones.into_iter().for_each(|mut clone| assert_eq!(clone.confirm("check").unwrap(), expected));
        cloud.proxy.downloaded()
    };
    assert!(downloaded_by(3) < bytes_in(&testbed.path("snapshot")) * 11 / 10);
    assert!(downloaded_by(1) < 2 * MIB);
    let largest = files_in(&cache).into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    flip_bit(&largest, 5 * MIB);
    assert!((1..10 * MIB).contains(&downloaded_by(1)) && downloaded_by(1) < 2 * MIB);
    did_not_start(launch("--cache-size=100MB").launched(), "is full");
}

#[test]
fn a_dead_link_or_an_altered_object_ends_the_sandbox_and_says_why() {
    let cloud = Cloud::new();
    let ((original, _), url) = (pushed(&cloud, &Spec::workload("--dense 256"), &[]), cloud.url("a"));
    let (pack, len) = largest_pack(&cloud.testbed.path("snapshot"));
    let name = pack.file_name().unwrap().display().to_string();
    let ends_with = |words: &str| {
        let mut restore = cloud.testbed.command(Tool::Runsnap, "restore");
        let mut restore = cloud
            .testbed
            .launch_command(
                restore.env("RUNSNAP_STALL_SECONDS", "3").args(["--detach", "--image-path", &url]),
                &original.bundle,
            )
            .unwrap();
        assert_eq!(restore.ask_or_end("check").unwrap(), None);
        eventually("the cause is told", || restore.errors().contains(&name) && restore.errors().contains(words));
    };
    let (dead, mut requests) = (name.clone(), 0..);
    cloud.spoil(move |line| (line.contains(&dead) && requests.next() > Some(5)).then_some(Fault::Silence));
    ends_with("has failed");
    cloud.proxy.set(Link::default());
    flip_bit(&pack, len / 2);
    cloud.overwrite("a", &pack);
    ends_with("do not match");
}

#[test]
fn the_next_restore_has_read_ahead_what_the_last_one_waited_for() {
    let cloud = Cloud::new();
    let (testbed, (original, expected)) = (&cloud.testbed, pushed(&cloud, &Spec::workload("--dense 256"), &[]));
    cloud.proxy.set(Link { bytes_per_second: Some(100e6), ..Link::default() });
    let preloaded_bytes = || {
        let mut restore = testbed.command(Tool::Runsnap, "restore");
        restore.args(["--detach", "--image-path", &cloud.url("a")]).env("RUNSNAP_LOG", "info");
        let mut clone = testbed.launch_command(&mut restore, &original.bundle).unwrap();
        clone.confirm("peek").unwrap();
        eventually("the gofer has ended", || gofers(testbed).is_empty());
        assert_eq!(clone.confirm("check").unwrap(), expected);
        let log = clone.errors();
        log.split_once("preloaded_bytes=").expect(&log).1.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(preloaded_bytes(), 0);
    assert!(preloaded_bytes() > 0);
}
