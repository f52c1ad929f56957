//! Keeping requests from outside away from a pod until its snapshot is taken, or each replica would carry them out again.
//!
//! A filter drops them, so that their senders try again a moment later. Probes must get through, or the kubelet would
//! kill the pod. So a second socket hears what is dropped, and lets a probe pass when it is sent again.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, setsockopt, socket, sockopt};
use nix::sys::time::TimeVal;
use parking_lot::Mutex;
use procfs::process::FDTarget;

use super::annotations::Wish;
use super::record::Pod;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::interfaces::in_namespace;
use crate::runsc::network::{Network, PacketSockets};
use crate::runsc::requests::{Packet, Rules};
use crate::runsc::sandbox_settings::flags_of_sandbox;
use crate::sys::packet_filter;
use crate::sys::threads::Background;

/// How long a request may have to wait while the pod is not warm, and once it is.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_WHEN_WARM: Duration = Duration::from_secs(45);
/// Requests with these only ask how the pod is.
const OBSERVERS: [&str; 4] = ["kube-probe/", "prometheus/", "elb-healthchecker/", "googlehc/"];
const MAX_STRANGERS: usize = 4096;
const OVERDUE: &str = "requests came from outside and could not wait any longer, and each replica would carry them out \
                       again; give the pod a readinessProbe that passes only some time after it is warm";
const KUBELETS: [&str; 4] = ["kubelet", "k3s", "kubelite", "hyperkube"];

/// Requests are let in when this is dropped.
pub struct Guard {
    /// None for a pod that nothing can reach, and None within once they are.
    state: Option<Arc<Mutex<Option<State>>>>,
    _listening: Option<Background<()>>,
}

struct State {
    sockets: PacketSockets,
    rules: Rules,
    /// When the first request was dropped.
    held: Option<Instant>,
    patience: Duration,
}

/// None for a pod that nothing can reach.
pub fn hold_requests(runsc: &Runsc, pod: &Pod) -> Result<Option<(PacketSockets, Rules)>> {
    let pid = pod.sentry_pid(runsc).context("the pod's sandbox has ended")?;
    let is_on_host = flags_of_sandbox(pid).is_some_and(|flags| flags.value("network") == Some("host".as_ref()));
    ensure!(!is_on_host, "runsc uses the host's network stack");
    if Network::of(&Control::connect(runsc, &pod.sandbox)?)?.is_none() {
        return Ok(None);
    }
    let (sockets, mut rules) = (PacketSockets::of(pid)?, Rules::default());
    if let Some(Wish::Snapshot { ready: Some(ready), .. }) = &pod.wish {
        rules.serve(ready.port);
    }
    sockets.set_filter(Some(&rules.filter(false))).map(|()| Some((sockets, rules)))
}

pub fn admit_requests(runsc: &Runsc, pod: &Pod) {
    let _ = pod.sentry_pid(runsc).map(|pid| PacketSockets::of(pid)?.set_filter(None));
}

impl Guard {
    pub fn start(runsc: &Runsc, pod: &Pod) -> Result<Self> {
        let Some((sockets, rules)) = hold_requests(runsc, pod)? else {
            return Ok(Self { state: None, _listening: None });
        };
        let filter = rules.filter(true);
        let state = Arc::new(Mutex::new(Some(State { sockets, rules, held: None, patience: PATIENCE })));
        let mut guard = Self { state: Some(state.clone()), _listening: None };
        let namespace = format!("/proc/{}/ns/net", pod.sentry_pid(runsc).context("the pod's sandbox has ended")?);
        let open =
            || Ok(socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll)?);
        let tap = in_namespace(namespace.as_ref(), open)?;
        packet_filter::set(&tap, Some(&filter))?;
        setsockopt(&tap, sockopt::ReceiveTimeout, &TimeVal::new(0, 100_000))?;
        guard._listening = Some(Background::spawn("guard", move |stop| {
            let (mut bytes, mut strangers) = ([0; 2048], HashSet::new());
            while !stop.is_cancelled() && state.lock().is_some() {
                state.lock().take_if(|state| state.held.is_some_and(|since| since.elapsed() > state.patience));
                let packet = recv(tap.as_raw_fd(), &mut bytes, MsgFlags::empty()).ok();
                let Some(packet) = packet.and_then(|len| Packet::parse(&bytes[..len])) else { continue };
                let is_new = !packet.data.is_empty() && !strangers.contains(&packet.source);
                let sender = match packet.data {
                    data if is_observers(data) => Sender::Observer,
                    _ if is_new && is_kubelets(&packet) => Sender::Kubelet,
                    _ => Sender::Client,
                };
                (strangers.len() > MAX_STRANGERS).then(|| strangers.clear());
                strangers.extend((is_new && sender == Sender::Client).then_some(packet.source));
                state.lock().take_if(|state| !state.hear(&tap, &packet, sender));
            }
        })?);
        Ok(guard)
    }

    pub fn note_warmth(&self) {
        self.state
            .iter()
            .for_each(|state| state.lock().iter_mut().for_each(|state| state.patience = PATIENCE_WHEN_WARM));
    }

    /// Fails if requests have been let in, because one had waited for too long.
    pub fn check(&self) -> Result<()> {
        ensure!(self.state.as_ref().is_none_or(|state| state.lock().is_some()), OVERDUE);
        Ok(())
    }

    /// For another thread. It lets requests in, and fails as `check` would have.
    pub fn opener(&self) -> impl Fn() -> Result<()> + Send + Sync + use<> {
        let state = self.state.clone();
        move || state.iter().try_for_each(|state| state.lock().take().map(drop).context(OVERDUE))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.opener()();
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let _ = self.sockets.set_filter(None);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Kubelet,
    /// Its connection may be a proxy's, and carry a client's request next.
    Observer,
    Client,
}

impl State {
    /// False if the filters could not be changed.
    fn hear(&mut self, tap: &OwnedFd, packet: &Packet, sender: Sender) -> bool {
        if sender != Sender::Client {
            self.rules.let_through(packet, sender == Sender::Kubelet);
        } else if !(packet.data.is_empty() && self.rules.serve(packet.port)) {
            self.held.get_or_insert_with(Instant::now);
            return true;
        }
        self.sockets.set_filter(Some(&self.rules.filter(false))).is_ok()
            && packet_filter::set(tap, Some(&self.rules.filter(true))).is_ok()
    }
}

fn is_observers(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data).to_lowercase();
    text.starts_with("get ") && OBSERVERS.iter().any(|name| text.contains(&format!("\r\nuser-agent: {name}")))
}

/// A probe over TLS or gRPC is known only by the process that has its other end.
fn is_kubelets(packet: &Packet) -> bool {
    // Only an address of the node's own can be bound.
    if std::net::UdpSocket::bind((packet.source.ip(), 0)).is_err() {
        return false;
    }
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let mut ends =
        sockets.filter(|socket| socket.local_address == packet.source && socket.remote_address.port() == packet.port);
    let Some(inode) = ends.next().map(|socket| socket.inode) else { return false };
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let kubelets = processes
        .filter(|process| process.stat().is_ok_and(|facts| KUBELETS.iter().any(|name| facts.comm.starts_with(name))));
    kubelets.flat_map(|process| process.fd()).flatten().flatten().any(|open| open.target == FDTarget::Socket(inode))
}
