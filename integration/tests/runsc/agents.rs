//! A snapshot after each step, `fork` and `rollback`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use runsnap_integration::{Conversation, Sandbox, Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{NVML, TOGGLE, spec_with_pieces, start_spec, with_fake_on_host};
use crate::support::*;
use crate::veth::{ADDRESS, Veth, networked_testbed};

/// Containers that no `Sandbox` stands for.
pub struct Copies<'a>(pub &'a Testbed, pub Vec<String>);

impl<'a> Copies<'a> {
    pub fn of(testbed: &'a Testbed, original: &Sandbox, count: usize) -> Self {
        Self(testbed, (0..count).map(|number| format!("copy-{number}-{}", original.id)).collect())
    }
}

impl Drop for Copies<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|id| drop(self.0.command(Tool::Runsc, "delete").args(["--force", id]).output()));
    }
}

pub fn verb(testbed: &Testbed, verb: &str, words: &[&str]) -> Command {
    let mut command = testbed.command(Tool::Runsnap, verb);
    command.args(words);
    command
}

pub fn rollback(testbed: &Testbed, snapshot: &Path, id: &str) -> Command {
    verb(testbed, "rollback", &["--image-path", snapshot.to_str().unwrap(), id])
}

/// Runs a fork or a rollback whose one new container gets pipes.
pub fn with_pipes(command: &mut Command) -> Conversation {
    let mut child = command.arg("--pass-streams").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let conversation = Conversation::with(&mut child).unwrap();
    assert_eq!(exit_code(&mut child), Some(0));
    conversation
}

/// A bundle with a fault that only runsc finds out.
pub fn with_failing_hook(testbed: &Testbed, flags: &str) -> PathBuf {
    let mut spec = Spec::workload(flags);
    spec.0["hooks"] = serde_json::json!({"createRuntime": [{"path": "/bin/false"}]});
    testbed.bundle(&spec).unwrap()
}

pub fn running(testbed: &Testbed) -> Vec<String> {
    succeed(testbed.command(Tool::Runsc, "list").arg("--quiet")).unwrap().lines().map(String::from).collect()
}

#[test]
fn each_small_step_costs_little_and_any_of_them_comes_back() {
    let testbed = testbed();
    let (mut agent, path) =
        (testbed.start(Tool::Runsnap, &Spec::agent()).unwrap(), |step| testbed.path(&format!("{step}")));
    let (mut answers, mut ids, mut written) = (Vec::new(), Vec::new(), 0);
    for step in 0..8 {
        agent.confirm("step").unwrap();
        let parent = format!("--parent={}", path(step - 1).display());
        let report =
            agent.snapshot(&path(step), &["--leave-running", &parent][..if step == 0 { 1 } else { 2 }]).unwrap();
        assert_eq!(report["parent_id"].as_str(), ids.last().map(String::as_str));
        ids.push(report["id"].as_str().unwrap().to_owned());
        // A check counts references to all the strings, which changes their pages.
        written += if [0, 4].contains(&step) { 0 } else { number(&report, "new_bytes") };
        answers.push([3, 7].contains(&step).then(|| agent.confirm("check").unwrap()));
    }
    assert!(written < 6 * 10 * MIB, "{written}");
    restored(&testbed, &path(7), &agent.bundle, answers[7].as_ref().unwrap());
    restored(&testbed, &path(3), &agent.bundle, answers[3].as_ref().unwrap());
    let mut earlier = with_pipes(&mut rollback(&testbed, &path(3), &agent.id));
    assert_eq!(earlier.ask("step").unwrap(), "ok 5");
    let branch = agent.snapshot(&path(8), &["--leave-running", &format!("--parent={}", path(3).display())]).unwrap();
    assert!(number(&branch, "new_bytes") < 20 * MIB, "{branch}");
    restored(&testbed, &path(8), &agent.bundle, &earlier.confirm("check").unwrap());
}

