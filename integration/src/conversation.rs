//! Lines to and from a workload.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

const TIMEOUT: Duration = Duration::from_secs(180);

/// Pipes, because runsc writes a restored container's regular file at its saved offset.
pub struct Conversation {
    commands: ChildStdin,
    answers: Receiver<String>,
}

impl Conversation {
    pub fn with(child: &mut Child) -> Result<Self> {
        let (commands, output) = child.stdin.take().zip(child.stdout.take()).context("the child has no pipes")?;
        let (sender, answers) = channel();
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { commands, answers })
    }

    pub fn read(&mut self) -> Result<String> {
        self.read_or_end()?.context("the workload ended without an answer")
    }

    /// `None` means that the workload has ended. One that hangs is an error.
    pub fn read_or_end(&mut self) -> Result<Option<String>> {
        match self.answers.recv_timeout(TIMEOUT) {
            Err(RecvTimeoutError::Timeout) => bail!("the workload has neither answered nor ended"),
            answer => Ok(answer.ok()),
        }
    }

    pub fn expect_ready(&mut self) -> Result<()> {
        let line = self.read()?;
        ensure!(line == "ready", "the workload said {line:?}");
        Ok(())
    }

    pub fn tell(&mut self, command: &str) -> Result<()> {
        Ok(self.commands.write_all(format!("{command}\n").as_bytes())?)
    }

    pub fn ask(&mut self, command: &str) -> Result<String> {
        self.tell(command).and_then(|()| self.read())
    }

    pub fn ask_or_end(&mut self, command: &str) -> Result<Option<String>> {
        // Writing fails if it has ended already, which the read then shows.
        let _ = self.tell(command);
        self.read_or_end()
    }

    /// The answer to a command, which must be `ok`.
    pub fn confirm(&mut self, command: &str) -> Result<String> {
        self.tell(command).and_then(|()| self.read_ok())
    }

    pub fn read_ok(&mut self) -> Result<String> {
        let answer = self.read()?;
        ensure!(answer.starts_with("ok "), "the workload answered {answer:?}");
        Ok(answer)
    }
}
