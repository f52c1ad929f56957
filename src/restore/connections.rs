//! Keeping a clone off the connections of an original that has gone on.
//!
//! The sentry closes a connection for which it finds no route. At another address that is every one.
//! At the same address we restore with the interfaces disabled, and a process of ours enables them
//! as the workload starts. That process outlives the command, since a pod starts with its last container.

use std::ffi::OsString;
use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::unistd::getppid;

use super::{Target, helper};
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::network::{self, DISCONNECTED_FLAG, KEEP_FLAG};
use crate::runsc::record::Record;
use crate::sys::process::start_time;

/// Our `argv[0]` as that process.
pub const NAME: &str = "runsnap-reconnect";
const POLL: Duration = Duration::from_millis(3);
/// The sentry's number for a container that has started, and the next for one that has ended.
const RUNNING: u32 = 2;

/// Returns the runsc to restore with, and whether `spawn` has to go with it.
pub(super) fn arrange(runsc: &Runsc, target: &Target, contested: &[IpAddr]) -> (Runsc, bool) {
    let Some(spec) = target.spec.as_ref().ok().filter(|spec| network::is_own(runsc, spec)) else {
        return (runsc.clone(), false);
    };
    let created = target.existing.as_ref().map(|state| PathBuf::from(format!("/proc/{}/ns/net", state.pid)));
    if created.is_none() && !spec.may_get_interfaces() {
        return (runsc.clone(), false);
    }
    let may_clash = || {
        let own = created.or(spec.network_namespace().map(Into::into)).and_then(|path| addresses_in(&path).ok());
        // A hook may have yet to add them.
        own.filter(|own| !own.is_empty()).is_none_or(|own| own.iter().any(|address| contested.contains(address)))
    };
    let is_users_choice =
        [KEEP_FLAG, DISCONNECTED_FLAG].iter().any(|flag| spec.switch(flag, &runsc.globals) == Some(true));
    let disconnects = !contested.is_empty() && !is_users_choice && may_clash();
    let flags = [(KEEP_FLAG, network::wants_keep_flag(runsc, spec)), (DISCONNECTED_FLAG, disconnects)];
    let wanted = flags.into_iter().filter(|(_, is_wanted)| *is_wanted);
    (wanted.fold(runsc.clone(), |runsc, (flag, _)| runsc.with_global(flag, "true")), disconnects)
}

fn addresses_in(namespace: &Path) -> Result<Vec<IpAddr>> {
    let list = || {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
        let address = |entry: nix::ifaddrs::InterfaceAddress| {
            let (v4, v6) = entry.address.as_ref().map(|any| (any.as_sockaddr_in(), any.as_sockaddr_in6()))?;
            v4.map(|v4| IpAddr::from(v4.ip())).or(v6.map(|v6| v6.ip().into())).filter(|ip| !ip.is_loopback())
        };
        Ok(nix::ifaddrs::getifaddrs()?.filter_map(address).collect())
    };
    // On a thread of its own, which stays in that namespace.
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, list)?.join().ok().context("a panic")?)
}

pub(super) fn spawn(runsc: &Runsc, id: &str, shares_stderr: bool) -> Result<tokio::process::Child> {
    helper::spawn(NAME, runsc, id, shares_stderr).context("cannot start the process that enables the clone's network")
}

/// After runsc has returned. In a pod that is not complete yet, the process stays.
pub(super) async fn settle(mut helper: tokio::process::Child, goes_on: bool) {
    if goes_on {
        let _ = tokio::time::timeout(Duration::from_millis(200), helper.wait()).await;
    } else {
        let _ = helper.kill().await;
    }
}

/// The body of that process.
pub fn run(words: &[OsString]) -> Result<()> {
    let ((runsc, id), command) = (helper::arguments(words)?, getppid());
    loop {
        match Record::exact(&runsc, &id).and_then(|record| record.read()?.sandbox) {
            Some(sandbox) if start_time(sandbox.pid).is_some() => {}
            _ if getppid() == command => {}
            _ => return Ok(()),
        }
        // This call waits for as long as the sentry is restoring.
        let ask = |control: Control| control.call::<u32>("containerManager.ContainerRuntimeState", id.clone().into());
        match Control::connect(&runsc, &id).and_then(ask) {
            Ok(RUNNING) => break,
            Ok(state) if state > RUNNING && getppid() != command => return Ok(()),
            _ => std::thread::sleep(POLL),
        }
    }
    // A new connection, since the earlier one may lead to the kernel that the restore has replaced.
    let outcome = Control::connect(&runsc, &id).and_then(|control| network::reconnect(&control));
    if let Err(error) = outcome {
        helper::alarm(&runsc).raise(error.context(format!("the clone {id:?} has no network; restore it again")));
    }
    Ok(())
}