#[test]
fn files_in_the_root_overlay_are_stored_before_the_pause_and_count_in_the_space_check() {
    let testbed = testbed();
    let script = "head -c 96M /dev/urandom >/file; echo ready; while read -r _; do echo ok $(cksum </file); done";
    let mut sandbox = testbed.start(Tool::Runsnap, &Spec::new(&["/bin/sh", "-c", script])).unwrap();
    let (expected, small) = (sandbox.confirm("check").unwrap(), mount(&testbed, "tmpfs", "size=64m"));
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &small, &[]), 128, &["No space left", "too little for"]);
    let report = sandbox.snapshot(&testbed.path("snapshot"), &["--leave-running"]).unwrap();
    assert!(number(&report, "precopied_bytes") > 16 * MIB && number(&report, "reused_bytes") >= 96 * MIB, "{report}");
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

#[test]
fn forks_run_apart_from_their_original_and_leave_no_snapshot() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 32 --file /copy");
    let (expected, copies) = (original.confirm("check").unwrap(), Copies::of(&testbed, &original, 4));
    let mut first = with_pipes(&mut verb(&testbed, "fork", &[&original.id, &copies.1[0]]));
    assert_eq!(first.confirm("check").unwrap(), expected);
    let changed = first.confirm("mutate 10").unwrap();
    assert!(changed != expected && original.confirm("check").unwrap() == expected);

    original.snapshot(&testbed.path("parent"), &["--leave-running"]).unwrap();
    let own = testbed.bundle(&Spec::workload("--dense 32 --file /copy").variable("NAME", "own")).unwrap();
    let (parent, own) =
        (format!("--parent={}", testbed.path("parent").display()), format!("{}={}", copies.1[2], own.display()));
    // Its output is a pipe, which the copies must not keep open.
    let report = json(&mut verb(&testbed, "fork", &[&parent, &original.id, &copies.1[1], &own]));
    assert!(report["copies"] == serde_json::json!(copies.1[1..3]) && own_fallbacks(&report).is_empty(), "{report}");
    let environment = |id| succeed(&mut verb(&testbed, "exec", &[id, "cat", "/proc/gvisor/spec_environ"])).unwrap();
    assert_eq!([&copies.1[1], &copies.1[2]].map(|id| environment(id).contains("NAME=own")), [false, true]);
    assert_eq!(
        with_pipes(&mut verb(&testbed, "fork", &[&copies.1[0], &copies.1[3]])).confirm("check").unwrap(),
        changed
    );
    assert!(files_in(&testbed.path("state")).iter().all(|path| !path.to_string_lossy().contains("runsnap-scratch-")));
}

#[test]
fn a_fork_that_fails_leaves_no_copy_and_its_original_running() {
    let testbed = testbed();
    let mut original = start(&testbed, "--dense 8");
    let copies = Copies::of(&testbed, &original, 2);
    let (id, [good, bad]) = (original.id.clone(), [&copies.1[0], &copies.1[1]]);
    let unfit = format!("{bad}={}", testbed.bundle(&Spec::workload("--dense 9")).unwrap().display());
    fails(&mut verb(&testbed, "fork", &[&id, good, &unfit]), 121, &["cannot start the copy", "in the spec"]);
    fails(&mut verb(&testbed, "fork", &[&id, good, good]), 128, &["given twice"]);
    fails(&mut verb(&testbed, "fork", &[&id, good, &id]), 128, &["exists"]);
    for ids in [&[&*format!("{id}-1")][..], &[&id[..id.len() - 1]], &["try-1", "try-10"]] {
        fails(verb(&testbed, "fork", &[&id]).args(ids), 128, &["one begins with the other"]);
    }
    fails(&mut verb(&testbed, "fork", &[&id, &format!("{good}=/nowhere")]), 128, &["/nowhere"]);
    fails(&mut verb(&testbed, "fork", &[&id, good, "no/such id"]), 128, &["cannot start the copy"]);
    assert_eq!(running(&testbed), [id]);
    original.confirm("check").unwrap();

    let left = testbed.path("state/runsnap-scratch-killed/snapshot");
    fs::create_dir_all(&left).unwrap();
    succeed(&mut verb(&testbed, "fork", &[&original.id, good])).unwrap();
    assert!(!left.exists());
}

