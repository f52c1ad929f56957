//! What it costs that a restore is right: the checks of files, and the library that keeps clones from sharing keys.

use std::fs;
use std::process::Command;

use anyhow::Result;
use runsnap_integration::{Spec, Testbed, Tool, succeed};

use crate::Options;
use crate::measuring::{answer_from, checkpoint_with, seconds};
use crate::storage::{self, Storage};
use crate::table::Table;

const FILES: u64 = 500;

/// Restores with the checks overruled take the stock column. The copy is what another host would have.
pub fn checks(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let (volume, image) = (testbed.path("volume"), storage.path("image"));
    fs::create_dir(&volume)?;
    let setup = format!(
        "import mmap, ssl
def file(name, mib):
    with open(name, 'wb') as new: [new.write(os.urandom(int(min(mib, 1) * 2 ** 20))) for _ in range(max(int(mib), 1))]
    return mmap.mmap(os.open(name, os.O_RDONLY), 0, prot=mmap.PROT_READ)
import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
files = [file('/volume/model', {})] + [file(f'/volume/{{number}}', 0.1) for number in range({FILES})]",
        options.size
    );
    let original = testbed.start(Tool::Runsnap, &Spec::python(&setup).bind(&volume, "/volume", "rw"))?;
    nix::unistd::sync();
    let mut add = |measure: &str, side, time| table.add(["files", &storage.name, measure], side, time);
    let checkpoint = || seconds(|| original.snapshot(&image, &["--leave-running"]));
    add("a checkpoint that reads them (s)", Tool::Runsnap, checkpoint()?.0);
    storage::remove(&image)?;
    add("the next checkpoint (s)", Tool::Runsnap, checkpoint()?.0);
    let restore = |flags| {
        Ok::<_, anyhow::Error>(seconds(|| answer_from(testbed, Tool::Runsnap, &image, &original, flags, "1"))?.0)
    };
    for place in ["the same files", "a copy"] {
        if place == "a copy" {
            let script = r#"mv "$0" "$0.old"; cp -r "$0.old" "$0"; sync"#;
            succeed(Command::new("sh").args(["-ec", script]).arg(&volume))?;
            add("the first restore onto a copy (s)", Tool::Runsnap, restore(&[])?);
        }
        for (_, side) in (0..10).flat_map(|_| options.turns()) {
            let flags = if side == Tool::Runsc { &["--restore-spec-validation=ignore"][..] } else { &[] };
            add(&format!("unchecked against checked: restore onto {place} (ms)"), side, 1e3 * restore(flags)?);
        }
    }
    storage::remove(&image)
}

/// Each side is a clone, and times itself.
pub fn randomness(testbed: &Testbed, options: &Options, storage: &Storage, table: &mut Table) -> Result<()> {
    let setup = "import ssl, subprocess, time
def each(count, work):
    began = time.perf_counter()
    for _ in range(count): work()
    return (time.perf_counter() - began) / count
UUIDS = 'c = require(`crypto`); t = performance.now(); for (n = 0; n < 1e5; n++) c.randomUUID(); (performance.now() - t) / 100'";
    let (spec, mut clones) = (Spec::python(setup), Vec::new());
    for tool in [Tool::Runsnap, Tool::Runsc] {
        let (original, image) = (testbed.start(tool, &spec)?, storage.path("image"));
        checkpoint_with(tool, &original, &image, storage, &[])?;
        clones.push(answer_from(testbed, tool, &image, &original, &["--background=false"], "1")?);
        storage::remove(&image)?;
    }
    let measures = [
        ("a draw from OpenSSL (µs)", "1e6 * each(50000, lambda: ssl.RAND_bytes(16))"),
        ("starting a program (ms)", "1e3 * each(50, lambda: subprocess.run('/bin/true'))"),
        ("starting Node (ms)", "1e3 * each(3, lambda: subprocess.run(['node', '-e', '']))"),
        ("Node's randomUUID (µs)", "float(subprocess.check_output(['node', '-p', UUIDS]))"),
    ];
    for (_, tool) in (0..4).flat_map(|_| options.turns()) {
        for (measure, question) in measures {
            let answer = clones[usize::from(tool == Tool::Runsc)].confirm(question)?;
            table.add(["clone", "", measure], tool, answer[3..].parse()?);
        }
        table.add(
            ["clone", "", "starting a container (ms)"],
            tool,
            1e3 * seconds(|| testbed.start(tool, &Spec::workload("")))?.0,
        );
    }
    Ok(())
}
