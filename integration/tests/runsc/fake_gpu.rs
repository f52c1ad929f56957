//! Sandboxes with the fake driver. runsc runs its CUDA phase only for a real GPU, so here a hook
//! calls the drop-in in the same way.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, files_in};
use serde_json::Value;

use crate::support::*;

pub const DRIVER_595: &str = "595.45.04";
pub const TOGGLE: &str =
    "--save-restore-exec-argv=/workload hook --log /log/calls --toggle /dev/.runsnap/cuda-checkpoint-group";

/// As `none`, it lets a process without the library be saved.
pub const SHARED_MEMORY: &str = "RUNSNAP_SHARED_GPU_MEMORY";

/// For `spec_with_pieces`.
pub const SHARING: &str = "--shares --child=--fake-gpu,16,--shares";

pub fn gpu_spec(testbed: &Testbed, flags: &str, driver: &str) -> Spec {
    let spec = Spec::workload(flags).annotate("dev.runsnap.gpu-hooks", "on").bind(
        fake_driver(testbed, driver),
        "/driver",
        "ro",
    );
    with_log(testbed, spec.variable("LD_LIBRARY_PATH", "/driver").variable("FAKE_CUDA_LOG", "/log/calls")).0
}

pub fn start_spec<'a>(testbed: &'a Testbed, spec: &Spec) -> (Sandbox<'a>, String) {
    let mut sandbox = testbed.start(Tool::Runsnap, spec).unwrap();
    let expected = sandbox.confirm("check").unwrap();
    (sandbox, expected)
}

pub fn start_gpu<'a>(testbed: &'a Testbed, flags: &str) -> (Sandbox<'a>, String) {
    start_spec(testbed, &gpu_spec(testbed, flags, KNOWN_DRIVER))
}

pub fn own_bundle(sandbox: &Sandbox) -> PathBuf {
    sandbox.state().unwrap()["bundle"].as_str().unwrap().into()
}

pub fn buffer_files(sandbox: &Sandbox) -> Vec<PathBuf> {
    let is_buffer = |file: &PathBuf| file.extension().is_some_and(|slot| slot.to_str().unwrap().parse::<u8>().is_ok());
    files_in(&own_bundle(sandbox).join("exchange"))
        .into_iter()
        .filter(|file| is_buffer(file) && !file.to_str().unwrap().contains("ing."))
        .collect()
}

pub fn buffer_bytes(sandbox: &Sandbox) -> u64 {
    buffer_files(sandbox).iter().flat_map(|file| file.metadata()).map(|facts| facts.blocks() * 512).sum()
}

pub fn places(report: &Value) -> Vec<&str> {
    report["gpu"].as_array().unwrap().iter().map(|process| process["buffer"].as_str().unwrap()).collect()
}

pub fn driver_calls(testbed: &Testbed) -> Vec<String> {
    let is_call = |line: &String| ["lock", "checkpoint", "restore", "unlock"].contains(&line.as_str());
    lines(&testbed.path("log/calls")).into_iter().filter(is_call).collect()
}

/// Suspends the fake GPU into a host buffer and leaves it so, as a paused container's is.
pub fn suspended<'a>(testbed: &'a Testbed) -> (Sandbox<'a>, String) {
    let (sandbox, expected) = start_gpu(testbed, "--fake-gpu 32");
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", &format!("{TOGGLE} --skip resume")]).unwrap();
    assert!(buffer_bytes(&sandbox) > 0, "a mapped buffer was removed");
    (sandbox, expected)
}

/// The control file, as the host or the sandbox can change it.
pub struct Control(fs::File);

impl Control {
    pub fn path(sandbox: &Sandbox) -> PathBuf {
        let files = files_in(&own_bundle(sandbox).join("exchange"));
        files.into_iter().find(|file| file.extension().is_some_and(|kind| kind == "control")).unwrap()
    }

    pub fn of(sandbox: &Sandbox) -> Self {
        Self(fs::File::options().read(true).write(true).open(Self::path(sandbox)).unwrap())
    }

