//! With `dev.runsnap.snapshot`, a pod gets what a cold start would have given it, or starts cold.

use super::*;

const TAKEN: &str = "the snapshot was taken";

fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec["containers"][0][field] = value;
    spec
}

fn mounting(mut spec: Value, path: &str, mut volume: Value) -> Value {
    volume["name"] = path[1..].into();
    let mount = json!({"name": volume["name"], "mountPath": path});
    let push = |list: &mut Value, item| *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
    push(&mut spec["volumes"], volume);
    for kind in ["initContainers", "containers"] {
        let containers = spec.get_mut(kind).and_then(Value::as_array_mut).into_iter().flatten();
        containers.for_each(|container| push(&mut container["volumeMounts"], mount.clone()));
    }
    spec
}

fn on_node(name: &str) -> Value {
    json!({"hostPath": {"path": format!("/var/lib/{name}"), "type": "DirectoryOrCreate"}})
}

fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

impl Site {
    /// The first of its kind under that name.
    #[track_caller]
    fn starts_cold(&self, snapshot: &str, pod: &str, spec: &Value) {
        assert_eq!(self.start(pod, snapshot_when_ready(snapshot), spec), pod);
        assert_eq!(self.outcome(pod), TAKEN);
        self.had_one_start(pod);
    }

    #[track_caller]
    fn is_restored(&self, snapshot: &str, pod: &str, spec: &Value, original: &str) {
        assert_eq!(self.start(pod, snapshot_when_ready(snapshot), spec), original);
        self.had_one_start(pod);
    }

    #[track_caller]
    fn takes_none(&self, pod: &str, annotations: Value, spec: &Value, words: &str) {
        self.create(pod, annotations, spec);
        assert!(self.outcome(pod).contains(words), "{}", self.outcome(pod));
        assert_eq!(self.origin(pod), pod);
        assert_eq!(self.run(&format!("find {SNAPSHOTS}/{pod} -type f || :")), "");
    }

    #[track_caller]
    fn had_one_start(&self, pod: &str) {
        let events = self.0.events(pod);
        assert!(!events.contains("SandboxChanged") && !events.contains("Failed"), "{events}");
    }

    fn side_by_side(&self, cases: &[&(dyn Fn() + Sync)]) {
        std::thread::scope(|scope| cases.iter().for_each(|case| drop(scope.spawn(case))));
    }

    /// On top of busybox, a layer with files that always have the same times.
    fn import_version(&self, version: &str) {
        self.run(&format!(
            r#"cd "$(mktemp -d)"; ctr -n k8s.io images export --local all.tar docker.io/library/busybox:latest; tar -xf all.tar
            below=$(sed 's/.*"Layers":\["\([^"]*\)".*/\1/' manifest.json); mkdir top; echo {version} >top/version
            tar -cf top.tar --mtime @0 -C top version; sum() {{ sha256sum <$1 | cut -c-64; }}
            echo '{{"os":"linux","architecture":"amd64","config":{{"Env":["PATH=/bin"]}},"rootfs":{{"type":"layers",
                "diff_ids":["sha256:'$(sum $below)'","sha256:'$(sum top.tar)'"]}}}}' >config.json
            echo '[{{"Config":"config.json","RepoTags":["app:latest"],"Layers":["'$below'","top.tar"]}}]' >manifest.json
            tar -c manifest.json config.json top.tar $below | ctr -n k8s.io images import --local -; rm -r "$PWD""#
        ));
    }
}

