//! What the controllers are told of the data path and of the host.

use sluis_core::hash::KeyWords;

/// The tokens that some keys have offered or passed since the last sample.
#[derive(Clone, Debug, Default)]
pub struct KeyUsage {
    pub elapsed_ns: u64,
    pub tokens: Vec<(KeyWords, u64)>,
}

/// Of one rule with `per`.
#[derive(Clone, Debug, Default)]
pub struct BanSample {
    /// The size of its flow table.
    pub slots: u32,
    /// Each with its end, which may have passed.
    pub bans: Vec<(KeyWords, u64)>,
    pub offered: KeyUsage,
}

#[derive(Clone, Debug, Default)]
pub struct ClusterSample {
    pub load: Load,
    pub passed: KeyUsage,
}

/// Sums since the start, over all the entries that draw on one rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub passed_tokens: u64,
    pub packets: u64,
    /// The packets that found no tokens.
    pub refusals: u64,
    /// It wraps.
    pub delay_ns: u64,
    /// Whether the rate's own bucket is nearly full, so that keys or children were refused for theirs.
    pub has_spare_tokens: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct HostSample {
    /// The load average, or the time that was spent busy or stalled.
    pub amount: f64,
    /// All time, in the same unit.
    pub elapsed: f64,
    pub taken_ns: u64,
}
