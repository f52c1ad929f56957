//! What a person sees: progress, timelines, help, `doctor` and the config file.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::Command;

use runsnap_integration::{Tool, files_in, succeed};
use serde_json::Value;

use crate::fake_gpu::{TOGGLE, gpu_spec};
use crate::support::*;

fn on_a_terminal(mut command: Command) -> String {
    let size = nix::pty::Winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut child = command.env("TERM", "xterm").stderr(terminal.slave).spawn().unwrap();
    let (mut screen, mut shown) = (File::from(terminal.master), Vec::new());
    nix::fcntl::fcntl(&screen, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    eventually("the command ends", || (child.try_wait().unwrap().is_some(), screen.read_to_end(&mut shown)).0);
    assert!(child.wait().unwrap().success());
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_terminal_shows_progress_and_then_a_summary() {
    let testbed = testbed();
    let sandbox = start(&testbed, "--dense 1024");
    let shown =
        on_a_terminal(sandbox.checkpoint_command(Tool::Runsnap, &testbed.path("snapshot"), &["--compression=zstd"]));
    for words in
        ["save ", "B/s", " left", "with a pause of", "Scanned 1.", "zero ", "reused ", "written 1.", "Bottleneck: "]
    {
        assert!(shown.contains(words), "{words:?} is not in {shown:?}");
    }
}

/// Each slice's name with its start and end, after checking what Perfetto needs.
fn slices(path: &Path, counter: &str) -> Vec<(String, u64, u64)> {
    let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let of_kind =
        |kind: &'static str| trace["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == kind);
    assert!(of_kind("C").any(|event| event["name"] == counter && event["args"]["value"].as_f64() > Some(0.0)));
    assert!(of_kind("C").any(|event| event["name"] == "queue depth"));
    let mut ends = std::collections::HashMap::new();
    let slice = |event: &Value| {
        let (start, end) = (number(event, "ts"), number(event, "ts") + number(event, "dur"));
        assert!(ends.insert(number(event, "tid"), end) <= Some(start), "two slices overlap in one row");
        (format!("{}: {}", event["cat"].as_str().unwrap(), event["name"].as_str().unwrap()), start, end)
    };
    of_kind("X").map(slice).collect()
}

#[test]
fn timelines_show_every_part_and_the_overlap() {
    let testbed = testbed();
    let sandbox = testbed.start(Tool::Runsnap, &gpu_spec(&testbed, "--dense 128 --fake-gpu 64", KNOWN_DRIVER)).unwrap();
    let (snapshot, path) = (testbed.path("snapshot"), testbed.path("timeline.json"));
    let flag = format!("--timeline={}", path.display());
    fails(
        &mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &["--timeline=/nowhere/x"]),
        128,
        &["cannot write the timeline"],
    );
    sandbox.snapshot(&snapshot, &[&format!("{TOGGLE} --sleep 0.5"), &flag]).unwrap();
    let find = |all: &[(String, u64, u64)], name: &str| {
        all.iter()
            .find(|slice| slice.0 == name)
            .map(|slice| (slice.1, slice.2))
            .unwrap_or_else(|| panic!("no {name} in {all:?}"))
    };
    let all = slices(&path, "written (GB/s)");
    let [hook, cuda, precopy, hashing, pause, _, _] = [
        "phase: hook",
        "CUDA process 1: checkpoint",
        "pre-copy: pre-copy",
        "hashing: read and hash",
        "workload: paused",
        "storage: write",
        "sync: sync",
    ]
    .map(|name| find(&all, name));
    assert!(
        hook.0 < cuda.0 && cuda.1 < hook.1 && precopy.0 < hook.1 && hashing.0 < hook.1 && hook.1 <= pause.0,
        "{all:?}"
    );

    testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[&flag]).unwrap().confirm("check").unwrap();
    let all = slices(&path, "loaded (GB/s)");
    let [start, buffers, cuda] =
        ["phase: start", "loading: GPU buffers", "CUDA process 1: restore"].map(|name| find(&all, name));
    assert!(start.0 < buffers.0 && buffers.0 < cuda.1, "{all:?}");
    succeed(testbed.command(Tool::Runsnap, "replay").arg(&snapshot).arg(&flag)).unwrap();
    find(&slices(&path, "loaded (GB/s)"), "storage: read and verify");
}

