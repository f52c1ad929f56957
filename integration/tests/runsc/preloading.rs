//! The library gets into every process of a container, however that is started.

use runsnap_integration::{Conversation, Sandbox, Spec, Testbed, Tool, succeed};
use serde_json::json;

use crate::fake_gpu::*;
use crate::support::*;

/// Starts itself in every way that libc has. Each child says what it has, and what it sees.
const STARTER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#define FORKED(call) if (!vfork()) { call; _exit(1); } wait(0)
int main(int count, char **words) {
    if (count > 1) {
        int has = !!dlopen("/dev/.runsnap/librunsnap-preload.so", RTLD_NOW | RTLD_NOLOAD);
        return printf("%d %s %s\n", has, getenv("LD_PRELOAD") ?: "unset", words[count - 1]) < 0;
    }
    char *self = words[0], *child[] = {self, "x", 0}, name[20];
    pid_t pid;
    for (int round = 0; round < 3; round++) {
        if (round == 0) setenv("LD_PRELOAD", "libm.so.6", 1);
        if (round == 1) clearenv();
        for (int number = 0; round == 2 && number < 3000; number++) sprintf(name, "V%d", number), setenv(name, "", 1);
        FORKED(execve(self, child, environ));
        FORKED(execv(self, child));
        FORKED(execvp(self, child));
        FORKED(execvpe(self, child, environ));
        FORKED(execl(self, self, "x", NULL));
        FORKED(execlp(self, self, "1", "2", "3", "4", "5", "6", "x", NULL));
        FORKED(execle(self, self, "1", "2", "3", "x", NULL, environ));
        FORKED(fexecve(open(self, O_RDONLY), child, environ));
        posix_spawn(&pid, self, 0, 0, child, environ), wait(0);
        posix_spawnp(&pid, self, 0, 0, child, environ), wait(0);
        system("/starter x");
        pclose(popen("/starter x", "w"));
    }
    return execl("/no/such", "such", "1", "2", "3", "4", "5", "6", NULL) != -1;
}
"#;

fn idle<'a>(testbed: &'a Testbed, hooks: &str) -> Sandbox<'a> {
    let spec = Spec::workload("").annotate("dev.runsnap.gpu-hooks", hooks);
    testbed.start(Tool::Runsnap, &spec.bind(compile(testbed, "starter", STARTER, &[]), "/starter", "ro")).unwrap()
}

#[test]
fn a_child_has_the_library_and_sees_the_value_that_its_parent_chose() {
    let testbed = testbed();
    let said = run_in(&testbed, &idle(&testbed, "on"), "/starter");
    assert_eq!(said, "1 libm.so.6 x\n".repeat(12) + &"1 unset x\n".repeat(24));
}

#[test]
fn exec_adds_the_library_to_an_environment_of_its_own() {
    let testbed = testbed();
    let process = testbed.path("process.json");
    for (hooks, has) in [("on", "1"), ("off", "0")] {
        let sandbox = idle(&testbed, hooks);
        let exec = |words: &[&str]| succeed(testbed.command(Tool::Runsnap, "exec").args(words)).unwrap();
        assert!(exec(&[&sandbox.id, "/starter", "x"]).starts_with(has));
        let said = exec(&["-env", "LD_PRELOAD=libm.so.6", &sandbox.id, "/starter", "--env", "LD_PRELOAD="]);
        assert!(said.starts_with(&format!("{has} libm.so.6")) && said.ends_with(" LD_PRELOAD=\n"), "{said}");
        let opted_out = ["--env=LD_PRELOAD=", "--env=RUNSNAP_PRELOAD=off", &sandbox.id, "/starter", "x"];
        assert!(exec(&opted_out).starts_with('0'));
        let spec = json!({"args": ["/starter", "x"], "cwd": "/", "env": ["A=1"], "user": {"uid": 0, "gid": 0}});
        std::fs::write(&process, spec.to_string()).unwrap();
        for flag in ["--detach=false", "--detach"] {
            assert!(exec(&[flag, "--process", process.to_str().unwrap(), &sandbox.id]).starts_with(has), "{flag}");
        }
        fails(testbed.command(Tool::Runsnap, "exec").args(["--process=/no/such", &sandbox.id]), 128, &["/no/such"]);
    }
}

#[test]
fn a_worker_with_its_own_preload_and_one_from_exec_take_the_fast_path() {
    let testbed = testbed();
    let mut spec = gpu_spec(&testbed, "", KNOWN_DRIVER);
    spec.0["process"]["args"] = json!(["/usr/bin/env", "LD_PRELOAD=libm.so.6", "/workload", "--fake-gpu", "16"]);
    let ((sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
    let mut exec = testbed.command(Tool::Runsnap, "exec");
    exec.args(["--env=LD_PRELOAD=", &sandbox.id, "/workload", "--fake-gpu", "32"]);
    let mut exec = exec.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut visitor = Conversation::with(&mut exec).unwrap();
    visitor.expect_ready().unwrap();
    assert_eq!(places(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()), ["host", "host"]);
    exec.wait().unwrap();

    // The restore kills the second process, which then cannot give its buffer back.
    let clone = restored(&testbed, &snapshot, &sandbox.bundle, &expected);
    eventually("both buffers are freed", || buffer_bytes(&clone) == 0);
    assert_eq!(status(&clone), "running");
}

#[test]
fn a_container_can_do_without_the_library_only_if_it_says_that_it_shares_nothing() {
    let testbed = testbed();
    let spec = gpu_spec(&testbed, "--fake-gpu 16", KNOWN_DRIVER).variable("RUNSNAP_PRELOAD", "off");
    let ((mut sandbox, expected), snapshot) = (start_spec(&testbed, &spec), testbed.path("snapshot"));
    let message = fails(&mut sandbox.checkpoint_command(Tool::Runsnap, &snapshot, &[TOGGLE]), 128, &[]);
    let said = message + &lines(&testbed.path("log/calls")).concat();
    assert!(said.contains("RUNSNAP_SHARED_GPU_MEMORY=none") && driver_calls(&testbed).is_empty(), "{said}");
    assert_eq!(sandbox.confirm("check").unwrap(), expected);

    let (sandbox, expected) = start_spec(&testbed, &spec.variable(SHARED_MEMORY, "none"));
    assert_eq!(own_fallbacks(&sandbox.snapshot(&snapshot, &[TOGGLE]).unwrap()), ["library_not_loaded"]);
    restored(&testbed, &snapshot, &sandbox.bundle, &expected);
}
