//! Docker, containerd and podman from Debian, with runsnap as their runtime. Each daemon is our own,
//! on a private socket. The commands are those of docs/integrations.md.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use runsnap_integration::{Daemon, Testbed, succeed};

use crate::support::*;

/// Its secret exists only in its memory.
const COUNTER: &str = "secret=$(od -An -N8 -tx8 /dev/urandom); n=0; while :; do n=$((n+1)); echo $secret $n >>/log/count; sleep 0.1; done";
const BORROWED: [&str; 4] = ["/usr", "/lib", "/lib64", "/bin"];

struct Site {
    testbed: Testbed,
    /// With a config file beside it, since engines cut the environment.
    runtime: String,
}

impl Site {
    fn new() -> Self {
        let testbed = testbed();
        ["log", "rootfs"].into_iter().for_each(|name| fs::create_dir(testbed.path(name)).unwrap());
        succeed(Command::new("cp").args([&testbed.runsnap, &testbed.path("runsnap")])).unwrap();
        let config =
            format!("runsc = {:?}\nstate_dir = 'state'\nrunsc_flags = {:?}\n", testbed.runsc, &testbed.globals[..2]);
        fs::write(testbed.path("runsnap.toml"), config).unwrap();
        Self { runtime: testbed.path("runsnap").display().to_string(), testbed }
    }

    fn path(&self, name: &str) -> String {
        self.testbed.path(name).display().to_string()
    }

    fn volumes(&self, spell: impl Fn(&str, &str, &str) -> String) -> String {
        BORROWED.map(|path| spell(path, path, "ro")).join(" ") + " " + &spell(&self.path("log"), "/log", "rw")
    }

    /// The word COUNTER stands for that script.
    fn try_run(&self, line: &str) -> anyhow::Result<String> {
        let mut words = line.split(' ').map(|word| if word == "COUNTER" { COUNTER } else { word });
        succeed(Command::new("timeout").args(["60", words.next().unwrap()]).args(words).env_remove("RUNSNAP_RUNSC"))
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.try_run(line).unwrap()
    }

    fn containerd(&self) -> Daemon {
        let [root, state, socket, opt] =
            ["containerd", "containerd-state", "containerd.sock", "opt"].map(|name| self.path(name));
        // With its garbage collection put off, no test depends on when that runs.
        let config = format!(
            "version = 2\nroot = {root:?}\nstate = {state:?}\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n\
             [grpc]\naddress = {socket:?}\n[plugins.'io.containerd.internal.v1.opt']\npath = {opt:?}\n\
             [plugins.'io.containerd.gc.v1.scheduler']\nschedule_delay = '1h'\nstartup_delay = '1h'\n"
        );
        fs::write(self.path("containerd.toml"), config).unwrap();
        let mut command = Command::new("containerd");
        let daemon = Daemon::start(
            command.args(["--config", &self.path("containerd.toml")]).env_remove("RUNSNAP_RUNSC"),
            &self.testbed.path("containerd.log"),
        );
        eventually("containerd listens", || PathBuf::from(&socket).exists());
        daemon.unwrap()
    }

    fn podman(&self) -> String {
        let [storage, run, tmp] = ["storage", "run", "libpod"].map(|name| self.path(name));
        let places = format!("--root {storage} --runroot {run} --tmpdir {tmp} --storage-driver vfs");
        format!("podman {places} --cgroup-manager cgroupfs --events-backend none --runtime {}", self.runtime)
    }

    /// Makes the image `empty`.
    fn import_with(&self, engine: &str) {
        self.run(&format!("tar -cf {} -C {} .", self.path("image.tar"), self.path("rootfs")));
        self.run(&format!("{engine} import {} empty", self.path("image.tar")));
    }

    /// Waits for more lines, and checks that all come from one run of the counter.
    #[track_caller]
    fn assert_it_counts_on(&self) {
        let count = || lines(&self.testbed.path("log/count"));
        let before = count().len();
        eventually("the counter counts", || count().len() > before + 2);
        let all = count();
        let secret = all[0].split(' ').next().unwrap();
        assert!(
            secret.len() == 16 && all[1..].iter().all(|line| line.starts_with(secret) && !line.ends_with(" 1")),
            "{all:?}"
        );
    }

    #[track_caller]
    fn assert_is_snapshot(&self, directory: &str) {
        assert_eq!(self.testbed.report("verify", directory.as_ref()).unwrap()["ok"], true);
    }
}

/// Runs a command when the test ends, however it ends.
struct Finally<'a>(&'a Site, String);

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_run(&self.1);
    }
}

