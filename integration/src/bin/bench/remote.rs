//! Object storage, with a real S3 server on this machine.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use runsnap_integration::{Link, Proxy, S3, Sandbox, Spec, Testbed, Tool, bytes_in, succeed};

use crate::Options;
use crate::measuring::{answer_from, peak_memory, seconds, warm_free_memory};
use crate::storage::{self, Storage};
use crate::table::Table;

const DELAY: Duration = Duration::from_millis(20);
const LINKS: [f64; 2] = [125e6, 250e6];

fn testbed_at(port: u16) -> Result<Testbed> {
    let mut testbed = Testbed::new()?;
    testbed.s3_port = Some(port);
    Ok(testbed)
}

fn start<'a>(testbed: &'a Testbed, tool: Tool, options: &Options) -> Result<Sandbox<'a>> {
    testbed.start(tool, &Spec::workload(&format!("--dense {}", options.size / 4)))
}

/// rclone takes the stock column. Its download is synced, as ours is.
pub fn transfer(_: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let s3 = S3::start()?;
    let (testbed, [image, child, copy]) =
        (testbed_at(s3.port)?, ["image", "child", "far/copy"].map(|name| storage.path(name)));
    let mut sandbox = start(&testbed, Tool::Runsnap, options)?;
    sandbox.snapshot(&image, &["--leave-running"])?;
    for (round, tool) in options.turns() {
        let key = format!("bucket/{round}-{tool:?}/image");
        let [push, pull] = match tool {
            Tool::Runsc => {
                [[image.display().to_string(), format!("s3:{key}")], [format!("s3:{key}"), copy.display().to_string()]]
            }
            Tool::Runsnap => [
                [image.display().to_string(), format!("s3://{key}")],
                [format!("s3://{key}"), copy.display().to_string()],
            ],
        };
        for (verb, places) in [("push", push), ("pull", pull)] {
            storage::make_cold(&image)?;
            nix::unistd::sync();
            let (time, _) = seconds(|| match tool {
                Tool::Runsc => succeed(s3.rclone().arg("copy").args(places))
                    .and_then(|_| if copy.exists() { storage::make_durable(&copy) } else { Ok(()) }),
                Tool::Runsnap => succeed(testbed.command(tool, verb).args(places)).map(drop),
            })?;
            (round > 0)
                .then(|| table.add(["dense/4", &storage.name, &format!("rclone copy against {verb} (s)")], tool, time));
        }
        storage::remove(&copy)?;
    }
    sandbox.confirm("mutate 1")?;
    sandbox.snapshot(&child, &[&format!("--parent={}", image.display())])?;
    let proxy = Proxy::start(s3.port, Link::default())?;
    succeed(testbed_at(proxy.port)?.command(Tool::Runsnap, "push").arg(&child).arg("s3://bucket/1-Runsnap/child"))?;
    let share = 100.0 * proxy.uploaded() as f64 / bytes_in(&child) as f64;
    table.add(["dense/4", &storage.name, "push of a child after a 1% change: sent (%)"], Tool::Runsnap, share);
    storage::remove(&child).and_then(|()| storage::remove(&image))
}

/// runsnap against itself: a push of a finished snapshot takes the stock column.
pub fn streaming(_: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let s3 = S3::start()?;
    let proxy = Proxy::start(s3.port, Link { delay: DELAY, bytes_per_second: Some(LINKS[0]), fault: None })?;
    for (link, port) in [("loopback", s3.port), ("125 MB/s", proxy.port)] {
        let (testbed, image) = (testbed_at(port)?, storage.path("image"));
        for (round, side) in options.turns() {
            // Each in a prefix of its own, where a push finds no relatives.
            let (sandbox, key) = (start(&testbed, Tool::Runsnap, options)?, format!("bucket/{port}-{round}-{side:?}"));
            let (url, mut time) = (format!("s3://{key}/image"), 0.0);
            let mut command = sandbox.checkpoint_command(Tool::Runsnap, url.as_ref(), &[]);
            if side == Tool::Runsc {
                sandbox.snapshot(&image, &[]).and_then(|_| storage::make_cold(&image))?;
                command = testbed.command(Tool::Runsnap, "push");
                command.arg(&image).arg(&url);
            }
            nix::unistd::sync();
            warm_free_memory(options.size << 18)?;
            let memory =
                peak_memory(&testbed.runsnap, || seconds(|| succeed(&mut command)).map(|(took, _)| time = took))?;
            if round > 0 {
                table.add(["dense/4", link, "push alone against a checkpoint to the URL (s)"], side, time);
                table.add(["dense/4", link, "  peak memory (MiB)"], side, memory);
            }
            succeed(s3.rclone().arg("purge").arg(format!("s3:{key}")))?;
            (side == Tool::Runsc).then(|| storage::remove(&image)).transpose()?;
        }
    }
    Ok(())
}

