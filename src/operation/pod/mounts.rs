//! What a pod's container finds in its mounts: ConfigMaps, Secrets, tokens and volumes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::annotations::IGNORE_PATHS;
use super::environment::Identity;
use super::tree::{self, Deadline};
use crate::host::digests::Digests;
use crate::runsc::host_files::below;
use crate::runsc::spec::Spec;
use crate::sys::files::identity;
use crate::sys::short_hash;

const MAX_FILES: usize = 100_000;
/// How much of a volume is read whole. Its larger files are known by samples and by their times.
const BUDGET: u64 = 1 << 30;
const WRITTEN_BY_KUBELET: [&str; 4] = ["projected", "configmap", "secret", "downward-api"];
/// The kubelet's link to the present version of a ConfigMap or the like.
const CURRENT: &str = "..data";

#[derive(Clone, Serialize, Deserialize)]
struct Mount {
    destination: PathBuf,
    source: PathBuf,
    is_read_only: bool,
}

/// A container's, but for those that are in the snapshot or that each pod has for itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mounts {
    mounts: Vec<Mount>,
    ignored: Vec<PathBuf>,
    pub own: Identity,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    /// By its path in the container, each file's digest.
    files: BTreeMap<String, String>,
    #[serde(skip)]
    inodes: BTreeMap<String, (u64, u64)>,
}

fn is_of_kind(source: &Path, kinds: &[&str]) -> bool {
    // That of a `subPath` is `POD/volume-subpaths/VOLUME/CONTAINER/NUMBER`.
    let part_of = source.ancestors().nth(2).filter(|volume| volume.with_file_name("").ends_with("volume-subpaths"));
    kinds.iter().map(|kind| format!("kubernetes.io~{kind}")).any(|plugin| {
        let whole =
            |volume: &Path| Some(volume.ancestors().nth(2)?.join("volumes").join(&plugin).join(volume.file_name()?));
        source.iter().any(|part| *part == *plugin) || part_of.and_then(whole).is_some_and(|volume| volume.exists())
    })
}

/// Those of a service account's token.
fn claims_in(text: &str) -> Option<Value> {
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(text.split('.').nth(1)?).ok()?).ok()?;
    claims["kubernetes.io"].is_object().then_some(claims)
}

impl Mounts {
    pub fn of(spec: &Spec, bundle: &Path, ignored: &[PathBuf]) -> Self {
        let uid = spec.pod().map_or("", |pod| pod.uid);
        let counts = |(destination, source): &(&Path, PathBuf)| {
            let is_last_words = source.ancestors().any(|place| place.ends_with(Path::new(uid).join("containers")));
            !["/etc/hostname", "/dev/shm"]
                .iter()
                .map(Path::new)
                .chain(ignored.iter().map(|path| &**path))
                .any(|path| destination.starts_with(path))
                && !is_last_words
                && !is_of_kind(source, &["empty-dir"])
        };
        let mounts = spec.binds(bundle).filter(counts).map(|(destination, source)| Mount {
            is_read_only: !spec.has_writable_mount(destination),
            destination: destination.into(),
            source,
        });
        let tokens = spec.mount_sources().filter(|source| is_of_kind(source, &["projected"]));
        let mut claims = tokens.filter_map(|source| claims_in(&fs::read_to_string(source.join("token")).ok()?));
        let node_name = claims.find_map(|claims| claims["kubernetes.io"]["node"]["name"].as_str().map(String::from));
        Self { mounts: mounts.collect(), ignored: ignored.into(), own: Identity::of(spec, node_name) }
    }

    /// Which volumes they are. What the kubelet writes itself has no name but its contents.
    pub fn sources(&self) -> Vec<String> {
        let named = self.mounts.iter().filter(|mount| !is_of_kind(&mount.source, &WRITTEN_BY_KUBELET));
        named.map(|mount| self.own.masked(&format!("{:?} {:?}", mount.destination, mount.source))).collect()
    }

