//! Seeded faults against real sandboxes: no workload lost, no bad byte served, no hang.
//! `scripts/faults` runs a thousand. The seed fixes each fault and its delay, but not what it hits.

mod at_checkpoint;
mod at_restore;
mod hostile_client;
mod in_bucket;
mod leaks;
mod of_agents;
mod of_pods;
mod of_suspends;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use On::*;
use fastrand::Rng;
use nix::sys::signal::Signal;
use runsnap_integration::{Link, Proxy, S3, Sandbox, Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{TOGGLE, buffer_bytes, keepers, remove_unused_gpu_memory, spec_with_pieces, with_fake_on_host};
use crate::support::*;
use crate::veth::{ADDRESS, Client, Veth, networked_testbed};

/// Returns how the fault came out.
type Fault = fn(&mut Trial) -> &'static str;

/// The subjects that a fault can be tried on.
#[derive(Clone, Copy)]
enum On {
    /// Either of the next two.
    Any,
    Connected,
    Gpu,
    /// With neither a network nor a GPU.
    Lone,
}

const FAULTS: &[(&str, On, Fault)] = &[
    ("full disk", Any, at_checkpoint::full_disk),
    ("I/O error and power cut", Any, at_checkpoint::power_cut),
    ("frozen storage", Any, at_checkpoint::frozen_storage),
    ("killed gofer", Any, at_checkpoint::killed_gofer),
    ("stuck gofer", Any, at_checkpoint::stuck_gofer),
    ("killed runsc", Any, at_checkpoint::killed_runsc),
    ("SIGINT", Any, at_checkpoint::sigint),
    ("SIGTERM", Any, at_checkpoint::sigterm),
    ("SIGKILL, then resume", Any, at_checkpoint::sigkill_and_resume),
    ("SIGKILL, then checkpoint", Any, at_checkpoint::sigkill_and_checkpoint),
    ("signal as the files open", Any, at_checkpoint::signal_while_opening),
    ("damaged parent", Any, at_checkpoint::damaged_parent),
    ("file cut", Any, at_restore::cut),
    ("file emptied", Any, at_restore::emptied),
    ("bit flipped", Any, at_restore::flipped),
    ("files swapped", Any, at_restore::swapped),
    ("file removed", Any, at_restore::removed),
    ("file replaced by a link", Any, at_restore::linked),
    ("oversized file", Any, at_restore::oversized),
    ("killed loader", Any, at_restore::killed_loader),
    ("changed spec", Any, at_restore::changed_spec),
    ("killed keeper of a restore", Gpu, at_restore::killed_keeper),
    ("hostile client", Any, hostile_client::flood),
    ("killed keeper of a checkpoint", Gpu, at_checkpoint::killed_keeper),
    ("signal amid traffic", Connected, at_checkpoint::signal_amid_traffic),
    ("signal to a suspend", Gpu, of_suspends::signal_to_suspend),
    ("signal to a resume", Gpu, of_suspends::signal_to_resume),
    ("suspend to a full disk", Gpu, of_suspends::full_disk),
    ("signal to a pod's checkpoint", Lone, of_pods::signal_to_checkpoint),
    ("killed call of a pod's restore", Lone, of_pods::killed_call),
    ("signal to a fork", Lone, of_agents::signal_to_fork),
    ("signal to a rollback", Lone, of_agents::signal_to_rollback),
    ("rollback that cannot start", Any, of_agents::failing_rollback),
    ("prune with a damaged newest", Lone, of_agents::damaged_survivor),
    ("signal to a prune", Lone, of_agents::signal_to_prune),
    ("bucket that stops answering", Any, in_bucket::failing_server),
    ("signal during an upload", Any, in_bucket::signal_to_checkpoint),
    ("object removed during an upload", Any, in_bucket::removed_object),
    ("bucket pruned meanwhile", Lone, in_bucket::pruned_meanwhile),
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// A workload that must live through every fault.
struct Subject<'a> {
    sandbox: Sandbox<'a>,
    expected: String,
    /// The flags that a checkpoint of it needs.
    flags: Vec<&'static str>,
    /// An intact snapshot, and how long it took.
    reference: PathBuf,
    usual_time: Duration,
    /// With a client that stays connected for as long as no clone takes the place of a running original.
    network: Option<(Veth, Client)>,
}

struct Trial<'a, 'b> {
    testbed: &'a Testbed,
    subject: &'b mut Subject<'a>,
    dice: Rng,
    s3: &'b S3,
    /// The testbed's way to that server.
    proxy: &'b Proxy,
}

impl<'a> Subject<'a> {
    fn start(testbed: &'a Testbed, name: &str, spec: &Spec, flags: Vec<&'static str>, veth: Option<Veth>) -> Self {
        let (mut sandbox, reference) = (testbed.start(Tool::Runsnap, spec).unwrap(), testbed.path(name));
        let (expected, began) = (sandbox.confirm("check").unwrap(), Instant::now());
        sandbox.snapshot(&reference, &flags).unwrap();
        let usual_time = began.elapsed();
        veth.iter().for_each(Veth::give_address);
        let sandbox = restored(testbed, &reference, &sandbox.bundle, &expected);
        let network = veth.map(|veth| (veth.connect().unwrap(), veth)).map(|(client, veth)| (veth, client));
        Self { sandbox, expected, flags, reference, usual_time, network }
    }
}

impl Trial<'_, '_> {
    fn wait_for_any_moment(&mut self) {
        std::thread::sleep(self.subject.usual_time.mul_f64(self.dice.f64()));
    }

    /// Sends it a signal at some moment within that many usual times, and returns its exit status and its complaint.
    fn interrupt(&mut self, command: &mut Command, usual_times: f64) -> (Option<i32>, String) {
        let errors = self.testbed.path("errors");
        let mut victim = command.stderr(std::fs::File::create(&errors).unwrap()).spawn().unwrap();
        std::thread::sleep(self.subject.usual_time.mul_f64(usual_times * self.dice.f64()));
        signal(
            victim.id(),
            self.dice.choice([Signal::SIGKILL, Signal::SIGKILL, Signal::SIGINT, Signal::SIGTERM]).unwrap(),
        );
        let (code, complaint) = (exit_code(&mut victim), lines(&errors).concat());
        assert!(matches!(code, None | Some(0 | 128)), "{code:?}: {complaint}");
        (code, complaint)
    }

    /// As an operator would after a kill.
    fn resume(&self, id: &str) {
        // With nothing to recover, this is runsc's complaint that the container is not paused.
        let outcome = succeed(self.testbed.command(Tool::Runsnap, "resume").arg(id));
        assert!(outcome.as_ref().err().is_none_or(|error| error.to_string().contains("cannot resume")), "{outcome:?}");
    }

    /// Lets a bit of one of its packs rot, or removes that.
    fn harm(&mut self, snapshot: &Path, may_remove: bool) {
        let pack = self.dice.choice(packs(snapshot)).unwrap();
        match may_remove && self.dice.bool() {
            true => std::fs::remove_file(pack).unwrap(),
            false => rot(&pack, self.dice.u64(..pack.metadata().unwrap().len())),
        }
    }

    /// Goes on from a snapshot, which proves it whole.
    fn continue_from(&mut self, snapshot: &Path, keeps_connections: bool) {
        self.testbed.report("verify", snapshot).unwrap();
        let Subject { sandbox, expected, network, .. } = &mut *self.subject;
        if let Some((veth, _)) = network {
            succeed(self.testbed.command(Tool::Runsc, "delete").args(["--force", &sandbox.id])).unwrap();
            veth.give_address();
        }
        *sandbox = restored(self.testbed, snapshot, &sandbox.bundle, expected);
        if let Some((veth, client)) = network.as_mut().filter(|_| !keeps_connections) {
            *client = veth.connect().unwrap();
        }
    }

    fn assert_all_is_well(&mut self) {
        let Subject { sandbox, expected, flags, reference, network, .. } = &mut *self.subject;
        assert!(network.as_mut().is_none_or(|(_, client)| client.is_intact()), "the connection is lost");
        assert_eq!((status(sandbox).as_str(), &sandbox.confirm("check").unwrap()), ("running", &*expected));
        eventually("no gofer is left", || gofers(self.testbed).is_empty());
        eventually("no keeper is left", || keepers(self.testbed).is_empty());
        let sandboxes = || processes(self.testbed).into_iter().filter(|pid| has_word(*pid, "runsc-sandbox")).count();
        eventually("only the subjects are left", || sandboxes() == 3);
        remove_unused_gpu_memory(self.testbed);
        eventually("the GPU buffer is freed", || flags.is_empty() || buffer_bytes(sandbox) == 0);
        assert_eq!(
            [files_in(&self.testbed.path("root/runsnap")), files_in(&self.testbed.path("tmp"))].concat(),
            [] as [PathBuf; 0]
        );
        assert_eq!(files_in(&self.testbed.path("state/bundles")).len(), 3);
        self.testbed.report("verify", reference).unwrap();
    }
}

#[test]
fn no_fault_loses_the_workload_serves_a_bad_byte_or_hangs() {
    let (mut testbed, seed) = (with_fake_on_host(networked_testbed()), setting("RUNSNAP_FAULT_SEED", 1));
    let (veth, s3) = (Veth::new(ADDRESS), S3::start().unwrap());
    let proxy = Proxy::start(s3.port, Link::default()).unwrap();
    testbed.s3_port = Some(proxy.port);
    let mut subjects = [
        Subject::start(
            &testbed,
            "plain",
            &veth.around(Spec::workload("--dense 96 --serve 80")),
            Vec::new(),
            Some(veth),
        ),
        Subject::start(
            &testbed,
            "gpu",
            &spec_with_pieces(&testbed, "--dense 16 --allocations 16 --busy 1"),
            vec![TOGGLE],
            None,
        ),
        Subject::start(&testbed, "lone", &Spec::workload("--dense 32"), Vec::new(), None),
    ];
    let mut counts = BTreeMap::<_, BTreeMap<_, u32>>::new();
    let only = std::env::var("RUNSNAP_FAULT_KIND").unwrap_or_default();
    let faults: Vec<_> = FAULTS.iter().filter(|(name, ..)| only.split('|').any(|part| name.contains(part))).collect();
    let names = Vec::from_iter(FAULTS.iter().map(|(name, ..)| name));
    assert!(!faults.is_empty(), "RUNSNAP_FAULT_KIND={only:?} is in none of {names:?}");
    for number in 0..setting("RUNSNAP_FAULTS", FAULTS.len() as u64) {
        let (mut dice, &(name, on, fault)) =
            (Rng::with_seed(seed << 32 | number), faults[number as usize % faults.len()]);
        let subject = &mut subjects[match on {
            Any => dice.usize(..2),
            Connected => 0,
            Gpu => 1,
            Lone => 2,
        }];
        println!("fault {number} of seed {seed}: {name}, on {}", subject.reference.display());
        let mut trial = Trial { testbed: &testbed, subject, dice, s3: &s3, proxy: &proxy };
        *counts.entry(name).or_default().entry(fault(&mut trial)).or_default() += 1;
        trial.assert_all_is_well();
    }
    counts
        .iter()
        .for_each(|(name, outcomes)| println!("{name:<32} {:>4} {outcomes:?}", outcomes.values().sum::<u32>()));
}
