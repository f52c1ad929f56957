//! An OCI spec, kept as plain JSON so that fields we do not know pass through.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::flags::Flags;
use crate::context::settings::parse_boolean;

/// The user's choice: `on` or `off`, in place of "when the spec has GPUs".
pub const CHOICE_ANNOTATION: &str = "dev.runsnap.gpu-hooks";
/// The user's choice: `off` leaves all GPU memory to the driver.
const HAND_OVER_ANNOTATION: &str = "dev.runsnap.gpu-hand-over";

pub(super) const OWN_CHECKPOINT_PATH: &str = "dev.gvisor.internal.checkpoint.path";
pub(super) const OWN_CHECKPOINT_TOOL: &str = "dev.gvisor.internal.checkpoint.cuda-checkpoint-path";
const OWN_CHECKPOINT_SEQUENTIAL: &str = "dev.gvisor.internal.checkpoint.cuda-checkpoint-sequential";
/// The start of the annotations that have runsc see the host's changes to our mounts.
const SHARING_HINTS: &str = "dev.gvisor.spec.mount.runsnap-";

#[derive(Clone)]
pub struct Spec(pub Value);

pub(super) fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn push(list: &mut Value, item: Value) -> Result<()> {
    if list.is_null() {
        *list = json!([]);
    }
    list.as_array_mut().context("a list in the spec is not a list")?.push(item);
    Ok(())
}

impl Spec {
    pub fn read(bundle: &Path) -> Result<Self> {
        let path = bundle.join("config.json");
        let read = || -> Result<Value> { super::go_json::parse_spec(&std::fs::read(&path)?) };
        read().map(Self).with_context(|| format!("cannot read {}; check --bundle", path.display()))
    }

    /// Empty if the bundle has been removed since the container started.
    pub fn of_running(bundle: &Path) -> Self {
        Self::read(bundle).unwrap_or(Self(Value::Null))
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.0["annotations"][name].as_str()
    }

    /// The name by which runsc pairs up a pod's containers at a restore.
    pub fn container_name(&self) -> Option<&str> {
        let own = self.annotation("io.kubernetes.cri.container-name")?;
        let annotations = self.0["annotations"].as_object().into_iter().flatten();
        let mut remaps = annotations.filter(|(key, _)| key.starts_with("dev.gvisor.container-name-remap."));
        remaps.find_map(|(_, remap)| remap.as_str()?.strip_prefix(own)?.strip_prefix('=')).or(Some(own))
    }

    /// Where the checkpoints go that the application starts itself.
    pub fn own_checkpoint_directories(&self) -> impl Iterator<Item = &Path> {
        [OWN_CHECKPOINT_PATH, "dev.gvisor.internal.fscheckpoint.path"]
            .into_iter()
            .filter_map(|name| self.annotation(name))
            .map(Path::new)
    }

    pub fn is_in_pod(&self) -> bool {
        let kinds = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        kinds.into_iter().any(|name| self.annotation(name) == Some("container"))
    }

    /// Whether it is that of the container which was saved with that name, or without one in that place.
    pub fn is_container(&self, name: Option<&str>, in_pod: bool) -> bool {
        self.container_name() == name && (name.is_some() || self.is_in_pod() == in_pod)
    }

    /// The host's user behind the container's root, if the spec maps users.
    pub fn mapped_root(&self) -> Option<u32> {
        let mapping = items(&self.0["linux"]["uidMappings"]).find(|mapping| mapping["containerID"] == 0)?;
        mapping["hostID"].as_u64()?.try_into().ok()
    }

    pub(super) fn device_paths(&self) -> impl Iterator<Item = &str> {
        items(&self.0["linux"]["devices"]).filter_map(|device| device["path"].as_str())
    }

    pub fn gpu_minors(&self) -> Vec<u32> {
        self.device_paths().filter_map(|path| path.strip_prefix("/dev/nvidia")?.parse().ok()).collect()
    }

    /// The ways in which a spec makes runsc start its GPU proxy.
    pub fn has_gpus(&self, globals: &Flags) -> bool {
        let has_hook = |kind: &str, program| {
            items(&self.0["hooks"][kind]).any(|hook| hook["path"].as_str().is_some_and(|path| path.ends_with(program)))
        };
        let uses_toolkit = has_hook("createContainer", "/nvidia-cdi-hook")
            || has_hook("prestart", "/nvidia-container-runtime-hook")
            || globals.is_set("nvproxy-docker");
        self.device_paths().any(|path| path == "/dev/nvidiactl") || (uses_toolkit && self.visible_devices().is_some())
    }

