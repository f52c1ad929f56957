//! runsnap: fast, verified snapshots of gVisor sandboxes. docs/architecture.md maps the code.

mod checkpoint;
mod cli;
mod disk;
mod error;
mod facts;
mod gofer;
mod gpu;
mod ranges;
mod restore;
mod runsc;
mod store;
mod sys;
mod workers;

fn main() -> std::process::ExitCode {
    cli::main().into()
}
