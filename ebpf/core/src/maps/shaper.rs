//! What the [shaper](crate::shape) keeps for each rule and for each flow.

use bytemuck::{Pod, Zeroable};

use crate::word::Word;

/// A rule's parameters for its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Shaping {
    pub max_delay_ns: u64,
    /// The delay that bulk flows are held to.
    pub target_ns: u64,
    /// What CIR mints in the window over which a flow's usage is measured.
    pub window_tokens: u64,
    pub window_log2_ns: u32,
    /// The rule's HTB classes start here; see [`key_minor`](crate::shape::htb::key_minor).
    pub first_minor: u32,
}

pub const SHAPER_FLOW_SLOTS: u32 = 1 << 15;

/// A flow's packets come on one CPU at a time, so plain reads and writes do.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct ShaperFlow {
    pub(crate) fingerprint: Word,
    /// When its last packet in the bulk band leaves.
    pub(crate) departure_ns: Word,
    /// The tokens that it took lately, as of `seen_ns`.
    pub(crate) usage: Word,
    pub(crate) seen_ns: Word,
    pub(crate) codel: Codel,
    /// In the first slot of a pair: `departure_ns` of the flows that found both slots taken.
    pub(crate) strays_departure_ns: Word,
}

#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Codel {
    /// 0 while the delay is under the target.
    pub(crate) next_signal_ns: Word,
    pub(crate) last_signal_ns: Word,
    /// Signals come faster with its square root.
    pub(crate) count: Word,
}
