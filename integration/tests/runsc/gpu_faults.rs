//! What can go wrong around the GPU buffer, on the fake driver.

use std::fs;

use runsc_hooks::control::Slot;
use runsnap_integration::{Tool, succeed};
use serde_json::json;

use crate::fake_gpu::*;
use crate::support::*;

#[test]
fn the_buffer_of_a_process_that_dies_is_freed_and_not_saved_again() {
    let testbed = testbed();
    let mut spec = gpu_spec(&testbed, "", KNOWN_DRIVER).variable("FAKE_CUDA_HOLD", "/log/hold");
    // Its parent never reaps it.
    let script = "/workload --fake-gpu 64 </dev/null >/dev/shm/up & echo $! >/dev/shm/victim; \
                  until [ -s /dev/shm/up ]; do sleep 0.1; done; FAKE_CUDA_HOLD= exec /workload --fake-gpu 16";
    spec.0["process"]["args"] = json!(["/bin/sh", "-c", script]);
    for dies_during_the_checkpoint in [true, false] {
        let _ = fs::remove_file(testbed.path("log/calls"));
        let (mut sandbox, expected) = start_spec(&testbed, &spec);
        let path = |name: &str| format!("{name}-{dies_during_the_checkpoint}");
        let kill = || run_in(&testbed, &sandbox, "kill -9 $(cat /dev/shm/victim)");
        if dies_during_the_checkpoint {
            let mut checkpoint = hold_checkpoint(&testbed, &sandbox, &path("first"));
            eventually("both have a buffer", || {
                lines(&testbed.path("log/calls")).iter().filter(|line| *line == "mapped").count() == 2
            });
            kill();
            assert_eq!(exit_code(&mut checkpoint), Some(128));
            fs::remove_file(testbed.path("log/hold")).unwrap();
        } else {
            let flags = ["--leave-running", &format!("{TOGGLE} --skip resume")];
            sandbox.snapshot(&testbed.path(&path("first")), &flags).unwrap();
            kill();
            run_in(
                &testbed,
                &sandbox,
                "for pid in $(cat /dev/shm/toggled); do /dev/.runsnap/*-group --toggle -p $pid; done",
            );
            sandbox.verb(Tool::Runsnap, "pause").and_then(|_| sandbox.verb(Tool::Runsnap, "resume")).unwrap();
        }
        assert_eq!((sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox)), (expected.clone(), 0));
        let snapshot = testbed.path(&path("second"));
        assert_eq!(places(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()), ["host"]);
        assert_eq!(testbed.report("inspect", &snapshot).unwrap()["facts"]["gpu_buffers"]["slots"], json!([0]));
        restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn two_checkpoints_are_not_granted_the_same_memory() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    let name = testbed.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let spec = |member| {
        let mut spec = gpu_spec(&testbed, "--fake-gpu 256", KNOWN_DRIVER);
        spec.0["linux"]["cgroupsPath"] = format!("/{name}/{member}").into();
        spec
    };
    let (mut first, first_answer) = start_spec(&testbed, &spec("first").variable("FAKE_CUDA_HOLD", "/log/hold"));
    let (mut second, expected) = start_spec(&testbed, &spec("second"));
    let (group, usage, limit) = match format!("/sys/fs/cgroup/memory/{name}") {
        group if fs::exists(&group).unwrap() => (group, "memory.usage_in_bytes", "memory.limit_in_bytes"),
        _ => (format!("/sys/fs/cgroup/{name}"), "memory.current", "memory.max"),
    };
    eventually("the sentries have freed what the checks took", || {
        let shared = |line: &String| line.trim_start_matches("total_").strip_prefix("shmem ")?.parse::<u64>().ok();
        lines(format!("{group}/memory.stat").as_ref()).iter().filter_map(shared).max().unwrap() < 2 * 288 * MIB
    });
    // Room for one buffer and a half.
    let used: u64 = fs::read_to_string(format!("{group}/{usage}")).unwrap().trim().parse().unwrap();
    fs::write(format!("{group}/{limit}"), (used + 384 * MIB).to_string()).unwrap();

    let mut held = hold_checkpoint(&testbed, &first, "first");
    let mut again = second.checkpoint_command(Tool::Runsnap, &testbed.path("second"), &["--leave-running", TOGGLE]);
    fails(&mut again, 128, &[]);
    assert!(lines(&testbed.path("log/calls")).iter().any(|line| line.contains("beside other GPU checkpoints")));
    fs::remove_file(testbed.path("log/hold")).unwrap();
    assert_eq!(exit_code(&mut held), Some(0));
    succeed(&mut again).unwrap();
    assert_eq!([first.confirm("check").unwrap(), second.confirm("check").unwrap()], [first_answer, expected]);
    drop((first, second));
    for hierarchy in
        runsnap_integration::files_in("/sys/fs/cgroup".as_ref()).into_iter().chain(["/sys/fs/cgroup".into()])
    {
        let _ = fs::remove_dir(hierarchy.join(&name));
    }
}

