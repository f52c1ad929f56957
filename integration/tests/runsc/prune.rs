//! Labels, `snapshots` and `prune`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use runsnap_integration::{Sandbox, Testbed, Tool, files_in, succeed};
use serde_json::{Value, json};

use crate::support::*;

/// Snapshots named 0 to 5 under `steps`. 4 branches off 1, 5 is another container's, and 2 is a milestone.
fn family(testbed: &Testbed) -> PathBuf {
    let (root, mut sandbox) = (testbed.path("steps"), start(testbed, "--dense 16"));
    for (step, parent) in [None, Some(0), Some(1), Some(2), Some(1)].into_iter().enumerate() {
        sandbox.confirm("mutate 10").unwrap();
        let (parent, label) =
            (parent.map(|parent| format!("--parent={}/{parent}", root.display())), format!("step={step}"));
        let flags = ["--leave-running", "--label", &label].into_iter().chain(parent.as_deref());
        let flags: Vec<_> = flags.chain((step == 2).then_some("--label=milestone=tests pass")).collect();
        sandbox.snapshot(&root.join(step.to_string()), &flags).unwrap();
    }
    start(testbed, "--dense 1").snapshot(&root.join("other/5"), &[]).unwrap();
    root
}

fn prune(testbed: &Testbed, root: &Path, flags: &str) -> Value {
    json(testbed.command(Tool::Runsnap, "prune").arg(root).args(flags.split(' ')))
}

fn names(paths: &Value) -> String {
    paths.as_array().unwrap().iter().map(|path| path.as_str().unwrap().rsplit('/').next().unwrap()).collect()
}

