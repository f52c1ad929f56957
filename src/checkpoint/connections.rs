//! What a checkpoint does about the sandbox's connections.

use std::net::IpAddr;

use anyhow::Result;

use super::Request;
use super::preflight::Subject;
use crate::fallback::Fallback;
use crate::gofer::Kind;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::network::{DISCONNECTED_FLAG, KEEP_FLAG, Network};

#[derive(Default)]
pub struct Connections {
    /// Whether the sandbox is cut off once its state is saved, so that no peer sees what the snapshot lacks.
    pub disconnects: bool,
    /// Where the original goes on with connections that the snapshot holds too.
    pub contested_addresses: Vec<IpAddr>,
    pub loss: Option<Fallback>,
}

impl Connections {
    pub fn plan(runsc: &Runsc, request: &Request, Subject { state, spec, .. }: &Subject) -> Self {
        let is_set = |flag| spec.switch(flag, &runsc.globals) == Some(true);
        let may_have_own = spec.flag("network", &runsc.globals).is_none_or(|kind| kind == "sandbox");
        let find = || -> Result<_> { Network::of(&Control::connect(runsc, &state.id)?) };
        let lost = |cause: String| {
            let remedy = format!("start it with runsnap, or with --{KEEP_FLAG}");
            Some(Fallback::new("connections_lost", cause, remedy).warning())
        };
        match (request.kind == Kind::Sandbox && may_have_own).then(find) {
            None | Some(Ok(None)) => Self::default(),
            Some(Err(_)) if request.leave_running => Self::default(),
            Some(Err(error)) => {
                Self { loss: lost(format!("the sandbox's TCP connections may be lost: {error:#}")), ..Self::default() }
            }
            Some(Ok(Some(Network { addresses, keeps_connections }))) if request.leave_running => {
                // Whoever has set the flag wants runsc's meaning of it.
                let is_contested = keeps_connections && !is_set(KEEP_FLAG);
                Self { contested_addresses: if is_contested { addresses } else { Vec::new() }, ..Self::default() }
            }
            Some(Ok(Some(Network { keeps_connections, .. }))) => Self {
                // After a failure we would connect a sandbox that its user may want cut off.
                disconnects: !is_set(DISCONNECTED_FLAG),
                contested_addresses: Vec::new(),
                loss: lost(
                    "any TCP connections to the outside are lost, because of how the sandbox was started".into(),
                )
                .filter(|_| !keeps_connections),
            },
        }
    }
}