#[test]
fn another_image_program_variable_or_limit_starts_cold() {
    let site = Site::new();
    let image = || {
        let spec = with(server(SERVE), "image", "app".into());
        site.import_version("1.4.1");
        site.starts_cold("image", "old-build", &spec);
        site.run(&Site::checkpoint("old-build", "named"));
        site.import_version("1.4.2");
        site.starts_cold("image", "new-build", &spec);
        site.create("named", restore_from("named"), &spec);
        site.await_event("named", "differs from the snapshot's in its image");
    };
    let program = || {
        site.run(&format!("cd /var/lib; mkdir -p apps/v1 apps/v2; printf '#!/bin/sh\\n{SERVE}' | tee apps/v1/serve >apps/v2/serve; chmod +x apps/*/serve"));
        for version in ["v1", "v2"] {
            let spec = with(server(""), "command", json!([format!("/apps/{version}/serve")]));
            site.starts_cold("program", version, &mounting(spec, "/apps", on_node("apps")));
        }
    };
    let environment = || {
        for (pod, model, token) in [("llama", "llama", "a"), ("mistral", "mistral", "a"), ("rotated", "llama", "b")] {
            let all = [("MODEL", model), ("AUTH_SERVICE_HOST", "10.1.1.1"), ("AUTH_SERVICE_TOKEN", token)];
            site.starts_cold("environment", pod, &with(server(SERVE), "env", variables(&all)));
        }
    };
    let limits = || {
        for (pod, cpu, memory) in [("small", "1", "512Mi"), ("more-cores", "2", "512Mi"), ("less-memory", "1", "256Mi")]
        {
            let resources =
                json!({"limits": {"cpu": cpu, "memory": memory}, "requests": {"cpu": "10m", "memory": "9Mi"}});
            site.starts_cold("limits", pod, &with(server(SERVE), "resources", resources));
        }
    };
    site.side_by_side(&[&image, &program, &environment, &limits]);
}

#[test]
fn another_setting_secret_volume_or_owner_starts_cold() {
    let site = Site::new();
    let settings = || {
        let spec = |map: &str| {
            let spec = mounting(server(SERVE), "/map", json!({"configMap": {"name": map}}));
            mounting(spec, "/key", json!({"secret": {"secretName": "key"}}))
        };
        let set = |object: &str, value: &str| {
            site.run(&format!(
                "kubectl create {object} --from-literal a={value} --dry-run=client -o json | kubectl apply -f -"
            ))
        };
        [set("configmap map", "1"), set("configmap other", "3"), set("secret generic key", "1")]
            .into_iter()
            .for_each(drop);
        site.starts_cold("settings", "first", &spec("map"));
        site.is_restored("settings", "second", &spec("map"), "first");
        set("configmap map", "2");
        site.starts_cold("settings", "new-map", &spec("map"));
        set("secret generic key", "2");
        site.starts_cold("settings", "new-key", &spec("map"));
        site.starts_cold("settings", "other-map", &spec("other"));
    };
    let models = || {
        let spec = |place| mounting(server(SERVE), "/models", on_node(place));
        let put = |text| {
            site.run(&format!(
                "cd /var/lib; mkdir -p a b; echo {text} | tee a/model >b/model; touch -d @0 a/model b/model"
            ))
        };
        put("1");
        site.starts_cold("models", "model-a", &spec("a"));
        site.starts_cold("models", "model-b", &spec("b"));
        put("2");
        site.starts_cold("models", "replaced", &spec("a"));
    };
    let owner = || {
        for pod in ["owner", "next-owner"] {
            site.run("kubectl create namespace team");
            site.await_output(pod, "kubectl -n team get serviceaccount default", "");
            let mut object = Cluster::pod(pod, snapshot_when_ready("web"), server(SERVE));
            object["metadata"]["namespace"] = "team".into();
            site.0.create(&object).unwrap();
            site.await_output(pod, &format!("cat /var/log/pods/team_{pod}_*/runsnap.txt"), TAKEN);
            site.run("kubectl delete namespace team --timeout 100s");
        }
    };
    site.side_by_side(&[&settings, &models, &owner]);
}

