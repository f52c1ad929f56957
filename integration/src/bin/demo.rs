//! Snapshots a real sandbox, restores it, and proves its memory intact.

use std::time::Instant;

use anyhow::{Result, ensure};
use runsnap_integration::{Spec, Testbed, Tool, succeed};

fn main() -> Result<()> {
    let testbed = Testbed::new()?;
    let snapshot = testbed.path("snapshot");

    println!("Starting a gVisor sandbox with 1 GiB of random memory");
    let mut original = testbed.start(Tool::Runsnap, &Spec::workload("--dense 1024"))?;
    let before = original.confirm("check")?;
    println!("  its checksum: {before}");

    println!("runsnap checkpoint");
    let report = original.snapshot(&snapshot, &[])?;
    let [seconds, bytes] = ["seconds", "stored_bytes"].map(|field| report[field].as_f64().unwrap_or(0.0));
    println!(
        "  {:.2} GB hashed, written and synced in {seconds:.2} s; the sandbox is {}",
        bytes / 1e9,
        original.state()?["status"]
    );

    println!("runsnap verify");
    print!("  {}", succeed(testbed.command(Tool::Runsnap, "verify").arg(&snapshot))?);

    println!("runsnap restore");
    let began = Instant::now();
    let mut restored = testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &[])?;
    println!("  running after {:.2} s", began.elapsed().as_secs_f64());
    let after = restored.confirm("check")?;
    println!("  its checksum after {:.2} s: {after}", began.elapsed().as_secs_f64());
    ensure!(after == before, "the memory has changed");
    println!("The restored sandbox's memory is intact.");
    Ok(())
}
