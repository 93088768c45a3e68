//! Changes made by command, on top of the policy's files.

use serde::{Deserialize, Serialize};

use super::{Direction, status::RuleReport};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OverrideRequest {
    pub overrides: Vec<Setting>,
    /// How long they hold, such as `2h`.
    #[serde(rename = "for")]
    pub duration: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnsetRequest {
    /// A rule, an address, or the interface of a limit.
    pub target: Option<String>,
    #[serde(default)]
    pub all: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OverridesChanged {
    pub added: Vec<Override>,
    pub removed: Vec<Override>,
    /// The rules that they made or changed, as resolved now.
    pub rules: Vec<RuleReport>,
    /// The interfaces that are not there.
    pub awaited: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    #[serde(flatten)]
    pub setting: Setting,
    /// On the wall clock, which also runs while the machine is off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends_unix_ms: Option<u64>,
}

/// Named after the command that makes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub enum Setting {
    Limit(InterfaceLimit),
    /// `rule` may also be a group or a subscriber.
    Set {
        rule: String,
        cir: String,
        /// `down` or `up`, for one direction of a subscriber.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        direction: Option<String>,
    },
    Enable {
        rule: String,
    },
    Disable {
        rule: String,
    },
    Block {
        address: String,
    },
    Allow {
        address: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceLimit {
    pub interface: String,
    pub direction: Direction,
    pub cir: String,
    #[serde(default)]
    pub shape: bool,
}
