//! GPU memory that processes share, on the fake. The driver would checkpoint it, and never restore it.

use std::process::Command;

use runsnap_integration::{Conversation, Sandbox, Testbed, Tool, succeed};

use crate::fake_gpu::*;
use crate::support::*;

/// Driver calls, separated by semicolons. `$` stands for the last result that was not zero.
fn make_calls(workload: &mut Conversation, prefix: &str, calls: &str, last: &mut String) {
    for call in calls.split("; ") {
        let answer = workload.confirm(&format!("{prefix} {}", call.replace('$', last))).unwrap();
        if answer != "ok 0" && !call.starts_with("cuIpcGet") && !call.starts_with("cuMemExport") {
            *last = answer[3..].into();
        }
    }
}

/// Returns what the drop-in said.
fn refusal(testbed: &Testbed, sandbox: &mut Sandbox, expected: &str) -> String {
    let (log, snapshot) = (testbed.path("log/calls"), testbed.path("refused"));
    std::fs::write(&log, "").unwrap();
    fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[TOGGLE]), 128, &[]);
    assert_eq!((driver_calls(testbed), snapshot.exists()), (vec![], false), "something was locked");
    assert_eq!((status(sandbox).as_str(), sandbox.confirm("check").unwrap().as_str()), ("running", expected));
    std::fs::read_to_string(log).unwrap()
}

#[test]
fn each_kind_is_refused_before_the_lock_for_as_long_as_it_lasts() {
    let testbed = testbed();
    let (mut sandbox, expected) = start_spec(&testbed, &gpu_spec(&testbed, "--fake-gpu 16", DRIVER_595));
    let kinds = [
        ("cuMemAllocManaged out 4096 1", "managed memory", "cuMemFree_v2 $"),
        ("cuMemAllocManaged out 4096 1; cuMemAllocManaged out 8 1", "managed memory", "cuDevicePrimaryCtxReset_v2 0"),
        ("cuIpcOpenMemHandle_v2 out", "has opened", "cuIpcCloseMemHandle $"),
        ("cuMemAlloc_v2 out; cuIpcGetMemHandle out $; cuIpcGetMemHandle out $", "has exported", "cuMemFree_v2 $"),
        ("cuMemImportFromShareableHandle out", "has imported", "cuMemRelease $"),
        (
            "cuMemImportFromShareableHandle out; cuMemMap 8192 4096 0 $; cuMemRelease $",
            "has imported",
            "cuMemUnmap 8192 4096",
        ),
        ("cuMemPoolImportFromShareableHandle out", "has imported", "cuMemPoolDestroy $"),
        ("cuMemCreate out; cuMemExportToShareableHandle out $ 8", "fabric handle", "cuMemRelease $"),
        ("cuMulticastCreate out", "multicast", "cuMemRelease $"),
    ];
    for (number, (make, words, undo)) in kinds.into_iter().enumerate() {
        let (prefixes, mut last) = (["cuda dlsym", "cuda proc"], String::new());
        make_calls(&mut sandbox, prefixes[number % 2], make, &mut last);
        let said = refusal(&testbed, &mut sandbox, &expected);
        assert!(said.contains("process 1 (workload) ") && said.contains(words), "{make}: {said}");
        make_calls(&mut sandbox, prefixes[number / 2 % 2], undo, &mut last);
        sandbox.snapshot(&testbed.path(&number.to_string()), &["--leave-running", TOGGLE]).unwrap();
    }
    restored(&testbed, &testbed.path("8"), &sandbox.bundle, &expected);
}

#[test]
fn both_processes_are_named_and_an_exporter_alone_is_saved() {
    let testbed = testbed();
    let (mut sandbox, expected) = start_gpu(&testbed, "--fake-gpu 16 --child=--fake-gpu,16");
    let mut last = String::new();
    make_calls(&mut sandbox, "cuda proc", "cuMemAlloc_v2 out; cuIpcGetMemHandle out $", &mut last);
    make_calls(&mut sandbox, "child cuda proc", "cuIpcOpenMemHandle_v2 out", &mut last);
    let said = refusal(&testbed, &mut sandbox, &expected);
    assert!(said.contains("process 1 (workload) has exported") && said.contains("(workload) has opened"), "{said}");
    make_calls(&mut sandbox, "child cuda proc", "cuIpcCloseMemHandle $", &mut last);
    sandbox.snapshot(&testbed.path("snapshot"), &[TOGGLE]).unwrap();
    restored(&testbed, &testbed.path("snapshot"), &sandbox.bundle, &expected);
}

