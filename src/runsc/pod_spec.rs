//! The specs that containerd and gVisor's shim write for a pod, and our changes to them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::additions::Programs;
use super::spec::{Spec, items, push};
use crate::sys::short_hash;

/// It has the pod's UID, and runsc wants every annotation of its own unchanged at a restore.
const CGROUP_PARENT: &str = "dev.gvisor.spec.cgroup-parent";
const HINTS: &str = "dev.gvisor.spec.mount.";
/// Where the pause container mounts the volumes that the sandbox holds.
const VOLUMES: &str = "/dev/.runsnap-volumes";

/// What containerd says of a pod in each of its specs.
#[derive(Clone, Copy)]
pub struct PodIdentity<'a> {
    pub sandbox: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

impl Spec {
    pub fn cri(&self, name: &str) -> Option<&str> {
        self.annotation(&format!("io.kubernetes.cri.{name}"))
    }

    /// None unless a kubelet has asked for it.
    pub fn pod(&self) -> Option<PodIdentity<'_>> {
        let [sandbox, namespace, name, uid] =
            ["id", "namespace", "name", "uid"].map(|field| self.cri(&format!("sandbox-{field}")));
        Some(PodIdentity { sandbox: sandbox?, namespace: namespace?, name: name?, uid: uid? })
    }

    /// Privately, since its environment often holds secrets.
    pub fn write(&self, bundle: &Path) -> Result<()> {
        crate::sys::files::write_json(bundle, "config.json", &self.0)
    }

    /// For a pod's specs. It takes out what would tie a snapshot to this pod, and what only we may set.
    pub fn make_restorable(&mut self, has_only_cgroup_v2: bool) {
        let Some(annotations) = self.0["annotations"].as_object_mut() else { return };
        annotations.retain(|key, _| Programs::ALL.iter().all(|programs| key != programs.annotation()));
        // Under cgroup v2 only a leaf takes processes, so runsc uses the pause container's cgroup anyway.
        if let Some(parent) = annotations.shift_remove(CGROUP_PARENT).filter(|_| !has_only_cgroup_v2)
            && let Some(linux) = self.0["linux"].as_object_mut()
        {
            linux.insert("cgroupsPath".into(), parent);
        }
    }

    /// For the pause container: has the sandbox itself hold an `emptyDir`, in a file that lies in that. Says whether it
    /// does. runsc names the contents after the first container that mounts them, so this one does.
    pub fn hold_volume(&mut self, name: &str, source: &Path) -> Result<bool> {
        if self.annotation(&format!("{HINTS}{name}.type")).is_some() {
            return Ok(false);
        }
        let source = source.to_string_lossy();
        for (field, value) in [("source", &*source), ("type", "tmpfs"), ("share", "pod"), ("options", "rw")] {
            self.0["annotations"][format!("{HINTS}{name}.{field}")] = value.into();
        }
        let mount = json!({"destination": format!("{VOLUMES}/{name}"), "type": "bind", "source": source, "options": ["rbind", "rw"]});
        push(&mut self.0["mounts"], mount).map(|()| true)
    }

    pub fn root_in(&self, bundle: &Path) -> PathBuf {
        bundle.join(self.0["root"]["path"].as_str().unwrap_or_default())
    }

    pub fn mount_sources(&self) -> impl Iterator<Item = PathBuf> {
        items(&self.0["mounts"]).filter_map(|mount| mount["source"].as_str()).map(PathBuf::from)
    }

    pub fn environment(&self) -> impl Iterator<Item = (&str, &str)> {
        items(&self.0["process"]["env"]).filter_map(|entry| entry.as_str()?.split_once('='))
    }

    /// All of it but what differs between replicas. Its environment and the sources of its mounts need a closer look.
    pub fn shared_by_replicas(&self) -> Value {
        const OWN: [&str; 19] = [
            "/root/path",
            "/hostname",
            "/hooks",
            "/mounts",
            "/annotations",
            "/process/env",
            "/process/oomScoreAdj",
            "/process/selinuxLabel",
            "/linux/mountLabel",
            "/linux/cgroupsPath",
            "/linux/namespaces",
            "/linux/devices",
            "/linux/uidMappings",
            "/linux/gidMappings",
            "/linux/resources/devices",
            "/linux/resources/cpu/cpus",
            "/linux/resources/cpu/mems",
            "/linux/resources/hugepageLimits",
            "/linux/resources/memory/swap",
        ];
        let mut shared = self.0.clone();
        OWN.iter().for_each(|pointer| drop(shared.pointer_mut(pointer).map(Value::take)));
        let limits = ["memory", "cpu-quota", "cpu-period"].map(|name| self.cri(&format!("sandbox-{name}")));
        let annotations = self.0["annotations"].as_object().into_iter().flatten();
        let ours =
            std::collections::BTreeMap::from_iter(annotations.filter(|(key, _)| key.starts_with("dev.runsnap.")));
        shared.sort_all_objects();
        json!([shared, limits, ours])
    }

    /// All that runsc wants unchanged at a restore.
    pub fn validated_digest(&self) -> String {
        let is_card = |path: &&str| path.strip_prefix("/dev/nvidia").is_some_and(|minor| minor.parse::<u32>().is_ok());
        let devices: Vec<_> = self.device_paths().map(|path| Some(path).filter(|path| !is_card(path))).collect();
        let mut hints: Vec<(&String, &Value)> = self.0["annotations"].as_object().into_iter().flatten().collect();
        hints.retain(|(key, _)| {
            key.starts_with("dev.gvisor.") && !key.ends_with(".source") && !key.ends_with(".options")
        });
        hints.sort_by_key(|(key, _)| *key);
        let all = json!([super::spec_difference::digest(self), self.0["linux"]["seccomp"], devices, hints]);
        short_hash(all.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sandbox_joins_the_cgroup_that_the_annotation_would_have_given_it() {
        for (has_only_cgroup_v2, path) in [(false, "/pod1"), (true, "/pod1/pause")] {
            let mut spec =
                Spec(json!({"annotations": {CGROUP_PARENT: "/pod1"}, "linux": {"cgroupsPath": "/pod1/pause"}}));
            spec.make_restorable(has_only_cgroup_v2);
            assert_eq!(spec.0, json!({"annotations": {}, "linux": {"cgroupsPath": path}}));
        }
    }
}
