//! What must be the same in a pod and in the snapshot that it starts from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::annotations::Wish;
use super::environment::Environment;
use super::image;
use super::mounts::{Contents, Mounts};
use super::record::Pod;
use super::tree::Deadline;
use crate::gpu::{driver, topology};
use crate::host::digests::Digests;
use crate::runsc::Runsc;
use crate::runsc::limits::Limits;
use crate::runsc::sandbox_settings::SandboxSettings;
use crate::runsc::spec::Spec;
use crate::sys::short_hash;

/// For a container's image and its volumes, which get a sixth more if the image has taken it all. The kubelet waits two minutes for a start.
const READING_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shape {
    /// Of the pause container's spec.
    pub sandbox: String,
    /// In the order of their first starts.
    pub containers: Vec<Member>,
}

/// A container. But for its name, each text is a digest. A snapshot of an earlier release lacks the optional ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// Of its files' names, sizes and times.
    image: String,
    pub(super) image_contents: Option<String>,
    /// Of what runsc wants unchanged.
    spec: String,
    program: Option<String>,
    /// Of all else that a cold start depends on, for a pod whose snapshot is chosen for it.
    settings: Option<String>,
    pub(super) volumes: Option<String>,
    /// Each by a digest of its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    services: BTreeMap<String, String>,
    /// Whether it had ended before the next began, as an init container does.
    pub is_init: bool,
}

/// Where a container's shape has come from, so that it can be looked at again for a snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inputs {
    pub layers: Vec<PathBuf>,
    pub mounts: Mounts,
    /// Why no other pod could start from its snapshot.
    pub obstacle: Option<String>,
}

pub fn digest(value: &impl Serialize) -> String {
    short_hash(json!(value).to_string())[..16].into()
}

impl Member {
    /// With what is in its mounts now.
    pub async fn of(runsc: &Runsc, pod: &Pod, spec: &Spec, bundle: &Path) -> Result<(Self, Inputs, Contents)> {
        let (digests, root) = (Digests::open(&runsc.context), spec.root_in(bundle));
        let deadline = Deadline(Some(Instant::now() + READING_TIME));
        let mut inputs = Inputs { layers: image::layers_of(&root), ..Inputs::default() };
        let read_image = |_| match inputs.layers.is_empty() {
            true => image::contents_of(&digests, &root, deadline),
            false => image::contents(&digests, &inputs.layers, deadline),
        };
        let mut member = Self {
            name: spec.container_name().unwrap_or_default().into(),
            image: image::outline(&digests, &root)?,
            image_contents: pod
                .wish
                .as_ref()
                .map(read_image)
                .and_then(|found| found.inspect_err(|error| tracing::warn!("{error:#}")).ok()),
            spec: spec.validated_digest(),
            program: Some(digest(&spec.0["process"]["args"][0])),
            settings: None,
            volumes: None,
            services: BTreeMap::new(),
            is_init: false,
        };
        let Some(Wish::Snapshot { ignored, .. }) = &pod.wish else { return Ok((member, inputs, Contents::default())) };
        inputs.mounts = Mounts::of(spec, bundle, ignored);
        let own = &inputs.mounts.own;
        let Environment { shared, services } = Environment::of(spec, own);
        let node = node(runsc, pod, spec).await?;
        member.settings =
            Some(digest(&(&pod.sandbox_settings, spec.shared_by_replicas(), shared, inputs.mounts.sources(), node)));
        member.services = services.iter().map(|(name, links)| (digest(name), digest(links))).collect();
        let command = json!([spec.0["process"]["args"], spec.0["process"]["cwd"]]).to_string();
        let contents = match own.word_in(&command) {
            Some(word) => Err(anyhow::anyhow!(
                "the command of {:?} has {word}, which no other pod will have; have the program find that out itself",
                member.name
            )),
            None => inputs.mounts.read(&digests, Deadline(deadline.0.max(Some(Instant::now() + READING_TIME / 6)))),
        };
        member.volumes = contents.as_ref().ok().map(Contents::digest);
        inputs.obstacle = contents.as_ref().err().map(|error| format!("{error:#}"));
        Ok((member, inputs, contents.unwrap_or_default()))
    }

    /// What is known to differ, for a snapshot that the pod names.
    pub fn difference(&self, saved: &Self) -> Option<&'static str> {
        let differs = |own: &Option<String>, saved: &Option<String>| own.is_some() && saved.is_some() && own != saved;
        let parts = [
            (self.image != saved.image || differs(&self.image_contents, &saved.image_contents), "its image"),
            (
                self.spec != saved.spec || differs(&self.program, &saved.program),
                "its command, user, mounts or security settings",
            ),
        ];
        parts.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }

    /// Whether a cold start is known to give the saved one. Services may have come and gone, but not moved.
    pub fn is_replica_of(&self, saved: &Self) -> bool {
        let has_moved = |(name, links)| saved.services.get(name).is_some_and(|saved| saved != links);
        self.key().is_some() && self.key() == saved.key() && !self.services.iter().any(has_moved)
    }

    fn key(&self) -> Option<String> {
        let known = [self.image_contents.as_ref()?, self.settings.as_ref()?, self.volumes.as_ref()?];
        Some(digest(&(&self.name, &self.image, &self.spec, known)))
    }
}

/// What a container needs of its node.
async fn node(runsc: &Runsc, pod: &Pod, spec: &Spec) -> Result<impl Serialize> {
    let (version, features) = tokio::join!(runsc.version(), runsc.ask(&["cpu-features"]));
    let models: Vec<_> = topology::of(spec).into_iter().map(|gpu| gpu.model).collect();
    let driver = models.first().and_then(|_| driver::version(Path::new("/")));
    let cores = pod.sentry_pid(runsc).and_then(Limits::given_to).map(|limits| limits.cores);
    Ok((version?, features.ok(), SandboxSettings::new(spec, &runsc.globals), models, driver, cores))
}

impl Shape {
    /// The start of the names of the snapshots that may fit, which is known with the first container.
    pub fn key_prefix(sandbox: &str, first: &Member) -> Option<String> {
        Some(digest(&(sandbox, first.key()?)) + "-")
    }

    /// The name of this shape's snapshot.
    pub fn key(&self) -> Option<String> {
        self.containers.iter().try_for_each(|member| member.key().map(drop))?;
        Some(Self::key_prefix(&self.sandbox, self.containers.first()?)? + &digest(&self.containers))
    }

    /// Whether these are replicas of its first containers.
    pub fn begins_with(&self, members: &[&Member]) -> bool {
        members.len() <= self.containers.len()
            && members.iter().zip(&self.containers).all(|(own, saved)| own.is_replica_of(saved))
    }
}
