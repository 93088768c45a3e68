//! Counters. Each CPU has its own copy, so none needs an atomic operation.

use bytemuck::{Pod, Zeroable};

use crate::packet::size::Size;

/// Frames and their bytes as on the wire: an aggregate counts as its segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    pub packets: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn count(&mut self, size: Size) {
        self.packets += u64::from(size.frames);
        self.bytes += u64::from(size.bytes);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCounters {
    /// Every packet counts in exactly one of these three.
    pub conform: Tally,
    pub exceed: Tally,
    pub violate: Tally,
    pub dropped: Tally,
    /// What an observing rule would have dropped.
    pub spared: Tally,
    /// Packets whose key found no slot in the flow table.
    pub overflow: Tally,
    pub ecn_marked: Tally,
    /// Of a banned key. These and the next also count as exceeding.
    pub banned: Tally,
    /// New connections, while a breaker was open.
    pub rejected: Tally,
    /// Packets that waited in the shaper.
    pub delayed: Tally,
    /// The sum of their waits. It wraps.
    pub delay_ns: u64,
    /// The tokens that a child took beyond its guarantee.
    pub borrowed_bits: u64,
    /// The tokens that all of a group's children took.
    pub carried_bits: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    pub unmatched: Tally,
    /// These also count under a rule or as unmatched.
    pub unparsable: Tally,
    /// By `sluis block` and `sluis allow`. No rule sees these.
    pub blocked: Tally,
    pub allowed: Tally,
}
