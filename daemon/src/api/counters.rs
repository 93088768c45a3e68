//! Counters, summed over all CPUs.

use serde::{Deserialize, Serialize};

/// Frames and their bytes as on the wire: an aggregate counts as its segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub unmatched: Tally,
    /// These also count under a rule or as unmatched.
    pub unparsable: Tally,
    /// By `sluis block` and `sluis allow`. No rule sees these.
    pub blocked: Tally,
    pub allowed: Tally,
}

/// A subscriber's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    pub down: Usage,
    pub up: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub passed: Tally,
    pub dropped: Tally,
}

impl RuleCounters {
    /// Everything that the rule took.
    pub fn offered(&self) -> Tally {
        let colors = [self.conform, self.exceed, self.violate];
        Tally {
            packets: colors.iter().map(|tally| tally.packets).sum(),
            bytes: colors.iter().map(|tally| tally.bytes).sum(),
        }
    }
}