#[test]
fn help_completions_and_the_manual_cover_every_verb() {
    let testbed = testbed();
    let output = |verb, words: &[&str]| succeed(testbed.command(Tool::Runsnap, verb).args(words)).unwrap();
    let (help, page, script) = (output("--help", &[]), output("man", &[]), output("completions", &["bash"]));
    let verbs =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let verbs: Vec<_> = verbs.filter(|verb| !["create", "run", "resume"].contains(verb)).collect();
    assert!(verbs.len() > 12, "{help}");
    for verb in verbs {
        let own = output(verb, &["--help"]);
        assert!(own.contains("Example") && own.contains("--json"), "{own}");
        assert!(page.contains(&format!(".SH {}", verb.to_uppercase())) && script.contains(verb));
    }
    let try_it = format!(
        "{script}\nCOMP_WORDS=(runsnap checkpoint --lea); COMP_CWORD=2; _runsnap runsnap --lea checkpoint; echo $COMPREPLY"
    );
    assert_eq!(succeed(Command::new("bash").args(["-c", &try_it])).unwrap().trim(), "--leave-running");
    assert!(output("--version", &[]).lines().last().unwrap().starts_with("runsnap version "));
}

#[test]
fn doctor_measures_changes_nothing_and_gives_remedies() {
    let testbed = testbed();
    let before = files_in(&testbed.path(""));
    let report = testbed.report("doctor", &testbed.path("not/yet")).unwrap();
    let checks: Vec<_> =
        report["findings"].as_array().unwrap().iter().map(|finding| finding["check"].as_str().unwrap()).collect();
    assert!(
        ["runsc", "sidecars", "kernel", "io_uring", "O_DIRECT", "storage", "huge pages", "GPU driver"]
            .iter()
            .all(|check| checks.contains(check))
    );
    assert_eq!(files_in(&testbed.path("")), before);
    let output = testbed
        .command(Tool::Runsnap, "doctor")
        .args(["/proc", "--json"])
        .env("RUNSNAP_RUNSC", "/nowhere")
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let problems = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["level"] == "problem" && finding["remedy"].is_string());
    assert_eq!((output.status.code(), problems.count()), (Some(128), 2));
}

#[test]
fn flags_beat_the_environment_which_beats_the_config_file() {
    let testbed = testbed();
    let (sandbox, config) = (start(&testbed, "--weights 8"), testbed.path("config.toml"));
    let text = format!(
        "\u{feff}runsc = {:?}\r\n compression= 'zstd'\r\nrunsc_flags = {:?}\r\n",
        testbed.runsc, testbed.globals
    );
    fs::write(&config, &text).unwrap();
    let bare = || {
        let mut command = Command::new(&testbed.runsnap);
        command.env_clear().env("RUNSNAP_CONFIG", &config).env("RUNSNAP_STATE_DIR", testbed.path("state"));
        command
    };
    assert!(succeed(bare().args(["list", "-quiet"])).unwrap().contains(&sandbox.id));
    for (name, variable, flags, compresses) in
        [("a", "", &[][..], true), ("b", "none", &[], false), ("c", "none", &["--compression=zstd"], true)]
    {
        let mut checkpoint = bare();
        checkpoint
            .env("RUNSNAP_COMPRESSION", variable)
            .args(["checkpoint", "--leave-running", &sandbox.id])
            .args(flags);
        assert_eq!(
            number(&json(checkpoint.arg("--image-path").arg(testbed.path(name))), "compression_saved_bytes") > 0,
            compresses
        );
    }
    fs::write(&config, text.replace("zstd", "gzip")).unwrap();
    fails(
        bare().args(["checkpoint", "--image-path=/nowhere", "x"]),
        128,
        &["compression in", "config.toml", "gzip", "zstd"],
    );
    fs::write(&config, "state_directory = '/x'").unwrap();
    fails(bare().arg("list"), 128, &["config.toml", "\"state_directory\"", "\"state_dir\""]);
}
