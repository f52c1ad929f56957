//! A rollback that fails gives its container back, and one that succeeds leaves a container that runs.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use runsnap_integration::{Conversation, Sandbox, Spec, Testbed, Tool, files_in, succeed};
use serde_json::{Value, json};

use crate::agents::{Copies, rollback, running, verb, with_failing_hook, with_pipes};
use crate::support::*;
use crate::veth::{ADDRESS, Veth, networked_testbed};

const AS_IT_WAS: &str = "the container goes on as it was";

/// Takes a snapshot and moves on from it. Returns it with the answers before and after.
fn with_history(testbed: &Testbed, sandbox: &mut Sandbox) -> (PathBuf, String, String) {
    let (snapshot, earlier) = (testbed.path(&format!("snapshot-{}", sandbox.id)), sandbox.confirm("check").unwrap());
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    (snapshot, earlier, sandbox.confirm("mutate 10").unwrap())
}

fn sandboxes(testbed: &Testbed) -> usize {
    processes(testbed).into_iter().filter(|pid| has_word(*pid, "runsc-sandbox")).count()
}

#[test]
fn whatever_stops_the_new_container_the_old_one_goes_on_with_its_streams() {
    let testbed = testbed();
    let [source, elsewhere] = ["source", "elsewhere"].map(|name| testbed.path(name));
    fs::create_dir(&source).unwrap();
    let spec = Spec::workload("--dense 16 --file /copy").bind(&source, "/source", "rw");
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let ((snapshot, earlier, later), id) = (with_history(&testbed, &mut sandbox), sandbox.id.clone());
    let full = mount(&testbed, "tmpfs", "size=4k,nr_inodes=1");
    for directory in [full, testbed.path("missing")] {
        fails(rollback(&testbed, &snapshot, &id).env("TMPDIR", directory), 128, &[AS_IT_WAS]);
        assert_eq!(sandbox.confirm("check").unwrap(), later);
    }
    fs::rename(&source, &elsewhere).unwrap();
    sandbox.verb(Tool::Runsnap, "pause").unwrap();
    fails(&mut rollback(&testbed, &snapshot, &id), 128, &[AS_IT_WAS, "source"]);
    assert_eq!(status(&sandbox), "paused");
    sandbox.verb(Tool::Runsnap, "resume").unwrap();
    assert_eq!(sandbox.confirm("check").unwrap(), later);

    fs::rename(&elsewhere, &source).unwrap();
    sandbox.snapshot(&testbed.path("after"), &["--leave-running"]).unwrap();
    assert_eq!(with_pipes(&mut rollback(&testbed, &snapshot, &id)).confirm("check").unwrap(), earlier);
    assert_eq!((sandboxes(&testbed), files_in(&testbed.path("root/runsnap"))), (1, vec![]));
}

#[test]
fn a_container_with_a_passed_file_is_not_lost() {
    let testbed = testbed();
    let bundle = testbed.bundle(&Spec::workload("--dense 8")).unwrap();
    let mut sandbox = testbed.launch(Tool::Runsnap, "run", &bundle, &["--detach", "--pass-fd=2:7"]).unwrap();
    sandbox.expect_ready().unwrap();
    let (snapshot, _, later) = with_history(&testbed, &mut sandbox);
    assert!(!rollback(&testbed, &snapshot, &sandbox.id).output().unwrap().status.success());
    assert_eq!(sandbox.confirm("check").unwrap(), later);
}

