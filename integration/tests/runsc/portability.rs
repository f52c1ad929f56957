//! The in-sandbox programs meet other people's images.

use std::path::{Path, PathBuf};
use std::process::Command;

use runsnap_integration::{Spec, Testbed, Tool, succeed};

use crate::support::*;

const PROGRAM: &str = r#"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    char *page = mmap(0, 1 << 24, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    memcpy(page, "started", 7 + count);
    puts(page);
    if (getpid() < 1 || system("exit 7") != 7 << 8) return 1;
    return munmap(page, 1 << 24) || mmap(0, 0, 3, MAP_PRIVATE, -1, 0) != MAP_FAILED || !errno;
}
"#;

fn hooks(testbed: &Testbed) -> PathBuf {
    succeed(testbed.command(Tool::Runsnap, "hooks").arg(testbed.path("hooks"))).unwrap();
    testbed.path("hooks")
}

#[test]
fn the_library_stops_no_kind_of_program() {
    let testbed = testbed();
    stops_no_kind_of_program(&testbed, &hooks(&testbed).join("librunsnap-preload.so"));
}

pub fn stops_no_kind_of_program(testbed: &Testbed, library: &Path) {
    let (source, program) = (testbed.path("main.c"), testbed.path("main"));
    std::fs::write(&source, PROGRAM).unwrap();
    for (compiler, flag) in [
        ("gcc", "-O0"),
        ("gcc", "-static"),
        ("gcc", "-fsanitize=address"),
        ("musl-gcc", "-O0"),
        ("musl-gcc", "-static"),
    ] {
        succeed(Command::new(compiler).args([flag, "-fno-builtin", "-o"]).args([&program, &source])).unwrap();
        let output = Command::new(&program).env("LD_PRELOAD", library).output().unwrap();
        assert!(
            output.status.success() && output.stdout == b"started\n" && output.stderr.is_empty(),
            "{compiler} {flag}: {output:?}"
        );
    }
}

#[test]
fn both_programs_run_on_glibc_2_28() {
    let testbed = testbed();
    let glibc = PathBuf::from(std::env::var_os("RUNSNAP_OLD_GLIBC").expect("scripts/test sets RUNSNAP_OLD_GLIBC"));
    let hooks = hooks(&testbed);
    let mut command = Command::new(glibc.join("ld-2.28.so"));
    command.arg("--library-path").arg(&glibc).arg(hooks.join("cuda-checkpoint")).arg("--help");
    let output =
        command.env("LD_PRELOAD", hooks.join("librunsnap-preload.so")).env("LD_BIND_NOW", "1").output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("--toggle"));
}

#[test]
fn the_users_own_preload_is_kept_across_fork_and_exec() {
    let testbed = testbed();
    let own = ["/usr/lib/x86_64-linux-gnu/libm.so.6", "/usr/lib64/libm.so.6"]
        .into_iter()
        .find(|path| Path::new(path).exists())
        .unwrap();
    let script = "grep -o -e libm.so -e librunsnap-preload /proc/self/maps | sort -u | xargs; sleep 100";
    let spec =
        Spec::new(&["/bin/sh", "-c", script]).variable("LD_PRELOAD", own).annotate("dev.runsnap.gpu-hooks", "on");
    let mut sandbox = testbed.launch(Tool::Runsnap, "run", &testbed.bundle(&spec).unwrap(), &["--detach"]).unwrap();
    assert_eq!(sandbox.read().unwrap(), "libm.so librunsnap-preload");
}