    /// What NVIDIA's toolkit is asked for. CDI appends `void` after the real value.
    pub fn visible_devices(&self) -> Option<&str> {
        let values = items(&self.0["process"]["env"])
            .filter_map(|entry| entry.as_str()?.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
        values.rev().find(|value| *value != "void").filter(|value| !value.is_empty())
    }

    pub fn wants_gpu_hooks(&self, globals: &Flags) -> Result<bool> {
        Ok(self.choice(CHOICE_ANNOTATION)?.unwrap_or_else(|| self.has_gpus(globals)))
    }

    pub fn wants_hand_over(&self) -> Result<bool> {
        Ok(self.choice(HAND_OVER_ANNOTATION)?.unwrap_or(true))
    }

    fn choice(&self, name: &str) -> Result<Option<bool>> {
        match self.annotation(name) {
            None => Ok(None),
            Some("on") => Ok(Some(true)),
            Some("off") => Ok(Some(false)),
            Some(other) => bail!("the annotation {name} is {other:?}; use on or off"),
        }
    }

    /// One of runsc's global flags, which an annotation may override.
    pub fn flag<'a>(&'a self, name: &str, globals: &'a Flags) -> Option<&'a str> {
        self.annotation(&format!("dev.gvisor.flag.{name}")).or_else(|| globals.value(name)?.to_str())
    }

    /// The same for a boolean. None if it has not been given.
    pub fn switch(&self, name: &str, globals: &Flags) -> Option<bool> {
        let annotated = self.annotation(&format!("dev.gvisor.flag.{name}")).and_then(|value| parse_boolean(value).ok());
        annotated.or_else(|| globals.has(name).then(|| globals.is_set(name)))
    }

    pub fn network_namespace(&self) -> Option<&Path> {
        let namespace = items(&self.0["linux"]["namespaces"]).find(|namespace| namespace["type"] == "network")?;
        namespace["path"].as_str().filter(|path| !path.is_empty()).map(Path::new)
    }

    /// The destination and the source of each mount that takes something from the host.
    pub fn binds(&self, bundle: &Path) -> impl Iterator<Item = (&Path, std::path::PathBuf)> {
        let is_bind = |mount: &&Value| {
            mount["type"] == "bind" || items(&mount["options"]).any(|option| option == "bind" || option == "rbind")
        };
        items(&self.0["mounts"]).filter(is_bind).filter_map(move |mount| {
            Some((Path::new(mount["destination"].as_str()?), bundle.join(mount["source"].as_str()?)))
        })
    }

    pub fn bound_sources(&self, bundle: &Path) -> impl Iterator<Item = std::path::PathBuf> {
        self.binds(bundle).map(|(_, source)| source)
    }

    /// The last at that place.
    pub fn mount_at(&self, destination: &Path) -> Option<&Value> {
        items(&self.0["mounts"]).rfind(|mount| mount["destination"].as_str().map(Path::new) == Some(destination))
    }

    pub fn has_writable_mount(&self, destination: &Path) -> bool {
        self.mount_at(destination).is_some_and(|mount| items(&mount["options"]).all(|option| option != "ro"))
    }

    /// False for a new network namespace that no hook can add to before the container starts.
    pub fn may_get_interfaces(&self) -> bool {
        let is_new = items(&self.0["linux"]["namespaces"]).any(|namespace| namespace["type"] == "network");
        let has_hook = |kind: &str| items(&self.0["hooks"][kind]).next().is_some();
        !is_new
            || self.network_namespace().is_some()
            || ["prestart", "createRuntime", "createContainer"].into_iter().any(has_hook)
    }

    /// Why a tmpfs on the host cannot hold this container's GPU buffers.
    pub fn obstacle_to_exchange(&self, globals: &Flags) -> Option<&'static str> {
        if globals.is_set("overlay") || self.flag("overlay2", globals).is_some_and(|value| value.starts_with("all:")) {
            Some("runsc overlays all mounts")
        } else if self.is_in_pod() && self.needs_sharing_hints(globals) {
            Some("the container is part of a pod under --file-access-mounts=exclusive")
        } else {
            self.mapped_root().map(|_| "the container maps users")
        }
    }

    /// Whether runsc would cache our mounts as if the host never changed them.
    pub fn needs_sharing_hints(&self, globals: &Flags) -> bool {
        self.flag("file-access-mounts", globals) == Some("exclusive")
    }

    pub fn has_sharing_hints(&self) -> bool {
        self.annotation(&format!("{SHARING_HINTS}exchange.share")).is_some()
    }

    /// Only after `add`. A restore needs the same annotations, so only the specs that need them get them.
    pub fn add_sharing_hints(&mut self, programs: &Path, exchange: &Path) {
        for (name, source) in [("programs", programs), ("exchange", exchange)] {
            for (field, value) in [("source", &*source.to_string_lossy()), ("type", "bind"), ("share", "shared")] {
                self.0["annotations"][format!("{SHARING_HINTS}{name}.{field}")] = value.into();
            }
        }
    }

    /// For the checkpoints that the application starts itself.
    pub fn toggles_in_turn(&self) -> bool {
        self.annotation(OWN_CHECKPOINT_SEQUENTIAL).is_some_and(|value| parse_boolean(value) == Ok(true))
    }

    /// Resolves the paths that runsc would resolve against the bundle, so that the spec can move.
    pub fn detach_from(&mut self, bundle: &Path) {
        let resolve = |path: Option<&mut Value>| {
            if let Some(Value::String(path)) = path.filter(|path| *path != "") {
                *path = bundle.join(&*path).to_string_lossy().into();
            }
        };
        resolve(self.0.pointer_mut("/root/path"));
        let mounts = self.0.get_mut("mounts").and_then(Value::as_array_mut).into_iter().flatten();
        mounts.for_each(|mount| resolve(mount.get_mut("source")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_seen_in_devices_and_in_toolkit_hooks() {
        let has_gpus = |spec| Spec(spec).has_gpus(&Flags::default());
        let toolkit = |environment| json!({"process": {"env": environment}, "hooks": {"createContainer": [{"path": "/usr/bin/nvidia-cdi-hook"}]}});
        assert!(has_gpus(json!({"linux": {"devices": [{"path": "/dev/nvidiactl"}]}})));
        assert!(has_gpus(toolkit(json!(["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=void"]))));
        assert!(!has_gpus(toolkit(json!(["NVIDIA_VISIBLE_DEVICES=void"]))));
        assert!(!has_gpus(json!({"process": {"env": ["NVIDIA_VISIBLE_DEVICES=all"]}})));
        assert!(!has_gpus(json!([])));
    }
}
