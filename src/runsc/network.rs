//! A sandbox's own network, and what a save does to its TCP connections.
//!
//! Our saves are all `--leave-running` to runsc, which then marks each connection to be ended at the
//! restore, unless the sandbox was started with `KEEP_FLAG`. So we start it with that flag, and it
//! falls to us to keep a clone off the connections of an original that has gone on.

use std::net::IpAddr;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::Runsc;
use super::control::Control;
use super::spec::Spec;

pub const KEEP_FLAG: &str = "allow-connected-on-save";
/// Starts a sandbox with its interfaces disabled.
pub const DISCONNECTED_FLAG: &str = "pause-external-networking";

pub struct Network {
    pub addresses: Vec<IpAddr>,
    pub keeps_connections: bool,
}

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
        let links = found.links.into_iter().chain(found.xdp_links).flatten();
        let addresses = links.flat_map(|link| link.addresses).flatten().map(|entry| entry.address);
        let addresses: Vec<_> = addresses.take(MAX_ADDRESSES).collect();
        Ok((!addresses.is_empty()).then_some(Self { addresses, keeps_connections: found.allow_connected_on_save }))
    }
}

/// From now on no packet enters or leaves the sandbox. Its sockets notice only that.
pub fn disconnect(control: &Control) -> Result<()> {
    control.order("Lifecycle.PauseExternalNetworking")
}

pub fn reconnect(control: &Control) -> Result<()> {
    control.order("Lifecycle.ResumeExternalNetworking")
}

/// Whether runsc gives this container a network stack of its own.
pub fn is_own(runsc: &Runsc, spec: &Spec) -> bool {
    spec.flag("network", &runsc.globals).is_none_or(|kind| kind == "sandbox") && !spec.is_in_pod()
}

/// Whether a sandbox is to be started with `KEEP_FLAG`.
pub fn wants_keep_flag(runsc: &Runsc, spec: &Spec) -> bool {
    let knows_flags = || {
        let mut probe = Command::new(runsc.path());
        probe.args([KEEP_FLAG, DISCONNECTED_FLAG, "version"].map(|flag| format!("--{flag}")));
        probe.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    };
    is_own(runsc, spec)
        && spec.switch(KEEP_FLAG, &runsc.globals).is_none()
        // An application's own snapshots do not say whether it went on, so they are left to runsc's rules.
        && spec.own_checkpoint_directories().next().is_none()
        && knows_flags()
}
