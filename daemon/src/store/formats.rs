//! The small JSON files.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Folder, Saved};
use crate::{api::overrides::Override, policy::Sources};

/// Saved, so that a daemon that `sluis limit` starts after a crash enforces the same files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub path: Option<PathBuf>,
}

impl Saved for Origin {
    const NAME: &str = "origin";
    const FOLDER: Folder = Folder::State;
    const FORMAT: u32 = 1;
}

/// The text of a policy. The saved one is the last that was in force and needed no confirmation.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PolicyCopy {
    pub origin: Origin,
    pub sources: Sources,
}

impl Saved for PolicyCopy {
    const NAME: &str = "policy";
    const FOLDER: Folder = Folder::Data;
    const FORMAT: u32 = 1;
}

/// A policy that was applied with `--confirm`, and not confirmed. It stays saved after its rollback,
/// so that a restart does not take it from the files again.
#[derive(Serialize, Deserialize)]
pub struct Unconfirmed {
    pub rollback_unix_ms: u64,
    pub copy: PolicyCopy,
}

impl Saved for Unconfirmed {
    const NAME: &str = "unconfirmed";
    const FOLDER: Folder = Folder::Data;
    const FORMAT: u32 = 1;
}

/// Oldest first, each as the API has it.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedOverrides {
    pub overrides: Vec<Override>,
}

impl Saved for SavedOverrides {
    const NAME: &str = "overrides";
    const FOLDER: Folder = Folder::Data;
    const FORMAT: u32 = 1;
}

/// So that a node that restarts while Redis is down keeps its place in the cluster.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedMembership {
    pub cluster_name: String,
    pub leases: SavedLeases,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedLeases {
    pub id: String,
    pub epoch: u64,
    pub roster: BTreeMap<String, SavedMember>,
    pub grants: BTreeMap<String, SavedGrant>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedMember {
    pub name: String,
    pub is_silent: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SavedGrant {
    pub share: u64,
    pub fallback: u64,
    pub members: u32,
    pub is_disputed: bool,
}

impl Saved for SavedMembership {
    const NAME: &str = "cluster";
    const FOLDER: Folder = Folder::State;
    const FORMAT: u32 = 1;
}

/// The adaptive rates and the breakers that do not allow the full rate. So a restart does not give a failing
/// service the full rate again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedControllers {
    /// By the encoded id of their entry.
    pub governors: BTreeMap<String, SavedGovernor>,
    /// By the name of their breaker.
    pub circuits: BTreeMap<String, SavedCircuit>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SavedGovernor {
    pub share: u64,
    pub phase: SavedGovernorPhase,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SavedGovernorPhase {
    Full,
    Lowered,
    Recovering,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedCircuit {
    pub phase: SavedCircuitPhase,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SavedCircuitPhase {
    Closed,
    Open { since_ns: u64 },
    HalfOpen { successes: usize },
    WarmingUp { since_ns: u64 },
}

impl Saved for SavedControllers {
    const NAME: &str = "controllers";
    const FOLDER: Folder = Folder::State;
    const FORMAT: u32 = 1;
}
