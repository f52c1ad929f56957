//! The command line: runsc's syntax, a file for each verb of ours, and the rest passed on.

mod checkpoint;
mod create;
mod helpers;
mod hooks;
mod inspect;
mod output;
mod replay;
mod restore;
mod resume;
mod verify;

use std::ffi::OsString;
use std::fs::OpenOptions;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::{self, EXIT_USAGE};
use crate::runsc::flags::Flags;
use crate::runsc::{self, Runsc, wrapper};

const EXAMPLES: &str = "\
Any other verb, and runsc's global flags before the verb, go to runsc unchanged. runsc is found
through RUNSNAP_RUNSC or PATH.

Examples:
  runsnap run --detach --bundle /srv/bundle server
  runsnap checkpoint --image-path ./snapshot server
  runsnap restore --image-path ./snapshot --bundle /srv/bundle --detach clone
  runsnap verify ./snapshot";

/// Fast, verified snapshots of gVisor sandboxes, GPU state included
#[derive(Parser)]
#[command(name = "runsnap", version, after_help = EXAMPLES, args_override_self = true, disable_help_subcommand = true)]
#[command(override_usage = "runsnap [runsc's global flags] <COMMAND>")]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Snapshot a running or paused container
    Checkpoint(checkpoint::Arguments),
    /// Start a container from a snapshot or a stock image
    Restore(restore::Arguments),
    /// runsc's `create`, with the GPU hooks added to a spec that has GPUs
    Create,
    /// runsc's `run`, likewise
    Run,
    /// runsc's `resume`, then frees the GPU buffer of a checkpoint
    Resume,
    /// Describe a snapshot
    Inspect(output::SnapshotArguments),
    /// Check every byte of a snapshot
    Verify(output::SnapshotArguments),
    /// Load a snapshot into memory with no sandbox, to measure the storage's restore speed
    Replay(replay::Arguments),
    /// Write out the cuda-checkpoint drop-in and the preload library, for use outside a sandbox
    Hooks(hooks::Arguments),
}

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
        Err(wrapper::hand_over(&self.runsc()?, self.words))
    }
}

/// Returns the exit status.
pub fn main() -> u8 {
    let mut words = std::env::args_os();
    let (program, words) = (words.next().unwrap_or_default(), words.collect::<Vec<_>>());
    let (globals, rest) = Flags::parse_global(&words);
    let outcome = helpers::run(&program, &words)
        .unwrap_or_else(|| dispatch(&Invocation { words: &words, globals: &globals }, rest));
    outcome.unwrap_or_else(|error| {
        if let Some(usage) = error.downcast_ref::<clap::Error>() {
            let _ = usage.print();
            return if usage.use_stderr() { EXIT_USAGE } else { 0 };
        }
        let message = format!("runsnap: {error:#}");
        output::complain(&message);
        if let Some(Ok(log)) = globals.value("log").map(|path| OpenOptions::new().append(true).create(true).open(path))
        {
            runsc::log_error(log, &message);
        }
        error::exit_status(&error)
    })
}

fn dispatch(invocation: &Invocation, rest: &[OsString]) -> Result<u8> {
    if invocation.globals.is_set("version") {
        // Container engines read runsc's lines, so those come first.
        let _ = invocation.runsc().map(|runsc| std::process::Command::new(runsc.path()).arg("--version").status());
        return output::print(&format!("runsnap version {}", env!("CARGO_PKG_VERSION")));
    }
    let [verb, words @ ..] = rest else { return output::print(&Cli::command().render_help().to_string()) };
    match &*verb.to_string_lossy() {
        verb @ ("create" | "run") => create::run(invocation, verb, words),
        "resume" => resume::run(invocation, words),
        verb if Verb::has_subcommand(verb) => match parse(verb, words)? {
            (Verb::Checkpoint(arguments), flags) => checkpoint::run(invocation, arguments, flags),
            (Verb::Restore(arguments), flags) => restore::run(invocation, arguments, flags),
            (Verb::Inspect(arguments), _) => inspect::run(&arguments),
            (Verb::Verify(arguments), _) => verify::run(&arguments),
            (Verb::Replay(arguments), _) => replay::run(&arguments),
            (Verb::Hooks(arguments), _) => hooks::run(&arguments),
            (Verb::Create | Verb::Run | Verb::Resume, _) => invocation.pass_on(),
        },
        _ => invocation.pass_on(),
    }
}

/// Respells the words for clap. Also returns the flags that are runsc's to interpret.
fn parse(verb: &str, words: &[OsString]) -> Result<(Verb, Flags), clap::Error> {
    let command = Cli::command();
    let options: Vec<_> = command.find_subcommand(verb).into_iter().flat_map(clap::Command::get_arguments).collect();
    let option = |name: &str| options.iter().find(|option| option.get_long() == Some(name));
    let (mut flags, arguments) =
        Flags::parse_verb(words, |name| option(name).is_some_and(|option| option.is_require_equals_set()));
    flags.0.iter_mut().filter(|flag| flag.name == "h").for_each(|flag| flag.name = "help".into());
    let wraps_runsc = ["checkpoint", "restore"].contains(&verb);
    let (ours, theirs) =
        flags.0.into_iter().partition(|flag| !wraps_runsc || flag.name == "help" || option(&flag.name).is_some());
    let line = ["runsnap".into(), verb.into()]
        .into_iter()
        .chain(Flags(ours).words().collect::<Vec<_>>())
        .chain(["--".into()])
        .chain(arguments);
    let matches = Cli::command().try_get_matches_from(line)?;
    Ok((Cli::from_arg_matches(&matches)?.verb, Flags(theirs)))
}

/// Makes a switch one of Go's booleans: `--flag`, or `--flag=false`.
fn boolean(option: clap::Arg) -> clap::Arg {
    if !matches!(option.get_action(), clap::ArgAction::SetTrue) {
        return option;
    }
    option
        .action(clap::ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .required(false)
        .value_name("BOOL")
        .default_value("false")
        .default_missing_value("true")
        .hide_default_value(true)
        .value_parser(runsc::flags::parse_boolean)
}

/// The control plane needs one thread; the data path has its own.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
