//! One subscriber's status, and the counters of all of them.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    counters::{Balance, Usage},
    flows::Level,
    status::LimitReport,
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscriberRequest {
    /// An id or an address.
    pub subscriber: String,
}

/// What the file says of a subscriber. One who has left it has no plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub plan: Option<String>,
    pub group: Option<String>,
    pub addresses: Vec<IpNet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriberReport {
    #[serde(flatten)]
    pub identity: Identity,
    /// An override gives it other rates than its plan's.
    pub is_overridden: bool,
    pub down: DirectionReport,
    pub up: DirectionReport,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectionReport {
    #[serde(flatten)]
    pub limit: Option<LimitReport>,
    #[serde(flatten)]
    pub usage: Usage,
    pub offered_bps: u64,
    pub passed_bps: u64,
    pub dropped_pps: u64,
    #[serde(flatten)]
    pub level: Option<Level>,
}

#[derive(Serialize, Deserialize)]
pub struct Statement {
    /// By id.
    pub subscribers: Vec<StatementRow>,
}

#[derive(Serialize, Deserialize)]
pub struct StatementRow {
    pub id: String,
    pub plan: Option<String>,
    #[serde(flatten)]
    pub balance: Balance,
    /// The time from which the counters count, if it is known.
    pub since: Option<String>,
}
