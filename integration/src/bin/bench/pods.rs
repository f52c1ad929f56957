//! From `kubectl create` to a pod's first answer.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runsnap_integration::{Cluster, Tool};
use serde_json::{Value, json};

use crate::measuring::{seconds, warm_free_memory};
use crate::table::Table;
use crate::{Options, goes_on, storage};

const SNAPSHOT: &str = "var/lib/runsnap/snapshots/default/warm";
/// It computes for 20 s, and holds as many MiB as its argument says. Each answer reads every page of those.
const SERVER: &str = r#"
import hashlib, http.server, os, sys, time
began, state = time.monotonic(), b""
model = [os.urandom(1 << 20) for _ in range(int(sys.argv[1]))]
while time.monotonic() < began + 20:
    state = hashlib.sha256(state + model[0]).digest()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + hashlib.sha256(state + b"".join(m[::4096] for m in model)).hexdigest().encode())
http.server.socketserver.TCPServer(("", 8000), Handler).serve_forever()
"#;

pub fn measure(options: &Options, table: &mut Table) -> Result<()> {
    let (cluster, mib) = (Cluster::start()?, options.size / 4);
    let empty =
        json!({"containers": [Cluster::container("web", "echo >/tmp/index.html; exec httpd -f -p 8000 -h /tmp")]});
    let mut python = empty.clone();
    python["volumes"] = json!([{"name": "usr", "hostPath": {"path": "/usr"}}]);
    python["containers"][0]["volumeMounts"] = json!([{"name": "usr", "mountPath": "/usr", "readOnly": true}]);
    python["containers"][0]["command"] = json!([options.python, "-c", SERVER, mib.to_string()]);
    let mut add = |measure, time| table.add(["pods", "node", measure], Tool::Runsnap, time);
    let (time, expected) = first_answer(&cluster, json!({}), &python)?;
    add("the server's pod, cold (s)", time);
    cluster.shell(&format!("runsnap checkpoint --leave-running --image-path /{SNAPSHOT} default/pod"))?;
    for round in (0..=options.rounds).take_while(|_| goes_on()) {
        let empty_time = first_answer(&cluster, json!({}), &empty)?.0;
        let make_cold = || storage::make_cold(&cluster.path(SNAPSHOT)).and_then(|()| warm_free_memory(mib << 20));
        make_cold()?;
        let read =
            format!("for pack in /{SNAPSHOT}/*; do dd if=$pack of=/dev/null bs=16M iflag=direct status=none; done");
        let read_time = seconds(|| cluster.shell(&read))?.0;
        make_cold()?;
        let (time, answer) = first_answer(&cluster, json!({"dev.runsnap.restore-from": "warm"}), &python)?;
        ensure!(answer == expected, "the restored server has given another answer");
        if round > 0 {
            add("an empty pod (s)", empty_time);
            add("reading the snapshot (s)", read_time);
            add("the server's pod, restored (s)", time);
        }
    }
    Ok(())
}

/// In the place of the previous pod.
fn first_answer(cluster: &Cluster, annotations: Value, spec: &Value) -> Result<(f64, String)> {
    cluster.shell("kubectl delete pods --all")?;
    // The kubelet tells a pod's address late, and the network gives them out in order.
    let last = std::fs::read_to_string(cluster.path("var/lib/cni/networks/pods/last_reserved_ip.0"))?;
    let address = ([10, 79, 0, last.rsplit('.').next().context("no address")?.parse::<u8>()? + 1], 8000).into();
    let ask = || {
        let (mut stream, mut answer) =
            (TcpStream::connect_timeout(&address, Duration::from_millis(20))?, String::new());
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).map(|_| answer)
    };
    let began = Instant::now();
    cluster.create(&Cluster::pod("pod", annotations, spec.clone()))?;
    cluster.in_network(|| {
        loop {
            // Or the kernel would wait a second before it asks for the pod's hardware address again.
            std::fs::write("/proc/sys/net/ipv4/neigh/cni0/retrans_time_ms", "20")?;
            if let Some(answer) = ask().ok().filter(|answer| answer.contains("200 OK")) {
                return Ok((began.elapsed().as_secs_f64(), answer));
            }
            ensure!(began.elapsed() < Duration::from_secs(120), "no answer: {}", cluster.events("pod"));
            std::thread::sleep(Duration::from_millis(10));
        }
    })
}