/// runsnap against itself: a host's first restore takes the stock column, and a later one the other.
pub fn learned_pages(_: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let s3 = S3::start()?;
    let proxy = Proxy::start(s3.port, Link::default())?;
    let (testbed, image, url) = (testbed_at(proxy.port)?, storage.path("image"), Path::new("s3://bucket/image"));
    let original = testbed.start(Tool::Runsnap, &Spec::agent())?;
    original.snapshot(&image, &[])?;
    succeed(testbed.command(Tool::Runsnap, "push").args([&image, url]))?;
    proxy.set(Link { delay: DELAY, bytes_per_second: Some(LINKS[0]), fault: None });
    for _ in (0..options.rounds).take_while(|_| crate::goes_on()) {
        for (place, image) in [("125 MB/s", url), (&*storage.name, &*image)] {
            let _ = std::fs::remove_file(testbed.path("state/first-pages"));
            for side in [Tool::Runsc, Tool::Runsnap] {
                storage::make_cold(image)?;
                warm_free_memory(400 << 20)?;
                let (time, clone) = seconds(|| answer_from(&testbed, Tool::Runsnap, image, &original, &[], "ping"))?;
                table.add(["agent", place, "first restore against the next: to a small answer (s)"], side, time);
                succeed(testbed.command(Tool::Runsc, "wait").args(["--restore", &clone.id]))?;
            }
        }
    }
    storage::remove(&image)
}

pub fn restore_from_url(_: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let s3 = S3::start()?;
    let proxy = Proxy::start(s3.port, Link::default())?;
    let (testbed, image, url) = (testbed_at(proxy.port)?, storage.path("image"), Path::new("s3://bucket/image"));
    let original = testbed.start(Tool::Runsnap, &Spec::workload(&format!("--dense {}", options.size / 2)))?;
    original.snapshot(&image, &[])?;
    succeed(testbed.command(Tool::Runsnap, "push").args([&image, url]))?;
    let bytes = bytes_in(&image);
    storage::remove(&image)?;
    for (speed, round) in LINKS
        .into_iter()
        .flat_map(|speed| (0..options.rounds).map(move |round| (speed, round)))
        .take_while(|_| crate::goes_on())
    {
        proxy.set(Link { delay: DELAY, bytes_per_second: Some(speed), fault: None });
        let link = format!("{} MB/s", speed / 1e6);
        let mut add = |measure, tool, time| table.add(["dense/2", &link, measure], tool, time);
        let (whole, tenth) = (
            "the link's time against a restore from the URL (s)",
            "a tenth: pull and restore against from the URL (s)",
        );
        add(whole, Tool::Runsc, bytes as f64 / speed);
        let timeline = options.timelines.as_ref().map(|directory| directory.join(format!("url-{}.json", speed / 1e6)));
        let flag = timeline.map(|path| format!("--timeline={}", path.display()));
        let restore = || answer_from(&testbed, Tool::Runsnap, url, &original, flag.as_deref().as_slice(), "result");
        add(whole, Tool::Runsnap, seconds(restore)?.0);
        add("  downloaded (% of the stored bytes)", Tool::Runsnap, 100.0 * proxy.downloaded() as f64 / bytes as f64);
        let pull_and_restore = || {
            succeed(testbed.command(Tool::Runsnap, "pull").args([url, &image]))?;
            answer_from(&testbed, Tool::Runsnap, &image, &original, &[], "tenth")
        };
        for tool in if round % 2 == 0 { [Tool::Runsc, Tool::Runsnap] } else { [Tool::Runsnap, Tool::Runsc] } {
            let (time, _) = if tool == Tool::Runsc {
                seconds(pull_and_restore)
            } else {
                seconds(|| answer_from(&testbed, tool, url, &original, &[], "tenth"))
            }?;
            add(tenth, tool, time);
        }
        storage::remove(&image)?;
    }
    Ok(())
}

/// Stock writes without O_DIRECT, whose writes arrive out of order, which this mount cannot take. It
/// reads both ways, and its better time counts. Each restore gets a new mount, so that it is cold.
pub fn fuse(testbed: &Testbed, options: &Options, table: &mut Table) -> Result<()> {
    let (s3, point) = (S3::start()?, testbed.path("mount"));
    let mount = || s3.mount(&point, &[]).inspect(|_| nix::unistd::sync());
    for (round, tool) in options.turns() {
        let (sandbox, image, mounted) =
            (start(testbed, tool, options)?, point.join(format!("{round}-{tool:?}")), mount()?);
        let (checkpoint, ()) = seconds(|| {
            succeed(&mut sandbox.checkpoint_command(tool, &image, &[]))?;
            if tool == Tool::Runsc { storage::make_durable(&image) } else { Ok(()) }
        })?;
        drop(mounted);
        // The server takes seconds to make its first volumes.
        if round == 0 {
            continue;
        }
        table.add(["dense/4", "rclone mount", "checkpoint (s)"], tool, checkpoint);
        let mut best = f64::INFINITY;
        for flag in if tool == Tool::Runsc { &["--direct-io=off", "--direct-io=on"][..] } else { &["--background"] } {
            let _mounted = mount()?;
            warm_free_memory(options.size << 18)?;
            best = best.min(seconds(|| answer_from(testbed, tool, &image, &sandbox, &[flag], "result"))?.0);
        }
        table.add(["dense/4", "rclone mount", "restore to first result (s)"], tool, best);
    }
    Ok(())
}