#[test]
fn docker_checkpoints_and_starts_from_a_checkpoint() {
    let site = Site::new();
    let _containerd = site.containerd();
    let config = serde_json::json!({
        "experimental": true,
        "runtimes": {"runsnap": {"path": site.runtime}},
        "hosts": [format!("unix://{}", site.path("docker.sock"))],
        "containerd": site.path("containerd.sock"),
        "data-root": site.path("docker"), "exec-root": site.path("exec"), "pidfile": site.path("docker.pid"),
        "deprecated-key-path": site.path("key.json"),
        "bridge": "none", "iptables": false, "ip-forward": false, "storage-driver": "vfs",
    });
    fs::write(site.path("daemon.json"), config.to_string()).unwrap();
    let _dockerd = Daemon::start(
        Command::new("dockerd").args(["--config-file", &site.path("daemon.json")]),
        &site.testbed.path("docker.log"),
    )
    .unwrap();
    let docker = format!("/usr/bin/docker -H unix://{}", site.path("docker.sock"));
    eventually("dockerd answers", || site.try_run(&format!("{docker} version")).is_ok());
    site.import_with(&docker);

    let (volumes, _remove) = (
        site.volumes(|from, to, access| format!("-v {from}:{to}:{access}")),
        Finally(&site, format!("{docker} rm -f server")),
    );
    let id = site.run(&format!(
        "{docker} run -d --runtime runsnap --network none --name server {volumes} empty /bin/sh -c COUNTER"
    ));
    site.assert_it_counts_on();
    site.run(&format!("{docker} checkpoint create --leave-running server first"));
    site.assert_it_counts_on();
    // Whatever the runtime, Docker fails a step while containerd still has the same content from the one before.
    let remove_copies = || {
        let content = format!("ctr -a {} -n moby content", site.path("containerd.sock"));
        for digest in site.run(&format!("{content} ls -q")).lines() {
            site.run(&format!("{content} rm {digest}"));
        }
    };
    remove_copies();
    site.run(&format!("{docker} checkpoint create server warm"));
    site.run(&format!("{docker} wait server"));
    site.assert_is_snapshot(&site.path(&format!("docker/containers/{}/checkpoints/warm", id.trim())));
    remove_copies();
    site.run(&format!("{docker} start --checkpoint warm server"));
    site.assert_it_counts_on();
}

#[test]
fn ctr_checkpoints_and_restores() {
    let site = Site::new();
    let _containerd = site.containerd();
    let (ctr, image) = (format!("ctr -a {}", site.path("containerd.sock")), site.path("snapshot"));
    let volumes =
        site.volumes(|from, to, access| format!("--mount type=bind,src={from},dst={to},options=rbind:{access}"));
    let runtime = format!("--runc-binary {} --runc-root {}", site.runtime, site.path("root"));
    let _remove = Finally(&site, format!("{ctr} task delete --force server"));
    site.import_with(&site.podman());
    site.run(&format!("{} save --format oci-archive -o {} empty", site.podman(), site.path("oci.tar")));
    site.run(&format!("{ctr} image import {}", site.path("oci.tar")));
    site.run(&format!("{ctr} run -d --null-io {runtime} {volumes} localhost/empty:latest server /bin/sh -c COUNTER"));
    site.assert_it_counts_on();
    site.run(&format!("{ctr} task checkpoint --image-path {image} server"));
    site.assert_is_snapshot(&image);
    site.run(&format!("{ctr} container checkpoint --image --task server warm"));
    site.run(&format!("{ctr} task delete --force server"));
    site.run(&format!("{ctr} container delete server"));
    site.run(&format!("{ctr} container restore --live server warm"));
    site.assert_it_counts_on();
}

#[test]
fn podman_checkpoints_and_restores() {
    let site = Site::new();
    let (podman, storage) = (site.podman(), site.path("storage"));
    site.import_with(&podman);
    let (volumes, _remove) = (
        site.volumes(|from, to, access| format!("-v {from}:{to}:{access}")),
        Finally(&site, format!("{podman} rm -f -t 0 server")),
    );
    let id = site
        .run(&format!("{podman} run -d --network none --ulimit host --name server {volumes} empty /bin/sh -c COUNTER"));
    site.assert_it_counts_on();
    site.run(&format!("{podman} container checkpoint server"));
    site.assert_is_snapshot(&format!("{storage}/vfs-containers/{}/userdata/checkpoint", id.trim()));
    site.run(&format!("{podman} container restore server"));
    site.assert_it_counts_on();
}
