//! An agent's sandbox: a snapshot after each small step, and restores of early and late ones.

use std::path::Path;

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool};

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
    let wait = || runsnap_integration::succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &clone.id]));
    seconds(wait).map(|(rest, _)| [answer, answer + rest])
}
