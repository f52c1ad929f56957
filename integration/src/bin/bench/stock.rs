//! Stock runsc with its best flags.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runsnap_integration::{Sandbox, Tool};

use crate::storage::{self, Storage};

pub const NVIDIA_TOOL: &str = "/cuda-checkpoint";

pub fn restore_flag(storage: &Storage) -> &'static str {
    if storage.is_tmpfs { "--direct-io=off" } else { "--direct-io=on" }
}

/// What can be seen of a stock checkpoint from outside, in seconds from its start.
pub struct Times {
    pub first_page: f64,
    returned: f64,
    synced: f64,
}

impl Times {
    pub fn timeline(&self) -> String {
        let slice = |(track, name, start, end): (&str, &str, f64, f64)| serde_json::json!({"ph": "X", "pid": 1, "tid": 1, "cat": track, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6});
        let Self { first_page, returned, synced } = *self;
        let slices = [
            ("CUDA", "checkpoint", 0.0, first_page),
            ("storage", "write", first_page, returned),
            ("sync", "sync", returned, synced),
        ];
        serde_json::json!({"traceEvents": slices.map(slice)}).to_string()
    }
}

pub fn checkpoint(sandbox: &Sandbox, image: &Path, storage: &Storage, has_gpu: bool, flags: &[&str]) -> Result<Times> {
    let mut flags = [flags, &["--compression=none", "--exclude-committed-zero-pages"]].concat();
    flags.extend((!storage.is_tmpfs).then_some("--direct"));
    flags.extend(has_gpu.then_some(["--cuda-checkpoint-path", NVIDIA_TOOL]).into_iter().flatten());
    let began = Instant::now();
    let mut child = sandbox.checkpoint_command(Tool::Runsc, image, &flags).stdin(Stdio::null()).spawn()?;
    while has_gpu
        && child.try_wait()?.is_none()
        && !image.join("pages.img").metadata().is_ok_and(|facts| facts.len() > 0)
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    let first_page = began.elapsed().as_secs_f64();
    ensure!(child.wait()?.success(), "runsc checkpoint failed");
    let returned = began.elapsed().as_secs_f64();
    storage::make_durable(image).map(|()| Times { first_page, returned, synced: began.elapsed().as_secs_f64() })
}
