//! Bad input, told as its cause and its fix.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::policy::diagnostics::Diagnostics;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub cause: String,
    pub fix: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}; {}", self.cause, self.fix)
    }
}

impl std::error::Error for Problem {}

/// The candidate that `typed` is most likely a slip for.
pub fn closest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.chars().take(80).collect::<String>().to_lowercase().replace('_', "-");
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&typed, &candidate.to_lowercase()), candidate))
        .filter(|(distance, candidate)| *distance <= candidate.len().div_ceil(4))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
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

impl BadInput {
    /// `None` for a failure at run time.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let rendered = match (error.downcast_ref::<Diagnostics>(), error.downcast_ref::<Self>()) {
            (Some(errors), _) => Some(errors.render()),
            (_, Some(refusal)) => refusal.rendered.clone(),
            _ if error.is::<Problem>() => None,
            _ => return None,
        };
        Some(Self { error: format!("{error:#}"), rendered })
    }
}

impl fmt::Display for BadInput {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.error)
    }
}

impl std::error::Error for BadInput {}
