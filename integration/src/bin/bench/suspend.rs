//! Suspending and resuming llm beside NVIDIA's tool, and two of them taking turns on the GPU.

use std::process::Command;

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, succeed};

use crate::measuring::seconds;
use crate::table::Table;
use crate::{Options, goes_on, stock};

const KEEP: &str = "--keep-gpu-buffer";

struct Model<'a> {
    testbed: &'a Testbed,
    sandbox: Sandbox<'a>,
    expected: String,
}

impl<'a> Model<'a> {
    fn start(testbed: &'a Testbed, tool: Tool, spec: &Spec) -> Result<Self> {
        let mut sandbox = testbed.start(tool, spec)?;
        sandbox.confirm("check").map(|expected| Self { testbed, sandbox, expected })
    }

    fn command(&self, verb: &str, flags: &[&str]) -> Command {
        let mut command = self.testbed.command(Tool::Runsnap, verb);
        command.args(flags).arg(&self.sandbox.id);
        command
    }

    fn check(&mut self) -> Result<()> {
        ensure!(self.sandbox.confirm("check")? == self.expected, "the workload's answer has changed");
        Ok(())
    }

    /// Times two commands, which take the GPU away and give it back.
    fn cycle(&mut self, name: &str, tool: Tool, commands: [Command; 2], table: &mut Table) -> Result<()> {
        let [out, back] = commands.map(|mut command| seconds(|| succeed(&mut command)));
        let ((out, _), (back, _)) = (out?, back?);
        for (part, time) in [("suspend and resume", out + back), ("  suspend", out), ("  resume", back)] {
            table.add(["llm", "", &format!("{name}: {part} (s)")], tool, time);
        }
        self.check()
    }
}

pub fn measure(testbed: &Testbed, options: &Options, spec: &Spec, table: &mut Table) -> Result<()> {
    let other_tool = if options.alone { Tool::Runsnap } else { Tool::Runsc };
    let (ours, other) = std::thread::scope(|scope| {
        let other = scope.spawn(|| Model::start(testbed, other_tool, spec));
        (Model::start(testbed, Tool::Runsnap, spec), other.join().expect("starting panicked"))
    });
    let (mut ours, mut other) = (ours?, other?);
    for round in (0..options.rounds).take_while(|_| goes_on()) {
        // The second cycle uses the first one's copy, and then lets it go.
        for (name, flags) in [("first", &[KEEP][..]), ("again", &[])] {
            let commands = [("suspend", flags), ("resume", &[])].map(|(verb, flags)| {
                let timeline =
                    options.timelines.as_ref().map(|to| format!("--timeline={}/{name}-{verb}.json", to.display()));
                ours.command(verb, &[flags, timeline.as_deref().as_slice()].concat())
            });
            ours.cycle(name, Tool::Runsnap, commands, table)?;
        }
        // NVIDIA's tool keeps nothing, and takes long enough to vary little.
        if !options.alone && round == 0 {
            let toggle = || {
                let mut command = testbed.command(Tool::Runsc, "exec");
                command.args([&other.sandbox.id, stock::NVIDIA_TOOL, "--toggle", "--pid", "1"]);
                command
            };
            other.cycle("first", Tool::Runsc, [toggle(), toggle()], table)?;
        }
    }
    if !options.alone {
        drop(other);
        other = Model::start(testbed, Tool::Runsnap, spec)?;
    }
    take_turns([ours, other], options, table)
}

fn take_turns(mut models: [Model; 2], options: &Options, table: &mut Table) -> Result<()> {
    succeed(&mut models[1].command("suspend", &[KEEP]))?;
    // The first turn makes the other copy.
    for turn in (0..=2 * options.rounds).take_while(|_| goes_on()) {
        let ([leaving, coming], is_overlapped) = (&mut models, turn > options.rounds);
        let (time, _) = seconds(|| {
            coming.sandbox.tell("result")?;
            let (mut suspend, mut resume) =
                (leaving.command("suspend", &[KEEP]), coming.command("resume", &["--wait-for-room=1m"]));
            std::thread::scope(|scope| {
                let mut suspending = Some(scope.spawn(|| succeed(&mut suspend)));
                let mut suspended =
                    || suspending.take().map(|thread| thread.join().expect("suspending panicked")).transpose();
                (!is_overlapped).then(&mut suspended).transpose()?;
                succeed(&mut resume).and(suspended())
            })?;
            coming.sandbox.read_ok()
        })?;
        if turn > 0 {
            let way = if is_overlapped { "at once" } else { "one after the other" };
            table.add(["llm", "", &format!("taking turns, {way}: answer to answer (s)")], Tool::Runsnap, time);
        }
        coming.check()?;
        models.swap(0, 1);
    }
    Ok(())
}
