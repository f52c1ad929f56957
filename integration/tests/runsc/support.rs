use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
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

/// Without any addition, so that plain runsc can restore it with the same bundle.
pub fn start_bare<'a>(testbed: &'a Testbed, flags: &str) -> Sandbox<'a> {
    testbed.start(Tool::Runsnap, &Spec::workload(flags).variable("RUNSNAP_PRELOAD", "off")).unwrap()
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

/// Checks that a container did not start, and that these words give the reason.
#[track_caller]
pub fn did_not_start(outcome: anyhow::Result<Sandbox>, words: &str) {
    let message = outcome.err().expect("the container started").to_string();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never came true: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The same without sleeping, for a moment that soon passes.
#[track_caller]
pub fn spin_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never came true: {what}");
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

/// As a disk does it, which leaves the file's time alone.
pub fn rot(path: &Path, offset: u64) {
    let time = path.metadata().unwrap().modified().unwrap();
    flip_bit(path, offset);
    fs::File::open(path).unwrap().set_modified(time).unwrap();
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
        ["libcuda.so.1", "libcuda.so"]
            .iter()
            .for_each(|link| std::os::unix::fs::symlink(&name, directory.join(link)).unwrap());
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

pub fn signal(pid: u32, signal: Signal) {
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal);
}

/// Whether a process's command line has that word.
pub fn has_word(pid: u32, word: &str) -> bool {
    fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|line| line.split(|byte| *byte == 0).any(|found| found == word.as_bytes()))
}

pub fn children(pid: u32) -> Vec<u32> {
    let threads = files_in(Path::new(&format!("/proc/{pid}/task")));
    let lists: String = threads.iter().flat_map(|thread| fs::read_to_string(thread.join("children"))).collect();
    lists.split_whitespace().flat_map(str::parse).collect()
}

/// The processes that were started with this testbed's `--root`.
pub fn processes(testbed: &Testbed) -> Vec<u32> {
    let pids = files_in(Path::new("/proc")).into_iter().filter_map(|entry| entry.file_name()?.to_str()?.parse().ok());
    pids.filter(|pid| has_word(*pid, &testbed.globals[0])).collect()
}

pub fn gofers(testbed: &Testbed) -> Vec<u32> {
    processes(testbed).into_iter().filter(|pid| has_word(*pid, "runsc-checkpointgofer")).collect()
}

/// Fails the test instead of hanging it.
#[track_caller]
pub fn exit_code(child: &mut std::process::Child) -> Option<i32> {
    eventually("the command ends", || child.try_wait().unwrap().is_some());
    child.wait().unwrap().code()
}

/// Changes a manifest, and gives it the right checksum again.
pub fn edit_manifest(snapshot: &Path, edit: impl FnOnce(&mut Value)) {
    let path = snapshot.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().shift_remove("checksum");
    edit(&mut manifest);
    let rest = format!("\",{}", &manifest.to_string()[1..]);
    fs::write(path, format!("{{\n  \"checksum\": \"{}{rest}", blake3::hash(rest.as_bytes()))).unwrap();
}

pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&runsnap_integration::succeed(command.arg("--json")).unwrap()).unwrap()
}

/// The kinds of a report's fallbacks, each of which must have a cause and a remedy.
pub fn fallbacks(report: &Value) -> Vec<&str> {
    let listed = report["fallbacks"].as_array().unwrap_or_else(|| panic!("no fallbacks in {report}"));
    assert!(listed.iter().all(|one| ["cause", "remedy"].iter().all(|field| one[field].as_str() > Some(""))));
    listed.iter().map(|one| one["kind"].as_str().unwrap()).collect()
}

/// The same without what depends on the state of the machine.
pub fn own_fallbacks(report: &Value) -> Vec<&str> {
    fallbacks(report).into_iter().filter(|kind| *kind != "no_huge_pages").collect()
}

/// A detached restore that waits for its end, with its report.
pub fn restored_with_report<'a>(
    testbed: &'a Testbed,
    command: &mut Command,
    snapshot: &Path,
    bundle: &Path,
) -> (Sandbox<'a>, Value) {
    command.args(["--detach", "--json", "--image-path"]).arg(snapshot);
    let mut clone = testbed.launch_command(command, bundle).unwrap().launched().unwrap();
    let report = serde_json::from_str(&clone.read().unwrap()).unwrap();
    (clone, report)
}

/// Builds a C program in the testbed.
pub fn compile(testbed: &Testbed, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let (program, file) = (testbed.path(name), testbed.path(&format!("{name}.c")));
    fs::write(&file, source).unwrap();
    runsnap_integration::succeed(Command::new("gcc").arg("-o").args([&program, &file]).args(flags)).unwrap();
    program
}

/// Writes a shell script that can be run at once.
pub fn write_script(path: &Path, body: &str) {
    // By another process: a file that we have open for writing cannot be run while a thread's new child has it too.
    let draft = path.with_added_extension("draft");
    fs::write(&draft, format!("#!/bin/sh\n{body}\n")).unwrap();
    runsnap_integration::succeed(Command::new("install").args([&draft, path])).unwrap();
    fs::remove_file(draft).unwrap();
}

/// A runsc that first runs `steps` if its arguments have that word. They find the real one in `$runsc`.
pub fn runsc_with_detour(testbed: &Testbed, word: &str, steps: &str) -> PathBuf {
    let (path, real) = (testbed.path("detour-runsc"), testbed.runsc.canonicalize().unwrap());
    let detour = format!(r#"case " $* " in *" {word}"[\ =]*) {steps};; esac"#);
    write_script(&path, &format!(r#"runsc={}; {detour}; exec "$runsc" "$@""#, real.display()));
    if !testbed.path("gvisor-bin").exists() {
        std::os::unix::fs::symlink(real.with_file_name("gvisor-bin"), testbed.path("gvisor-bin")).unwrap();
    }
    path
}

/// Makes system calls fail for the command and all that it starts: always, or if an argument has that value.
#[allow(unsafe_code)]
pub fn refuse_calls(command: &mut Command, calls: &[i64], argument: Option<(u8, u64)>, errno: i32) {
    use seccompiler::*;
    let condition = |(index, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
    let rules = Vec::from_iter(argument.map(|argument| SeccompRule::new(vec![condition(argument).unwrap()]).unwrap()));
    let rules = calls.iter().map(|call| (*call, rules.clone())).collect();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), TargetArch::x86_64);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    // SAFETY: applying a filter makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || apply_filter(&program).map_err(|_| std::io::Error::last_os_error())) };
}