#[test]
fn a_buffer_that_no_restore_could_take_is_not_published() {
    let testbed = testbed();
    let ((sandbox, _), snapshot) = (suspended(&testbed), testbed.path("second"));
    // One that the index cannot hold, and one that it can, but no process could map.
    for len in [1 << 49, 1 << 47] {
        fs::File::options().write(true).open(&buffer_files(&sandbox)[0]).unwrap().set_len(len).unwrap();
        Control::of(&sandbox).set(Slot::Wanted.word(0), len);
        fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[]), 128, &["changed the size"]);
        assert_eq!((status(&sandbox).as_str(), snapshot.exists()), ("running", false));
    }
}

#[test]
fn the_exchange_works_where_runsc_caches_its_mounts() {
    let mut testbed = testbed();
    let usual = testbed.globals.clone();
    testbed.globals.push("--file-access-mounts=exclusive".into());
    let snapshot = testbed.path("snapshot");
    let (bundle, expected) = {
        let (mut sandbox, expected) = start_gpu(&testbed, "--fake-gpu 32");
        for generation in 0..2 {
            for _ in 0..2 {
                let _ = fs::remove_dir_all(&snapshot);
                let report = sandbox.snapshot(&snapshot, &["--leave-running", TOGGLE]).unwrap();
                assert_eq!((places(&report), own_fallbacks(&report)), (vec!["host"], vec![]), "{generation}");
                assert_eq!((sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox)), (expected.clone(), 0));
            }
            sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        }
        (sandbox.bundle.clone(), expected)
    };
    testbed.globals = usual;
    restored(&testbed, &snapshot, &bundle, &expected);

    // `create` cannot know what a snapshot was saved with.
    for (mode, code) in [("enforce", 121), ("warning", 0)] {
        let command = |verb| {
            let mut command = testbed.command(Tool::Runsnap, &format!("--restore-spec-validation={mode}"));
            command.arg(verb);
            command
        };
        let created = testbed.launch_command(&mut command("create"), &bundle).unwrap().launched().unwrap();
        let words: &[_] = if code == 0 { &[] } else { &["let `restore` create it"] };
        fails(command("restore").args(["--detach", "--image-path"]).arg(&snapshot).arg(&created.id), code, words);
    }
}

#[test]
fn sequential_means_one_driver_call_at_a_time_and_holds_for_the_restore() {
    let testbed = testbed();
    let spec = gpu_spec(&testbed, "--fake-gpu 16 --child=--fake-gpu,16", KNOWN_DRIVER).variable("FAKE_CUDA_PACE", "1");
    let (sandbox, expected) = start_spec(&testbed, &spec);
    let overlaps = || {
        let calls: Vec<_> =
            lines(&testbed.path("log/calls")).into_iter().filter(|line| line.starts_with("call ")).collect();
        fs::write(testbed.path("log/calls"), "").unwrap();
        assert!(calls.len() >= 8, "{calls:?}");
        calls.windows(2).any(|pair| pair == ["call begins", "call begins"])
    };
    for (name, flag, at_once) in
        [("in-turn", "--cuda-checkpoint-sequential", false), ("at-once", "--direct=false", true)]
    {
        sandbox.snapshot(&testbed.path(name), &["--leave-running", TOGGLE, flag]).unwrap();
        assert_eq!(overlaps(), at_once);
        let clone = restored(&testbed, &testbed.path(name), &sandbox.bundle, &expected);
        succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &clone.id])).unwrap();
        assert_eq!(overlaps(), at_once);
    }
}

#[test]
fn a_gpu_that_does_not_come_back_is_reported_however_the_restore_was_run() {
    let mut testbed = testbed();
    let (log, snapshot) = (testbed.path("runsc.log"), testbed.path("snapshot"));
    testbed.globals.push(format!("--log={}", log.display()));
    let spec = gpu_spec(&testbed, "--fake-gpu 16", KNOWN_DRIVER).variable("FAKE_CUDA_FAULT", "restore:2");
    let (sandbox, _) = start_spec(&testbed, &spec);
    sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap();
    for (flags, code) in [(&["--detach"][..], 0), (&["--detach", "--json"], 128), (&[], 137)] {
        fs::write(&log, "").unwrap();
        let mut clone = testbed.launch_restore(Tool::Runsnap, &snapshot, &sandbox.bundle, flags).unwrap();
        assert_eq!(exit_code(&mut clone.launcher), Some(code), "{}", clone.errors());
        let says_so = |text: String| text.contains("has failed, and its sandbox was killed");
        eventually("it is told", || says_so(clone.errors()) && says_so(fs::read_to_string(&log).unwrap()));
    }
}