    pub fn get(&self, word: usize) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 8 * word as u64).map(|()| u64::from_ne_bytes(bytes)).unwrap()
    }

    pub fn set(&self, word: usize, value: u64) {
        self.0.write_all_at(&value.to_ne_bytes(), 8 * word as u64).unwrap();
    }
}

/// Starts a checkpoint, and returns once the driver has its buffer and waits for /log/hold to go.
pub fn hold_checkpoint(testbed: &Testbed, sandbox: &Sandbox, name: &str) -> std::process::Child {
    fs::write(testbed.path("log/hold"), "").unwrap();
    let mut command = sandbox.checkpoint_command(Tool::Runsnap, &testbed.path(name), &["--leave-running", TOGGLE]);
    let checkpoint = command.spawn().unwrap();
    eventually("the buffer is mapped", || lines(&testbed.path("log/calls")).contains(&"mapped".into()));
    checkpoint
}

/// The output of a shell command in the sandbox.
pub fn run_in(testbed: &Testbed, sandbox: &Sandbox, script: &str) -> String {
    runsnap_integration::succeed(testbed.command(Tool::Runsc, "exec").args([&sandbox.id, "/bin/sh", "-c", script]))
        .unwrap()
}

/// Each GPU has as many MiB free as the file `FAKE_NVML_FREE` says, or else plenty.
pub const NVML: &str = r#"
#include <stdio.h>
#include <stdlib.h>
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetHandleByUUID() { return 0; }
int nvmlDeviceGetMemoryInfo_v2(void *gpu, long *memory) {
    long mib = 1 << 20;
    FILE *file = fopen(getenv("FAKE_NVML_FREE") ?: "", "r");
    if (file) { if (fscanf(file, "%ld", &mib) != 1) mib = 0; fclose(file); }
    memory[3] = mib << 20;
    return 0;
}"#;

/// Gives runsnap on the host the fake driver too, whose memory is in a directory that sandboxes can share.
pub fn with_fake_on_host(mut testbed: Testbed) -> Testbed {
    fs::create_dir(testbed.path("gpu-memory")).unwrap();
    let driver = fake_driver(&testbed, KNOWN_DRIVER);
    compile(&testbed, &format!("driver-{KNOWN_DRIVER}/libnvidia-ml.so.1"), NVML, &["-shared", "-fPIC"]);
    testbed.variables =
        vec![("LD_LIBRARY_PATH".into(), driver), ("FAKE_CUDA_MEMORY".into(), testbed.path("gpu-memory"))];
    testbed
}

/// For a workload with `--allocations`.
pub fn spec_with_pieces(testbed: &Testbed, flags: &str) -> Spec {
    let spec = gpu_spec(testbed, &format!("--fake-gpu 16 {flags}"), KNOWN_DRIVER);
    spec.bind(testbed.path("gpu-memory"), "/gpu-memory", "rw").variable("FAKE_CUDA_MEMORY", "/gpu-memory")
}

pub fn handed_over(report: &Value) -> Vec<u64> {
    report["gpu"].as_array().unwrap().iter().map(|process| number(process, "handed_over_bytes") / MIB).collect()
}

pub fn keepers(testbed: &Testbed) -> Vec<u32> {
    processes(testbed).into_iter().filter(|pid| has_word(*pid, "runsnap-gpu-keeper")).collect()
}

/// The fake cannot tell when exported memory has lost its last user. For when no keeper runs.
pub fn remove_unused_gpu_memory(testbed: &Testbed) {
    let files = files_in(&testbed.path("gpu-memory"));
    let descriptors = processes(testbed).into_iter().flat_map(|pid| files_in(format!("/proc/{pid}/fd").as_ref()));
    let open: Vec<_> = descriptors.flat_map(fs::metadata).map(|facts| (facts.dev(), facts.ino())).collect();
    let is_unused = |file: &&PathBuf| file.metadata().is_ok_and(|facts| !open.contains(&(facts.dev(), facts.ino())));
    files.iter().filter(is_unused).for_each(|file| drop(fs::remove_file(file)));
}
