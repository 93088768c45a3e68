//! What a node and `exchange.lua` say to each other, as JSON. Shares are in
//! [`Parts`] of a rate, so that nodes can differ about the rate while a change is rolled out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::throttle::Parts;

pub const SCRIPT: &str = include_str!("exchange.lua");

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize)]
pub struct Request {
    /// Two daemons with one name are two members.
    pub id: String,
    pub name: String,
    /// Of Redis's state as the node last saw it; 0 if it never has.
    pub epoch: u64,
    pub roster_version: u64,
    /// For a Redis that has lost its state.
    pub roster: Option<Roster>,
    pub expected_nodes: u32,
    pub forget_after_ms: u64,
    /// The names of silent members that will not come back.
    pub forget: Vec<String>,
    pub leaves: bool,
    pub wants_holdings: bool,
    /// By the name of the lease.
    pub claims: BTreeMap<String, Claim>,
    /// By lease, and then by key: the tokens that passed since the last request, and whether that is heavy.
    pub usage: BTreeMap<String, BTreeMap<String, (u64, bool)>>,
}

/// A digest of the rule's terms; the demand, or -1 for the rate of each key; the share in force; the fallback.
pub type Claim = (u32, i64, Parts, Parts);

/// By lease, and then by id: each member's digest and share.
pub type Holdings = BTreeMap<String, BTreeMap<String, (u32, Parts)>>;

/// By id.
pub type Roster = BTreeMap<String, Member>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub is_silent: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// It has done nothing, and wants the request again with a roster.
    pub wants_roster: bool,
    pub epoch: u64,
    pub roster_version: u64,
    /// If it has changed.
    pub roster: Option<Roster>,
    pub grants: BTreeMap<String, Grant>,
    pub holdings: Option<Holdings>,
    /// By lease, and then by heavy key: since when it is counted, and its tokens on all nodes.
    pub usage: BTreeMap<String, BTreeMap<String, (u64, u64)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub share: Parts,
    /// What the others leave for this node if it falls silent.
    pub fallback: Parts,
    /// How many have the rule.
    pub members: u32,
    pub is_disputed: bool,
}
