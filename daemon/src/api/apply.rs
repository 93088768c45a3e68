//! What `sluis apply` asks and tells.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApplyRequest {
    /// Without it, the files that were read last.
    pub path: Option<PathBuf>,
    pub dry_run: bool,
    /// Go ahead even if most subscribers would be dropped, or a file is empty.
    pub force: bool,
    /// How long it may stay unconfirmed, such as `60s`.
    pub confirm: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Applied {
    /// False for a dry run, and if nothing differs.
    pub applied: bool,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
    pub rollback_in_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// Such as `rule web` or `interface eth0`.
    pub subject: String,
    /// The lines that go, and those that come, such as `cir = "10 Mbit/s"`.
    pub before: Vec<String>,
    pub after: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Removed,
    Changed,
    Moved,
}
