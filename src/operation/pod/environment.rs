//! What is known to differ between the replicas of one pod, in their variables and in the files that the kubelet writes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};

use crate::runsc::spec::Spec;

/// Variables that the downward API usually fills with a name that the node's host name need not show.
const NODE_NAMES: [&str; 5] = ["NODE_NAME", "MY_NODE_NAME", "K8S_NODE_NAME", "KUBE_NODE_NAME", "KUBERNETES_NODE_NAME"];

/// The pod's and its node's names and addresses.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    /// Those of the pod that no author can have typed: its UID, its addresses, and a name that a controller has made up.
    own: Vec<String>,
    node_addresses: Vec<String>,
    name: String,
    node_names: Vec<String>,
}

/// It ends in five characters from the API server's alphabet, which has no vowels.
fn is_made_up(name: &str) -> bool {
    let is_random = |end: &str| end.bytes().all(|c| b"bcdfghjklmnpqrstvwxz2456789".contains(&c));
    name.rsplit_once('-').is_some_and(|(_, end)| end.len() == 5 && is_random(end))
        || (name.len() == 63 && name.get(58..).is_some_and(is_random))
}

impl Identity {
    /// `node_name` is the one that a token has.
    pub fn of(spec: &Spec, node_name: Option<String>) -> Self {
        let Some(pod) = spec.pod() else { return Self::default() };
        let hosts = spec.mount_sources().find(|source| source.ends_with("etc-hosts"));
        let hosts = hosts.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        // After a second comment come the author's `hostAliases`.
        let managed = hosts.lines().skip(1).take_while(|line| !line.starts_with('#') && !line.is_empty());
        let of_pod = managed
            .filter(|line| !line.contains("ip6-"))
            .filter_map(|line| line.split_whitespace().next()?.parse().ok());
        let of_node = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
            // kube-proxy's IPVS mode keeps the address of every service on such an interface.
            let address = interface.address.filter(|_| !interface.flags.contains(InterfaceFlags::IFF_NOARP))?;
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        let text = |address: IpAddr| (!address.is_loopback()).then(|| address.to_string());
        let names = [Some(pod.uid), Some(pod.sandbox), Some(pod.name).filter(|name| is_made_up(name))];
        let host_name = nix::sys::utsname::uname().map(|names| names.nodename().to_string_lossy().to_lowercase());
        Self {
            own: names.into_iter().flatten().map(String::from).chain(of_pod.filter_map(text)).collect(),
            node_addresses: of_node.filter_map(text).collect(),
            name: pod.name.into(),
            node_names: host_name.into_iter().chain(node_name).collect(),
        }
    }

    /// One that no other pod will have in that place.
    pub fn word_in(&self, text: &str) -> Option<&str> {
        self.own.iter().find(|word| without_word(text, word) != text).map(|word| &**word)
    }

    pub fn masked(&self, text: &str) -> String {
        self.own.iter().fold(text.into(), |text, word| without_word(&text, word))
    }

    /// Its host name is cut to 63 characters.
    pub fn is_own_name(&self, word: &str) -> bool {
        word == self.name || (word.len() >= 60 && self.name.starts_with(word))
    }

    /// A name that an author may have typed counts as the downward API's only in a variable that says so.
    fn masked_value(&self, key: &str, value: &str) -> String {
        let says = |words: &[&str]| key.split('_').any(|part| words.contains(&&*part.to_uppercase()));
        let is_name = (self.is_own_name(value) && says(&["POD", "PODNAME", "HOSTNAME"]))
            || (self.node_names.iter().any(|name| name == value) && says(&["NODE", "NODENAME", "HOST", "HOSTNAME"]));
        let masked = || self.node_addresses.iter().fold(self.masked(value), |text, word| without_word(&text, word));
        if is_name || NODE_NAMES.contains(&key) { "*".into() } else { masked() }
    }
}

fn without_word(text: &str, word: &str) -> String {
    let is_inside = |c: char| c.is_alphanumeric() || c == '-';
    let mut text = text.to_owned();
    for at in Vec::from_iter(text.rmatch_indices(word).map(|(at, _)| at)) {
        if !text[..at].ends_with(is_inside) && !text[at + word.len()..].starts_with(is_inside) {
            text.replace_range(at..at + word.len(), "*");
        }
    }
    text
}

