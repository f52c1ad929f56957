//! Our verbs, their help, and reading their words in runsc's syntax.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::{
    checkpoint, convert, doctor, fork, hooks, manual, output, prepare, prune, replay, restore, resume, rollback, setup,
    snapshots, suspend, transfer,
};
use crate::runsc::flags::Flags;

const ABOUT_ALL: &str = "\
Any other verb, and runsc's global flags before the verb, go to runsc unchanged. runsc is found
through RUNSNAP_RUNSC, then /etc/runsnap/config.toml, then PATH.

Examples:
  runsnap run --detach --bundle /srv/bundle server
  runsnap checkpoint --image-path ./snapshot server
  runsnap restore --image-path ./snapshot --bundle /srv/bundle --detach clone
  runsnap verify ./snapshot

Exit status:
  0    Success
  2    Wrong arguments
  120  The snapshot is damaged
  121  The snapshot is sound, but does not fit this host, spec or release
  122  A checkpoint, suspend or rollback could not leave the container as asked
  128  Any other failure; after a checkpoint, the container is as it was";

const ABOUT_CHECKPOINT: &str = "\
Every other flag of `runsc checkpoint` is accepted too, and keeps its meaning.

Examples:
  runsnap checkpoint --image-path ./monday --leave-running server
  runsnap checkpoint --image-path ./tuesday --parent ./monday server";

const ABOUT_FSCHECKPOINT: &str = "\
Every other flag of `runsc fscheckpoint` is accepted too, and keeps its meaning.

Examples:
  runsnap fscheckpoint --image-path ./files --leave-running server
  runsnap run --fs-restore-image-path ./files --bundle /srv/bundle copy";

const ABOUT_RESTORE: &str = "\
Every flag of `runsc restore` is accepted too, and keeps its meaning. Among them:
      --bundle <DIR>      The container's bundle; the current directory by default
      --detach            Return once the container runs, instead of when it exits
      --background=false  Load and verify every page before the container runs

Examples:
  runsnap restore --image-path ./snapshot --bundle /srv/bundle --detach clone
  runsnap restore --image-path s3://bucket/models/one --cache-dir /var/cache/runsnap clone";

fn example(line: &str) -> String {
    format!("Example:\n  runsnap {line}")
}

/// Fast, verified snapshots of gVisor sandboxes, GPU state included
#[derive(Parser)]
#[command(name = "runsnap", version, after_help = ABOUT_ALL, args_override_self = true, disable_help_subcommand = true)]
#[command(override_usage = "runsnap [runsc's global flags] <COMMAND>")]
pub struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Snapshot a running or paused container
    #[command(after_help = ABOUT_CHECKPOINT)]
    Checkpoint(checkpoint::Arguments),
    /// Snapshot only what a container has written to its file systems
    #[command(after_help = ABOUT_FSCHECKPOINT)]
    Fscheckpoint(checkpoint::Arguments),
    /// Start a container from a snapshot or a stock image
    #[command(after_help = ABOUT_RESTORE)]
    Restore(restore::Arguments),
    /// Start running copies of a container
    #[command(after_help = example("fork agent try-1 try-2=/srv/bundle-2"))]
    Fork(fork::Arguments),
    /// Take a container back to a snapshot, under the same id
    #[command(after_help = example("rollback --image-path ./steps/7 agent"))]
    Rollback(rollback::Arguments),
    /// runsc's `create`, with the GPU hooks added to a spec that has GPUs
    Create,
    /// runsc's `run`, likewise
    Run,
    /// Free a container's GPU, and leave its processes and sockets alive
    #[command(after_help = example("suspend --keep-gpu-buffer server"))]
    Suspend(suspend::Arguments),
    /// Let a suspended or paused container go on, also after a killed checkpoint
    #[command(after_help = example("resume --wait-for-room 10s server"))]
    Resume(resume::Arguments),
    /// List the suspended containers, with what they hold
    #[command(after_help = example("suspended --json"))]
    Suspended(suspend::Listing),
    /// List the snapshots under a directory, as a tree
    #[command(after_help = example("snapshots ./steps"))]
    Snapshots(snapshots::Arguments),
    /// Remove snapshots by number, age, label or total size
    #[command(after_help = example("prune --keep-last 10 --keep-label milestone ./steps"))]
    Prune(prune::Arguments),
    /// Describe a snapshot
    #[command(after_help = example("inspect --json ./snapshot"))]
    Inspect(output::SnapshotArguments),
    /// Check every byte of a snapshot
    #[command(after_help = example("verify ./snapshot"))]
    Verify(output::SnapshotArguments),
    /// Load a snapshot into memory with no sandbox, to measure the storage's restore speed
    #[command(after_help = example("replay --cache cold --clones 4 ./snapshot"))]
    Replay(replay::Arguments),
    /// Make a snapshot from runsc's own image files
    #[command(after_help = example("import ./image ./snapshot"))]
    Import(convert::Import),
    /// Write a snapshot out as runsc's own image files
    #[command(after_help = example("export ./snapshot ./image"))]
    Export(convert::Export),
    /// Upload a snapshot to object storage
    #[command(after_help = example("push ./snapshot s3://bucket/models/one"))]
    Push(transfer::Push),
    /// Download a snapshot from object storage
    #[command(after_help = example("pull s3://bucket/models/one ./snapshot"))]
    Pull(transfer::Pull),
    /// Install runsnap as runsc's checkpoint gofer, keeping the stock one
    #[command(after_help = example("setup --undo"))]
    Setup(setup::Arguments),
    /// Make plain runsc, or an application's own checkpoint, use a directory as a snapshot
    #[command(after_help = example("prepare ./snapshot && runsc checkpoint --image-path ./snapshot server"))]
    Prepare(prepare::Arguments),
    /// Check this host, and name a remedy for each finding
    #[command(after_help = example("doctor /snapshots"))]
    Doctor(doctor::Arguments),
    /// Write out the cuda-checkpoint drop-in and the preload library, for use outside a sandbox
    #[command(after_help = example("hooks /opt/hooks"))]
    Hooks(hooks::Arguments),
    /// Print a shell's completion script
    #[command(after_help = example("completions bash > /etc/bash_completion.d/runsnap"))]
    Completions(manual::Completions),
    /// Print the manual page
    #[command(after_help = example("man | man -l -"))]
    Man(manual::Page),
}

/// Respells the words for clap. Also returns the flags that are runsc's to interpret.
pub fn parse(verb: &str, words: &[OsString]) -> Result<(Verb, Flags), clap::Error> {
    let command = Cli::command();
    let options: Vec<_> = command.find_subcommand(verb).into_iter().flat_map(clap::Command::get_arguments).collect();
    let option = |name: &str| options.iter().find(|option| option.get_long() == Some(name));
    let (mut flags, arguments) =
        Flags::parse_verb(words, |name| option(name).is_some_and(|option| option.is_require_equals_set()));
    flags.0.iter_mut().filter(|flag| flag.name == "h").for_each(|flag| flag.name = "help".into());
    let wraps_runsc = ["checkpoint", "fscheckpoint", "restore"].contains(&verb);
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

/// For a verb with its words, which need not be right otherwise.
pub fn has_json_flag(words: &[OsString]) -> bool {
    let [verb, words @ ..] = words else { return false };
    Verb::has_subcommand(&verb.to_string_lossy()) && Flags::parse_verb(words, |_| true).0.is_set("json")
}

/// Makes a switch one of Go's booleans: `--flag`, or `--flag=false`.
pub fn boolean(option: clap::Arg) -> clap::Arg {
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
        .value_parser(crate::context::settings::parse_boolean)
}
