//! OCI specs that borrow the host's programs and libraries, so that no image is needed.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{major, minor};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Spec(pub Value);

impl Spec {
    pub fn new(arguments: &[&str]) -> Self {
        let spec = Self(json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": {"args": arguments, "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/bin:/bin"]},
            "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev/shm", "type": "tmpfs", "source": "shm"}],
            "linux": {"namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}]},
        }));
        let borrowed = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/etc", "/opt"]
            .into_iter()
            .filter(|path| Path::new(path).exists());
        borrowed.fold(spec, |spec, path| spec.bind(path, path, "ro"))
    }

    /// The test program, with flags separated by spaces.
    pub fn workload(flags: &str) -> Self {
        let arguments: Vec<_> = ["/workload"].into_iter().chain(flags.split_whitespace()).collect();
        Self::new(&arguments).bind(crate::build_directory().join("workload"), "/workload", "ro")
    }

    /// The Python interpreter of `integration/agent.py`.
    pub fn agent() -> Self {
        Self::new(&["/usr/bin/python3", "-c", include_str!("../agent.py")])
    }

    /// A Python interpreter that runs `setup`, and then answers each line with `ok` and its value.
    pub fn python(setup: &str) -> Self {
        let answer = "try: code = compile(line, '', 'eval')\n except SyntaxError: code = line\n \
                      print('ok', (exec if code is line else eval)(code), flush=True)";
        let program = format!(
            "import os, sys\n{setup}\nprint('ready', flush=True)\nfor line in sys.stdin:\n {answer}\nimport signal; signal.pause()"
        );
        Self::new(&["/usr/bin/python3", "-c", &program])
    }

    fn push(mut self, list: &str, item: Value) -> Self {
        self.0.pointer_mut(list).and_then(Value::as_array_mut).expect("the spec has this list").push(item);
        self
    }

    pub fn bind(self, source: impl AsRef<Path>, destination: &str, access: &str) -> Self {
        self.push("/mounts", json!({"destination": destination, "type": "bind", "source": source.as_ref(), "options": ["rbind", access]}))
    }

    pub fn variable(self, name: &str, value: &str) -> Self {
        self.push("/process/env", format!("{name}={value}").into())
    }

    pub fn annotate(mut self, name: &str, value: &str) -> Self {
        self.0["annotations"][name] = value.into();
        self
    }

    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.0["linux"]["resources"] = json!({"memory": {"limit": bytes}});
        self
    }

    /// Puts a directory with another `libcuda.so.1` first on the library path. Only after `with_gpu`.
    pub fn with_libcuda(self, directory: &Path) -> Self {
        let mut spec = self.bind(directory, "/libcuda", "ro");
        for entry in spec.0["process"]["env"].as_array_mut().expect("the spec has this list") {
            if let Some(path) = entry.as_str().and_then(|entry| entry.strip_prefix("LD_LIBRARY_PATH=")) {
                *entry = format!("LD_LIBRARY_PATH=/libcuda:{path}").into();
            }
        }
        spec
    }

    /// Only after `with_gpu`.
    pub fn with_second_gpu(self) -> Self {
        self.push("/linux/devices", device(cards().nth(1).expect("this host has no second GPU")))
    }

    /// The host's first GPU, with no container toolkit.
    pub fn with_gpu(mut self) -> Self {
        self.0["linux"]["devices"] =
            ["/dev/nvidiactl".into(), "/dev/nvidia-uvm".into()].into_iter().chain(cards().next()).map(device).collect();
        self.0["root"]["readonly"] = true.into();
        let libraries = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
        self.variable("LD_LIBRARY_PATH", &libraries).variable("HOME", "/dev/shm").variable("TMPDIR", "/dev/shm")
    }
}

fn cards() -> impl Iterator<Item = String> {
    (0..64).map(|number| format!("/dev/nvidia{number}")).filter(|path| Path::new(path).exists())
}

fn device(path: String) -> Value {
    let number = std::fs::metadata(&path).map_or(0, |facts| facts.rdev());
    json!({"path": path, "type": "c", "major": major(number), "minor": minor(number), "fileMode": 0o666})
}
