//! The command line: runsc's syntax, a file for each verb of ours, and the rest passed on.

mod checkpoint;
mod closer;
mod convert;
mod create;
mod doctor;
mod exec;
mod fork;
mod gated;
mod helpers;
mod hooks;
mod inspect;
mod invocation;
mod manual;
mod output;
mod pod;
mod prepare;
mod prune;
mod replay;
mod restore;
mod resume;
mod rollback;
mod setup;
mod snapshots;
mod start;
mod summary;
mod suspend;
mod transfer;
pub(crate) mod verbs;
mod verify;

use std::ffi::OsString;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::context::Context;
use crate::context::settings::Settings;
use crate::error::ErrorKind;
use crate::gofer::Kind;
use crate::runsc::error_log;
use crate::runsc::flags::Flags;
use invocation::{Invocation, Show};
use verbs::{Cli, Verb, boolean};

const EXIT_USAGE: u8 = 2;
const EXIT_DAMAGED: u8 = 120;
const EXIT_INCOMPATIBLE: u8 = 121;
const EXIT_WORKLOAD_STUCK: u8 = 122;
/// What runsc exits with on any failure.
const EXIT_FAILED: u8 = 128;

/// Returns the exit status.
pub fn main() -> u8 {
    let mut words = std::env::args_os();
    let (program, words) = (words.next().unwrap_or_default(), words.collect::<Vec<_>>());
    let outcome = helpers::run(&program, &words).unwrap_or_else(|| {
        let settings = Settings::of_this_program()?;
        // First, so that the caller's own win.
        let words = [settings.runsc_flags(), words.clone()].concat();
        let (globals, rest) = Flags::parse_global(&words);
        let (context, verb) =
            (Context::new(settings.with_runsc_flags(globals.words())), rest.first().map(|verb| verb.to_string_lossy()));
        let invocation = Invocation { context, words: &words, globals: &globals, verb: &verb.unwrap_or_default() };
        let status = dispatch(&invocation, rest).unwrap_or_else(|error| fail(&error, &words));
        let _ = closer::leave_gpu_to_helper(&invocation.context);
        Ok(status)
    });
    outcome.unwrap_or_else(|error| fail(&error, &words))
}

fn fail(error: &anyhow::Error, words: &[OsString]) -> u8 {
    let (globals, rest) = Flags::parse_global(words);
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        let _ = usage.print();
        if !usage.use_stderr() {
            return 0;
        }
    }
    output::report_failure(error, verbs::has_json_flag(rest));
    let message = format!("runsnap: {}", output::message_of(error));
    if let Some(log) = globals.value("log").and_then(error_log::open) {
        error_log::append(log, &message);
    }
    if error.is::<clap::Error>() {
        return EXIT_USAGE;
    }
    output::print_error(&message);
    match ErrorKind::of(error) {
        ErrorKind::Damaged => EXIT_DAMAGED,
        ErrorKind::Incompatible => EXIT_INCOMPATIBLE,
        ErrorKind::WorkloadStuck => EXIT_WORKLOAD_STUCK,
        _ => EXIT_FAILED,
    }
}

fn dispatch(invocation: &Invocation, rest: &[OsString]) -> Result<u8> {
    if invocation.globals.is_set("version") {
        // Container engines read runsc's lines, so those come first.
        let _ = invocation.runsc().map(|runsc| std::process::Command::new(runsc.path()).arg("--version").status());
        return output::print(&format!("runsnap version {}", env!("CARGO_PKG_VERSION")));
    }
    let [_, words @ ..] = rest else { return output::print(&Cli::command().render_help().to_string()) };
    if ["create", "run", "resume", "delete"].contains(&invocation.verb) {
        crate::api::sweep(&invocation.context);
    }
    if let Some(status) = pod::intercept(invocation, words)? {
        return Ok(status);
    }
    match invocation.verb {
        "create" | "run" => create::run(invocation, words),
        "exec" => exec::run(invocation, words),
        "kill" | "pause" | "update" | "port-forward" => gated::run(invocation, words),
        "delete" => gated::delete(invocation, words),
        "start" => start::run(invocation, words),
        "resume" => resume::run(invocation, words),
        verb if Verb::has_subcommand(verb) => run_parsed(invocation, verbs::parse(verb, words)?),
        _ => invocation.pass_on(),
    }
}

/// `flags` are those that go to runsc.
fn run_parsed(invocation: &Invocation, (verb, flags): (Verb, Flags)) -> Result<u8> {
    match verb {
        Verb::Checkpoint(arguments) => checkpoint::run(invocation, Kind::Sandbox, arguments, flags),
        Verb::Fscheckpoint(arguments) => checkpoint::run(invocation, Kind::Filesystem, arguments, flags),
        Verb::Restore(arguments) => restore::run(invocation, arguments, flags),
        Verb::Fork(arguments) => fork::run(invocation, arguments),
        Verb::Rollback(arguments) => rollback::run(invocation, arguments),
        Verb::Snapshots(arguments) => snapshots::run(invocation, &arguments),
        Verb::Prune(arguments) => prune::run(invocation, arguments),
        Verb::Suspend(arguments) => suspend::run(invocation, arguments),
        Verb::Suspended(arguments) => suspend::list(invocation, &arguments),
        Verb::Inspect(arguments) => inspect::run(invocation, &arguments),
        Verb::Verify(arguments) => verify::run(invocation, &arguments),
        Verb::Replay(arguments) => replay::run(invocation, arguments),
        Verb::Import(arguments) => convert::import(invocation, arguments),
        Verb::Export(arguments) => convert::export(invocation, &arguments),
        Verb::Push(arguments) => transfer::push(invocation, &arguments),
        Verb::Pull(arguments) => transfer::pull(invocation, &arguments),
        Verb::Setup(arguments) => setup::run(invocation, arguments),
        Verb::Prepare(arguments) => prepare::run(invocation, arguments),
        Verb::Doctor(arguments) => doctor::run(invocation, arguments),
        Verb::Hooks(arguments) => hooks::run(&arguments),
        Verb::Completions(arguments) => manual::completions(&arguments),
        Verb::Man(arguments) => manual::man(&arguments),
        Verb::Create | Verb::Run | Verb::Resume(_) => invocation.pass_on(),
    }
}
