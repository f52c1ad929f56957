//! Putting back what runsc has taken off the interfaces of a network namespace, so that the next sandbox finds it there.

use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

use super::control::Control;

/// The sentry is untrusted.
const MAX_COMMANDS: usize = 1024;

/// The words of the `ip` commands that do it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interfaces {
    namespace: PathBuf,
    commands: Vec<Vec<String>>,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(rename = "FDBasedLinks")]
    links: Option<Vec<Link>>,
    #[serde(rename = "Defaultv4Gateway")]
    v4: DefaultRoute,
    #[serde(rename = "Defaultv6Gateway")]
    v6: DefaultRoute,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Link {
    name: String,
    addresses: Option<Vec<Address>>,
    routes: Option<Vec<Route>>,
    neighbors: Option<Vec<Neighbour>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Address {
    address: IpAddr,
    prefix_len: u8,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DefaultRoute {
    name: String,
    route: Route,
}

/// Go writes a missing address as an empty text, and bytes in base64.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Route {
    destination: Destination,
    gateway: String,
    #[serde(rename = "MTU")]
    mtu: u32,
}

#[derive(Deserialize)]
struct Destination {
    #[serde(rename = "IP")]
    address: String,
    #[serde(rename = "Mask")]
    mask: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Neighbour {
    #[serde(rename = "IP")]
    address: IpAddr,
    hardware_addr: String,
}

impl Route {
    fn words(&self, is_default: bool) -> Result<String> {
        let mask = BASE64_STANDARD.decode(self.destination.mask.as_deref().unwrap_or(""))?;
        let prefix = if is_default { 0 } else { mask.iter().map(|byte| byte.count_ones()).sum() };
        let via = match self.gateway.as_str() {
            "" => String::new(),
            gateway => format!("via {} onlink", gateway.parse::<IpAddr>()?),
        };
        Ok(format!("route replace {}/{prefix} {via} mtu {}", self.destination.address.parse::<IpAddr>()?, self.mtu))
    }
}

impl Interfaces {
    /// Only the sandbox still knows them. Fails unless `ip` can be run.
    pub fn of(control: &Control, namespace: &Path) -> Result<Self> {
        let found: Configuration = control.call("containerManager.GetNetworkConfig", serde_json::json!({}))?;
        let mut commands = Vec::new();
        let mut add = |words: String, link: &str| {
            commands.push(words.split_whitespace().chain(["dev", link]).map(String::from).collect());
        };
        for Link { name, addresses, routes, neighbors } in found.links.iter().flatten() {
            for Address { address, prefix_len } in addresses.iter().flatten() {
                add(
                    format!("address replace {address}/{prefix_len} {}", if address.is_ipv6() { "nodad" } else { "" }),
                    name,
                );
            }
            for route in routes.iter().flatten() {
                add(route.words(false)?, name);
            }
            for Neighbour { address, hardware_addr } in neighbors.iter().flatten() {
                let bytes: Vec<_> =
                    BASE64_STANDARD.decode(hardware_addr)?.iter().map(|byte| format!("{byte:02x}")).collect();
                add(format!("neighbour replace {address} lladdr {} nud permanent", bytes.join(":")), name);
            }
        }
        for DefaultRoute { name, route } in [found.v4, found.v6].iter().filter(|default| !default.name.is_empty()) {
            add(route.words(true)?, name);
        }
        ensure!(commands.len() <= MAX_COMMANDS, "the sandbox has more than {MAX_COMMANDS} addresses and routes");
        let interfaces = Self { namespace: namespace.into(), commands };
        interfaces.run(&[vec!["-V".into()]]).context("the container's address cannot be put back; install iproute2")?;
        Ok(interfaces)
    }

    /// Once the sandbox has gone, or hears nothing.
    pub fn put_back(&self) -> Result<()> {
        self.run(&self.commands)
            .with_context(|| format!("cannot put the addresses back into {}", self.namespace.display()))
    }

    /// For when no other sandbox has taken the addresses. The host would answer in the first one's place.
    pub fn take_off(&self) {
        for words in self.commands.iter().filter(|words| words[0] == "address") {
            let undo =
                words.iter().filter(|word| *word != "nodad").map(|word| if word == "replace" { "del" } else { word });
            let _ = self.run(&[undo.map(String::from).collect()]);
        }
    }

    fn run(&self, commands: &[Vec<String>]) -> Result<()> {
        in_namespace(&self.namespace, || {
            for words in commands {
                let output = Command::new("ip").args(words).output().context("cannot run ip")?;
                ensure!(
                    output.status.success(),
                    "ip {}: {}",
                    words.join(" "),
                    String::from_utf8_lossy(&output.stderr).trim()
                );
            }
            Ok(())
        })
    }
}

/// On a thread of its own, which stays in that network namespace.
pub fn in_namespace<T: Send>(namespace: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
        work()
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, enter)?.join().ok().context("a panic")?
    })
}
