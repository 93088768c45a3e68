//! Reads a packet's bytes in place, without a helper.

/// LLVM fetches bytes one by one unless it takes them to be aligned. In BPF, a packet's need not be.
#[repr(C, align(8))]
struct Aligned<const N: usize>([u8; N]);

/// `start` and `end` are the context's `data` and `data_end`. The verifier follows this only for a
/// constant `offset`.
#[inline(always)]
pub fn peek<const N: usize>(start: usize, end: usize, offset: u32) -> Option<[u8; N]> {
    let first = start + offset as usize;
    // SAFETY: the N bytes lie between the two pointers that the kernel gave. This is only ever
    // compiled to BPF, whose verifier refuses a misaligned load on any CPU that would mind it.
    (first + N <= end).then(|| unsafe { (*(first as *const Aligned<N>)).0 })
}