fn start_sharing<'a>(testbed: &'a Testbed, fault: &str) -> (Sandbox<'a>, String) {
    start_spec(testbed, &spec_with_pieces(testbed, SHARING).variable("FAKE_CUDA_FAULT", fault))
}

#[test]
fn shared_pieces_are_stored_once_and_stay_shared_and_their_handles_still_open() {
    let testbed = with_fake_on_host(testbed());
    let (mut sandbox, expected) = start_sharing(&testbed, "");
    for name in ["first", "second"] {
        let snapshot = testbed.path(name);
        let report = sandbox.snapshot(&snapshot, &[TOGGLE, "--leave-running"]).unwrap();
        // Each has made a slab of 2 MiB, and 4 and 16 MiB. The parent has 2 more.
        assert_eq!((handed_over(&report), own_fallbacks(&report)), (vec![46, 46], vec![]), "{report}");
        assert_eq!(testbed.report("inspect", &snapshot).unwrap()["streams"]["gpu-memory"], 46 * MIB);
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
        sandbox = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    }
}

#[test]
fn shared_pieces_are_refused_without_a_hand_over_and_stay_shared_after_one_that_fails() {
    let testbed = with_fake_on_host(testbed());
    let snapshot = testbed.path("snapshot");
    for (in_sandbox, on_host) in [("", "init:100"), ("second-lock:600", ""), ("checkpoint:2", ""), ("", "read:719")] {
        let (mut sandbox, expected) = start_sharing(&testbed, in_sandbox);
        fails(
            sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[TOGGLE]).env("FAKE_CUDA_FAULT", on_host),
            128,
            &[],
        );
        assert_eq!(sandbox.confirm("check").unwrap(), expected, "{in_sandbox} {on_host}");
    }
    assert!(lines(&testbed.path("log/calls")).iter().any(|line| line.contains("which needs a hand-over")));
}

/// It is a plug-in, so its libcuda is not among the program's own libraries.
const LINKED: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
typedef struct { char bytes[64]; } Handle;
int cuIpcOpenMemHandle_v2(void **, Handle, int);
void fake_start(void *, size_t);
void start(void) {
    void *pointer; char command[999];
    fake_start(calloc(16 << 20, 1), 16 << 20);
    if (!dlsym(RTLD_DEFAULT, "cuMemMap")) exit(7);
    if (cuIpcOpenMemHandle_v2(&pointer, (Handle){}, 1)) exit(9);
    sprintf(command, "%s --toggle --pid %d", getenv("TOOL"), getpid());
    exit(system(command) >> 8);
}
"#;
const HOST: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
int main(int count, char **words) {
    if (dlsym(RTLD_DEFAULT, "cuGetProcAddress") || !dlerror() || !dlsym(RTLD_NEXT, "puts")) return 8;
    ((void (*)(void))dlsym(dlopen(words[1], RTLD_NOW | RTLD_LOCAL), "start"))();
}
"#;

#[test]
fn a_call_that_the_linker_binds_is_seen_too_and_no_driver_is_pretended() {
    let testbed = testbed();
    let (hooks, driver) = (testbed.path("hooks"), fake_driver(&testbed, KNOWN_DRIVER));
    succeed(testbed.command(Tool::Runsnap, "hooks").arg(&hooks)).unwrap();
    let plugin = compile(
        &testbed,
        "plugin",
        LINKED,
        &["-shared", "-fPIC", &format!("-L{}", driver.display()), "-l:libcuda.so.1"],
    );
    let mut host = Command::new(compile(&testbed, "host", HOST, &[]));
    host.arg(plugin).env("LD_PRELOAD", hooks.join("librunsnap-preload.so")).env("LD_LIBRARY_PATH", driver);
    fails(host.env("TOOL", hooks.join("cuda-checkpoint")), 1, &["(host) has opened another's GPU memory"]);
}
