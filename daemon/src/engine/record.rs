//! What this instance has in the kernel. It is saved before each change to the kernel, so that
//! after a crash at any moment the next daemon can adopt all of it, or `sluis off` remove it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sluis_core::{flows::Keying, hash::Seeds, size::Unit, tables::Profiles};

use crate::{
    kernel::{
        displaced::Displaced,
        hooks::Hook,
        system::{self, Network},
    },
    state_dir::Saved,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub network: Network,
    pub seeds: Seeds,
    pub filter_handle: u32,
    pub rules: BTreeMap<String, Placement>,
    /// By the name of their block: where its HTB classes start and end.
    pub classes: BTreeMap<String, (u32, u32)>,
    /// Whether the counters of the last stop are in the accounts.
    pub has_restored_balances: bool,
    /// Every hook that may hold a program of ours.
    pub hooks: BTreeSet<Hook>,
    /// The interfaces whose clsact qdisc we made.
    pub clsact_owned: BTreeSet<u32>,
    /// The devices whose root qdisc may be ours, by index.
    pub qdiscs: BTreeMap<u32, OwnedQdisc>,
    /// The names of our IFB devices.
    pub ifbs: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnedQdisc {
    pub displaced: Displaced,
}

impl Saved for Record {
    const FILE_NAME: &str = "kernel.json";
    /// This also covers the layout of the pinned maps.
    const FORMAT: u32 = 1;
}

impl Record {
    pub fn new(network: Network) -> Result<Self> {
        Ok(Self {
            network,
            seeds: system::random_seeds()?,
            filter_handle: system::random_number()? as u32 | 1,
            rules: BTreeMap::new(),
            classes: BTreeMap::new(),
            has_restored_balances: false,
            hooks: BTreeSet::new(),
            clsact_owned: BTreeSet::new(),
            qdiscs: BTreeMap::new(),
            ifbs: BTreeSet::new(),
        })
    }
}

/// Where a rule's counters and buckets live, and how to read the buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub counters_id: u32,
    pub buckets_id: u32,
    pub unit: Unit,
    pub keying: Keying,
    pub lineage: u64,
    /// `None` while the rate is being changed: after a crash then, nobody knows which clock ran.
    pub profiles: Option<Profiles>,
}
