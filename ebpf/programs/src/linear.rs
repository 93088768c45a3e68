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
    /// These must be the context's `data` and `data_end` for an Ethernet frame, with no write to the packet while this lives.
    #[inline(always)]
    pub unsafe fn new(start: u32, end: u32) -> Self {
        Self { start: start as usize, end: end as usize }
    }
}

impl Bytes for LinearPart {
    /// The verifier follows this only for a constant `offset`. It reads two bytes at a time, since a frame is
    /// aligned to no more than that.
    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        let first = self.start + offset as usize;
        if !offset.is_multiple_of(2) || !N.is_multiple_of(2) || first + N > self.end {
            cold_path();
            return None;
        }
        let mut bytes = [0; N];
        for (index, pair) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: the pair lies between the two pointers that the kernel gave. Its address is even: the kernel
            // needs that of an Ethernet header itself (see `ether_addr_equal`).
            *pair = unsafe { (first as *const u16).add(index).read() }.to_ne_bytes();
        }
        Some(bytes)
    }
}
