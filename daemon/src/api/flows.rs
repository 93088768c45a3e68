//! What `sluis flows` asks and tells.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FlowsRequest {
    /// Or a plan.
    pub rule: String,
    /// For a plan, `down` or `up`. With it, `rule` is taken as a plan's name.
    pub direction: Option<String>,
    pub count: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowsReport {
    pub rule: String,
    /// The rule's only bucket or, with `per`, the one for keys that find no slot. A plan has none.
    pub shared: Option<Level>,
    /// How many keys hold a slot; `None` without `per`.
    pub keys: Option<u64>,
    /// Heaviest first.
    pub flows: Vec<FlowReport>,
}

/// It has the fields of its rule's unit.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowReport {
    pub key: String,
    pub offered_bps: Option<u64>,
    pub offered_pps: Option<u64>,
    /// Offered since the key took its slot.
    pub bytes: Option<u64>,
    pub packets: Option<u64>,
    pub banned_for_ms: Option<u64>,
    #[serde(flatten)]
    pub level: Level,
}

/// What a committed bucket holds. A debt is negative.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Level {
    pub level_bits: Option<i64>,
    pub level_packets: Option<f64>,
    /// Of Bc, from 0 to 1.
    pub fullness: f64,
}
