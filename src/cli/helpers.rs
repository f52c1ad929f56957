//! The roles in which runsc or runsnap starts this program, told apart by `argv[0]`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::context::Context;
use crate::context::settings::Settings;
use crate::disk::Direction;
use crate::gofer::{self, Kind, refusal::Unavailable};
use crate::gpu::bundle::{Bundle, CLEANUP_NAME};
use crate::log::alarm::Alarm;
use crate::log::{self, Outputs, Timeline};
use crate::operation::checkpoint::standalone;
use crate::operation::keeper;
use crate::operation::pod::{taking, waiting};
use crate::operation::restore::server::{self, Gofer, LoadRequest};
use crate::operation::restore::{connections, watcher};
use crate::runsc::flags::Flags;
use crate::runsc::gofer_options::Options;
use crate::runsc::installation::STOCK_GOFER;
use crate::runsc::job::{SIDECARS_VARIABLE, connect_to_command};
use crate::sys::descriptors;
use crate::sys::files::path_of;

/// runsc's `argv[0]` for its gofer.
const GOFER_NAME: &str = "runsc-checkpointgofer";

/// None if we were started as the command.
pub fn run(program: &OsStr, words: &[OsString]) -> Option<Result<u8>> {
    let outcome = match (program.to_str()?, words) {
        (GOFER_NAME, _) => act_as_gofer(words),
        (CLEANUP_NAME, [bundle]) => Bundle::open(Path::new(bundle)).map_or(Ok(()), Bundle::remove),
        (keeper::NAME, _) => keeper::run(words),
        (super::closer::NAME, _) => super::closer::run(),
        (taking::NAME, _) => taking::run(words),
        (waiting::NAME, _) => waiting::run(words),
        (watcher::NAME, _) => watcher::run(words),
        (connections::NAME, _) => connections::run(words),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

fn act_as_gofer(words: &[OsString]) -> Result<()> {
    crate::sys::files::grow_descriptor_table();
    let flags =
        || words.iter().filter_map(|word| word.to_str()?.strip_prefix('-')).map(|word| word.trim_start_matches('-'));
    let descriptor = |flag: &str| {
        let number = flags().find_map(|word| word.strip_prefix(flag)?.strip_prefix('=')?.parse().ok());
        anyhow::Ok(descriptors::inherited(number.with_context(|| format!("runsc gave its gofer no -{flag}"))?)?)
    };
    let (kind, direction) = match flags().next_back() {
        Some("allow-checkpoint-reads") => (Kind::Sandbox, Direction::Read),
        Some("allow-fscheckpoint-reads") => (Kind::Filesystem, Direction::Read),
        Some("allow-fscheckpoint-writes") => (Kind::Filesystem, Direction::Write),
        _ => (Kind::Sandbox, Direction::Write),
    };
    let (socket, mut file) = (UnixStream::from(descriptor("sock-fd")?), File::from(descriptor("gcs-opts-fd")?));
    let log = || descriptor("log-fd").ok().map(File::from);
    let mut work = || {
        let directory = std::fs::read_link(path_of(&file))?.with_file_name("");
        let directory: PathBuf = directory.components().collect();
        let Some(options) = Options::read(&file)? else {
            file.rewind()?;
            return Err(become_stock_gofer(words));
        };
        let (settings, globals) = (Settings::of_this_program()?, Flags::parse_global(words).0);
        let context = Context::new(settings);
        let install_log = |stderr, timeline| {
            let outputs = Outputs {
                stderr,
                debug_log: descriptor("debug-log-fd").ok().map(File::from),
                timeline,
                ..Outputs::default()
            };
            log::install(context.settings(), &globals, outputs)
        };
        let (request, command, stderr) = match (options, direction) {
            (Options::Ask, Direction::Write) => {
                return gofer::standby::hand_over(&socket, &connect_to_command(&directory)?);
            }
            (Options::Store(preparation), Direction::Write) => {
                install_log(None, None)?;
                return standalone::run(&context, &socket, kind, directory, preparation, Alarm::new(None, None, log()));
            }
            (Options::Ask, Direction::Read) => {
                let command = connect_to_command(&directory)?;
                let (request, stderr) = read_load_request(&command)?;
                (request, Some(command), stderr)
            }
            (Options::Store(_), Direction::Read) => {
                (LoadRequest { snapshot: directory, ..LoadRequest::default() }, None, None)
            }
        };
        let timeline = request.wants_timeline.then(Timeline::start);
        install_log(stderr.as_ref().map(File::try_clone).transpose()?, timeline.clone())?;
        let alarm = Alarm::new(command, stderr, log());
        server::run(Gofer { context, socket: socket.try_clone()?, kind, request, alarm, timeline });
        Ok(())
    };
    work().inspect_err(|error| {
        let (context, reason) = (Context::new(Settings::empty()), format!("{error:#}"));
        gofer::serve(&socket, &Unavailable { context, kind, direction, reason })
    })
}

/// A line of JSON, perhaps with the container's standard error attached.
fn read_load_request(command: &UnixStream) -> Result<(LoadRequest, Option<File>)> {
    let mut line = vec![0];
    let stderr = descriptors::receive(command, &mut line)?.passed.pop().map(File::from);
    BufReader::new(command).read_until(b'\n', &mut line)?;
    Ok((serde_json::from_slice(&line).context("the runsnap command has refused this restore, or has ended")?, stderr))
}

/// Returns only if that fails.
fn become_stock_gofer(words: &[OsString]) -> anyhow::Error {
    let sidecars = std::env::var_os(SIDECARS_VARIABLE)
        .filter(|path| !path.is_empty())
        .map(|path| Path::new(&path).join(STOCK_GOFER));
    let path = sidecars.unwrap_or_else(|| std::env::current_exe().unwrap_or_default().with_file_name(STOCK_GOFER));
    let error = Command::new(&path).arg0(GOFER_NAME).args(words).exec();
    anyhow::anyhow!(
        "gcs_opts.json asks for gVisor's own gofer, and {} cannot be run ({error}); install the whole gVisor release, then run `runsnap setup`",
        path.display()
    )
}
