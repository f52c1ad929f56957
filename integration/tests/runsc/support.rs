use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, build_directory, files_in};
use serde_json::Value;

pub const KNOWN_DRIVER: &str = "580.178.04";
pub const MIB: u64 = 1 << 20;

pub fn testbed() -> Testbed {
    Testbed::new().unwrap()
}

pub fn start<'a>(testbed: &'a Testbed, flags: &str) -> Sandbox<'a> {
    testbed.start(Tool::Runsnap, &Spec::workload(flags)).unwrap()
}

pub fn status(sandbox: &Sandbox) -> String {
    sandbox.state().unwrap()["status"].as_str().unwrap().into()
}

pub fn number(report: &Value, field: &str) -> u64 {
    report[field].as_u64().unwrap_or_else(|| panic!("no {field} in {report}"))
}

/// Restores the snapshot, and checks that the workload answers as it did before.
pub fn restored<'a>(testbed: &'a Testbed, snapshot: &Path, bundle: &Path, expected: &str) -> Sandbox<'a> {
    let mut sandbox = testbed.restore(Tool::Runsnap, snapshot, bundle, &[]).unwrap();
    assert_eq!(sandbox.confirm("check").unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors())), expected);
    sandbox
}

/// Checks the exit status and that the message has all the words, and returns the message.
#[track_caller]
pub fn fails(command: &mut Command, status: i32, words: &[&str]) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in {message:?}");
    message
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never came true: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn packs(snapshot: &Path) -> Vec<PathBuf> {
    files_in(snapshot).into_iter().filter(|file| file.extension().is_some_and(|kind| kind == "pack")).collect()
}

pub fn largest_pack(snapshot: &Path) -> (PathBuf, u64) {
    packs(snapshot)
        .into_iter()
        .map(|pack| (pack.clone(), pack.metadata().unwrap().len()))
        .max_by_key(|(_, len)| *len)
        .unwrap()
}

pub fn flip_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

/// Mounts a file system inside the testbed, which unmounts it.
pub fn mount(testbed: &Testbed, kind: &str, options: &str) -> PathBuf {
    let point = testbed.path(kind);
    fs::create_dir(&point).unwrap();
    nix::mount::mount(Some(kind), &point, Some(kind), nix::mount::MsFlags::empty(), Some(options)).unwrap();
    point
}

/// A directory with the fake driver under the name of that version.
pub fn fake_driver(testbed: &Testbed, version: &str) -> PathBuf {
    let (directory, name) = (testbed.path(&format!("driver-{version}")), format!("libcuda.so.{version}"));
    if fs::create_dir(&directory).is_ok() {
        fs::copy(build_directory().join("examples/libfake_cuda.so"), directory.join(&name)).unwrap();
        std::os::unix::fs::symlink(name, directory.join("libcuda.so.1")).unwrap();
    }
    directory
}

/// Binds a directory at /log, and returns the host's path of /log/calls.
pub fn with_log(testbed: &Testbed, spec: Spec) -> (Spec, PathBuf) {
    let directory = testbed.path("log");
    fs::create_dir_all(&directory).unwrap();
    (spec.bind(&directory, "/log", "rw"), directory.join("calls"))
}

pub fn lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect()
}
