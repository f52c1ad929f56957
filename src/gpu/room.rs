//! Whether the GPUs have room for a suspended sandbox. The driver loses a process whose restore runs out of memory.

use std::collections::BTreeMap;

use super::hand_over::receiving::ROOM_FOR_KEEPER;
use super::hand_over::table::Entry;
use super::topology::Gpu;
use crate::sys::cuda::Uuid;

/// Bytes that some GPUs, named by their UUIDs, must have free between them.
pub struct Need {
    pub gpus: Vec<String>,
    bytes: u64,
}

fn text_of(uuid: Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// The driver does not say which GPUs its `buffer_bytes` come from, so they are taken to lie where the pieces do.
pub fn needs(pieces: &[Entry], buffer_bytes: u64, gpus: &[Gpu]) -> Vec<Need> {
    let mut by_gpu = BTreeMap::<_, Vec<u64>>::new();
    pieces.iter().for_each(|piece| by_gpu.entry(piece.gpu).or_default().push(piece.len));
    if by_gpu.is_empty() {
        let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        return Vec::from_iter((buffer_bytes > 0 && !gpus.is_empty()).then_some(Need { gpus, bytes: buffer_bytes }));
    }
    let share = buffer_bytes / by_gpu.len() as u64 + ROOM_FOR_KEEPER;
    // A piece goes back as a copy.
    let with_largest =
        |lens: Vec<u64>| lens.iter().chain(lens.iter().max()).fold(share, |sum, len| sum.saturating_add(*len));
    by_gpu.into_iter().map(|(gpu, lens)| Need { gpus: vec![text_of(gpu)], bytes: with_largest(lens) }).collect()
}

impl Need {
    /// Also None if it is not known what is `free`.
    pub fn lack(&self, free: &BTreeMap<String, u64>) -> Option<String> {
        let free = self.gpus.iter().map(|gpu| free.get(gpu)).sum::<Option<u64>>().filter(|free| *free < self.bytes)?;
        Some(format!(
            "it needs {} MiB on {}, and {} MiB is free",
            self.bytes >> 20,
            self.gpus.join(" and "),
            free >> 20
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_needs_room_for_its_own_pieces() {
        let pieces = [(0xaa, 1), (0xbb, 4), (0xbb, 2)].map(|(byte, gib)| Entry { len: gib << 30, gpu: [byte; 16] });
        let free = BTreeMap::from([0xaa, 0xbb].map(|byte| (text_of([byte; 16]), 10 << 30)));
        let lacks: Vec<_> = needs(&pieces, 512 << 20, &[]).iter().map(|need| need.lack(&free)).collect();
        let second = "it needs 11264 MiB on GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb, and 10240 MiB is free";
        assert_eq!(lacks, [None, Some(second.into())]);
    }
}