#[test]
fn a_rollback_keeps_its_container_until_the_snapshot_is_whole_and_fits() {
    let testbed = testbed();
    let (mut sandbox, other) = (start(&testbed, "--dense 16"), start(&testbed, "--dense 1"));
    let ([good, damaged, unfit], earlier) =
        (["good", "damaged", "unfit"].map(|name| testbed.path(name)), sandbox.confirm("check").unwrap());
    for (sandbox, snapshot) in [(&sandbox, &good), (&sandbox, &damaged), (&other, &unfit)] {
        sandbox.snapshot(snapshot, &["--leave-running"]).unwrap();
    }
    let ((pack, len), later) = (largest_pack(&damaged), sandbox.confirm("mutate 5").unwrap());
    flip_bit(&pack, len / 2);
    fails(&mut rollback(&testbed, &damaged, &sandbox.id), 120, &["is damaged"]);
    fails(&mut rollback(&testbed, &unfit, &sandbox.id), 121, &["in the spec"]);
    fails(&mut rollback(&testbed, &testbed.path("none"), &sandbox.id), 128, &["there is no directory"]);
    let shortened = &sandbox.id[..sandbox.id.len() - 1];
    fails(&mut rollback(&testbed, &good, shortened), 128, &["there is no container"]);
    fails(
        rollback(&testbed, &good, shortened).arg("--bundle").arg(&sandbox.bundle),
        128,
        &["one begins with the other"],
    );
    assert_eq!(sandbox.confirm("check").unwrap(), later);

    sandbox.verb(Tool::Runsnap, "pause").unwrap();
    assert_eq!(with_pipes(&mut rollback(&testbed, &good, &sandbox.id)).confirm("check").unwrap(), earlier);

    // With no workload to go back to, a rollback that fails can be repeated.
    succeed(&mut verb(&testbed, "kill", &[&sandbox.id, "KILL"])).unwrap();
    eventually("it stops", || status(&sandbox) == "stopped");
    fails(
        rollback(&testbed, &good, &sandbox.id).arg("--bundle").arg(with_failing_hook(&testbed, "--dense 16")),
        122,
        &["repeat the rollback"],
    );
    let mut again = with_pipes(rollback(&testbed, &good, &sandbox.id).arg("--bundle").arg(&sandbox.bundle));
    assert_eq!(again.confirm("check").unwrap(), earlier);
    again.tell("exit 3").unwrap();
    eventually("it stops", || status(&sandbox) == "stopped");
    assert_eq!(json(&mut rollback(&testbed, &good, &sandbox.id))["container"], *sandbox.id);
    assert_eq!(status(&sandbox), "running");
}

#[test]
fn on_a_network_a_rollback_keeps_the_address_and_routes_and_a_fork_needs_its_own() {
    let (testbed, veth, other) = (networked_testbed(), Veth::new(ADDRESS), Veth::new("10.77.0.3"));
    veth.fix_neighbour();
    veth.add_routes();
    let spec = Spec::workload("--dense 8 --serve 80");
    let sandbox = testbed.start(Tool::Runsnap, &veth.around(spec.clone())).unwrap();
    let routes = || succeed(&mut verb(&testbed, "exec", &[&sandbox.id, "sort", "/proc/net/route"])).unwrap();
    let (before, snapshot, copies) = (routes(), testbed.path("snapshot"), Copies::of(&testbed, &sandbox, 1));
    assert!(before.lines().filter(|line| line.starts_with("eth0")).count() == 3, "{before}");
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    fails(rollback(&testbed, &snapshot, &sandbox.id).env("PATH", "/nowhere"), 128, &["install iproute2"]);
    for _ in 0..2 {
        succeed(&mut rollback(&testbed, &snapshot, &sandbox.id)).unwrap();
        assert!(veth.connect().unwrap().is_intact() && routes() == before);
    }
    fails(&mut verb(&testbed, "fork", &[&sandbox.id, &copies.1[0]]), 128, &["would share the network namespace"]);
    let own = format!("{}={}", copies.1[0], testbed.bundle(&other.around(spec)).unwrap().display());
    succeed(&mut verb(&testbed, "fork", &[&sandbox.id, &own])).unwrap();
    assert!(other.connect().unwrap().is_intact() && veth.connect().unwrap().is_intact());
}