#[test]
fn replicas_share_a_snapshot_with_the_downward_api_a_cache_and_their_logs_left_out() {
    let site = Site::new();
    let fields = [
        ("POD_NAME", "metadata.name"),
        ("ID", "metadata.uid"),
        ("BIND", "status.podIP"),
        ("AGENT", "status.hostIP"),
        ("ON_NODE", "spec.nodeName"),
    ];
    let script = format!(
        "echo model >/cache/model; hostname >/cache/user; while :; do date; sleep 2; done >>/logs/log & {SERVE}"
    );
    let spec = with(server(&script), "env", fields.iter().map(|(name, path)| from_field(name, path)).collect());
    let items = ["name", "annotations"]
        .map(|field| json!({"path": field, "fieldRef": {"fieldPath": format!("metadata.{field}")}}));
    let spec = mounting(spec, "/about", json!({"downwardAPI": {"items": items}}));
    let spec = mounting(mounting(spec, "/cache", on_node("cache")), "/logs", on_node("logs"));
    site.takes_none("logging", snapshot_when_ready("logging"), &spec, "/logs/log keeps changing");
    let mut annotations = snapshot_when_ready("web");
    annotations["dev.runsnap.ignore-paths"] = "/logs".into();
    let start = |pod| site.start(pod, annotations.clone(), &spec);
    let service = |address| format!("kubectl create service clusterip db --tcp 5432 --clusterip {address}");
    assert_eq!((start("first"), site.outcome("first")), ("first".into(), TAKEN.into()));
    site.run(&format!("cd /var/lib; cp -r cache copy; mv cache old; mv copy cache; {}", service("10.78.0.50")));
    assert_eq!(start("second"), "first");
    site.run("echo other >/var/lib/cache/model");
    assert_eq!((start("third"), site.outcome("third")), ("third".into(), TAKEN.into()));
    site.run(&format!("kubectl delete service db; {}", service("10.78.0.51")));
    assert_eq!(start("moved"), "moved");
}

#[test]
fn a_pod_that_no_replica_could_follow_takes_no_snapshot_and_says_why() {
    let site = Site::new();
    let by_file = |name| json!({"dev.runsnap.snapshot": name});
    let with_address = |script: &str| with(server(script), "env", json!([from_field("POD_IP", "status.podIP")]));
    let in_command = || {
        site.takes_none(
            "told",
            snapshot_when_ready("told"),
            &with_address(&format!(": $(POD_IP); {SERVE}")),
            "no other pod will have",
        )
    };
    let bound = || {
        let spec =
            with_address("hostname >/tmp/origin; httpd -p $POD_IP:8000; touch /dev/shm/runsnap-warm; sleep 9999");
        site.takes_none("bound", by_file("bound"), &spec, "its own address");
    };
    let database = || {
        let spec = mounting(server(&format!("exec 3<>/data/db; {SERVE}")), "/data", on_node("data"));
        site.takes_none("database", snapshot_when_ready("database"), &spec, "writes to /data/db in place");
    };
    let changed_meanwhile = || {
        site.run("mkdir /var/lib/model; echo 1 >/var/lib/model/weights");
        site.start("loading", by_file("loading"), &mounting(server(SERVE), "/model", on_node("model")));
        site.run("echo 2 >/var/lib/model/weights; kubectl exec loading -- touch /dev/shm/runsnap-warm");
        assert!(site.outcome("loading").contains("/model/weights has changed since"), "{}", site.outcome("loading"));
    };
    site.side_by_side(&[&in_command, &bound, &database, &changed_meanwhile]);
}

