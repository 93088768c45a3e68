//! The state of the cluster, the adaptive rates, the breakers and the bans.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What the `state` of a breaker can be.
pub const BREAKER_STATES: [&str; 4] = ["closed", "open", "half-open", "warming-up"];

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnbanRequest {
    /// As it is listed, or an address or a prefix.
    pub key: Option<String>,
    #[serde(default)]
    pub all: bool,
    /// Without it, in every rule.
    pub rule: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequest {
    pub node: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ControlsReport {
    pub throttles: Vec<ThrottleReport>,
    pub breakers: Vec<BreakerReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterReport>,
    /// By rule: how many keys are banned.
    pub bans: BTreeMap<String, usize>,
}

/// What one controller allows one rule or group.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThrottleReport {
    /// Such as `rule web`.
    pub subject: String,
    pub controller: String,
    pub state: String,
    /// From 0 to 1, of the full rate.
    pub share: f64,
    pub full_bps: Option<u64>,
    pub full_pps: Option<f64>,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BreakerReport {
    pub name: String,
    pub probe: String,
    pub state: String,
    /// For its last change.
    pub reason: String,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterReport {
    pub name: String,
    pub node: String,
    /// Without passwords.
    pub redis: Vec<String>,
    pub connected: bool,
    pub failure: Option<String>,
    pub lease_age_ms: Option<u64>,
    pub members: Vec<MemberReport>,
    pub disagreements: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub name: String,
    pub silent: bool,
    /// By subject; only in a small cluster.
    pub shares: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BanReport {
    pub rule: String,
    pub key: String,
    pub ends_in_ms: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BanList {
    pub bans: Vec<BanReport>,
}
