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
use nix::unistd::getppid;

use super::{Request, Target};
use crate::error::Fallback;
use crate::operation::helper;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::network::{self, DISCONNECTED_FLAG, KEEP_FLAG, Network};
use crate::runsc::record::Record;
use crate::runsc::spec::Spec;
use crate::sys::process::start_time;

/// Our `argv[0]` as that process.
pub const NAME: &str = "runsnap-reconnect";
const POLL: Duration = Duration::from_millis(3);
/// The sentry's number for a container that has started, and the next for one that has ended.
const RUNNING: u32 = 2;

pub(super) struct Plan {
    /// With the flags for the restore.
    pub runsc: Runsc,
    /// Whether `spawn` has to go with it.
    pub disconnects: bool,
    pub fallback: Option<Fallback>,
}

pub(super) fn plan(runsc: &Runsc, request: &Request, target: &Target, contested: Option<&Network>) -> Plan {
    let mut plan = Plan { runsc: runsc.clone(), disconnects: false, fallback: None };
    let created = target.existing.as_ref().map(|state| PathBuf::from(format!("/proc/{}/ns/net", state.pid)));
    let has_network = |spec: &&Spec| network::is_own(runsc, spec) && (created.is_some() || spec.may_get_interfaces());
    let Some(spec) = target.spec.as_ref().ok().filter(has_network) else { return plan };
    if network::wants_keep_flag(runsc, spec) {
        plan.runsc = plan.runsc.with_global(KEEP_FLAG, "true");
    }
    let may_clash = |original: &&Network| {
        let own = created.or(spec.network_namespace().map(Into::into)).and_then(|path| addresses_in(&path).ok());
        // A hook may have yet to add them.
        own.filter(|own| !own.is_empty())
            .is_none_or(|own| own.iter().any(|address| original.addresses.contains(address)))
    };
    let is_users_choice =
        [KEEP_FLAG, DISCONNECTED_FLAG].iter().any(|flag| spec.switch(flag, &runsc.globals) == Some(true));
    let Some(original) = contested.filter(|_| !is_users_choice).filter(may_clash) else { return plan };
    // Without a root container, nothing tells when the workload starts.
    let has_no_root = request.flags.is_set("no-root-container")
        || Record::exact(runsc, &request.id)
            .and_then(|record| record.read()?.sandbox)
            .is_some_and(|sandbox| sandbox.no_root_container);
    if original.has_fixed_neighbours || has_no_root {
        let cause = "at its original's address this clone keeps that one's TCP connections, which cannot be closed in a \
                     sandbox with fixed ARP entries or without a root container";
        let remedy = format!("give the clone another address, or start the original with --{KEEP_FLAG}=false");
        plan.fallback = Some(Fallback::new("connections_shared", cause, remedy).warning());
    } else {
        (plan.runsc, plan.disconnects) = (plan.runsc.with_global(DISCONNECTED_FLAG, "true"), true);
    }
    plan
}

fn addresses_in(namespace: &Path) -> Result<Vec<IpAddr>> {
    let list = || {
        let address = |entry: nix::ifaddrs::InterfaceAddress| {
            let (v4, v6) = entry.address.as_ref().map(|any| (any.as_sockaddr_in(), any.as_sockaddr_in6()))?;
            v4.map(|v4| IpAddr::from(v4.ip())).or(v6.map(|v6| v6.ip().into())).filter(|ip| !ip.is_loopback())
        };
        Ok(nix::ifaddrs::getifaddrs()?.filter_map(address).collect())
    };
    crate::runsc::interfaces::in_namespace(namespace, list)
}

pub(super) fn spawn(runsc: &Runsc, id: &str, stderr: Option<File>) -> Result<helper::Helper> {
    helper::spawn(NAME, runsc, id, stderr).context("cannot start the process that enables the clone's network")
}

/// After runsc has returned. In a pod that is not complete yet, the process stays.
pub(super) async fn settle(helper: helper::Helper, goes_on: bool) {
    if goes_on {
        helper.wait_at_most(Duration::from_millis(200)).await;
    } else {
        helper.kill().await;
    }
}

/// The body of that process.
pub fn run(words: &[OsString]) -> Result<()> {
    let ((runsc, id), command) = (helper::arguments(words)?, getppid());
    loop {
        match Record::sandbox(&runsc, &id) {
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
        helper::alarm(&runsc, None).raise(error.context(format!("the clone {id:?} has no network; restore it again")));
    }
    Ok(())
}
