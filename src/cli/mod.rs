//! The command line: runsc's syntax, a file for each verb of ours, and the rest passed on.

mod checkpoint;
mod convert;
mod create;
mod doctor;
mod exec;
mod gated;
mod helpers;
mod hooks;
mod inspect;
mod manual;
mod observe;
mod output;
mod prepare;
mod replay;
mod restore;
mod resume;
mod setup;
mod start;
mod summary;
mod transfer;
pub(crate) mod verbs;
mod verify;

use std::ffi::OsString;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::context::settings;
use crate::context::watchdog;
use crate::error::{self, EXIT_USAGE};
use crate::gofer::Kind;
use crate::runsc::flags::Flags;
use crate::runsc::{self, Runsc, wrapper};
use crate::sys::threads::Background;
use verbs::{Cli, Verb, boolean};

/// A whole command line.
struct Invocation<'a> {
    words: &'a [OsString],
    globals: &'a Flags,
}

impl Invocation<'_> {
    fn runsc(&self) -> Result<Runsc> {
        Runsc::find(self.globals.clone())
    }

    fn pass_on(&self) -> Result<u8> {
        self.pass_on_with(None)
    }

    /// With one more global switch.
    fn pass_on_with(&self, switch: Option<&str>) -> Result<u8> {
        let added = switch.map(|name| OsString::from(format!("--{name}")));
        Err(wrapper::hand_over(&self.runsc()?, &[added.as_slice(), self.words].concat()))
    }

    /// Until the result is dropped, a stall ends the command. This starts its first thread.
    fn watch(&self) -> Result<Background<()>> {
        crate::sys::files::grow_descriptor_table();
        let globals = self.globals.clone();
        watchdog::start(move |error| std::process::exit(fail(&error, &globals).into()))
    }
}

/// Returns the exit status.
pub fn main() -> u8 {
    let mut words = std::env::args_os();
    let (program, words) = (words.next().unwrap_or_default(), words.collect::<Vec<_>>());
    let outcome = helpers::run(&program, &words).unwrap_or_else(|| {
        settings::load()?;
        // First, so that the caller's own win.
        let words: Vec<_> =
            settings::words("runsc_flags").into_iter().map(OsString::from).chain(words.clone()).collect();
        let (globals, rest) = Flags::parse_global(&words);
        Ok(dispatch(&Invocation { words: &words, globals: &globals }, rest)
            .unwrap_or_else(|error| fail(&error, &globals)))
    });
    outcome.unwrap_or_else(|error| fail(&error, &Flags::parse_global(&words).0))
}

fn fail(error: &anyhow::Error, globals: &Flags) -> u8 {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        let _ = usage.print();
        if !usage.use_stderr() {
            return 0;
        }
    }
    let usage =
        error.is::<clap::Error>().then(|| error.to_string().lines().take_while(|line| !line.is_empty()).collect());
    let message = format!("runsnap: {}", usage.unwrap_or_else(|| format!("{error:#}")));
    if let Some(log) = globals.value("log").and_then(runsc::open_log) {
        runsc::log_error(log, &message);
    }
    if error.is::<clap::Error>() {
        return EXIT_USAGE;
    }
    output::print_error(&message);
    error::exit_status(error)
}

fn dispatch(invocation: &Invocation, rest: &[OsString]) -> Result<u8> {
    if invocation.globals.is_set("version") {
        // Container engines read runsc's lines, so those come first.
        let _ = invocation.runsc().map(|runsc| std::process::Command::new(runsc.path()).arg("--version").status());
        return output::print(&format!("runsnap version {}", env!("CARGO_PKG_VERSION")));
    }
    let [verb, words @ ..] = rest else { return output::print(&Cli::command().render_help().to_string()) };
    let verb = verb.to_string_lossy();
    if ["create", "run", "restore", "checkpoint", "resume", "delete"].contains(&&*verb) {
        runsc::job::sweep_jobs();
        crate::gpu::sweep_bundles();
    }
    match &*verb {
        verb @ ("create" | "run") => create::run(invocation, verb, words),
        "exec" => exec::run(invocation, words),
        verb @ ("kill" | "pause" | "update" | "port-forward") => gated::run(invocation, verb, words),
        "start" => start::run(invocation, words),
        "resume" => resume::run(invocation, words),
        verb if Verb::has_subcommand(verb) => match verbs::parse(verb, words)? {
            (Verb::Checkpoint(arguments), flags) => checkpoint::run(invocation, Kind::Sandbox, arguments, flags),
            (Verb::Fscheckpoint(arguments), flags) => checkpoint::run(invocation, Kind::Filesystem, arguments, flags),
            (Verb::Restore(arguments), flags) => restore::run(invocation, arguments, flags),
            (verb, _) => invocation.watch().and_then(|_watchdog| run_own(invocation, verb)),
        },
        _ => invocation.pass_on(),
    }
}

/// The verbs that runsc does not have.
fn run_own(invocation: &Invocation, verb: Verb) -> Result<u8> {
    match verb {
        Verb::Inspect(arguments) => inspect::run(&arguments),
        Verb::Verify(arguments) => verify::run(&arguments),
        Verb::Replay(arguments) => replay::run(&arguments),
        Verb::Import(arguments) => convert::import(&arguments),
        Verb::Export(arguments) => convert::export(&arguments),
        Verb::Push(arguments) => transfer::push(&arguments),
        Verb::Pull(arguments) => transfer::pull(&arguments),
        Verb::Setup(arguments) => setup::run(invocation, &arguments),
        Verb::Prepare(arguments) => prepare::run(invocation, arguments),
        Verb::Doctor(arguments) => doctor::run(invocation, &arguments),
        Verb::Hooks(arguments) => hooks::run(&arguments),
        Verb::Completions(arguments) => manual::completions(&arguments),
        Verb::Man(arguments) => manual::man(&arguments),
        Verb::Checkpoint(_) | Verb::Fscheckpoint(_) | Verb::Restore(_) | Verb::Create | Verb::Run | Verb::Resume => {
            invocation.pass_on()
        }
    }
}
