//! Builds the in-sandbox programs, for the binary to embed, so that one `cargo install`
//! delivers everything.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// The GPU hooks must load on glibc 2.28, where threads and `dlopen` are in libraries of their own.
const GPU_LIBRARIES: [&str; 4] = ["-Wl,--no-as-needed", "-l:libdl.so.2", "-l:libpthread.so.0", "-lc"];
const HOOKS: &str = "runsc-hooks/src/lib.rs";

fn main() {
    println!("cargo::rerun-if-changed=runsc-hooks");
    build(HOOKS, "tool", "bin", &[&["-Wl,--wrap=__libc_start_main"], &GPU_LIBRARIES[..]].concat());
    // Our own calls of `memcpy` must not be bound to whatever else is preloaded.
    build(HOOKS, "preload", "cdylib", &[&["-Wl,-Bsymbolic"], &GPU_LIBRARIES[..]].concat());
    // Each segment costs every program's start under gVisor a quarter of a millisecond.
    build(HOOKS, "clones", "cdylib", &["-Wl,-Bsymbolic,-z,norelro,-z,noseparate-code", "-nostartfiles", "-lc"]);
    build("runsc-hooks/sockets.rs", "sockets", "bin", &["-nostdlib", "-static", "-no-pie"]);
}

fn build(source: &str, program: &str, crate_type: &str, linker_flags: &[&str]) {
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(program);
    let rustc = env::var_os("RUSTC").expect("cargo sets RUSTC");
    // Under `cargo clippy` the wrapper is clippy's driver, so these configurations get linted too.
    let mut command = match env::var_os("CLIPPY_ARGS").and_then(|_| clippy_driver()) {
        Some(driver) => {
            let mut command = Command::new(driver);
            command.args(["-Dwarnings", "-Dclippy::undocumented_unsafe_blocks"]);
            command
        }
        None => Command::new(rustc),
    };
    command
        .args([source, "--crate-name=runsc_hooks", "--edition=2024", "--crate-type", crate_type])
        .args(["--target=x86_64-unknown-linux-gnu", "--cfg", &format!("program=\"{program}\"")])
        .args(["-Copt-level=3", "-Cpanic=abort", "-Clto", "-Ccodegen-units=1", "-Cstrip=symbols"])
        // One undefined symbol in a preloaded library would stop every program.
        .args(["-Wl,-z,defs"].iter().chain(linker_flags).map(|flag| format!("-Clink-arg={flag}")))
        .arg("-o")
        .arg(output);
    assert!(command.status().expect("cannot run rustc").success(), "cannot build the in-sandbox {program}");
}

fn clippy_driver() -> Option<PathBuf> {
    let driver = PathBuf::from(env::var_os("RUSTC")?).with_file_name("clippy-driver");
    Command::new(&driver).arg("--version").output().is_ok().then_some(driver)
}