/// A rollback that fails, and one that succeeds.
fn gpu_memory_is_rolled_back(testbed: &Testbed, spec: &Spec, flags: &[&str]) {
    let ((mut sandbox, earlier), snapshot) = (start_spec(testbed, spec), testbed.path("snapshot"));
    sandbox.snapshot(&snapshot, &[flags, &["--leave-running"]].concat()).unwrap();
    let (later, mut unfit) = (sandbox.confirm("mutate 10").unwrap(), spec.clone());
    unfit.0["linux"]["seccomp"] = serde_json::json!({"defaultAction": "SCMP_ACT_ALLOW"});
    let mut failing = rollback(testbed, &snapshot, &sandbox.id);
    fails(failing.arg("--bundle").arg(testbed.bundle(&unfit).unwrap()), 128, &["goes on as it was"]);
    assert!(later != earlier && sandbox.confirm("check").unwrap() == later);
    assert_eq!(with_pipes(&mut rollback(testbed, &snapshot, &sandbox.id)).confirm("check").unwrap(), earlier);
}

#[test]
fn a_container_with_a_gpu_is_rolled_back() {
    let testbed = with_fake_on_host(testbed());
    gpu_memory_is_rolled_back(&testbed, &spec_with_pieces(&testbed, "--allocations 32"), &[TOGGLE]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn real_gpu_memory_is_forked_and_rolled_back() {
    let (testbed, spec) = (testbed(), Spec::workload("--dense 64 --allocations 600").with_gpu());
    gpu_memory_is_rolled_back(&testbed, &spec, &[]);
    let ((mut sandbox, earlier), snapshot) = (start_spec(&testbed, &spec), testbed.path("second"));
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    let (later, copies) = (sandbox.confirm("mutate 10").unwrap(), Copies::of(&testbed, &sandbox, 1));
    assert_eq!(with_pipes(&mut verb(&testbed, "fork", &[&sandbox.id, &copies.1[0]])).confirm("check").unwrap(), later);

    // NVML is made to say that the card has no room for both.
    compile(&testbed, "libnvidia-ml.so.1", NVML, &["-shared", "-fPIC"]);
    fs::write(testbed.path("free"), "3500").unwrap();
    let libraries = format!("{}:{}", testbed.path("").display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let (mut command, report) = (rollback(&testbed, &snapshot, &sandbox.id), testbed.path("report"));
    command.env("LD_LIBRARY_PATH", libraries).env("FAKE_NVML_FREE", testbed.path("free")).arg("--report").arg(&report);
    assert_eq!(with_pipes(&mut command).confirm("check").unwrap(), earlier);
    assert!(lines(&report).concat().contains("the GPU has no room for both"), "{:?}", lines(&report));
}

#[test]
fn a_fork_or_rollback_that_is_interrupted_or_killed_at_any_moment_loses_nothing() {
    let testbed = testbed();
    let (sandbox, snapshot) = (start(&testbed, "--dense 16"), testbed.path("snapshot"));
    let (copies, id) = (Copies::of(&testbed, &sandbox, 1), sandbox.id.as_str());
    let mark = |id: &str| succeed(&mut verb(&testbed, "exec", &[id, "cat", "/mark"])).unwrap();
    succeed(&mut verb(&testbed, "exec", &[id, "sh", "-c", "echo kept >/mark"])).unwrap();
    sandbox.snapshot(&snapshot, &["--leave-running"]).unwrap();
    for (turn, kind) in (0..10).zip([Signal::SIGINT, Signal::SIGKILL].into_iter().cycle()) {
        let interrupt = |command: &mut Command| {
            let mut child = command.stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(10 + turn * 25));
            signal(child.id(), kind);
            exit_code(&mut child)
        };
        let code = interrupt(&mut verb(&testbed, "fork", &[id, &copies.1[0]]));
        // A signal that comes before the handler kills it too.
        assert!(code.is_none() || running(&testbed).contains(&copies.1[0]) == (code == Some(0)), "{code:?}");
        assert_eq!(mark(id), "kept\n");
        eventually("the copy is gone", || {
            drop(Copies(&testbed, copies.1.clone()));
            running(&testbed) == [id]
        });
        if interrupt(&mut rollback(&testbed, &snapshot, id)).is_none() {
            let again = || succeed(rollback(&testbed, &snapshot, id).arg("--bundle").arg(&sandbox.bundle));
            eventually("the rollback is repeated", || again().inspect_err(|error| println!("{error}")).is_ok());
        }
        assert_eq!(mark(id), "kept\n");
    }
    // A runsc that is killed before it has recorded its sandbox leaves that one idle, and no command can reach it.
    drop(sandbox);
    processes(&testbed).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
}
