//! What `check` and `status` tell.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Direction,
    controls::ControlsReport,
    counters::{RuleCounters, Tally, Totals},
    overrides::Override,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub rules: Vec<RuleReport>,
    /// One for each direction of each plan, with the counters of all its subscribers.
    #[serde(default)]
    pub plans: Vec<RuleReport>,
    #[serde(default)]
    pub groups: Vec<GroupReport>,
    #[serde(flatten)]
    pub totals: Option<Totals>,
    /// Packets that passed unjudged, since a map lacked what the policy refers to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookup_failed: Option<Tally>,
    /// The packets that met each error of the data path, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub errors: BTreeMap<String, Tally>,
    #[serde(flatten)]
    pub controls: Option<ControlsReport>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The file or folder in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    #[serde(default)]
    pub overrides: Vec<OverrideReport>,
    #[serde(default)]
    pub awaited: Vec<AwaitedReport>,
    /// Whatever is not as the policy asks.
    #[serde(default)]
    pub faults: Vec<String>,
    /// One for each of `faults`.
    #[serde(default)]
    pub fault_kinds: Vec<FaultKind>,
    /// While a change waits for `sluis confirm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_in_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_reason: Option<String>,
    #[serde(flatten)]
    pub entry: Override,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitedReport {
    /// A name or a glob.
    pub interface: String,
    pub for_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleReport {
    pub name: String,
    pub interfaces: Vec<String>,
    pub direction: Direction,
    #[serde(rename = "match")]
    pub matches: String,
    pub enabled: bool,
    pub observe: bool,
    /// Of an allow or deny rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// Of a plan: how many have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscribers: Option<u32>,
    /// Its `scope`, `adaptive`, `breaker` and `ban`, in words.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub controls: BTreeMap<String, String>,
    #[serde(flatten)]
    pub limit: Option<LimitReport>,
    #[serde(flatten)]
    pub share: Option<ShareReport>,
    #[serde(flatten)]
    pub counters: Option<RuleCounters>,
    #[serde(flatten)]
    pub live: Option<LiveReport>,
}

/// A rule has the fields of its unit: `_bps` and `_bits`, or `_pps` and `_packets`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitReport {
    pub meter: String,
    pub cir_bps: Option<u64>,
    pub bc_bits: Option<u64>,
    pub cir_pps: Option<f64>,
    pub bc_packets: Option<f64>,
    pub tc_ns: u64,
    pub pir_bps: Option<u64>,
    pub eir_bps: Option<u64>,
    pub be_bits: Option<u64>,
    pub total_bps: Option<u64>,
    pub pir_pps: Option<f64>,
    pub eir_pps: Option<f64>,
    pub be_packets: Option<f64>,
    pub total_pps: Option<f64>,
    pub refill: String,
    pub color_aware: bool,
    pub overhead_bytes: i16,
    pub conform_action: String,
    pub exceed_action: String,
    pub violate_action: Option<String>,
    pub per: Option<String>,
    pub max_flows: Option<u32>,
    pub max_delay_ns: Option<u64>,
}

/// What only a running daemon knows.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveReport {
    pub hooks: Vec<HookReport>,
    /// Over the last second.
    pub offered_bps: u64,
    pub offered_pps: u64,
    pub passed_bps: u64,
    pub passed_pps: u64,
    /// The part of `passed_bps` beyond the guarantee of a rule in a group.
    pub borrowed_bps: Option<u64>,
    pub active_flows: Option<u64>,
    /// The mean wait of the packets that waited in the last second.
    pub queue_delay_ns: Option<u64>,
    /// By the qdiscs that hold this rule's packets, whoever's packets they were.
    pub qdisc_dropped_packets: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookReport {
    pub interface: String,
    /// `tcx`, `clsact`, `xdp` or `xdp-generic`.
    pub hook: String,
    /// `fq` or `htb`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shaper: Option<String>,
}

/// A child's place in its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShareReport {
    pub parent: String,
    pub ceil_bps: u64,
    pub priority: u8,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    pub name: String,
    /// Only in a tree that has a budget for each direction.
    pub direction: Option<Direction>,
    pub cir_bps: u64,
    /// That of its ceiling.
    pub bc_bits: u64,
    /// Its own, without those of the groups under it.
    pub subscribers: u32,
    /// As those of a rule.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub controls: BTreeMap<String, String>,
    #[serde(flatten)]
    pub share: Option<ShareReport>,
    #[serde(flatten)]
    pub load: Option<GroupLoad>,
}

/// In tokens, so with each child's `overhead`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GroupLoad {
    pub passed_bits: u64,
    pub borrowed_bits: u64,
    /// Over the last second.
    pub passed_bps: u64,
    pub borrowed_bps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    /// One could not be set up, or a program ahead of ours hides its packets.
    Interface,
    /// A limit on a bridge does not see what the bridge forwards.
    Bridge,
    /// The files were refused, so another policy is in force than they hold.
    Policy,
    /// Something is not saved, or a file was set aside.
    Storage,
    Metrics,
    Cluster,
    /// One of the daemon's periodic tasks fails, or the data path does.
    Daemon,
}

impl FaultKind {
    pub const NAMES: &[(&str, Self)] = &[
        ("interface", Self::Interface),
        ("bridge", Self::Bridge),
        ("policy", Self::Policy),
        ("storage", Self::Storage),
        ("metrics", Self::Metrics),
        ("cluster", Self::Cluster),
        ("daemon", Self::Daemon),
    ];
}

impl Report {
    /// In the order of the policy.
    pub fn traffic_entries(&self) -> impl Iterator<Item = &RuleReport> + Clone {
        self.rules.iter().chain(&self.plans)
    }

    pub fn traffic_entries_mut(&mut self) -> impl Iterator<Item = &mut RuleReport> {
        self.rules.iter_mut().chain(&mut self.plans)
    }
}
