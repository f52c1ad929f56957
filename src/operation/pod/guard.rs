//! Keeping requests from outside away from a pod until its snapshot is taken, or each replica would carry them out again.
//!
//! A filter drops them, so that their senders try again a moment later. Probes must get through, or the kubelet would
//! kill the pod. So a second socket hears what is dropped, and lets the connection of a probe pass from then on.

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

/// How long senders may have to try while the pod is not warm.
const PATIENCE: Duration = Duration::from_secs(10);
/// Requests with these only ask how the pod is.
const OBSERVERS: [&str; 4] = ["kube-probe/", "prometheus/", "elb-healthchecker/", "googlehc/"];
const KUBELETS: [&str; 4] = ["kubelet", "k3s", "kubelite", "hyperkube"];

/// Requests are let in when this is dropped.
pub struct Guard {
    state: Arc<Mutex<Option<State>>>,
    _listening: Option<Background<()>>,
}

struct State {
    sockets: PacketSockets,
    rules: Rules,
    /// The first and the last time in the latest run of dropped requests.
    held: Option<(Instant, Instant)>,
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
            return Ok(Self { state: Arc::default(), _listening: None });
        };
        let filter = rules.filter(true);
        let state = Arc::new(Mutex::new(Some(State { sockets, rules, held: None })));
        let mut guard = Self { state: state.clone(), _listening: None };
        let namespace = format!("/proc/{}/ns/net", pod.sentry_pid(runsc).context("the pod's sandbox has ended")?);
        let open =
            || Ok(socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll)?);
        let tap = in_namespace(namespace.as_ref(), open)?;
        packet_filter::set(&tap, Some(&filter))?;
        setsockopt(&tap, sockopt::ReceiveTimeout, &TimeVal::new(0, 100_000))?;
        guard._listening = Some(Background::spawn("guard", move |stop| {
            let mut bytes = [0; 2048];
            while !stop.is_cancelled() && state.lock().is_some() {
                let packet = recv(tap.as_raw_fd(), &mut bytes, MsgFlags::empty()).ok();
                if let Some(packet) = packet.and_then(|len| Packet::parse(&bytes[..len])) {
                    let is_harmless = !packet.data.is_empty() && (is_observers(packet.data) || is_kubelets(&packet));
                    state.lock().iter_mut().for_each(|state| state.hear(&tap, &packet, is_harmless));
                }
            }
        })?);
        Ok(guard)
    }

    /// Whether somebody has been trying for longer than a pod may keep them waiting.
    pub fn is_overdue(&self) -> bool {
        self.state.lock().as_ref().and_then(|state| state.held).is_some_and(|(first, last)| last - first > PATIENCE)
    }

    /// For another thread.
    pub fn opener(&self) -> impl Fn() + Send + Sync + use<> {
        let state = self.state.clone();
        move || drop(state.lock().take().map(|state| state.sockets.set_filter(None)))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.opener()();
    }
}

impl State {
    fn hear(&mut self, tap: &OwnedFd, packet: &Packet, is_harmless: bool) {
        if is_harmless {
            self.rules.let_through(packet);
        } else if !(packet.data.is_empty() && self.rules.serve(packet.port)) {
            let (now, run) = (Instant::now(), self.held.filter(|(_, last)| last.elapsed() < 2 * PATIENCE));
            return self.held = Some((run.map_or(now, |(first, _)| first), now));
        }
        // If these fail, the sender goes on trying until it is overdue.
        let _ = self
            .sockets
            .set_filter(Some(&self.rules.filter(false)))
            .map(|()| packet_filter::set(tap, Some(&self.rules.filter(true))));
    }
}

fn is_observers(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data).to_lowercase();
    text.starts_with("get ") && OBSERVERS.iter().any(|name| text.contains(&format!("\r\nuser-agent: {name}")))
}

/// A probe over TLS or gRPC is known only by the process that has its other end.
fn is_kubelets(packet: &Packet) -> bool {
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let mut ends =
        sockets.filter(|socket| socket.local_address == packet.source && socket.remote_address.port() == packet.port);
    let Some(inode) = ends.next().map(|socket| socket.inode) else { return false };
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let kubelets = processes
        .filter(|process| process.stat().is_ok_and(|facts| KUBELETS.iter().any(|name| facts.comm.starts_with(name))));
    kubelets.flat_map(|process| process.fd()).flatten().flatten().any(|open| open.target == FDTarget::Socket(inode))
}
