//! Pods under a real kubelet, API server, containerd and shim.
//!
//! A container writes its pod's name when it starts, so a restored pod is known by having another's.

mod replicas;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use runsnap_integration::{Cluster, Fault, Link, Proxy, S3};
use serde_json::{Value, json};

use crate::support::fails;

const SNAPSHOTS: &str = "/var/lib/runsnap/snapshots/default";
const SERVE: &str = "hostname >/tmp/origin; exec httpd -f -p 8000 -h /tmp";

struct Site(Cluster);

fn restore_from(name: &str) -> Value {
    json!({"dev.runsnap.restore-from": name})
}

fn snapshot_when_ready(name: &str) -> Value {
    json!({"dev.runsnap.snapshot": name, "dev.runsnap.ready": "8000/origin"})
}

fn server(script: &str) -> Value {
    json!({"containers": [Cluster::container("web", script)]})
}

impl Site {
    fn new() -> Self {
        Self(Cluster::start().unwrap())
    }

    fn run(&self, script: &str) -> String {
        self.0.shell(script).unwrap()
    }

    fn create(&self, name: &str, annotations: Value, spec: &Value) {
        self.0.create(&Cluster::pod(name, annotations, spec.clone())).unwrap();
    }

    /// Says in which pod its container `web` was started.
    fn start(&self, name: &str, annotations: Value, spec: &Value) -> String {
        self.create(name, annotations, spec);
        self.origin(name)
    }

    fn origin(&self, name: &str) -> String {
        self.0.await_ready(name).unwrap();
        self.await_output(name, &format!("kubectl exec {name} -c web -- grep . /tmp/origin"), "")
    }