#[test]
fn a_request_from_outside_waits_for_the_snapshot_and_probes_do_not() {
    let site = Site::new();
    let script = r#"mkdir /tmp/cgi-bin; printf '#!/bin/sh\necho >>/tmp/orders; echo; echo done' >/tmp/cgi-bin/order
        chmod +x /tmp/cgi-bin/order; : >/tmp/orders; httpd -p 50000 -h /tmp"#;
    let probe = |port| {
        let headers = json!([{"name": "User-Agent", "value": "mine"}]);
        json!({"httpGet": {"port": port, "path": "/orders", "httpHeaders": headers}, "periodSeconds": 1, "timeoutSeconds": 3})
    };
    let spec =
        with(with(server(&format!("{script}; {SERVE}")), "readinessProbe", probe(8000)), "livenessProbe", probe(50000));
    let order = |pod: &str, port| {
        site.run(&format!(
            "curl -sS -m 90 $(kubectl get pod {pod} -o 'jsonpath={{.status.podIP}}'):{port}/cgi-bin/order"
        ))
    };
    let orders = |pod: &str| site.run(&format!("kubectl exec {pod} -- sh -c 'wc -l </tmp/orders'"));
    let by_file = |name| json!({"dev.runsnap.snapshot": name});
    let held = || {
        site.start("first", by_file("shop"), &spec);
        std::thread::scope(|scope| {
            let sent = [8000, 50000].map(|port| scope.spawn(move || order("first", port)));
            site.run("sleep 2; kubectl exec first -- touch /dev/shm/runsnap-warm");
            assert_eq!(sent.map(|order| order.join().unwrap()), ["done"; 2]);
        });
        assert_eq!((site.outcome("first"), orders("first")), (TAKEN.into(), "2".into()));
        assert_eq!((site.start("second", by_file("shop"), &spec), orders("second")), ("first".into(), "0".into()));
        assert!(!site.0.events("first").contains("Killing"));
    };
    let never_warm = || {
        site.start("early", by_file("early"), &spec);
        assert_eq!(order("early", 8000), "done");
        assert!(site.outcome("early").contains("requests came from outside"), "{}", site.outcome("early"));
    };
    site.side_by_side(&[&held, &never_warm]);
    site.start("orphan", by_file("orphan"), &spec);
    site.run(r#"kill -KILL $(sed -n '/"name":"orphan"/s/.*"taker":\[\([0-9]*\).*/\1/p' /run/containerd/runsc/k8s.io/runsnap-pods/*/pod.json | sort -u)"#);
    assert_eq!(order("orphan", 8000), "done");
}

#[test]
fn behind_containers_that_are_unchanged_a_new_version_starts_cold_at_its_first_try() {
    let site = Site::new();
    let spec = |version: &str| {
        let mut sidecar =
            Cluster::container("sidecar", "cat /work/init >/work/sidecar; while :; do echo tick; sleep 0.2; done");
        sidecar["restartPolicy"] = "Always".into();
        let inits = [
            Cluster::container("init", "hostname | tee /work/init"),
            sidecar,
            Cluster::container("last", "hostname >/work/last"),
        ];
        let mut spec = server(&format!(": {version}; cat /work/init /work/last; {SERVE}"));
        (spec["initContainers"], spec["restartPolicy"]) = (json!(inits), "Never".into());
        mounting(spec, "/work", json!({"emptyDir": {}}))
    };
    site.starts_cold("job", "one", &spec("v1"));
    site.starts_cold("job", "two", &spec("v2"));
    assert_eq!(site.run("kubectl logs two -c web; kubectl exec two -c web -- cat /work/sidecar"), "two\ntwo\ntwo");
    assert_eq!(site.run("cat /var/log/pods/default_two_*/runsnap-init.txt"), "two");
    for (pod, version, original) in [("three", "v1", "one"), ("four", "v2", "two")] {
        site.is_restored("job", pod, &spec(version), original);
    }
    ["two", "three"]
        .iter()
        .for_each(|pod| drop(site.await_output(pod, &format!("kubectl logs {pod} -c sidecar"), "tick")));
    site.delete_pods();
    site.await_output(
        "",
        "echo left: $(ls /run/containerd/runsc/k8s.io/runsnap-pods; grep -E 'runsnap-(pods|roots)' /proc/mounts) none",
        "left: none",
    );
}

/// It needs Redis, and `scripts/test` skips tests by this name.
mod real_programs {
    use super::*;

    #[test]
    fn redis_comes_back_with_the_keys_that_it_has_saved() {
        let site = Site::new();
        let mut spec =
            mounting(server(&format!("/usr/bin/redis-server --dir /data & {SERVE}")), "/data", on_node("data"));
        spec = mounting(spec, "/usr", json!({"hostPath": {"path": "/usr"}}));
        let mut annotations = snapshot_when_ready("redis");
        annotations["dev.runsnap.ignore-paths"] = "/usr".into();
        let ask = |command: &str| {
            site.await_output("redis-0", &format!("kubectl exec redis-0 -- /usr/bin/redis-cli -e {command}"), "")
        };
        site.start("redis-0", annotations.clone(), &spec);
        assert_eq!(site.outcome("redis-0"), TAKEN);
        ask(r#"eval "for n = 1, 1000 do redis.call('set', n, n) end" 0"#);
        ask("save");
        site.delete_pods();
        site.start("redis-0", annotations, &spec);
        assert_eq!(ask("dbsize"), "1000");
    }
}