#[test]
fn with_little_room_under_the_overlay_only_what_fits_is_reported_as_running() {
    let mut testbed = testbed();
    let disk = crate::loop_disk::LoopDisk::new(&testbed, 96);
    testbed.globals.push(format!("--overlay2=root:dir={}", disk.path.display()));
    let (sandbox, snapshot) = (start(&testbed, ""), testbed.path("snapshot"));
    let run = |script: &str| succeed(&mut verb(&testbed, "exec", &[&sandbox.id, "sh", "-c", script])).unwrap();
    let (copies, sum) = (Copies::of(&testbed, &sandbox, 1), run("head -c 56M /dev/urandom >/file; cksum /file"));
    let is_refused = |command: &mut Command| {
        let (before, output) = (run("cksum /file"), command.arg("--json").output().unwrap());
        assert!(!output.status.success() && output.stdout.starts_with(b"{\"error\""), "{output:?}");
        assert_eq!((running(&testbed), run("cksum /file")), (vec![sandbox.id.clone()], before));
    };
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    run("echo later >>/file");
    is_refused(&mut verb(&testbed, "fork", &[&sandbox.id, &copies.1[0]]));
    assert_eq!(own_fallbacks(&json(&mut rollback(&testbed, &snapshot, &sandbox.id))), ["saved_first"]);
    assert_eq!(run("cksum /file"), sum);

    run("echo small >/file");
    eventually("the room is given back", || fs::write(disk.path.join("ballast"), vec![1; 56 << 20]).is_ok());
    is_refused(&mut rollback(&testbed, &snapshot, &sandbox.id));
}

#[test]
fn after_a_failed_rollback_a_server_has_its_address_and_its_clients() {
    let (testbed, veth) = (networked_testbed(), Veth::new(ADDRESS));
    let spec = veth.around(Spec::workload("--dense 8 --serve 80"));
    let (sandbox, snapshot) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    let mut client = veth.connect().unwrap();
    // One fails before its sandbox has taken the address, and one after.
    let (mut early, mut late) = (spec.clone(), spec);
    early.0["hooks"] = json!({"createRuntime": [{"path": "/bin/false"}]});
    late.0["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW"});
    for bundle in [early, late].map(|spec| testbed.bundle(&spec).unwrap()) {
        fails(rollback(&testbed, &snapshot, &sandbox.id).arg("--bundle").arg(bundle), 128, &[AS_IT_WAS]);
        assert!(client.is_intact() && veth.connect().unwrap().is_intact());
    }
    succeed(&mut rollback(&testbed, &snapshot, &sandbox.id)).unwrap();
    assert!(veth.connect().unwrap().is_intact());
}

#[test]
fn a_container_whose_hooks_allow_one_at_a_time_is_saved_first_and_comes_back_from_that() {
    let testbed = testbed();
    let (mut spec, log) = (Spec::workload("--dense 16"), testbed.path("hooks"));
    let note =
        |word: &str| json!([{"path": "/bin/sh", "args": ["sh", "-c", format!("echo {word} >>{}", log.display())]}]);
    spec.0["hooks"] = json!({"createRuntime": note("begin"), "poststop": note("end")});
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let (snapshot, earlier, later) = with_history(&testbed, &mut sandbox);
    fails(rollback(&testbed, &snapshot, &sandbox.id).env("TMPDIR", "/missing"), 128, &["saved and ended first"]);
    assert_eq!(sandbox.confirm("check").unwrap(), later);

    let mark = |script: &str| succeed(&mut verb(&testbed, "exec", &[&sandbox.id, "sh", "-c", script]));
    mark("touch /mark").unwrap();
    let unfit = with_failing_hook(&testbed, "--dense 16");
    fails(rollback(&testbed, &snapshot, &sandbox.id).arg("--bundle").arg(unfit), 128, &[AS_IT_WAS]);
    mark("test -e /mark").unwrap();
    assert_eq!(own_fallbacks(&json(&mut rollback(&testbed, &snapshot, &sandbox.id))), ["saved_first"]);
    mark("test ! -e /mark").unwrap();
    assert_eq!(with_pipes(&mut rollback(&testbed, &snapshot, &sandbox.id)).confirm("check").unwrap(), earlier);
    assert_eq!(lines(&log).join(" "), "begin end begin end begin end begin");
    assert_eq!(files_in(&testbed.path("state/rollbacks")), [] as [PathBuf; 0]);
}

