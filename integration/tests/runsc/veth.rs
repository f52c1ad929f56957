//! Two network namespaces of the test's own, joined by a veth pair: a sandbox's and its client's.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use runsnap_integration::{Spec, Testbed, succeed};

pub const ADDRESS: &str = "10.77.0.2";
const OUTSIDE: &str = "02:00:00:00:00:01";

pub fn networked_testbed() -> Testbed {
    let mut testbed = crate::support::testbed();
    testbed.globals.retain(|flag| flag != "--network=none");
    testbed
}

pub struct Veth {
    inside: String,
    /// The client's namespace.
    pub outside: String,
    address: &'static str,
    has_fixed_neighbour: AtomicBool,
}

fn ip(words: &str) {
    succeed(Command::new("ip").args(words.split(' '))).unwrap();
}

impl Veth {
    pub fn new(address: &'static str) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name = || format!("runsnap-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed));
        let veth = Self { inside: name(), outside: name(), address, has_fixed_neighbour: false.into() };
        let Self { inside, outside, .. } = &veth;
        ip(&format!("netns add {inside}"));
        ip(&format!("netns add {outside}"));
        ip(&format!("-n {inside} link add eth0 type veth peer name eth0 address {OUTSIDE} netns {outside}"));
        ip(&format!("-n {outside} address add 10.77.0.1/24 dev eth0"));
        for (namespace, link) in [(inside, "lo"), (inside, "eth0"), (outside, "eth0")] {
            ip(&format!("-n {namespace} link set {link} up"));
        }
        veth.give_address();
        veth
    }

    /// Before each start or restore, since runsc takes it off the interface.
    pub fn give_address(&self) {
        ip(&format!("-n {} address replace {}/24 dev eth0", self.inside, self.address));
        if self.has_fixed_neighbour.load(Relaxed) {
            ip(&format!("-n {} neighbour replace 10.77.0.1 lladdr {OUTSIDE} dev eth0 nud permanent", self.inside));
        }
    }

    /// As some clouds' network plug-ins do for the gateway.
    pub fn fix_neighbour(&self) {
        self.has_fixed_neighbour.store(true, Relaxed);
        self.give_address();
    }

    /// A default route and another, which go when the address does.
    pub fn add_routes(&self) {
        ip(&format!("-n {} route add default via 10.77.0.1", self.inside));
        ip(&format!("-n {} route add 10.78.0.0/16 via 10.77.0.1", self.inside));
    }

    /// Keeps the client from hearing of the namespace's own kernel, which has the address until runsc takes it.
    pub fn hide(&self, is_hidden: bool) {
        ip(&format!("-n {} route {} blackhole 10.77.0.1", self.inside, if is_hidden { "add" } else { "del" }));
    }

    pub fn around(&self, mut spec: Spec) -> Spec {
        spec.0["linux"]["namespaces"][1]["path"] = format!("/run/netns/{}", self.inside).into();
        spec
    }

    pub fn connect(&self) -> io::Result<Client> {
        let connect = || {
            nix::sched::setns(
                File::open(format!("/run/netns/{}", self.outside))?,
                nix::sched::CloneFlags::CLONE_NEWNET,
            )?;
            TcpStream::connect_timeout(&format!("{}:80", self.address).parse().unwrap(), Duration::from_secs(20))
        };
        let stream = std::thread::scope(|scope| scope.spawn(connect).join().unwrap())?;
        stream.set_read_timeout(Some(Duration::from_secs(60))).and(stream.set_nodelay(true))?;
        Ok(Client { stream: BufReader::new(stream), sent: 0 })
    }
}

impl Drop for Veth {
    fn drop(&mut self) {
        for namespace in [&self.inside, &self.outside] {
            let _ = Command::new("ip").args(["netns", "delete", namespace]).status();
        }
    }
}

/// Of the workload's `--serve 80`.
pub struct Client {
    stream: BufReader<TcpStream>,
    sent: usize,
}

impl Client {
    pub fn send(&mut self, line: &str) -> io::Result<()> {
        self.sent += line.len() + 1;
        self.stream.get_mut().write_all(format!("{line}\n").as_bytes())
    }

    pub fn read(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.stream.read_line(&mut line).map(|_| line.trim().into())
    }

    /// Whether the server is there, and has received every byte.
    pub fn is_intact(&mut self) -> bool {
        let expected = self.sent.to_string();
        self.send("count").and_then(|()| self.read()).is_ok_and(|answer| answer == expected)
    }
}