    pub fn read(&self, digests: &Digests, deadline: Deadline) -> Result<Contents> {
        let mut contents = Contents::default();
        for mount in &self.mounts {
            let place = mount.destination.display();
            self.read_one(digests, deadline, mount, &mut contents).map_err(|error| {
                anyhow::anyhow!("nothing tells whether the volume at {place} changes, since {error:#}; if that does not matter, name it in {IGNORE_PATHS}")
            })?;
        }
        Ok(contents)
    }

    fn read_one(&self, digests: &Digests, deadline: Deadline, mount: &Mount, contents: &mut Contents) -> Result<()> {
        let is_kubelets = is_of_kind(&mount.source, &WRITTEN_BY_KUBELET);
        let root = Some(mount.source.join(CURRENT))
            .filter(|root| is_kubelets && root.is_dir())
            .unwrap_or(mount.source.clone());
        let inside = |path: &Path| below(&mount.destination, path.strip_prefix(&root).unwrap_or(path));
        let is_wanted = |path: &Path| !self.ignored.iter().any(|ignored| inside(path).starts_with(ignored));
        let listing = tree::list(&digests.context, &root, MAX_FILES, deadline, is_wanted)?;
        let is_personal =
            mount.source.ends_with("etc-hosts") || is_of_kind(&mount.source, &["projected", "downward-api"]);
        for (path, digest) in tree::digests(digests, &listing, Some(BUDGET), deadline)? {
            let (facts, name) = (&listing[&path], inside(&path).to_string_lossy().into_owned());
            let text =
                (is_personal && facts.is_file()).then(|| fs::read(&path).context("it has just changed")).transpose()?;
            let text = text.and_then(|bytes| String::from_utf8(bytes).ok());
            contents.inodes.insert(name.clone(), identity(facts));
            contents.files.insert(name, text.map_or(digest, |text| short_hash(shared_text(&text, &self.own))));
        }
        Ok(())
    }

    /// A file that somebody else has changed between the two, so that the workload may know either state of it.
    /// `written` has the inodes that the sandbox has written to itself.
    pub fn outside_change<'a>(
        &self,
        [before, now]: [&'a Contents; 2],
        is_init: bool,
        written: &HashSet<(u64, u64)>,
    ) -> Option<&'a str> {
        let is_foreign = |name: &&String| {
            let mount = self
                .mounts
                .iter()
                .filter(|mount| Path::new(name).starts_with(&mount.destination))
                .max_by_key(|mount| &mount.destination);
            let (old, new) = (before.files.get(*name), now.files.get(*name));
            // What a writable volume gains or loses is taken for the pod's own work, as is all that an init container finds changed.
            let counts = mount.is_some_and(|mount| mount.is_read_only) || (!is_init && old.is_some() && new.is_some());
            old != new && counts && now.inodes.get(*name).is_none_or(|inode| !written.contains(inode))
        };
        BTreeSet::from_iter(before.files.keys().chain(now.files.keys()))
            .into_iter()
            .find(is_foreign)
            .map(|name| &**name)
    }
}

impl Contents {
    pub fn digest(&self) -> String {
        short_hash(json!(self.files).to_string())
    }

    pub fn first_difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let mut names = self.files.keys().chain(other.files.keys());
        names.find(|name| self.files.get(*name) != other.files.get(*name)).map(|name| &**name)
    }
}

/// Of a file that the kubelet writes for each pod, what its replicas have too.
fn shared_text(text: &str, own: &Identity) -> String {
    if let Some(claims) = claims_in(text) {
        // The account's UID is new when its namespace has been made again.
        return json!([claims["iss"], claims["aud"], claims["kubernetes.io"]["serviceaccount"]]).to_string();
    }
    let is_of_this_pod =
        |line: &str| ["kubernetes.io/config.", "cni.", "k8s.v1.cni."].iter().any(|start| line.starts_with(start));
    let fields = text.lines().filter(|line| !is_of_this_pod(line)).flat_map(|line| line.split('\t').chain(["\n"]));
    fields.map(|field| if own.is_own_name(field) { "*\t".into() } else { own.masked(field) + "\t" }).collect()
}
