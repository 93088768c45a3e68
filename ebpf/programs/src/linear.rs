//! Reads a packet's bytes in place, without a helper.

use core::hint::cold_path;

use sluis_core::frame::Bytes;

/// The context's `data` and `data_end`.
pub struct LinearPart {
    pub start: usize,
    pub end: usize,
}

/// LLVM fetches bytes one by one unless it takes them to be aligned. In BPF, a packet's need not be.
#[repr(C, align(8))]
struct Aligned<const N: usize>([u8; N]);

impl Bytes for LinearPart {
    /// The verifier follows this only for a constant `offset`.
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        let first = self.start + offset as usize;
        if first + N > self.end {
            cold_path();
            return None;
        }
        // SAFETY: the N bytes lie between the two pointers that the kernel gave. This is only ever
        // compiled to BPF, whose verifier refuses a misaligned load on any CPU that would mind it.
        Some(unsafe { (*(first as *const Aligned<N>)).0 })
    }
}