#[test]
fn the_end_of_an_attached_run_takes_neither_the_new_container_nor_its_cgroup() {
    let mut testbed = testbed();
    testbed.globals.retain(|flag| flag != "--ignore-cgroups");
    let bundle = testbed.bundle(&Spec::workload("--dense 8").memory_limit(1024 * MIB)).unwrap();
    let mut sandbox = testbed.launch(Tool::Runsnap, "run", &bundle, &[] as &[&str]).unwrap();
    sandbox.expect_ready().unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()));
    let (snapshot, earlier, _) = with_history(&testbed, &mut sandbox);
    let cgroups = || {
        let find = ["/sys/fs/cgroup", "-maxdepth", "4", "-name", &sandbox.id];
        String::from_utf8(Command::new("find").args(find).output().unwrap().stdout).unwrap()
    };
    let before = cgroups();
    let mut new = with_pipes(&mut rollback(&testbed, &snapshot, &sandbox.id));
    assert!(!before.is_empty() && cgroups() == before, "{before}");
    eventually("the run has ended", || !has_word(sandbox.launcher.id(), "run"));
    assert_eq!((new.confirm("check").unwrap(), &*status(&sandbox)), (earlier, "running"));
    succeed(&mut verb(&testbed, "delete", &["--force", &sandbox.id])).unwrap();
    assert_eq!(cgroups(), "");
}

#[test]
fn a_state_that_a_failed_rollback_has_saved_can_be_the_target_of_the_next() {
    let testbed = testbed();
    let (mut spec, broken) = (Spec::workload("--dense 8"), testbed.path("broken"));
    spec.0["hooks"] = json!({"createRuntime": [{"path": "/usr/bin/test", "args": ["test", "!", "-e", broken]}]});
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    let (snapshot, earlier, later) = with_history(&testbed, &mut sandbox);
    fs::write(&broken, "").unwrap();
    let message = fails(&mut rollback(&testbed, &snapshot, &sandbox.id), 122, &["its last state is whole"]);
    let saved = files_in(&files_in(&testbed.path("state/rollbacks"))[0]).remove(0);
    assert!(message.contains(saved.to_str().unwrap()), "{message}");
    fails(&mut rollback(&testbed, &snapshot, &sandbox.id), 128, &["an earlier rollback has saved it"]);

    fs::remove_file(broken).unwrap();
    let mut restore = verb(&testbed, "restore", &["--detach", &format!("--image-path={}", snapshot.display())]);
    restore.arg("--bundle").arg(&sandbox.bundle).arg(&sandbox.id).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut restore = restore.spawn().unwrap();
    let mut meanwhile = Conversation::with(&mut restore).unwrap();
    assert_eq!((exit_code(&mut restore), meanwhile.confirm("check").unwrap()), (Some(0), earlier));
    assert_eq!(with_pipes(&mut rollback(&testbed, &saved, &sandbox.id)).confirm("check").unwrap(), later);
}

