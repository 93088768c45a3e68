//! Reads a packet's bytes in place, without a helper.

/// `start` and `end` are the context's `data` and `data_end`. The verifier follows this only for a
/// constant `offset`.
#[inline(always)]
pub fn peek<const N: usize>(start: usize, end: usize, offset: u32) -> Option<[u8; N]> {
    let first = start + offset as usize;
    // SAFETY: the bytes lie between the two pointers that the kernel gave, and need no alignment.
    (first + N <= end).then(|| unsafe { (first as *const [u8; N]).read() })
}
