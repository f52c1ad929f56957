//! What a program that drives runsnap reads: failures as JSON, report files and metrics.

use std::fs;
use std::process::Command;

use runsnap_integration::{Spec, Tool, succeed};
use serde_json::Value;

use crate::support::*;

/// The exit status, the kind, and whether to try again. Standard output must be one object.
fn failure(command: &mut Command) -> (i32, String, bool) {
    let output = command.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let error = &report["error"];
    assert!(error["message"].as_str() > Some("") && !output.stderr.is_empty(), "{output:?}");
    (output.status.code().unwrap(), error["kind"].as_str().unwrap().into(), error["retryable"] == true)
}

#[test]
fn each_failure_is_an_object_with_a_kind() {
    let testbed = testbed();
    let (sandbox, snapshot, new) = (start(&testbed, "--dense 32"), testbed.path("snapshot"), testbed.path("new"));
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    let checkpoint = |image, flags| sandbox.checkpoint_command(Tool::Runsnap, image, flags);
    let verb = |verb, path| {
        let mut command = testbed.command(Tool::Runsnap, verb);
        command.arg::<&std::path::Path>(path);
        command
    };
    let restore = |bundle: &std::path::Path, id: &str| {
        let mut command = testbed.command(Tool::Runsnap, "restore");
        command.arg("--image-path").arg(&snapshot).arg("--bundle").arg(bundle).args(["--detach", id]);
        command
    };
    let is = |mut command: Command, status, kind: &str| {
        assert_eq!(failure(&mut command), (status, kind.into(), kind == "busy"))
    };
    is(verb("inspect", &new), 128, "not_found");
    is(verb("snapshots", &new), 128, "not_found");
    is(verb("suspend", "nobody".as_ref()), 128, "not_found");
    is(checkpoint(&snapshot, &[]), 128, "exists");
    is(restore(&sandbox.bundle, &sandbox.id), 128, "exists");
    is(restore(&sandbox.bundle, "no id"), 128, "other");
    is(restore(&testbed.bundle(&Spec::workload("--dense 1")).unwrap(), "unfit"), 121, "unfit");
    is(checkpoint(&new, &["--label=novalue"]), 2, "usage");
    let small = mount(&testbed, "tmpfs", "size=16m");
    is(checkpoint(&small, &[]), 128, "no_space");
    // With a hook, nothing is measured beforehand, and a write finds the disk full.
    is(checkpoint(&small, &["--save-restore-exec-argv=/workload hook"]), 128, "no_space");
    let lock = fs::create_dir(&new).and_then(|()| fs::File::open(&new)).unwrap();
    lock.lock().unwrap();
    is(checkpoint(&new, &[]), 128, "busy");
    flip_bit(&largest_pack(&snapshot).0, 0);
    is(verb("verify", &snapshot), 120, "damaged");
}

#[test]
fn a_report_file_leaves_standard_output_to_the_container() {
    let testbed = testbed();
    let (mut sandbox, snapshot, file) =
        (start(&testbed, "--dense 8"), testbed.path("snapshot"), testbed.path("report"));
    let (expected, flag) = (sandbox.confirm("check").unwrap(), format!("--report={}", file.display()));
    let report = || serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap();
    did_not_start(testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[&flag]), "there is no directory");
    assert_eq!(report()["error"]["kind"], "not_found");
    sandbox.snapshot(&snapshot, &[]).unwrap();
    let mut clone = testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[&flag]).unwrap();
    assert!(report()["container"] == *clone.id && clone.ask("check").unwrap() == expected);
    did_not_start(
        testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &["--report=/no/file"]),
        "cannot write the report",
    );
}

#[test]
fn operations_at_once_add_up_in_a_file_that_prometheus_accepts() {
    let mut testbed = testbed();
    let file = testbed.path("metrics/runsnap.prom");
    testbed.variables.push(("RUNSNAP_METRICS_FILE".into(), file.clone()));
    let (mut sandbox, snapshot) = (start(&testbed, "--dense 8"), testbed.path("snapshot"));
    let (expected, report) =
        (sandbox.confirm("check").unwrap(), sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap());
    assert!(sandbox.snapshot(&snapshot, &[]).is_err());
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    std::thread::scope(|scope| {
        (0..12).for_each(|_| drop(scope.spawn(|| testbed.report("verify", &snapshot).unwrap())))
    });
    let all = lines(&file);
    for line in [
        r#"runsnap_operations_total{operation="checkpoint",outcome="ok"} 1"#,
        r#"runsnap_operations_total{operation="checkpoint",outcome="exists"} 1"#,
        r#"runsnap_operations_total{operation="restore",outcome="ok"} 1"#,
        r#"runsnap_operation_seconds_bucket{operation="verify",le="+Inf"} 12"#,
        &format!(r#"runsnap_bytes_total{{operation="checkpoint",kind="written"}} {}"#, report["written_bytes"]),
    ] {
        assert!(all.iter().any(|found| found == line), "{line} is not in {all:#?}");
    }
    let pause = all.iter().find_map(|line| line.strip_prefix(r#"runsnap_pause_seconds_sum{operation="checkpoint"} "#));
    assert!((pause.unwrap().parse::<f64>().unwrap() - report["pause_seconds"].as_f64().unwrap()).abs() < 1e-9);
    let parse = "import sys, prometheus_client.parser as p; print(*(f.type for f in p.text_string_to_metric_families(open(sys.argv[1]).read())))";
    let types = succeed(Command::new("/usr/bin/python3").args(["-c", parse]).arg(&file)).unwrap();
    assert_eq!(types.trim(), "counter histogram histogram counter counter counter");
}

#[test]
fn metrics_never_take_the_place_of_something_else() {
    let (testbed, run) =
        (testbed(), |script: &str, at| succeed(Command::new("sh").args(["-c", script]).current_dir(at)));
    let (place, snapshot) = (testbed.path("metrics"), testbed.path("snapshot"));
    start(&testbed, "").snapshot(&snapshot, &[]).unwrap();
    fs::create_dir(&place).unwrap();
    let make = r"mknod null c 1 3; mkfifo fifo; ln -s real link; ln -s circle circle; echo runsnap_backup 1 >text; echo '# mine' >notes
        printf 'caf\351 1\n' >latin; echo mine >real.draft";
    let describe = "stat -c '%n %F %i %s' null fifo link circle text notes latin real.draft";
    let before = run(make, &place).and_then(|_| run(describe, &place)).unwrap();
    for name in ["null", "fifo", "link", "circle", "text", "notes", "latin"] {
        let mut verify = testbed.command(Tool::Runsnap, "verify");
        let mut verify = verify.arg(&snapshot).env("RUNSNAP_METRICS_FILE", place.join(name)).spawn().unwrap();
        assert_eq!(exit_code(&mut verify), Some(0), "{name}");
    }
    assert_eq!(run(describe, &place).unwrap(), before);
    assert!(lines(&place.join("real")).iter().any(|line| line.contains(r#"operation="verify",outcome="ok"} 1"#)));
}
