//! What a policy asks of the controllers: cluster scope, adaptive rates, breakers and bans.

use std::{fmt, path::PathBuf, time::Duration};

use super::{
    names,
    throttle::{Parts, WHOLE},
};
use crate::units::{Rate, print, scale};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Controls {
    pub is_cluster_wide: bool,
    pub adaptive: Option<Adaptive>,
    /// The name of its breaker, and what holds while that is open.
    pub breaker: Option<(String, Fallback)>,
    pub ban: Option<Ban>,
}

/// Some of an entry's rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    Share(Parts),
    Rate(Rate),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adaptive {
    pub signal: Signal,
    /// In percent, but for the load average.
    pub above: f64,
    pub below: f64,
    pub floor: Portion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Cpu,
    Load,
    CpuPressure,
    MemoryPressure,
    IoPressure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Slow(Portion),
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ban {
    /// `None`: the key's CIR.
    pub above: Option<Rate>,
    pub after: Duration,
    pub lasts: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breaker {
    pub name: String,
    pub probe: Probe,
    pub interval: Duration,
    /// A slower answer is a failure.
    pub timeout: Duration,
    /// It opens at this many among the last `window` probes.
    pub failures: usize,
    pub window: usize,
    pub open_for: Duration,
    pub trickle: Parts,
    /// In a row, to close.
    pub successes: usize,
    pub warm_up: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// A host and a port.
    pub address: String,
    /// `None` if a connection is enough.
    pub http_path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub name: String,
    pub node: String,
    pub urls: Vec<RedisUrl>,
    pub topology: Topology,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// How many nodes there should be; 0 if that is not known.
    pub nodes: u32,
    pub forget_after: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Single,
    /// With the name of the master.
    Sentinel(String),
    Sharded,
}

/// It may hold a password, which neither `Display` nor `Debug` shows.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisUrl(pub String);

impl Controls {
    pub fn can_reject(&self) -> bool {
        matches!(self.breaker, Some((_, Fallback::Reject)))
    }

    /// Each setting with its label.
    pub fn description(&self) -> Vec<(&'static str, String)> {
        let lines = [
            ("scope", self.is_cluster_wide.then(|| "cluster".to_owned())),
            ("adaptive", self.adaptive.map(|adaptive| adaptive.to_string())),
            (
                "breaker",
                self.breaker.as_ref().map(|(name, fallback)| match fallback {
                    Fallback::Slow(portion) => format!("{name}; while it is open, {portion}"),
                    Fallback::Reject => format!("{name}; while it is open, new connections are reset"),
                }),
            ),
            ("ban", self.ban.map(|ban| ban.to_string())),
        ];
        lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }
}

impl Portion {
    pub fn of(self, full: Rate) -> Parts {
        match self {
            Self::Share(share) => share,
            Self::Rate(rate) => scale(rate.tokens_per_s, WHOLE, full.tokens_per_s).clamp(1, WHOLE),
        }
    }
}

impl Signal {
    pub fn describe(self, value: f64) -> String {
        if self == Self::Load { format!("{value:.2}") } else { format!("{value:.0}%") }
    }
}

impl fmt::Display for Portion {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&match *self {
            Self::Share(share) => print::percent(share as f64 / WHOLE as f64),
            Self::Rate(rate) => print::rate(rate),
        })
    }
}

impl fmt::Display for Adaptive {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (signal, [above, below]) =
            (names::of(names::SIGNALS, self.signal), [self.above, self.below].map(|value| self.signal.describe(value)));
        write!(out, "down to {} while {signal} is above {above}, and back up under {below}", self.floor)
    }
}

impl fmt::Display for Ban {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [after, lasts] = [self.after, self.lasts].map(|time| print::span(time.as_secs()));
        write!(out, "for {lasts}, after {after} above {}", self.above.map_or("CIR".to_owned(), print::rate))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.http_path {
            Some(path) => write!(out, "http://{}{path}", self.address),
            None => write!(out, "tcp://{}", self.address),
        }
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&without_passwords(&self.0))
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// The line with a star for each byte of what may be a password. It errs on the side of hiding, since the
/// line may be one that could not be read.
pub fn without_passwords(line: &str) -> String {
    let in_address = line.rfind('@').map(|at| {
        let quoted = || line[..at].rfind(['"', '\'']).map_or(at, |quote| quote + 1);
        line[..at].find("://").map_or_else(quoted, |scheme| scheme + 3)..at
    });
    let assigned = line.match_indices("pass").find_map(|(start, word)| {
        let value = line[start + word.len()..].trim_start_matches("word").trim_start().strip_prefix('=')?;
        Some(line.len() - value.len()..line.len())
    });
    let mut hidden = line.to_owned();
    for secret in in_address
        .filter(|login| line[login.clone()].contains(':') || line.contains("redis"))
        .into_iter()
        .chain(assigned)
    {
        hidden.replace_range(secret.clone(), &"*".repeat(secret.len()));
    }
    hidden
}
