//! Reads a packet's bytes in place, without a helper.

use core::hint::cold_path;

use sluis_core::packet::frame::Bytes;

pub struct LinearPart {
    start: usize,
    end: usize,
}

impl LinearPart {
    /// # Safety
    ///
    /// These must be the context's `data` and `data_end`, with no write to the packet while this lives.
    #[inline(always)]
    pub unsafe fn new(start: u32, end: u32) -> Self {
        Self { start: start as usize, end: end as usize }
    }
}

impl Bytes for LinearPart {
    /// The verifier follows this only for a constant `offset`.
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        let first = self.start + offset as usize;
        if first + N > self.end {
            cold_path();
            return None;
        }
        // SAFETY: the N bytes lie between the two pointers that the kernel gave, and bytes need no alignment.
        Some(unsafe { (first as *const [u8; N]).read() })
    }
}
