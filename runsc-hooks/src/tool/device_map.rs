//! Which GPU takes over from which at a restore.

use alloc::vec::Vec;

pub type Uuid = [u8; 16];
/// Old, then new, as the driver lays them out.
pub type Pair = [Uuid; 2];

/// Reads `GPU-` and 32 hexadecimal digits, with any dashes.
pub fn parse_uuid(text: &str) -> Option<Uuid> {
    let digits: Vec<u32> =
        text.strip_prefix("GPU-")?.chars().filter(|c| *c != '-').map(|c| c.to_digit(16)).collect::<Option<_>>()?;
    (digits.len() == 32).then(|| core::array::from_fn(|byte| (digits[2 * byte] << 4 | digits[2 * byte + 1]) as u8))
}

pub fn parse(text: &str) -> Option<Vec<Pair>> {
    let pair = |item: &str| item.split_once('=').and_then(|(old, new)| Some([parse_uuid(old)?, parse_uuid(new)?]));
    text.split(',').map(pair).collect()
}

/// The driver wants every GPU named. Those that the map leaves out stay where they are, unless
/// their place is taken; then they get one that has been vacated.
pub fn complete(wanted: &[Pair], present: &[Uuid]) -> Vec<Pair> {
    let is_old = |gpu: &Uuid| wanted.iter().any(|[old, _]| old == gpu);
    let is_new = |gpu: &Uuid| wanted.iter().any(|[_, new]| new == gpu);
    let mut pairs = wanted.to_vec();
    // A process that comes from another host has never seen this one's other GPUs.
    if wanted.iter().all(|[old, _]| present.contains(old)) {
        let mut vacated = present.iter().filter(|gpu| is_old(gpu) && !is_new(gpu));
        for gpu in present.iter().filter(|gpu| !is_old(gpu)) {
            pairs.push([*gpu, *if is_new(gpu) { vacated.next().unwrap_or(gpu) } else { gpu }]);
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Uuid = [0xaa; 16];
    const B: Uuid = [0xbb; 16];
    const C: Uuid = [0xcc; 16];

    #[test]
    fn a_partial_map_becomes_a_permutation() {
        assert_eq!(complete(&[[A, B]], &[A, B, C]), [[A, B], [B, A], [C, C]]);
        assert_eq!(complete(&[[A, B], [B, C]], &[A, B, C]), [[A, B], [B, C], [C, A]]);
    }

    #[test]
    fn a_map_from_another_host_is_left_alone() {
        assert_eq!(complete(&[[A, B]], &[B, C]), [[A, B]]);
    }

    #[test]
    fn maps_are_parsed_strictly() {
        let (a, b) = ("GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "GPU-BBBBBBBB-bbbb-bbbb-bbbb-bbbbbbbbbbbb");
        assert_eq!(parse(&format!("{a}={b},{b}={a}")), Some(vec![[A, B], [B, A]]));
        for bad in ["", a, &format!("{a}={b},"), &format!("{a}={b}0"), &format!("{a}=GPU-g")] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
