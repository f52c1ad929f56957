//! What a checkpoint does about the sandbox's connections.

use std::sync::Arc;

use anyhow::Result;

use super::Request;
use super::preflight::Container;
use crate::error::Fallback;
use crate::gofer::Kind;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::network::{KEEP_FLAG, Network, PacketSockets};

#[derive(Default)]
pub struct Connections {
    /// For a sandbox that is to end: closed during the save, so that it acknowledges nothing that the snapshot lacks.
    pub packet_sockets: Option<Arc<PacketSockets>>,
    /// The network on which the original goes on with connections that the snapshot holds too.
    pub contested: Option<Network>,
    pub loss: Option<Fallback>,
}

fn lost(cause: impl Into<String>, remedy: impl Into<String>) -> Option<Fallback> {
    Some(Fallback::new("connections_lost", cause, remedy).warning())
}

impl Connections {
    pub fn plan(runsc: &Runsc, request: &Request, Container { state, spec, .. }: &Container) -> Self {
        let may_have_own = spec.flag("network", &runsc.globals).is_none_or(|kind| kind == "sandbox");
        let find = || -> Result<_> { Network::of(&Control::connect(runsc, &state.id)?) };
        let network = match (request.kind == Kind::Sandbox && may_have_own).then(find) {
            Some(Ok(Some(network))) => network,
            Some(Err(error)) if !request.leave_running => {
                let loss = lost(format!("the sandbox's TCP connections may be lost: {error:#}"), "use a current runsc");
                return Self { loss, ..Self::default() };
            }
            _ => return Self::default(),
        };
        if request.leave_running {
            // Whoever has set the flag wants runsc's meaning of it.
            let is_contested = network.keeps_connections && spec.switch(KEEP_FLAG, &runsc.globals) != Some(true);
            return Self { contested: is_contested.then_some(network), ..Self::default() };
        }
        let packet_sockets = PacketSockets::of(state.pid);
        let loss = match &packet_sockets {
            _ if !network.keeps_connections => lost(
                "any TCP connections to the outside are lost, because of how the sandbox was started",
                format!("start it with runsnap, or with --{KEEP_FLAG}"),
            ),
            Err(error) => lost(
                format!("what arrives during the checkpoint may be acknowledged and lost: {error:#}"),
                "take the sandbox's link down first",
            ),
            Ok(_) => None,
        };
        Self { packet_sockets: packet_sockets.ok().map(Arc::new), contested: None, loss }
    }
}
