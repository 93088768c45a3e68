//! The control API: HTTP and JSON on a Unix socket.

pub mod client;
pub mod connections;
pub mod server;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::daemon::overrides::{Override, Setting};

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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FlowsRequest {
    /// Or a plan.
    pub rule: String,
    /// For a plan, `down` or `up`. With it, `rule` is taken as a plan's name.
    pub direction: Option<String>,
    pub count: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscriberRequest {
    /// An id or an address.
    pub subscriber: String,
}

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

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OverridesChanged {
    pub added: Vec<Override>,
    pub removed: Vec<Override>,
    /// The rules that they made or changed, as resolved now.
    pub rules: Vec<crate::report::RuleReport>,
    /// The interfaces that are not there.
    pub awaited: Vec<String>,
    pub warnings: Vec<String>,
}

impl fmt::Display for OverridesChanged {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.rules.iter().try_for_each(|rule| writeln!(out, "{rule}"))?;
        self.added.iter().try_for_each(|entry| match &entry.setting {
            Setting::Limit(limit) if self.awaited.contains(&limit.interface) => {
                writeln!(out, "waiting for the interface: {entry}")
            }
            _ => writeln!(out, "in force: {entry}"),
        })?;
        self.removed.iter().try_for_each(|entry| writeln!(out, "removed: {}", entry.setting))?;
        if self.added.is_empty() && self.removed.is_empty() { out.write_str("there were no overrides") } else { Ok(()) }
    }
}
