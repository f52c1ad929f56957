//! NH, the universal hash of UMAC, over one page. No crate offers it alone, and GMAC takes three times as long.
//!
//! Each of four passes sums the products of neighbouring words, after adding its own part of the key. For
//! any two different pages and a random key, all four sums agree with a chance of at most 2^-128.

use std::arch::x86_64::*;

use super::PAGE;

const PASSES: usize = 4;
pub type Key = [[u8; PAGE]; PASSES];

pub fn hash(key: &Key, page: &[u8; PAGE]) -> [u64; PASSES] {
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the function's only requirement is AVX2, which this processor has.
        unsafe { with_avx2(key, page) }
    } else {
        portable(key, page)
    }
}

fn words(bytes: &[u8; PAGE]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

fn portable(key: &Key, page: &[u8; PAGE]) -> [u64; PASSES] {
    let half = |word: u64, key: u64| u64::from((word as u32).wrapping_add(key as u32));
    let product = |(word, key)| half(word, key) * half(word >> 32, key >> 32);
    key.each_ref().map(|key| words(page).zip(words(key)).map(product).fold(0, u64::wrapping_add))
}

#[target_feature(enable = "avx2")]
fn with_avx2(key: &Key, page: &[u8; PAGE]) -> [u64; PASSES] {
    // SAFETY: the load may be unaligned, and reads exactly the array.
    let load = |bytes: &[u8; 32]| unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) };
    let mut sums = [_mm256_setzero_si256(); PASSES];
    for (number, bytes) in page.as_chunks().0.iter().enumerate() {
        for (sum, key) in sums.iter_mut().zip(key) {
            let keyed = _mm256_add_epi32(load(bytes), load(&key.as_chunks().0[number]));
            *sum = _mm256_add_epi64(*sum, _mm256_mul_epu32(keyed, _mm256_shuffle_epi32::<0b1011_0001>(keyed)));
        }
    }
    sums.map(|sum| {
        let half = _mm_add_epi64(_mm256_castsi256_si128(sum), _mm256_extracti128_si256::<1>(sum));
        _mm_extract_epi64::<0>(half).wrapping_add(_mm_extract_epi64::<1>(half)) as u64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_agree_and_every_byte_counts_in_every_pass() {
        let (mut key, mut page, mut noise) = ([[0; PAGE]; PASSES], [0; PAGE], blake3::Hasher::new().finalize_xof());
        key.iter_mut().chain([&mut page]).for_each(|bytes| noise.fill(bytes));
        for at in 0..PAGE {
            let before = hash(&key, &page);
            page[at] ^= 1 << (at % 8);
            assert_eq!(hash(&key, &page), portable(&key, &page));
            assert!(hash(&key, &page).iter().zip(before).all(|(after, before)| *after != before));
        }
    }
}
