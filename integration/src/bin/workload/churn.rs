//! Memory that is rewritten, freed and mapped again without rest, and checked all the while.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use memmap2::MmapOptions;

use super::memory::{MIB, Region, checksum, fresh_seed};

const REGION: usize = 8 * MIB;

#[derive(Default)]
struct Shared {
    rounds: AtomicUsize,
    corrupt: AtomicBool,
}

pub struct Churn(Arc<Shared>);

impl Churn {
    pub fn start(bytes: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        std::thread::spawn(move || churn(bytes.div_ceil(REGION), &theirs));
        Self(shared)
    }

    /// Waits until every region has been checked once more.
    pub fn survives_a_round(&self) -> bool {
        let wanted = self.0.rounds.load(SeqCst) + 2;
        while self.0.rounds.load(SeqCst) < wanted {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        !self.0.corrupt.load(SeqCst)
    }
}

fn churn(count: usize, shared: &Shared) {
    let new_region = || Region::new(REGION, |page| page % 9 != 0).expect("out of memory");
    let mut regions: Vec<Region> = (0..count).map(|_| new_region()).collect();
    loop {
        for region in &mut regions {
            let mut intact = region.check().is_some();
            match fresh_seed() % 3 {
                0 => *region = new_region(),
                1 => region.rewrite(30),
                // The same calls as the GPU driver's, which the preload library must leave alone.
                _ => {
                    let mut copy = MmapOptions::new().len(REGION).populate().map_anon().expect("out of memory");
                    intact &= checksum(&copy) == 0;
                    copy.copy_from_slice(region.bytes());
                    intact &= checksum(&copy) == checksum(region.bytes());
                }
            }
            shared.corrupt.fetch_or(!intact, SeqCst);
        }
        shared.rounds.fetch_add(1, SeqCst);
    }
}

/// Changes every page of random memory, over and over.
pub fn sweep(bytes: usize) {
    let mut memory = Region::new(bytes, |_| true).expect("out of memory").bytes().to_vec();
    std::thread::spawn(move || {
        loop {
            std::hint::black_box(&mut memory).iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
        }
    });
}
