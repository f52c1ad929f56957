//! A real S3 server on loopback, SeaweedFS, and rclone as a second client and a FUSE mount.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{Daemon, free_port, succeed};

const TIMEOUT: Duration = Duration::from_secs(90);

pub struct S3 {
    _server: Daemon,
    directory: tempfile::TempDir,
    pub port: u16,
}

fn tool(name: &str) -> Command {
    let mut command =
        Command::new(std::env::var_os("RUNSNAP_S3_TOOLS").map_or(name.into(), |tools| Path::new(&tools).join(name)));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

fn retry(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    while attempt().is_err() && began.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(100));
    }
    attempt()
}

impl S3 {
    pub const KEY: &str = "test-key-id";
    pub const SECRET: &str = "test-secret-that-must-stay-hidden";

    /// It has the bucket `bucket`.
    pub fn start() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("runsnap-s3-").tempdir_in("/var/tmp")?;
        let user = json!({"name": "test", "credentials": [{"accessKey": Self::KEY, "secretKey": Self::SECRET}], "actions": ["Admin", "Read", "Write", "List"]});
        std::fs::write(directory.path().join("s3.json"), json!({"identities": [user]}).to_string())?;
        let mut command = tool("weed");
        command
            .current_dir(&directory)
            .args("server -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -s3 -s3.config=s3.json".split(' '));
        command.args(
            "-master.telemetry=false -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
                .split(' '),
        );
        command.args("-master.raftHashicorp -master.electionTimeout=1s -master.volumeSizeLimitMB=4096 -volume.max=100 -volume.preStopSeconds=0".split(' '));
        let names = ["s3", "master", "volume", "filer"]
            .into_iter()
            .flat_map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
        let ports: Vec<_> = names.map(|name| (name, free_port())).collect();
        let port = ports[0].1;
        command.args(ports.iter().map(|(name, port)| format!("{name}={port}")));
        let s3 = Self { _server: Daemon::start(&mut command, &directory.path().join("log"))?, directory, port };
        let log = || std::fs::read_to_string(s3.directory.path().join("log")).unwrap_or_default();
        retry(|| Ok(std::net::TcpStream::connect(("127.0.0.1", port)).map(drop)?)).with_context(log)?;
        retry(|| {
            succeed(
                s3.rclone()
                    .args(["copy", "--ignore-times"])
                    .arg(s3.directory.path().join("s3.json"))
                    .arg("s3:bucket/up"),
            )
            .map(drop)
        })
        .with_context(log)?;
        Ok(s3)
    }

    /// Gives a command the credentials, and an endpoint at that port.
    pub fn grant(command: &mut Command, port: u16) -> &mut Command {
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("AWS_") || name.to_lowercase().ends_with("_proxy"))
        {
            command.env_remove(name);
        }
        command.env("AWS_CONFIG_FILE", "/dev/null").env("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
        command.env("AWS_ACCESS_KEY_ID", Self::KEY).env("AWS_SECRET_ACCESS_KEY", Self::SECRET);
        command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}")).env("RUNSNAP_INSTANCE_METADATA", "false")
    }

    /// Its remote `s3:` is this server.
    pub fn rclone(&self) -> Command {
        let (mut command, endpoint) = (tool("rclone"), format!("http://127.0.0.1:{}", self.port));
        let settings = [
            ("TYPE", "s3"),
            ("PROVIDER", "SeaweedFS"),
            ("ENDPOINT", &endpoint),
            ("ACCESS_KEY_ID", Self::KEY),
            ("SECRET_ACCESS_KEY", Self::SECRET),
        ];
        command
            .envs(settings.map(|(name, value)| (format!("RCLONE_CONFIG_S3_{name}"), value)))
            .env("HOME", self.directory.path());
        command.args(["--config=/dev/null", "--retries=1", "--quiet"]);
        command
    }

    pub fn mount(&self, path: &Path, flags: &[&str]) -> Result<Mount> {
        std::fs::create_dir_all(path)?;
        let log = self.directory.path().join("mount.log");
        let daemon = Daemon::start(self.rclone().args(["mount", "s3:bucket"]).arg(path).args(flags), &log)?;
        let is_up = || {
            ensure!(
                path.join("up").exists(),
                "rclone has not mounted {}: {}",
                path.display(),
                std::fs::read_to_string(&log)?
            );
            Ok(())
        };
        retry(is_up).map(|()| Mount { _daemon: daemon, path: path.into() })
    }
}

pub struct Mount {
    _daemon: Daemon,
    pub path: PathBuf,
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.path, nix::mount::MntFlags::MNT_DETACH);
    }
}
