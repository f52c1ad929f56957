//! Copying without filling the caches with bytes that this core will not read.

use core::arch::asm;
use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

const LINE: usize = 64;

#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
pub enum Width {
    Portable = 1,
    Avx2,
    Avx512,
}

impl Width {
    /// Asked once: `cpuid` traps in a virtual machine.
    pub fn widest() -> Self {
        static KNOWN: AtomicU8 = AtomicU8::new(0);
        if KNOWN.load(Relaxed) == 0 {
            KNOWN.store(Self::detect() as u8, Relaxed);
        }
        [Self::Portable, Self::Avx2, Self::Avx512][KNOWN.load(Relaxed) as usize - 1]
    }

    fn detect() -> Self {
        let system_saves_registers = __cpuid(1).ecx & 1 << 27 != 0;
        if !system_saves_registers || __cpuid(0).eax < 7 {
            return Self::Portable;
        }
        let enabled: u32;
        // SAFETY: the OSXSAVE bit just read says that the instruction exists.
        unsafe { asm!("xgetbv", in("ecx") 0, out("eax") enabled, out("edx") _, options(nomem, nostack)) };
        let features = __cpuid_count(7, 0).ebx;
        if features & 1 << 16 != 0 && enabled & 0xe6 == 0xe6 {
            Self::Avx512
        } else if features & 1 << 5 != 0 && enabled & 6 == 6 {
            Self::Avx2
        } else {
            Self::Portable
        }
    }
}

/// In assembly, since the compiler would turn a loop into a call of our own `memcpy`.
unsafe fn copy_plain(target: usize, source: usize, len: usize) {
    // SAFETY: the caller vouches for both ranges, and the direction flag is clear by the ABI.
    unsafe {
        asm!("rep movsb", inout("rdi") target => _, inout("rsi") source => _, inout("rcx") len => _, options(nostack))
    };
}

/// # Safety
/// The ranges must be valid and apart, and the processor must support `width`.
pub unsafe fn copy(width: Width, target: usize, source: usize, len: usize) {
    let head = len.min(target.wrapping_neg() % LINE);
    let body = if width == Width::Portable { 0 } else { (len - head) / LINE * LINE };
    macro_rules! stream_lines {
        ($($line:literal),+) => {
            asm!("2:", $($line),+, "add rsi, 64", "add rdi, 64", "sub rcx, 64", "jnz 2b", "sfence", "vzeroupper",
                 inout("rdi") target + head => _, inout("rsi") source + head => _, inout("rcx") body => _,
                 clobber_abi("C"), options(nostack))
        };
    }
    // SAFETY: the three parts make up the range. The middle one is whole aligned lines, as the
    // streaming stores need, and the fence makes them visible before we return.
    unsafe {
        copy_plain(target, source, head);
        match width {
            _ if body == 0 => {}
            Width::Avx512 => stream_lines!("vmovdqu64 zmm0, [rsi]", "vmovntdq [rdi], zmm0"),
            _ => stream_lines!(
                "vmovdqu ymm0, [rsi]",
                "vmovdqu ymm1, [rsi + 32]",
                "vmovntdq [rdi], ymm0",
                "vmovntdq [rdi + 32], ymm1"
            ),
        }
        copy_plain(target + head + body, source + head + body, len - head - body);
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // Whole groups, so that the compiler vectorizes, and data is still recognised early.
    bytes.chunks(512).all(|group| group.iter().fold(0, |bits, byte| bits | byte) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_supported_width_copies_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (0..1000u32).map(|n| (n * 7 % 255 + 1) as u8).collect();
        for width in [Width::Portable, Width::Avx2, Width::Avx512].into_iter().filter(|w| *w <= Width::widest()) {
            for (start, len) in (0..70).flat_map(|start| [0, 1, 63, 64, 65, 127, 128, 777].map(|len| (start, len))) {
                let (mut target, mut expected) = (vec![0u8; 1000], vec![0u8; 1000]);
                expected[start..start + len].copy_from_slice(&source[3..3 + len]);
                // SAFETY: both ranges lie in their vectors.
                unsafe { copy(width, target.as_mut_ptr() as usize + start, source.as_ptr() as usize + 3, len) };
                assert_eq!(target, expected, "{width:?} at {start} for {len}");
            }
        }
    }

    #[test]
    fn one_set_bit_anywhere_is_not_zero() {
        assert!(is_zero(&[0; 1300]));
        for at in 0..1300 {
            let mut bytes = [0; 1300];
            bytes[at] = 0x80;
            assert!(!is_zero(&bytes));
        }
    }
}
