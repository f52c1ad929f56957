//! Regions of random memory that know what they should hold.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use memmap2::MmapMut;

pub const PAGE: usize = 4096;
pub const MIB: usize = 1 << 20;

pub fn fresh_seed() -> u64 {
    RandomState::new().hash_one(0)
}

pub fn fill(bytes: &mut [u8], mut state: u64) {
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        *word = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb).to_ne_bytes();
    }
}

/// Runs at memory speed. It notices any changed word, and any page in the wrong place.
pub fn checksum(bytes: &[u8]) -> u64 {
    let page_sum =
        |page: &[u8]| page.as_chunks().0.iter().fold(0u64, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)));
    bytes.chunks(PAGE).fold(0, |total: u64, page| total.wrapping_mul(0x0100_0000_01b3).wrapping_add(page_sum(page)))
}

pub struct Region {
    memory: MmapMut,
    sum: u64,
    last_page_sum: u64,
    tenth_sum: u64,
}

impl Region {
    /// Every page is touched; those that are not `random` hold zeros.
    pub fn new(len: usize, random: impl Fn(usize) -> bool) -> Result<Self> {
        let mut region = Self { memory: MmapMut::map_anon(len)?, sum: 0, last_page_sum: 0, tenth_sum: 0 };
        for (number, page) in region.memory.chunks_mut(PAGE).enumerate() {
            if random(number) { fill(page, fresh_seed()) } else { std::hint::black_box(page).fill(0) }
        }
        region.remember();
        Ok(region)
    }

    /// Leaves a sign and two bits of exponent in the high byte of each 16 bits.
    pub fn into_weights(mut self) -> Self {
        self.memory.iter_mut().skip(1).step_by(2).for_each(|byte| *byte = 0x3c | *byte & 0x83);
        self.remember();
        self
    }

    fn remember(&mut self) {
        (self.sum, self.last_page_sum) = (checksum(&self.memory), checksum(self.last_page()));
        self.tenth_sum = checksum(self.tenth());
    }

    /// From the middle, which a restore that goes in order reaches late from either end.
    fn tenth(&self) -> &[u8] {
        &self.memory[self.memory.len() / 2..][..self.memory.len() / 10]
    }

    pub fn check_tenth(&self) -> Option<u64> {
        Some(checksum(self.tenth())).filter(|sum| *sum == self.tenth_sum)
    }

    fn last_page(&self) -> &[u8] {
        &self.memory[self.memory.len().saturating_sub(PAGE)..]
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    pub fn check(&self) -> Option<u64> {
        Some(checksum(&self.memory)).filter(|sum| *sum == self.sum)
    }

    pub fn check_last_page(&self) -> Option<u64> {
        Some(checksum(self.last_page())).filter(|sum| *sum == self.last_page_sum)
    }

    /// Rewrites that share of the region, in four runs at random places.
    pub fn rewrite(&mut self, percent: usize) {
        let quarter = self.memory.len() / 4 / PAGE;
        let run = quarter * percent.min(100) / 100;
        for number in 0..4 {
            let start = number * quarter + fresh_seed() as usize % (quarter - run + 1);
            fill(&mut self.memory[start * PAGE..(start + run) * PAGE], fresh_seed());
        }
        self.remember();
    }
}
