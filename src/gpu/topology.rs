//! Where a container's GPUs sit in the machine, from procfs and sysfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::runsc::spec::Spec;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub minor: u32,
    pub uuid: String,
    pub model: String,
    pub pci_address: String,
    pub numa_node: Option<u32>,
    pub link: Option<String>,
    /// The host's other GPUs under the same root port, with which this one shares bandwidth.
    pub shares_uplink_with: Vec<String>,
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut parts = vec![format!("{} at {}", self.model, self.pci_address), self.uuid.clone()];
        parts.extend(self.link.clone());
        parts.extend(self.numa_node.map(|node| format!("NUMA node {node}")));
        parts.extend(self.shares_uplink_with.iter().map(|other| format!("shares its uplink with {other}")));
        out.write_str(&parts.join(", "))
    }
}

/// The GPUs that a spec asks for, by ascending minor number, which is how runsc pairs them.
pub fn of(spec: &Spec) -> Vec<Gpu> {
    // The driver takes milliseconds to describe a card.
    static ALL: LazyLock<Vec<Gpu>> = LazyLock::new(|| on_host(Path::new("/")));
    select(ALL.clone(), &spec.gpu_minors(), spec.visible_devices())
}

fn select(mut gpus: Vec<Gpu>, minors: &[u32], visible: Option<&str>) -> Vec<Gpu> {
    // NVIDIA's toolkit numbers GPUs in the order of their addresses.
    gpus.sort_by(|a, b| a.pci_address.cmp(&b.pci_address));
    let is_wanted = |(index, gpu): &(usize, Gpu)| match visible.filter(|_| minors.is_empty()) {
        Some(list) => list.split(',').any(|item| item == "all" || item == gpu.uuid || item == index.to_string()),
        None => minors.contains(&gpu.minor),
    };
    let mut gpus: Vec<Gpu> = gpus.into_iter().enumerate().filter(is_wanted).map(|(_, gpu)| gpu).collect();
    gpus.sort_by_key(|gpu| gpu.minor);
    gpus
}

/// The NUMA node of all the GPUs, if they have one and the same.
pub fn common_node(gpus: &[Gpu]) -> Option<u32> {
    gpus.first()?.numa_node.filter(|node| gpus.iter().all(|gpu| gpu.numa_node == Some(*node)))
}

pub fn on_host(root: &Path) -> Vec<Gpu> {
    let entries = fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten();
    let mut found: Vec<(Gpu, Option<PathBuf>)> = entries.filter_map(|entry| describe(root, &entry.path())).collect();
    found.sort_by_key(|(gpu, _)| gpu.minor);
    let with_neighbours = |(gpu, port): &(Gpu, Option<PathBuf>)| {
        let others =
            found.iter().filter(|(other, theirs)| port.is_some() && theirs == port && other.minor != gpu.minor);
        Gpu { shares_uplink_with: others.map(|(other, _)| other.pci_address.clone()).collect(), ..gpu.clone() }
    };
    found.iter().map(with_neighbours).collect()
}

/// A GPU, and its root port.
fn describe(root: &Path, directory: &Path) -> Option<(Gpu, Option<PathBuf>)> {
    let information = fs::read_to_string(directory.join("information")).ok()?;
    let field =
        |name| information.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim().to_owned());
    let pci_address = directory.file_name()?.to_str()?.to_owned();
    let device = root.join("sys/bus/pci/devices").join(&pci_address);
    let attribute = |name| fs::read_to_string(device.join(name)).ok().map(|value| value.trim().to_owned());
    let link = attribute("current_link_speed")
        .zip(attribute("current_link_width"))
        .map(|(speed, width)| format!("{speed} x{width}"));
    let is_root_bus = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("pci"));
    let root_port =
        |path: PathBuf| path.ancestors().find(|port| port.parent().is_some_and(is_root_bus)).map(PathBuf::from);
    let gpu = Gpu {
        minor: field("Device Minor:")?.parse().ok()?,
        uuid: field("GPU UUID:").unwrap_or_default(),
        model: field("Model:").unwrap_or_default(),
        numa_node: attribute("numa_node").and_then(|node| node.parse().ok()),
        link,
        pci_address,
        shares_uplink_with: Vec::new(),
    };
    Some((gpu, device.canonicalize().ok().and_then(root_port)))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::sys::fake_tree::{tree, write};

    /// Two GPUs behind one switch on node 0, and one on its own port on node 1.
    pub fn three_gpus_tree() -> tempfile::TempDir {
        let root = tree(&[("sys/bus/pci/devices/.keep", "")]);
        for (minor, node, path) in [
            (1, 0, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0"),
            (0, 0, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0"),
            (2, 1, "pci0000:80/0000:80:01.0/0000:81:00.0"),
        ] {
            let (address, device) = (path.rsplit('/').next().unwrap(), root.path().join("sys/devices").join(path));
            let information = format!("Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n");
            write(&root.path().join(format!("proc/driver/nvidia/gpus/{address}/information")), &information);
            write(&device.join("numa_node"), &format!("{node}\n"));
            write(&device.join("current_link_speed"), "32.0 GT/s PCIe\n");
            write(&device.join("current_link_width"), "16\n");
            std::os::unix::fs::symlink(device, root.path().join("sys/bus/pci/devices").join(address)).unwrap();
        }
        root
    }

    fn three_gpus() -> Vec<Gpu> {
        on_host(three_gpus_tree().path())
    }

    #[test]
    fn nodes_links_and_shared_uplinks_are_read() {
        let gpus = three_gpus();
        assert_eq!(gpus[0].shares_uplink_with, ["0000:03:00.0"]);
        assert_eq!(gpus[1].shares_uplink_with, ["0000:04:00.0"]);
        assert!(gpus[2].shares_uplink_with.is_empty());
        assert_eq!((gpus[2].model.as_str(), gpus[2].link.as_deref()), ("NVIDIA H100", Some("32.0 GT/s PCIe x16")));
        assert_eq!([&gpus[..2], &gpus[2..], &gpus[..], &[]].map(common_node), [Some(0), Some(1), None, None]);
    }

    #[test]
    fn a_spec_selects_by_device_index_or_uuid() {
        let minors = |devices: &[u32], visible| {
            select(three_gpus(), devices, visible).iter().map(|gpu| gpu.minor).collect::<Vec<_>>()
        };
        assert_eq!(minors(&[2, 0], Some("all")), [0, 2]);
        assert_eq!(minors(&[], Some("0,GPU-2")), [1, 2]);
        assert_eq!(minors(&[], Some("all")), [0, 1, 2]);
        assert!(minors(&[], None).is_empty());
    }
}
