//! An agent's sandbox: a snapshot after each small step, and restores of early and late ones.

use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use runsnap_integration::{Conversation, Sandbox, Spec, Testbed, Tool, succeed};

use crate::measuring::{answer_from, seconds, warm_free_memory};
use crate::storage::{self, Storage};
use crate::table::Table;
use crate::{Options, stock};

/// Those that are timed beside stock runsc, and all.
const TIMED_STEPS: usize = 30;
const STEPS: usize = 200;
const MEMORY: u64 = 800 << 20;

pub fn measure(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let (mut ours, mut theirs) =
        (testbed.start(Tool::Runsnap, &Spec::agent())?, testbed.start(Tool::Runsc, &Spec::agent())?);
    let (path, image) = (|step: usize| storage.path(&format!("steps/{step}")), storage.path("stock"));
    let mut add = |measure: &str, tool, sample| table.add(["agent", &storage.name, measure], tool, sample);
    let (mut written, mut reports) = (0.0, Vec::new());
    ours.snapshot(&path(0), &["--leave-running"])?;
    for step in (1..=STEPS).take_while(|_| crate::goes_on()) {
        ours.confirm("step")?;
        let parent = format!("--parent={}", path(step - 1).display());
        let (time, report) = seconds(|| ours.snapshot(&path(step), &["--leave-running", &parent]))?;
        let mib = report["new_bytes"].as_f64().unwrap_or(f64::NAN) / f64::from(1 << 20);
        written += mib;
        if step <= TIMED_STEPS {
            add("a step, left running: checkpoint (s)", Tool::Runsnap, time);
            add("a step: disk (MiB)", Tool::Runsnap, mib);
            theirs.confirm("step")?;
            let (time, _) = seconds(|| stock::checkpoint(&theirs, &image, storage, false, &["--leave-running"]))?;
            add("a step, left running: checkpoint (s)", Tool::Runsc, time);
            add("a step: disk (MiB)", Tool::Runsc, (runsnap_integration::bytes_in(&image) >> 20) as f64);
            if step == 1 {
                copies(testbed, options, &ours, &path(1), &mut add)?;
                std::fs::rename(&image, storage.path("stock-first"))?;
            } else {
                storage::remove(&image)?;
            }
        } else if step > STEPS - 10 {
            add("the last ten steps: checkpoint (s)", Tool::Runsnap, time);
        }
        reports.extend([TIMED_STEPS, STEPS].contains(&step).then_some(report));
    }
    add("200 steps: mean disk (MiB)", Tool::Runsnap, written / STEPS as f64);
    let (first, last, fresh, stock_first) = (path(1), path(STEPS), storage.path("fresh"), storage.path("stock-first"));
    let expected = ours.confirm("check")?;
    ours.snapshot(&fresh, &[])?;
    let mut clone = answer_from(testbed, Tool::Runsnap, &last, &ours, &[], "result")?;
    ensure!(clone.confirm("check")? == expected, "the last child is wrong");
    drop(clone);
    for (round, tool) in options.turns() {
        let restores: &[(&str, &Path, &Sandbox)] = match tool {
            Tool::Runsc => &[("1st child", &stock_first, &theirs)],
            Tool::Runsnap => {
                &[("1st child", &first, &ours), ("200th child", &last, &ours), ("200th, no parent", &fresh, &ours)]
            }
        };
        for (name, image, original) in restores {
            let times = restore_times(testbed, tool, image, original, storage)?;
            for (until, time) in ["first answer", "last page"].into_iter().zip(times).filter(|_| round > 0) {
                add(&format!("{name}: cold restore to its {until} (s)"), tool, time);
            }
        }
    }
    table.reports.extend(reports);
    [storage.path("steps"), fresh, stock_first].iter().try_for_each(|image| storage::remove(image))
}

/// Of the sandbox as it is in `snapshot`, until the new container answers.
fn copies(
    testbed: &Testbed,
    options: &Options,
    original: &Sandbox,
    snapshot: &Path,
    add: &mut impl FnMut(&str, Tool, f64),
) -> Result<()> {
    let (copy, report, shown) = (format!("copy-{}", original.id), testbed.path("report"), snapshot.display());
    let (parent, image) = (format!("--parent={shown}"), format!("--image-path={shown}"));
    let runs: [(&str, &str, &[&str], &str); 3] = [
        ("fork", "fork", &[&original.id, &copy], "checkpoint_seconds"),
        ("rollback", "rollback", &[&image, &copy], "down_seconds"),
        ("fork --parent", "fork", &[&parent, &original.id, &copy], "checkpoint_seconds"),
    ];
    // A copy ends when its input does, and the next command must find it running.
    let mut conversations = Vec::new();
    for (round, (name, verb, words, part)) in (0..=options.rounds).flat_map(|round| runs.map(|run| (round, run))) {
        storage::make_cold(snapshot)?;
        warm_free_memory(MEMORY)?;
        let mut command = testbed.command(Tool::Runsnap, verb);
        command
            .arg("--pass-streams")
            .arg("--report")
            .arg(&report)
            .args(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let (began, mut child) = (Instant::now(), command.spawn()?);
        let mut conversation = Conversation::with(&mut child)?;
        let answer = conversation.confirm("result").map(|_| began.elapsed().as_secs_f64());
        conversations.push(conversation);
        child.wait()?;
        if name != "fork" || answer.is_err() {
            succeed(testbed.command(Tool::Runsc, "delete").args(["--force", &copy]))?;
        }
        let (answer, report) = (answer?, serde_json::from_slice::<serde_json::Value>(&std::fs::read(&report)?)?);
        let parts =
            ["seconds", part, "pause_seconds"].into_iter().filter_map(|field| Some((field, report[field].as_f64()?)));
        for (measure, sample) in [("to the first answer (s)", answer)].into_iter().chain(parts).filter(|_| round > 0) {
            add(&format!("{name}: {measure}"), Tool::Runsnap, sample);
        }
    }
    Ok(())
}

fn restore_times(
    testbed: &Testbed,
    tool: Tool,
    image: &Path,
    original: &Sandbox,
    storage: &Storage,
) -> Result<[f64; 2]> {
    storage::make_cold(image)?;
    warm_free_memory(MEMORY)?;
    let flags = if tool == Tool::Runsc { &[stock::restore_flag(storage), "--background"][..] } else { &[] };
    let (answer, clone) = seconds(|| answer_from(testbed, tool, image, original, flags, "result"))?;
    let wait = || succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &clone.id]));
    seconds(wait).map(|(rest, _)| [answer, answer + rest])
}
