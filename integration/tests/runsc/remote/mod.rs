//! Object storage, against a real S3 server behind a link of our own.

mod fuse;
mod losses;
mod restoring;
mod settings;
mod shared_packs;
mod streaming;
mod transfers;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use runsnap_integration::{Fault, Link, Proxy, S3, Sandbox, Testbed, Tool, succeed};

use crate::fake_gpu::with_fake_on_host;
use crate::support::*;

struct Cloud {
    testbed: Testbed,
    proxy: Proxy,
    s3: Arc<S3>,
}

impl Cloud {
    /// Tests that run at the same time share the server, each under a prefix of its own.
    fn new() -> Self {
        static SERVER: Mutex<Weak<S3>> = Mutex::new(Weak::new());
        let mut shared = SERVER.lock().unwrap();
        let s3 = shared.upgrade().unwrap_or_else(|| Arc::new(S3::start().unwrap()));
        *shared = Arc::downgrade(&s3);
        let (mut testbed, proxy) = (with_fake_on_host(testbed()), Proxy::start(s3.port, Link::default()).unwrap());
        testbed.s3_port = Some(proxy.port);
        Self { testbed, proxy, s3 }
    }

    fn key(&self, name: &str) -> String {
        format!("bucket/{}/{name}", self.testbed.path("").file_name().unwrap().display())
    }

    fn url(&self, name: &str) -> String {
        format!("s3://{}", self.key(name))
    }

    fn push(&self, directory: &Path, name: &str) -> Command {
        let mut command = self.testbed.command(Tool::Runsnap, "push");
        command.arg(directory).arg(self.url(name));
        command
    }

    fn pull(&self, name: &str, directory: &Path) -> Command {
        let mut command = self.testbed.command(Tool::Runsnap, "pull");
        command.arg(self.url(name)).arg(directory);
        command
    }

    fn checkpoint(&self, sandbox: &Sandbox, name: &str, flags: &[&str]) -> Command {
        sandbox.checkpoint_command(Tool::Runsnap, self.url(name).as_ref(), flags)
    }

    /// A checkpoint into `line`, with shared packs.
    fn step(&self, sandbox: &Sandbox, name: &str, parent: Option<&str>) -> Command {
        let mut command = self.checkpoint(sandbox, &format!("line/{name}"), &["--leave-running", "--shared-packs"]);
        command.args(parent.map(|parent| format!("--parent={}", self.url(&format!("line/{parent}")))));
        command
    }

    /// It frees the room at once.
    fn prune(&self, rule: &str) -> Command {
        let mut command = self.testbed.command(Tool::Runsnap, "prune");
        command.args([rule, &self.url("")]).env("RUNSNAP_PRUNE_GRACE", "0s");
        command
    }

    fn listing(&self) -> serde_json::Value {
        self.testbed.report("snapshots", self.url("").as_ref()).unwrap()
    }

    /// The path of the largest pack under a name, from there.
    fn largest_pack(&self, name: &str) -> String {
        self.objects(name).into_iter().filter(|(name, _)| name.ends_with(".pack")).max_by_key(|pack| pack.1).unwrap().0
    }

    /// Behind runsnap's back.
    fn delete(&self, name: &str) {
        succeed(self.s3.rclone().arg("deletefile").arg(format!("s3:{}", self.key(name)))).unwrap();
    }

    /// The sizes of the objects under a name, by their paths from there.
    fn objects(&self, name: &str) -> BTreeMap<String, u64> {
        let listed = succeed(
            self.s3
                .rclone()
                .args(["lsjson", "-R", "--files-only", "--no-modtime", "--no-mimetype"])
                .arg(format!("s3:{}", self.key(name))),
        );
        let objects: Vec<serde_json::Value> = serde_json::from_str(&listed.unwrap()).unwrap();
        objects.iter().map(|object| (object["Path"].as_str().unwrap().into(), number(object, "Size"))).collect()
    }

    fn bytes(&self, name: &str) -> u64 {
        self.objects(name).values().sum()
    }

    /// Those requests get the fault until the link is set anew. Returns a way to wait for the first of them.
    fn spoil_matching(&self, start: &'static str, part: &'static str, fault: Fault) -> impl Fn() + use<> {
        let is_met = Arc::new(AtomicBool::new(false));
        let theirs = is_met.clone();
        self.spoil(move |line| {
            (line.starts_with(start) && line.contains(part)).then(|| theirs.store(true, SeqCst)).map(|()| fault)
        });
        move || eventually("the request comes", || is_met.load(SeqCst))
    }

    /// Replaces one object with a file, behind runsnap's back.
    fn overwrite(&self, name: &str, file: &Path) {
        let target = format!("s3:{}/{}", self.key(name), file.file_name().unwrap().display());
        succeed(self.s3.rclone().args(["copyto", "--ignore-times"]).arg(file).arg(target)).unwrap();
    }

    fn spoil(&self, choose: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        self.proxy.set(Link { fault: Some(Box::new(choose)), ..Link::default() });
    }

    /// Every third request meets one of the faults that pass.
    fn spoil_often(&self) {
        let faults = [
            Fault::Status(503),
            Fault::CutAfter(0),
            Fault::Status(429),
            Fault::CutAfter(700_000),
            Fault::Dropped,
            Fault::Status(500),
        ];
        let mut faults = faults.into_iter().cycle().flat_map(|fault| [None, None, Some(fault)]);
        self.spoil(move |_| faults.next()?);
    }
}
