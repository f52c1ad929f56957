//! A `--save-restore-exec-argv` program, which stands in for the CUDA phase where there is no GPU.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};

#[derive(clap::Subcommand)]
pub enum Hook {
    Hook {
        /// Seconds that a save takes
        #[arg(long, default_value_t = 0.0)]
        sleep: f64,
        /// In the other modes, wait for as long as this file exists
        #[arg(long)]
        hold: Option<PathBuf>,
        /// Append each mode to this file, or with --toggle what the toggles complain of
        #[arg(long)]
        log: Option<PathBuf>,
        /// Fail in this mode
        #[arg(long)]
        fail: Option<String>,
        /// Do nothing in this mode
        #[arg(long)]
        skip: Option<String>,
        /// Run this cuda-checkpoint as runsc would; runsc itself does so only with a real GPU
        #[arg(long)]
        toggle: Option<PathBuf>,
        #[arg(long)]
        sequential: bool,
    },
}

impl Hook {
    pub fn run(&self) -> Result<()> {
        let Self::Hook { sleep, hold, log, fail, skip, toggle, sequential } = self;
        let mode = std::env::var("GVISOR_SAVE_RESTORE_AUTO_EXEC_MODE")?;
        let note = |line: &[u8]| {
            log.iter()
                .try_for_each(|log| std::fs::OpenOptions::new().create(true).append(true).open(log)?.write_all(line))
        };
        if toggle.is_none() {
            note(format!("{mode}\n").as_bytes())?;
        }
        while mode != "save" && hold.as_ref().is_some_and(|file| file.exists()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        ensure!(fail.as_ref() != Some(&mode), "told to fail");
        if mode == "save" {
            std::thread::sleep(Duration::from_secs_f64(*sleep));
        }
        let Some(tool) = toggle.as_ref().filter(|_| skip.as_ref() != Some(&mode)) else { return Ok(()) };
        let run =
            |operation, pid: &String| Command::new(tool).args([operation, "--pid", pid]).stdin(Stdio::null()).output();
        // runsc keeps the list in the image; /dev/shm is saved too.
        let list = "/dev/shm/toggled";
        if mode == "save" {
            let names =
                std::fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
            let has_cuda = |pid: &String| {
                pid.parse::<u32>().is_ok() && run("--get-state", pid).is_ok_and(|output| output.status.success())
            };
            std::fs::write(list, names.filter(has_cuda).collect::<Vec<_>>().join(" "))?;
        }
        let pids: Vec<String> = std::fs::read_to_string(list)?.split_whitespace().map(String::from).collect();
        for batch in pids.chunks(if *sequential { 1 } else { pids.len().max(1) }) {
            let outputs: Vec<_> = std::thread::scope(|scope| {
                let toggles: Vec<_> = batch.iter().map(|pid| scope.spawn(move || run("--toggle", pid))).collect();
                toggles.into_iter().flat_map(|toggle| toggle.join()).flatten().collect()
            });
            outputs.iter().try_for_each(|output| note(&output.stderr))?;
            ensure!(outputs.iter().filter(|output| output.status.success()).count() == batch.len(), "a toggle failed");
        }
        Ok(())
    }
}
