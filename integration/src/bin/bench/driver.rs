//! The driver's cycle outside a sandbox: NVIDIA's tool against the drop-in with the library.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use runsnap_integration::{Conversation, Testbed, Tool, build_directory, succeed};

use crate::Options;
use crate::measuring::seconds;
use crate::table::Table;

struct Process(Child, Conversation);

impl Process {
    fn start(mib: u64, preload: &Path) -> Result<Self> {
        let mut command = Command::new(build_directory().join("workload"));
        command.arg(format!("--gpu={mib}")).env("LD_PRELOAD", preload).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let conversation = Conversation::with(&mut child)?;
        let mut process = Self(child, conversation);
        process.1.expect_ready().map(|()| process)
    }

    fn cycle(&mut self, tool: &Path, flags: &[&str]) -> Result<f64> {
        let toggle = || succeed(Command::new(tool).args(["--toggle", "--pid", &self.0.id().to_string()]).args(flags));
        let (time, _) = seconds(|| toggle().and_then(|_| toggle()))?;
        self.1.confirm("check")?;
        // The library frees its buffer in the background, which must not slow the next run.
        std::thread::sleep(Duration::from_millis(300));
        Ok(time)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn measure(testbed: &Testbed, options: &Options, table: &mut Table) -> Result<()> {
    let (hooks, nvidia_tool) = (testbed.path("hooks"), options.nvidia_tool()?);
    succeed(testbed.command(Tool::Runsnap, "hooks").arg(&hooks))?;
    let drop_in = hooks.join("cuda-checkpoint");
    let mut stock = Process::start(2 * options.size, Path::new(""))?;
    let mut ours = Process::start(2 * options.size, &hooks.join("librunsnap-preload.so"))?;
    for (round, tool) in options.turns() {
        let (first, kept) = match tool {
            Tool::Runsc => stock.cycle(&nvidia_tool, &[]).map(|time| (time, time))?,
            // The second cycle reuses the first one's buffer, and then lets it go.
            Tool::Runsnap => (ours.cycle(&drop_in, &["--keep-buffer"])?, ours.cycle(&drop_in, &[])?),
        };
        if round > 0 {
            table.add(["driver", "", "cycle with a new buffer (s)"], tool, first);
            table.add(["driver", "", "cycle with the buffer kept (s)"], tool, kept);
        }
    }
    Ok(())
}
