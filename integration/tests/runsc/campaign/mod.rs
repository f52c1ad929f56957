//! Seeded faults against real sandboxes: no workload lost, no bad byte served, no hang.
//! `scripts/faults` runs a thousand. The seed fixes each fault and its delay, but not what it hits.

mod at_checkpoint;
mod at_restore;
mod hostile_client;
mod leaks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fastrand::Rng;
use runsnap_integration::{Sandbox, Spec, Testbed, Tool, files_in, succeed};

use crate::fake_gpu::{TOGGLE, buffer_bytes, keepers, remove_unused_gpu_memory, spec_with_pieces, with_fake_on_host};
use crate::support::*;
use crate::veth::{ADDRESS, Client, Veth, networked_testbed};

/// Returns how the fault came out.
type Fault = fn(&mut Trial) -> &'static str;

const FAULTS: [(&str, Fault); 22] = [
    ("full disk", at_checkpoint::full_disk),
    ("I/O error and power cut", at_checkpoint::power_cut),
    ("frozen storage", at_checkpoint::frozen_storage),
    ("killed gofer", at_checkpoint::killed_gofer),
    ("stuck gofer", at_checkpoint::stuck_gofer),
    ("killed runsc", at_checkpoint::killed_runsc),
    ("SIGINT", at_checkpoint::sigint),
    ("SIGTERM", at_checkpoint::sigterm),
    ("SIGKILL, then resume", at_checkpoint::sigkill_and_resume),
    ("SIGKILL, then checkpoint", at_checkpoint::sigkill_and_checkpoint),
    ("signal as the files open", at_checkpoint::signal_while_opening),
    ("file cut", at_restore::cut),
    ("file emptied", at_restore::emptied),
    ("bit flipped", at_restore::flipped),
    ("files swapped", at_restore::swapped),
    ("file removed", at_restore::removed),
    ("file replaced by a link", at_restore::linked),
    ("oversized file", at_restore::oversized),
    ("killed loader", at_restore::killed_loader),
    ("changed spec", at_restore::changed_spec),
    ("killed keeper", at_restore::killed_keeper),
    ("hostile client", hostile_client::flood),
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
        remove_unused_gpu_memory(self.testbed);
        eventually("the GPU buffer is freed", || flags.is_empty() || buffer_bytes(sandbox) == 0);
        assert_eq!(
            [files_in(&self.testbed.path("root/runsnap")), files_in(&self.testbed.path("tmp"))].concat(),
            [] as [PathBuf; 0]
        );
        assert_eq!(files_in(&self.testbed.path("state/bundles")).len(), 1);
        self.testbed.report("verify", reference).unwrap();
    }
}

#[test]
fn no_fault_loses_the_workload_serves_a_bad_byte_or_hangs() {
    let (testbed, seed) = (with_fake_on_host(networked_testbed()), setting("RUNSNAP_FAULT_SEED", 1));
    let veth = Veth::new(ADDRESS);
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
    ];
    let mut counts = BTreeMap::<_, BTreeMap<_, u32>>::new();
    let only = std::env::var("RUNSNAP_FAULT_KIND").unwrap_or_default();
    let faults: Vec<_> = FAULTS.into_iter().filter(|(name, _)| name.contains(&only)).collect();
    assert!(!faults.is_empty(), "RUNSNAP_FAULT_KIND={only:?} is in none of {:?}", FAULTS.map(|(name, _)| name));
    for number in 0..setting("RUNSNAP_FAULTS", 44) {
        let (mut dice, (name, fault)) = (Rng::with_seed(seed << 32 | number), faults[number as usize % faults.len()]);
        let subject = &mut subjects[usize::from(dice.bool() || name.contains("keeper"))];
        println!("fault {number} of seed {seed}: {name}, on {}", subject.reference.display());
        let mut trial = Trial { testbed: &testbed, subject, dice };
        *counts.entry(name).or_default().entry(fault(&mut trial)).or_default() += 1;
        trial.assert_all_is_well();
    }
    counts
        .iter()
        .for_each(|(name, outcomes)| println!("{name:<26} {:>4} {outcomes:?}", outcomes.values().sum::<u32>()));
}
