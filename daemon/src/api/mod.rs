//! The JSON that the daemon and its clients exchange on the control socket, and that `--json` prints.
//! These types use nothing else of sluis, so no change inside it can alter them unnoticed.

pub mod apply;
pub mod controls;
pub mod counters;
pub mod explain;
pub mod flows;
pub mod overrides;
pub mod status;
pub mod subscribers;

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

/// Bad input of any kind, put into words. This is how the daemon refuses it.
#[derive(Debug, Serialize, Deserialize)]
pub struct BadInput {
    /// A line for each problem.
    pub error: String,
    /// The same for a terminal, with source lines and colour.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rendered: Option<String>,
}

impl fmt::Display for BadInput {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.error)
    }
}

impl std::error::Error for BadInput {}
