//! The roles in which runsc starts this program, told apart by `argv[0]`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};

use crate::runsc::bundle::{Bundle, CLEANUP_NAME};
use crate::runsc::job::{GOFER_NAME, Options, Order, with_socket_path};
use crate::sys::descriptors;

/// None if we were started as the command.
pub fn run(program: &OsStr, words: &[OsString]) -> Option<Result<u8>> {
    let outcome = match (program.to_str()?, words) {
        (GOFER_NAME, _) => act_as_gofer(words),
        (CLEANUP_NAME, [bundle]) => Bundle::open(Path::new(bundle)).map_or(Ok(()), Bundle::remove),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

fn act_as_gofer(words: &[OsString]) -> Result<()> {
    let descriptor = |flag: &str| {
        let number = words.iter().find_map(|word| {
            word.to_str()?.trim_start_matches('-').strip_prefix(flag)?.strip_prefix('=')?.parse().ok()
        });
        descriptors::inherited(number.with_context(|| format!("runsc gave its gofer no -{flag}"))?)
            .map_err(anyhow::Error::from)
    };
    let socket = UnixStream::from(descriptor("sock-fd")?);
    let Options { runsnap: order } =
        serde_json::from_reader(std::io::BufReader::new(File::from(descriptor("gcs-opts-fd")?)))?;
    match order {
        Order::HandOver { directory } => {
            let command = with_socket_path(&directory, |path| UnixStream::connect(path))?;
            descriptors::send(&command, &[0], &[socket.as_fd()])?;
        }
        Order::Restore { directory, snapshot, gpu_bundle } => {
            let log = descriptor("log-fd").ok().map(File::from);
            crate::restore::server::run(&socket, &directory, &snapshot, gpu_bundle.as_deref(), log);
        }
    }
    Ok(())
}