#[derive(Debug, Default)]
pub struct Environment<'a> {
    pub shared: BTreeMap<&'a str, String>,
    /// What the kubelet has added for each service of the namespace.
    pub services: BTreeMap<&'a str, String>,
}

impl<'a> Environment<'a> {
    pub fn of(spec: &'a Spec, identity: &Identity) -> Self {
        let (all, mut found) = (BTreeMap::from_iter(spec.environment()), Self::default());
        let services = Vec::from_iter(all.keys().filter_map(|key| {
            let service = key.strip_suffix("_SERVICE_HOST")?;
            let (host, port) = (all[key].parse::<IpAddr>().ok()?, all.get(&*format!("{service}_SERVICE_PORT"))?);
            let has_address = |protocol| all.get(&*format!("{service}_PORT_{port}_{protocol}_ADDR")) == Some(&all[key]);
            ["TCP", "UDP", "SCTP"].into_iter().any(has_address).then_some((service, host))
        }));
        for (key, value) in all.iter().filter(|(key, _)| **key != "NVIDIA_VISIBLE_DEVICES") {
            match services
                .iter()
                .find(|(service, host)| key.strip_prefix(service).is_some_and(|end| is_link(end, value, *host)))
            {
                Some((service, _)) => *found.services.entry(service).or_default() += &format!("{key}={value} "),
                None => drop(found.shared.insert(key, identity.masked_value(key, value))),
            }
        }
        found
    }
}

/// Whether a variable, whose name ends so after a service's, is one of those that the kubelet makes for it.
fn is_link(end: &str, value: &str, host: IpAddr) -> bool {
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let address = value.split_once("://").and_then(|(_, address)| address.parse::<std::net::SocketAddr>().ok());
    let is_url = address.is_some_and(|address| address.ip() == host);
    match Vec::from_iter(end.split('_'))[..] {
        ["", "SERVICE", "HOST"] => true,
        ["", "SERVICE", "PORT", ..] => is_port(value),
        ["", "PORT"] => is_url,
        ["", "PORT", port, "TCP" | "UDP" | "SCTP"] => is_port(port) && is_url,
        ["", "PORT", port, "TCP" | "UDP" | "SCTP", "PROTO" | "PORT" | "ADDR"] => is_port(port),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn replicas_share_an_environment_and_a_changed_setting_is_seen() {
        let shared = json!({
            "AUTH_SERVICE_HOST": "10.96.0.4",
            "AUTH_SERVICE_PORT": "80",
            "DB_PORT_FORWARD": "1",
            "DB_SERVICE_TOKEN": "a",
            "HTTP_PORT": "80",
            "MODEL": "web",
            "PEER": "10.0.0.71",
        });
        let own = ["HOSTNAME=web", "MY_POD_NAME=web", "NODE_NAME=x", "URL=http://10.0.0.7:80"];
        let links = [
            "DB_SERVICE_HOST=10.96.0.3",
            "DB_SERVICE_PORT=5432",
            "DB_SERVICE_PORT_SQL=5432",
            "DB_PORT=tcp://10.96.0.3:5432",
            "DB_PORT_5432_TCP_PROTO=tcp",
            "DB_PORT_5432_TCP_ADDR=10.96.0.3",
        ];
        let typed = shared.as_object().unwrap().iter().map(|(key, value)| format!("{key}={}", value.as_str().unwrap()));
        let spec = Spec(
            json!({"process": {"env": Vec::from_iter(typed.chain(own.into_iter().chain(links).map(String::from)))}}),
        );
        let identity = Identity { own: vec!["10.0.0.7".into()], name: "web".into(), ..Identity::default() };
        let mut found = Environment::of(&spec, &identity);
        let masked = ["HOSTNAME", "MY_POD_NAME", "NODE_NAME", "URL"].map(|key| found.shared.remove(key).unwrap());
        assert_eq!((json!(found.shared), masked), (shared, ["*", "*", "*", "http://*:80"].map(String::from)));
        assert_eq!(Vec::from_iter(found.services.into_keys()), ["DB"]);
        assert_eq!(["web-6d4cf56db6-x7k2p", "llama-large", "web-0"].map(is_made_up), [true, false, false]);
    }
}