#[test]
fn a_sandbox_that_is_still_exiting_is_rolled_back_though_runsc_calls_it_running() {
    let testbed = testbed();
    // Freeing this much takes the sentry a while, after it has closed its socket.
    let mut sandbox = start(&testbed, "--dense 1024");
    let (snapshot, earlier, _) = with_history(&testbed, &mut sandbox);
    let record = fs::read(testbed.path(&format!("root/{0}_sandbox:{0}.state", sandbox.id))).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    sandbox.tell("exit 3").unwrap();
    spin_until("it has stopped listening", || {
        UnixStream::connect(record["sandbox"]["controlSocketPath"].as_str().unwrap())
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
    assert_eq!(with_pipes(&mut rollback(&testbed, &snapshot, &sandbox.id)).confirm("check").unwrap(), earlier);
}

#[test]
fn a_workload_that_ends_just_before_its_pause_is_rolled_back() {
    for hooks in [json!({}), json!({"poststop": [{"path": "/bin/true"}]})] {
        let (testbed, mut spec) = (testbed(), Spec::workload("--dense 8"));
        spec.0["hooks"] = hooks;
        let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
        let (snapshot, earlier, _) = with_history(&testbed, &mut sandbox);
        let (id, pid, root) = (&sandbox.id, &sandbox.state().unwrap()["pid"], testbed.path("root"));
        let (runsc, ended) = (format!(r#""$runsc" --root={}"#, root.display()), testbed.path("ended"));
        let steps = format!(
            "{runsc} kill {id} KILL; while grep -qs '^State:.[^Z]' /proc/{pid}/status; do sleep 0.01; done; touch {}",
            ended.display()
        );
        let mut command = rollback(&testbed, &snapshot, id);
        command.env("RUNSNAP_RUNSC", runsc_with_detour(&testbed, "pause", &steps));
        assert_eq!(with_pipes(&mut command).confirm("check").unwrap(), earlier);
        let left = ["root/runsnap", "state/rollbacks"].map(|name| files_in(&testbed.path(name)).len());
        assert_eq!((ended.exists(), left, sandboxes(&testbed)), (true, [0, 0], 1));
    }
}

/// Returns once the old container is set aside. The new one fails when the file `go` appears.
fn hold_rollback(testbed: &Testbed, snapshot: &Path, id: &str) -> Child {
    let (mut spec, [began, go]) = (Spec::workload("--dense 8"), ["began", "go"].map(|name| testbed.path(name)));
    let script = format!("touch {}; until [ -e {} ]; do sleep 0.01; done; exit 1", began.display(), go.display());
    spec.0["hooks"] = json!({"createRuntime": [{"path": "/bin/sh", "args": ["sh", "-c", script], "timeout": 30}]});
    let child = rollback(testbed, snapshot, id).arg("--bundle").arg(testbed.bundle(&spec).unwrap()).spawn().unwrap();
    eventually("the new one is being made", || fs::remove_file(&began).is_ok());
    child
}

#[test]
fn other_commands_wait_for_a_rollback_and_end_one_that_was_killed() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 8");
    let ((snapshot, _, later), id) = (with_history(&testbed, &mut sandbox), sandbox.id.clone());
    let run = verb(&testbed, "run", &["--detach", "--bundle", sandbox.bundle.to_str().unwrap(), &id]);
    for (mut next, status, words) in [(verb(&testbed, "resume", &[&id]), 0, ""), (run, 128, "already exists")] {
        let mut victim = hold_rollback(&testbed, &snapshot, &id);
        fails(&mut rollback(&testbed, &snapshot, &id), 128, &["under way"]);
        victim.kill().and_then(|()| victim.wait()).and_then(|_| fs::write(testbed.path("go"), "")).unwrap();
        fails(&mut next, status, &[words]);
        assert_eq!(sandbox.confirm("check").unwrap(), later);
        eventually("only it is left", || sandboxes(&testbed) == 1);
        fs::remove_file(testbed.path("go")).unwrap();
    }
    let mut failing = hold_rollback(&testbed, &snapshot, &id);
    let mut delete = verb(&testbed, "delete", &["--force", &id]).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    fs::write(testbed.path("go"), "").unwrap();
    assert_eq!((exit_code(&mut delete), exit_code(&mut failing) != Some(0)), (Some(0), true));
    assert_eq!(running(&testbed), [] as [String; 0]);
}

#[test]
fn what_a_killed_checkpoint_has_written_goes_with_the_rollback_or_the_delete_that_follows() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 128");
    let ((snapshot, ..), killed) = (with_history(&testbed, &mut sandbox), testbed.path("killed"));
    for mut command in [rollback(&testbed, &snapshot, &sandbox.id), verb(&testbed, "delete", &["--force", &sandbox.id])]
    {
        let flags = ["--leave-running", "--save-restore-exec-argv=/bin/sleep 0.3"];
        let mut checkpoint = sandbox.checkpoint_command(Tool::Runsnap, &killed, &flags).spawn().unwrap();
        spin_until("it has written", || !packs(&killed).is_empty());
        checkpoint.kill().and_then(|()| checkpoint.wait()).unwrap();
        succeed(&mut command).unwrap();
        assert_eq!(files_in(&killed), [] as [PathBuf; 0]);
    }
}
