//! What must be the same in a pod and in the snapshot that it starts from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::image;
use crate::gpu::{driver, topology};
use crate::runsc::Runsc;
use crate::runsc::sandbox_settings::SandboxSettings;
use crate::runsc::spec::Spec;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shape {
    /// Of the pause container's spec.
    pub sandbox: String,
    /// In the order of their first starts.
    pub containers: Vec<Member>,
}

/// A container. But for its name, each text is a digest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    image: String,
    spec: String,
    environment: String,
    /// Of what it needs of the node.
    node: String,
    /// Whether it had ended before the next began, as an init container does.
    pub is_init: bool,
}

fn digest(value: &impl Serialize) -> String {
    blake3::hash(json!(value).to_string().as_bytes()).to_hex()[..16].into()
}

impl Member {
    pub async fn of(runsc: &Runsc, spec: &Spec, bundle: &Path) -> Result<Self> {
        let (version, features) = tokio::join!(runsc.version(), runsc.ask(&["cpu-features"]));
        let models: Vec<_> = topology::of(spec).into_iter().map(|gpu| gpu.model).collect();
        let driver = models.first().and_then(|_| driver::version(Path::new("/")));
        let node = (version?, features.ok(), SandboxSettings::new(spec, &runsc.globals), models, driver);
        Ok(Self {
            name: spec.container_name().unwrap_or_default().into(),
            image: image::digest(&runsc.context, &spec.root_in(bundle))?,
            spec: spec.validated_digest(),
            environment: digest(&shared_environment(spec, &own_words(spec))),
            node: digest(&node),
            is_init: false,
        })
    }

    /// What differs. `is_strict` counts what runsc would accept too.
    pub fn difference(&self, saved: &Self, is_strict: bool) -> Option<&'static str> {
        let parts = [
            (self.image != saved.image, "its image"),
            (self.spec != saved.spec, "its command, user, mounts or security settings"),
            (is_strict && self.environment != saved.environment, "its environment"),
            (is_strict && self.node != saved.node, "its node's runsc, processor or GPU"),
        ];
        parts.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}

/// The pod's and its node's names and addresses, which the downward API may have put into the environment.
fn own_words(spec: &Spec) -> Vec<String> {
    let mut words: Vec<String> = spec.pod().into_iter().flat_map(|pod| [pod.name.into(), pod.uid.into()]).collect();
    let hosts = spec.mount_sources().find(|source| source.ends_with("etc-hosts"));
    let hosts = hosts.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    // After a second comment come the author's `hostAliases`.
    let managed = hosts.lines().skip(1).take_while(|line| !line.starts_with('#'));
    let of_pod = managed.filter_map(|line| line.split_whitespace().next()?.parse().ok());
    let of_node = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    words.extend(
        of_pod.chain(of_node).filter(|address: &IpAddr| !address.is_loopback()).map(|address| address.to_string()),
    );
    words.extend(nix::sys::utsname::uname().map(|names| names.nodename().to_string_lossy().into_owned()));
    words
}

/// Without what differs between the replicas of one pod, or with the services of a namespace.
fn shared_environment<'a>(spec: &'a Spec, own: &[String]) -> BTreeMap<&'a str, String> {
    let all: BTreeMap<_, _> = spec.environment().collect();
    let services: Vec<_> = all.keys().filter_map(|key| key.strip_suffix("_SERVICE_HOST")).collect();
    let is_of_service = |key: &str| {
        let mut ends = services.iter().filter_map(|service| key.strip_prefix(service));
        ends.any(|end| end.starts_with("_SERVICE_") || end.starts_with("_PORT"))
    };
    let is_shared =
        |key: &str| !is_of_service(key) && !["HOSTNAME", "NODE_NAME", "NVIDIA_VISIBLE_DEVICES"].contains(&key);
    let without_own = |value: &str| own.iter().fold(value.to_owned(), |text, word| without_word(&text, word));
    all.iter().filter(|(key, _)| is_shared(key)).map(|(key, value)| (*key, without_own(value))).collect()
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

impl Shape {
    /// The start of the names of the snapshots that may fit, which is known with the first container.
    pub fn key_prefix(sandbox: &str, first: &Member) -> String {
        digest(&(sandbox, Member { is_init: false, ..first.clone() })) + "-"
    }

    /// The name of this shape's snapshot.
    pub fn key(&self) -> Option<String> {
        Some(Self::key_prefix(&self.sandbox, self.containers.first()?) + &digest(&self.containers))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_share_an_environment_and_a_changed_setting_is_seen() {
        let environment = [
            "MODEL=/web/web-3",
            "PEER=10.0.0.71",
            "HOSTNAME=x",
            "URL=http://10.0.0.7:80",
            "DB_SERVICE_HOST=10.96.0.3",
            "DB_PORT=tcp://10.96.0.3:5432",
            "DB_PORT_5432_TCP_PROTO=tcp",
            "HTTP_PORT=80",
        ];
        let spec = Spec(json!({"process": {"env": environment}}));
        let shared = json!({"HTTP_PORT": "80", "MODEL": "/*/web-3", "PEER": "10.0.0.71", "URL": "http://*:80"});
        assert_eq!(json!(shared_environment(&spec, &["web".into(), "10.0.0.7".into()])), shared);
    }
}
