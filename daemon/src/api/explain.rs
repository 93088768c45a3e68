//! What `sluis explain` asks and tells.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{status::RuleReport, subscribers::Identity};

/// Where simulated packets meet the policy. What is left out must follow from the policy.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct HookChoice {
    /// Needed if the policy names several
    #[arg(long, value_name = "NAME")]
    pub interface: Option<String>,
    /// ingress (up) or egress (down); needed if the interface has rules for both
    #[arg(long, value_name = "DIRECTION")]
    pub direction: Option<String>,
}

/// A packet, in the words of `match`.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    #[command(flatten)]
    #[serde(flatten)]
    pub hook: HookChoice,
    /// An id or an address: a packet to or from this subscriber
    #[arg(long, value_name = "WHO")]
    pub subscriber: Option<String>,
    #[arg(long, value_name = "ADDRESS")]
    pub src: Option<IpAddr>,
    #[arg(long, value_name = "ADDRESS")]
    pub dst: Option<IpAddr>,
    /// A name or a number; tcp if left out
    #[arg(long)]
    pub protocol: Option<String>,
    #[arg(long, value_name = "PORT")]
    pub src_port: Option<u16>,
    #[arg(long, value_name = "PORT")]
    pub dst_port: Option<u16>,
    /// A name or a number
    #[arg(long)]
    pub dscp: Option<String>,
    #[arg(long, value_name = "ID")]
    pub vlan: Option<u16>,
    #[arg(long, value_name = "ID", requires = "vlan")]
    pub inner_vlan: Option<u16>,
    #[arg(long)]
    pub mark: Option<String>,
    /// It opens a TCP connection
    #[arg(long)]
    pub syn: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// With what was left out filled in.
    pub packet: String,
    /// The rules before the one that takes it.
    pub skipped: Vec<Skipped>,
    pub outcome: Outcome,
    /// The rule that takes it, or the plan of its subscriber.
    pub rule: Option<RuleReport>,
    pub subscriber: Option<Identity>,
    /// If the rule has `per`.
    pub key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Skipped {
    pub rule: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Rule,
    Subscriber,
    Unmatched,
    Blocked,
    Allowed,
    Banned,
    Rejected,
}