fn used_bytes(root: &Path) -> u64 {
    let files =
        succeed(std::process::Command::new("find").arg(root).args(["-type", "f", "-printf", "%i %b\n"])).unwrap();
    let files: std::collections::BTreeSet<_> = files.lines().collect();
    files.iter().map(|line| 512 * line.split(' ').nth(1).unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn snapshots_are_listed_as_a_tree_and_pruned_by_each_rule() {
    let testbed = testbed();
    let root = family(&testbed);
    let listing = testbed.report("snapshots", &root).unwrap();
    let (all, inspected) =
        (listing["snapshots"].as_array().unwrap(), testbed.report("inspect", &root.join("2")).unwrap());
    assert!(all[4]["parent_id"] == all[1]["id"] && all[5]["parent_id"].is_null(), "{listing}");
    assert!(all.windows(2).all(|pair| number(&pair[0], "created_ms") < number(&pair[1], "created_ms")));
    assert!(["id", "parent_id", "created_ms", "labels"].iter().all(|field| inspected[field] == all[2][field]));
    assert_eq!(inspected["labels"], json!({"milestone": "tests pass", "step": "2"}));
    assert_eq!(number(&listing, "total_bytes"), used_bytes(&root));
    let text = succeed(testbed.command(Tool::Runsnap, "snapshots").arg(&root)).unwrap();
    let drawn: Vec<_> =
        text.lines().skip(1).take(6).map(|line| line.split("  20").next().unwrap().trim_end()).collect();
    assert_eq!(drawn, ["0", "· 1", "├ 2", "│ · 3", "└ 4", "other/5"], "{text}");

    for (flags, due) in [
        ("--keep-last 2", "012"),
        ("--keep-last 2 --per-container", "012"),
        ("--keep-last 2 --per-container=false", "0123"),
        ("--keep-last=1 --keep-label milestone", "013"),
        ("--keep-last 1 --label step", "0123"),
        ("--label step=3", "3"),
        ("--older-than 1h", ""),
        ("--older-than 1ms --keep-last 4", "0"),
        ("--max-size 1TB", ""),
        ("--max-size 0", "0123"),
    ] {
        assert_eq!(names(&prune(&testbed, &root, &format!("{flags} --dry-run"))["removed"]), due, "{flags}");
    }
    fails(testbed.command(Tool::Runsnap, "prune").arg(&root), 2, &["--keep-last"]);
    fails(testbed.command(Tool::Runsnap, "prune").arg(&root).arg("--label=="), 128, &["cannot be a label's key"]);
    assert_eq!(testbed.report("snapshots", &root).unwrap(), listing);

    let before = used_bytes(&root);
    assert_eq!(number(&prune(&testbed, &root, "--label step=4"), "freed_bytes"), number(&all[4], "frees_bytes"));
    assert!(before - used_bytes(&root) == number(&all[4], "frees_bytes") && !root.join("4").exists());
    let limit = used_bytes(&root) - 1;
    let report = prune(&testbed, &root, &format!("--max-size {limit}"));
    assert!(names(&report["removed"]) == "0" && number(&report, "total_bytes") == used_bytes(&root), "{report}");
    assert_eq!(testbed.report("verify", &root.join("3")).unwrap()["ok"], true);
}

#[test]
fn prune_removes_nothing_that_is_not_a_snapshot_and_finishes_a_killed_removal() {
    let testbed = testbed();
    let (root, outside) = (family(&testbed), testbed.path("outside"));
    fs::rename(root.join("other/5"), &outside)
        .and_then(|()| std::os::unix::fs::symlink(&outside, root.join("link")))
        .unwrap();
    fs::create_dir(root.join("web")).unwrap();
    let theirs = ["0/notes.txt", "web/manifest.json", "web/index.bin", "1/own.pack"].map(|name| root.join(name));
    theirs.iter().for_each(|path| fs::write(path, "{}").unwrap());
    // A checkpoint that is under way, a removal that was killed, and the copy of a suspended GPU.
    fs::remove_file(root.join("2/manifest.json")).unwrap();
    fs::rename(root.join("3/manifest.json"), root.join("3/manifest.json.removed")).unwrap();
    edit_manifest(&root.join("4"), |manifest| manifest["facts"]["gpu_copy"] = true.into());
    let spared = [files_in(&root.join("2")), files_in(&root.join("4")), files_in(&outside), theirs.into()].concat();

    let report = prune(&testbed, &root, "--keep-last 0");
    assert!(
        names(&report["removed"]) == "01" && report["problems"][0].as_str().unwrap().contains("web/manifest.json"),
        "{report}"
    );
    assert!(spared.iter().all(|path| path.exists()) && !root.join("3").exists());
    assert_eq!(files_in(&root.join("0")).len(), 1);
}

/// Snapshots 0 to 3 of one container, each the child of the one before, or each by itself.
fn row(testbed: &Testbed, name: &str, is_chain: bool) -> PathBuf {
    let (root, mut sandbox) = (testbed.path(name), start(testbed, "--dense 8"));
    for number in 0..4 {
        match is_chain && number > 0 {
            true => drop(step(&mut sandbox, &root, number)),
            false => drop(sandbox.snapshot(&root.join(number.to_string()), &["--leave-running"]).unwrap()),
        }
    }
    root
}

#[test]
fn a_clock_that_was_set_back_does_not_change_which_is_the_newest() {
    let testbed = testbed();
    for root in [row(&testbed, "chain", true), row(&testbed, "apart", false)] {
        for name in ["2", "3"] {
            edit_manifest(&root.join(name), |manifest| {
                let facts = &mut manifest["facts"];
                facts["created_ms"] = (number(facts, "created_ms") - 60_000).into();
                // As if the host had been restarted, which leaves only the ancestry.
                root.ends_with("chain").then(|| facts.as_object_mut().unwrap().remove("uptime"));
            });
        }
        assert_eq!(names(&prune(&testbed, &root, "--keep-last 1")["removed"]), "012");
    }
}

#[test]
fn a_snapshot_that_is_not_whole_does_not_stand_in_for_one_that_is() {
    let testbed = testbed();
    let root = row(&testbed, "steps", false);
    let [(lost, _), (rotten, len)] = ["3", "2"].map(|name| largest_pack(&root.join(name)));
    fs::remove_file(lost).unwrap();
    rot(&rotten, len / 2);
    for rule in ["--max-size 0 --dry-run", "--keep-last 1"] {
        let report = prune(&testbed, &root, rule);
        assert_eq!((&*names(&report["removed"]), report["problems"].as_array().unwrap().len()), ("0", 2), "{report}");
    }
    testbed.report("verify", &root.join("1")).unwrap();
}

#[test]
fn where_locks_fail_nothing_is_removed_on_the_strength_of_one() {
    let testbed = testbed();
    let (root, mut command) = (row(&testbed, "steps", true), testbed.command(Tool::Runsnap, "prune"));
    refuse_calls(command.arg("--keep-last=1").arg(&root), &[nix::libc::SYS_flock], None, nix::libc::ENOLCK);
    fails(&mut command, 128, &["lock"]);
    assert_eq!(testbed.report("snapshots", &root).unwrap()["snapshots"].as_array().unwrap().len(), 4);
}

#[test]
fn prune_removes_what_a_checkpoint_has_left_that_died_long_ago() {
    let testbed = testbed();
    let root = row(&testbed, "steps", false);
    for name in ["0", "1"] {
        fs::rename(root.join(name).join("manifest.json"), root.join(name).join("manifest.json.draft")).unwrap();
    }
    succeed(std::process::Command::new("touch").args(["-d", "2 days ago"]).args(files_in(&root.join("0")))).unwrap();
    prune(&testbed, &root, "--keep-last 2");
    assert_eq!(files_in(&root), ["1", "2", "3"].map(|name| root.join(name)));
}

fn step(sandbox: &mut Sandbox, root: &Path, number: usize) -> String {
    let (answer, parent) =
        (sandbox.confirm("mutate 5").unwrap(), format!("--parent={}/{}", root.display(), number - 1));
    sandbox.snapshot(&root.join(number.to_string()), &["--leave-running", &parent]).map(|_| answer).unwrap()
}

#[test]
fn prune_is_safe_beside_checkpoints_and_restores() {
    let testbed = testbed();
    let (root, mut sandbox, is_done) = (testbed.path("steps"), start(&testbed, "--dense 32"), AtomicBool::new(false));
    sandbox.snapshot(&root.join("0"), &["--leave-running"]).unwrap();

    // The restore's hook runs after the command has checked the snapshot, and before its gofer opens it.
    let mut spec = runsnap_integration::Spec::workload("--dense 32");
    let line = format!(
        "{} prune --json --keep-last 0 {} >{}",
        testbed.runsnap.display(),
        root.display(),
        testbed.path("report").display()
    );
    spec.0["hooks"] = json!({"createRuntime": [{"path": "/bin/sh", "args": ["sh", "-c", line]}]});
    restored(&testbed, &root.join("0"), &testbed.bundle(&spec).unwrap(), &sandbox.confirm("check").unwrap());
    let report: Value = serde_json::from_slice(&fs::read(testbed.path("report")).unwrap()).unwrap();
    assert_eq!(names(&report["in_use"]), "0");

    std::thread::scope(|scope| {
        let steps = scope.spawn(|| {
            let _done = OnDrop(&is_done);
            for number in 1..10 {
                let answer = step(&mut sandbox, &root, number);
                restored(&testbed, &root.join(number.to_string()), &sandbox.bundle, &answer);
            }
        });
        while !is_done.load(Relaxed) {
            assert_eq!(prune(&testbed, &root, "--keep-last 1")["problems"], json!([]));
        }
        steps.join().unwrap();
    });
    prune(&testbed, &root, "--keep-last 1");
    assert_eq!(files_in(&root), [root.join("9")]);
    assert!(used_bytes(&root) < 50 * MIB, "{}", used_bytes(&root));
}

struct OnDrop<'a>(&'a AtomicBool);

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