    fn await_output(&self, pod: &str, script: &str, words: &str) -> String {
        let began = Instant::now();
        loop {
            match self.0.shell(script) {
                Ok(output) if output.contains(words) => return output,
                last => assert!(began.elapsed().as_secs() < 100, "no {words:?} in {last:?}\n{}", self.0.events(pod)),
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn await_event(&self, pod: &str, words: &str) {
        self.await_output(pod, &format!("kubectl describe pod {pod}"), words);
    }

    /// What has become of the snapshot that a pod was to take.
    fn outcome(&self, pod: &str) -> String {
        self.await_output(pod, &format!("grep . /var/log/pods/default_{pod}_*/runsnap.txt"), "")
    }

    fn checkpoint(pod: &str, name: &str) -> String {
        format!("runsnap checkpoint --leave-running --image-path {SNAPSHOTS}/{name} default/{pod}")
    }

    fn delete_pods(&self) {
        self.run("kubectl delete deployments,pods --all --timeout 100s");
    }

    fn damage(&self, snapshot: &str) {
        let largest = format!("$(ls -S {SNAPSHOTS}/{snapshot}/* | head -n 1)");
        self.run(&format!("dd if=/dev/urandom of={largest} bs=4096 seek=200 count=1 conv=notrunc"));
    }
}

#[test]
fn an_ordinary_pod_comes_back_whole_and_starts_again_whole_when_a_container_ends() {
    let site = Site::new();
    site.run(
        "kubectl create configmap settings --from-literal a=1; kubectl create secret generic key --from-literal b=2",
    );
    let container = |name, script| {
        let mut container = Cluster::container(name, script);
        let mount = |name| json!({"name": name, "mountPath": format!("/{name}")});
        container["volumeMounts"] = ["disk", "memory", "settings", "key"].map(mount).into();
        container
    };
    let mut sidecar = container("sidecar", "hostname >/dev/shm/sidecar; exec sleep 9999");
    sidecar["restartPolicy"] = "Always".into();
    let script = format!("cat /settings/a /key/b; exec 3>>/disk/open; hostname >/memory/web; {SERVE}");
    let mut web = container("web", &script);
    web["readinessProbe"] = json!({"httpGet": {"port": 8000, "path": "/origin"}, "periodSeconds": 1});
    let spec = json!({
        "volumes": [
            {"name": "disk", "emptyDir": {}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
            {"name": "settings", "configMap": {"name": "settings"}},
            {"name": "key", "secret": {"secretName": "key"}},
        ],
        "initContainers": [container("init", "hostname >>/disk/init"), sidecar],
        "containers": [web, container("logger", "until [ -e /tmp/end ]; do echo tick; sleep 0.2; done")],
    });
    assert_eq!(site.start("first", json!({}), &spec), "first");
    site.run(&Site::checkpoint("first", "one"));
    let files = "cat /disk/init /memory/web /dev/shm/sidecar /settings/a /key/b /etc/hostname";
    let files = |pod| format!("kubectl exec {pod} -c logger -- {files}");
    assert_eq!(site.start("second", restore_from("one"), &spec), "first");
    assert_eq!(site.run(&files("second")), "first\nfirst\nfirst\n12second");
    site.await_output("second", "kubectl logs second -c logger", "tick");
    let token = |pod| {
        site.run(&format!("kubectl exec {pod} -c web -- cat /var/run/secrets/kubernetes.io/serviceaccount/token"))
    };
    assert_ne!(token("first"), token("second"));

    site.run("kubectl exec second -c web -- sh -c 'echo second >/memory/web'");
    site.run(&Site::checkpoint("second", "two"));
    assert_eq!(site.start("third", restore_from("two"), &spec), "first");
    site.run("kubectl exec third -c web -- sh -c 'echo third >/disk/init'");
    assert_eq!(site.run(&files("third")), "third\nsecond\nfirst\n12third");
    site.run("kubectl exec third -c logger -- touch /tmp/end");
    site.await_event("third", "starts again whole");
    site.await_output("third", &files("third"), "first\nsecond\nfirst\n12third");
    site.delete_pods();
}

#[test]
fn one_of_ten_replicas_writes_the_snapshot_and_a_change_makes_another() {
    let site = Site::new();
    let pod = Cluster::pod("web", snapshot_when_ready("web"), server(SERVE));
    let mut template = json!({"metadata": pod["metadata"], "spec": pod["spec"]});
    template["metadata"]["labels"] = json!({"app": "web"});
    let spec = json!({"replicas": 10, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    site.0
        .create(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}))
        .unwrap();
    site.run("kubectl rollout status deployment/web --timeout 100s");
    let outcomes = "cat /var/log/pods/default_web-*/runsnap.txt";
    site.await_output("web", outcomes, "was taken");
    assert!(site.start("later", snapshot_when_ready("web"), &server(SERVE)).starts_with("web-"));
    assert_eq!(site.run(outcomes).matches("was taken").count(), 1);
    site.delete_pods();

    let mut changed = server(SERVE);
    changed["containers"][0]["env"] = json!([{"name": "MODEL", "value": "b"}]);
    assert_eq!(site.start("changed", snapshot_when_ready("web"), &changed), "changed");
    assert_eq!(site.outcome("changed"), "the snapshot was taken");
    assert_eq!(site.start("again", snapshot_when_ready("web"), &changed), "changed");
    site.run("ctr -n k8s.io images tag --force docker.io/library/runsnap:latest docker.io/library/busybox:latest");
    assert_eq!(site.start("new-image", snapshot_when_ready("web"), &changed), "new-image");
    assert_eq!(site.outcome("new-image"), "the snapshot was taken");
    assert_eq!(site.run(&format!("ls {SNAPSHOTS}/web | wc -l")), "3");
}

#[test]
fn a_bad_snapshot_is_an_event_or_a_cold_start_and_no_pod_is_stuck() {
    let (site, filled) = (Site::new(), format!("head -c 9000000 /dev/urandom >/dev/shm/fill; {SERVE}"));
    let mut pair = server(&filled);
    pair["containers"].as_array_mut().unwrap().push(Cluster::container("other", "sleep 9999"));
    site.start("first", snapshot_when_ready("web"), &pair);
    assert_eq!(site.outcome("first"), "the snapshot was taken");
    site.run(&[Site::checkpoint("first", "good"), Site::checkpoint("first", "bad")].join(";"));
    site.run(&format!("mkdir {SNAPSHOTS}/../other; cp -r {SNAPSHOTS}/good {SNAPSHOTS}/../other/theirs"));
    ["bad", "web/*"].into_iter().for_each(|name| site.damage(name));
    let mut halted = pair.clone();
    halted["containers"][1]["image"] = "absent".into();
    let cases = [
        ("missing", "theirs", &pair, "cannot restore the pod from"),
        ("path", "../other/theirs", &pair, "use one plain name"),
        ("unfit", "good", &server("sleep 1"), "differs from the snapshot's in its command"),
        ("damaged", "bad", &pair, "damaged"),
        ("half", "good", &halted, "Started container web"),
    ];
    cases.iter().for_each(|(pod, snapshot, spec, _)| site.create(pod, restore_from(snapshot), spec));
    cases.iter().for_each(|(pod, _, _, words)| site.await_event(pod, words));
    site.run("kubectl delete pod half --timeout 30s");
    site.create("cold", snapshot_when_ready("web"), &pair);
    assert_eq!(site.outcome("cold"), "the snapshot was taken");
    assert_eq!(site.start("mended", snapshot_when_ready("web"), &pair), "cold");
    site.delete_pods();
}

#[test]
fn what_no_restore_could_bring_back_is_refused_and_the_pod_goes_on() {
    let site = Site::new();
    let mut terminal = server(SERVE);
    terminal["containers"][0]["tty"] = true.into();
    let token = server(&format!("exec 3</var/run/secrets/kubernetes.io/serviceaccount/token; {SERVE}"));
    let mut part = server(SERVE);
    part["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    part["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data", "subPath": "part"}]);
    let cases = [("terminal", &terminal, "tty: true"), ("token", &token, "close it"), ("part", &part, "subPath")];
    cases.iter().for_each(|(pod, spec, _)| site.create(pod, snapshot_when_ready(pod), spec));
    for (pod, _, words) in cases {
        assert!(site.outcome(pod).contains(words), "{}", site.outcome(pod));
        assert_eq!(site.origin(pod), pod);
    }
    fails(&mut site.0.command(&Site::checkpoint("absent", "x")), 128, &["no pod default/absent"]);
    assert_eq!(site.run(&format!("find {SNAPSHOTS} -type f")), "");
}

#[test]
fn a_hook_or_a_startup_probe_that_stalls_a_restore_costs_one_replica_a_second_start() {
    let site = Site::new();
    let (mut hooked, mut probed) = (server(SERVE), server(SERVE));
    hooked["containers"][0]["lifecycle"] = json!({"postStart": {"exec": {"command": ["true"]}}});
    hooked["containers"].as_array_mut().unwrap().push(Cluster::container("other", "sleep 9999"));
    let mut sidecar = Cluster::container("sidecar", "exec httpd -f -p 9000");
    sidecar["restartPolicy"] = "Always".into();
    sidecar["startupProbe"] = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1, "failureThreshold": 600});
    probed["initContainers"] = json!([sidecar]);
    let check = |name: &str, spec| {
        let [first, second, third] = [1, 2, 3].map(|number| format!("{name}-{number}"));
        site.create(&first, snapshot_when_ready(name), spec);
        assert_eq!(site.outcome(&first), "the snapshot was taken");
        for pod in [&second, &third] {
            site.create(pod, snapshot_when_ready(name), spec);
            assert!(site.outcome(pod).contains("startup probe or postStart hook"), "{}", site.outcome(pod));
            assert_eq!(&site.origin(pod), pod);
        }
        assert!(!site.0.events(&third).contains("SandboxChanged"), "{}", site.0.events(&third));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| check("hooked", &hooked));
        check("probed", &probed);
    });
}

#[test]
fn a_bucket_holds_the_snapshots_that_applications_ask_for_within_the_quota() {
    let site = Site::new();
    let s3 = site.0.in_network(S3::start).unwrap();
    let proxy = site.0.in_network(|| Ok(Proxy::start(s3.port, Link::default())?)).unwrap();
    let (key, secret, port) = (S3::KEY, S3::SECRET, proxy.port);
    site.run(&format!(
        r#"printf '%s\n' AWS_ACCESS_KEY_ID={key} AWS_SECRET_ACCESS_KEY={secret} AWS_ENDPOINT_URL=http://127.0.0.1:{port} >/etc/containerd/environment
        printf '%s\n' 'pod_snapshots = "s3://bucket/pods"' 'pod_quota = "1GB,default=100MB"' 'prune_grace = "0s"' >>/etc/runsnap/config.toml
        systemctl restart containerd"#
    ));
    let spec = server(&format!("head -c 60000000 /dev/urandom >/dev/shm/fill; touch /dev/shm/runsnap-warm; {SERVE}"));
    for name in ["old", "used", "new"] {
        let annotations = json!({"dev.runsnap.snapshot": name});
        site.start(name, annotations.clone(), &spec);
        assert_eq!(site.outcome(name), "the snapshot was taken");
        assert!(name == "old" || site.start(&format!("{name}-copy"), annotations, &spec) == name);
    }
    // A snapshot that cannot be read just now is not damaged.
    let refuse = |line: &str| (line.starts_with("GET") && line.contains("/index.bin")).then_some(Fault::Status(403));
    proxy.set(Link { fault: Some(Box::new(refuse)), ..Link::default() });
    assert_eq!(site.start("refused", json!({"dev.runsnap.snapshot": "new"}), &spec), "refused");
    assert!(site.outcome("refused").contains("could not be checked"), "{}", site.outcome("refused"));
    proxy.set(Link::default());
    assert_eq!(site.start("served", json!({"dev.runsnap.snapshot": "new"}), &spec), "new");

    let list = || runsnap_integration::succeed(s3.rclone().args(["lsf", "-R", "--files-only", "s3:bucket/pods"]));
    let objects = site.0.in_network(list).unwrap();
    let kept: BTreeSet<_> = objects.lines().filter_map(|object| object.split('/').nth(1)).collect();
    assert_eq!(Vec::from_iter(kept), ["new", "used"], "{objects}");
    assert_ne!(site.run("find /var/lib/runsnap/cache -type f"), "");
    drop((proxy, s3));
    assert_eq!(site.start("offline", json!({"dev.runsnap.snapshot": "new"}), &spec), "offline");
}

#[test]
fn twenty_cycles_and_the_removal_leave_nothing_behind() {
    let site = Site::new();
    let mut spec = server(SERVE);
    spec["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    // runsc keeps one empty network for all sandboxes, and runsnap its leases, its files of first pages and of digests, and a copy of its library.
    let remains = "{ set +e; ps -eo comm= | grep -E 'runsnap|runsc|gvisor|exe'; grep -E 'kubelet/pods|run/containerd' /proc/mounts
        find /run/containerd/runsc /var/lib/runsnap ! -type d; } | grep -vE 'null-netns|/seats|/first-pages$|/digests$|/programs/[0-9a-f]+/'; echo end";
    let before = site.run(remains);
    for round in 0..4 {
        std::thread::scope(|scope| {
            for cycle in 0..5 {
                let (site, spec, name) = (&site, &spec, format!("pod-{round}-{cycle}"));
                scope.spawn(move || {
                    site.start(&name, json!({}), spec);
                    site.run(&Site::checkpoint(&name, &name));
                    assert_eq!(site.start(&format!("{name}-copy"), restore_from(&name), spec), name);
                });
            }
        });
        site.run(&format!("kubectl delete pods --all --wait=false; rm -r {SNAPSHOTS}"));
    }
    site.delete_pods();
    site.await_output("", &format!("echo begin; {remains}"), &format!("begin\n{before}"));

    let doctor = || site.run("runsnap doctor --json || :");
    assert!(doctor().contains("the runtime runsnap"), "{}", doctor());
    site.run("sed -i /pod_annotations/d /etc/containerd/config.toml");
    assert!(doctor().contains("add dev.runsnap.* to"), "{}", doctor());
    site.run("kubectl -n kube-system set env daemonset/runsnap -c install VERB=remove");
    site.run("kubectl -n kube-system rollout status daemonset/runsnap --timeout 100s");
    site.run("! grep runsnap /etc/containerd/config.toml && test ! -e /opt/runsnap");
}

/// It needs Debian's containerd, and `scripts/test` skips tests by this name.
mod engines {
    use super::*;

    #[test]
    fn the_installer_keeps_the_runtimes_of_containerd_1_and_refuses_a_file_that_it_cannot_extend() {
        let site = Site::new();
        site.run(
            "rm /usr/local/bin/containerd; ln -sf /bin/true /usr/local/bin/systemctl; cp -r /opt/runsnap /opt/new",
        );
        let node = |verb| format!("CONTAINERD_CONFIG=/run/old.toml /opt/new/runsnap-node {verb}");
        site.run(": >/run/old.toml");
        fails(&mut site.0.command(&node("install")), 1, &["needs version 2 or 3"]);
        site.run("printf 'version = 2' >>/run/old.toml");
        site.run(&[node("install"), node("install")].join(";"));
        let types =
            site.run("containerd --config /run/old.toml config dump | grep -o 'io.containerd.run[s]*c.v[12]\"'");
        assert_eq!(types, "io.containerd.runc.v2\"\nio.containerd.runsc.v1\"");
        site.run(&node("remove"));
        assert_eq!(site.run("cat /run/old.toml"), "version = 2");
    }
}
