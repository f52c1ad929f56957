//! A sandbox's own network, and what a save does to its TCP connections.
//!
//! Our saves are all `--leave-running` to runsc, which then marks each connection to be ended at the
//! restore, unless the sandbox was started with `KEEP_FLAG`. So we start it with that flag, and it
//! falls to us to keep a clone off the connections of an original that has gone on.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use procfs::process::{FDTarget, Process};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Runsc;
use super::control::Control;
use super::flags::Flags;
use super::spec::Spec;
use crate::sys::packet_filter;
use crate::sys::process::ExitWatch;

pub const KEEP_FLAG: &str = "allow-connected-on-save";
/// Starts a sandbox with its interfaces disabled.
pub const DISCONNECTED_FLAG: &str = "pause-external-networking";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub addresses: Vec<IpAddr>,
    pub keeps_connections: bool,
    /// Whether it has fixed ARP entries, which the sentry forgets when an interface is disabled.
    pub has_fixed_neighbours: bool,
}

/// Copies of the sentry's packet sockets, through which everything from the outside reaches it.
pub struct PacketSockets(Vec<OwnedFd>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Configuration {
    #[serde(rename = "FDBasedLinks")]
    links: Option<Vec<Link>>,
    #[serde(rename = "XDPLinks")]
    xdp_links: Option<Vec<Link>>,
    #[serde(default)]
    allow_connected_on_save: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Link {
    addresses: Option<Vec<Address>>,
    neighbors: Option<Vec<serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Address {
    address: IpAddr,
}

impl Network {
    /// None for a sandbox that has only its loopback interface, or the host's network.
    pub fn of(control: &Control) -> Result<Option<Self>> {
        const MAX_ADDRESSES: usize = 1024;
        let found: Configuration = control.call("containerManager.GetNetworkConfig", json!({}))?;
        let links: Vec<_> = found.links.into_iter().chain(found.xdp_links).flatten().collect();
        let has_fixed_neighbours = links.iter().flat_map(|link| &link.neighbors).any(|entries| !entries.is_empty());
        let addresses = links.into_iter().flat_map(|link| link.addresses).flatten().map(|entry| entry.address);
        let (addresses, keeps_connections) =
            (Vec::from_iter(addresses.take(MAX_ADDRESSES)), found.allow_connected_on_save);
        Ok((!addresses.is_empty()).then_some(Self { addresses, keeps_connections, has_fixed_neighbours }))
    }
}

impl PacketSockets {
    pub fn of(sentry_pid: i32) -> Result<Self> {
        let (sentry, mut sockets) = (ExitWatch::new(sentry_pid)?, Vec::new());
        for descriptor in Process::new(sentry_pid)?.fd()?.flatten() {
            if let FDTarget::Socket(_) = descriptor.target {
                match sentry.copy_descriptor(descriptor.fd) {
                    Err(nix::Error::EBADF) => {}
                    socket => sockets.push(socket.context("cannot reach the sandbox's sockets")?),
                }
            }
        }
        sockets.retain(packet_filter::is_packet_socket);
        ensure!(!sockets.is_empty(), "the sandbox's network is not on packet sockets");
        Ok(Self(sockets))
    }

    /// While they are closed, the sandbox sees a network that loses every packet, and nothing else.
    pub fn set_closed(&self, is_closed: bool) -> Result<()> {
        self.set_filter(is_closed.then_some(&packet_filter::KEEP_NOTHING))
    }

    pub fn set_filter(&self, filter: Option<&[nix::libc::sock_filter]>) -> Result<()> {
        Ok(self.0.iter().try_for_each(|socket| packet_filter::set(socket, filter))?)
    }
}

/// From now on no packet leaves the sandbox either. It forgets its neighbours, so this is for one that is about to end.
pub fn disconnect(control: &Control) -> Result<()> {
    control.invoke("Lifecycle.PauseExternalNetworking")
}

pub fn reconnect(control: &Control) -> Result<()> {
    control.invoke("Lifecycle.ResumeExternalNetworking")
}

/// Whether runsc gives this container a network stack of its own.
pub fn is_own(runsc: &Runsc, spec: &Spec) -> bool {
    spec.flag("network", &runsc.globals).is_none_or(|kind| kind == "sandbox") && !spec.is_in_pod()
}

/// Whether a sandbox is to be started with `KEEP_FLAG`.
pub fn wants_keep_flag(runsc: &Runsc, spec: &Spec) -> bool {
    is_own(runsc, spec)
        && spec.switch(KEEP_FLAG, &runsc.globals).is_none()
        // An application's own snapshots do not say whether it went on, so they are left to runsc's rules.
        && spec.own_checkpoint_directories().next().is_none()
        && runsc.knows(&Flags::default().with(KEEP_FLAG, "true").with(DISCONNECTED_FLAG, "true"))
}
