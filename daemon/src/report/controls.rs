//! The state of the cluster, the adaptive rates, the breakers and the bans.

use std::fmt;

use super::rate;
use crate::{
    api::controls::{BanList, BanReport, BreakerReport, ClusterReport, ControlsReport, ThrottleReport},
    units::print::{self, printable},
};

const MAX_MEMBERS_SHOWN: usize = 12;

impl ControlsReport {
    /// Each with a label; the most pressing first.
    pub fn notices(&self) -> Vec<(&'static str, String)> {
        let disagreements =
            self.cluster.iter().flat_map(|cluster| &cluster.disagreements).map(|text| ("disagree", text.clone()));
        let cluster = self
            .cluster
            .iter()
            .flat_map(|cluster| [("cluster", cluster.to_string()), ("members", cluster.roll_call())]);
        let breakers = self.breakers.iter().map(|BreakerReport { name, probe, state, reason }| {
            (
                "breaker",
                format!("{name} is {state}{}{reason} ({probe})", if reason.is_empty() { "" } else { ", since " }),
            )
        });
        let is_news = |throttle: &&ThrottleReport| throttle.state != "closed";
        let throttles = self.throttles.iter().filter(is_news).map(|throttle| ("share", throttle.to_string()));
        let bans = self.bans.iter().filter(|(_, count)| **count > 0);
        let bans = bans.map(|(rule, &count)| {
            ("banned", format!("{} of rule {rule}; `sluis bans` lists them", print::counted(count, "key")))
        });
        disagreements.chain(cluster).chain(breakers).chain(throttles).chain(bans).collect()
    }
}

impl ClusterReport {
    fn roll_call(&self) -> String {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|member| !member.silent);
        let shown = members
            .iter()
            .take(MAX_MEMBERS_SHOWN)
            .map(|member| format!("{}{}", member.name, if member.silent { " (silent)" } else { "" }));
        let rest = members
            .len()
            .checked_sub(MAX_MEMBERS_SHOWN)
            .filter(|&rest| rest > 0)
            .map(|rest| format!("and {rest} more"));
        if members.is_empty() { "not known yet".to_owned() } else { shown.chain(rest).collect::<Vec<_>>().join(", ") }
    }
}

impl fmt::Display for ClusterReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lease = self
            .lease_age_ms
            .map_or("no lease yet".to_owned(), |ms| format!("lease {} old", print::time(ms.max(1) * 1_000_000)));
        write!(out, "{} of {}, {lease}, ", self.node, self.name)?;
        match &self.failure {
            Some(failure) => write!(out, "cannot reach {}: {failure}", self.redis.join(", ")),
            None => write!(out, "from {}", self.redis.join(", ")),
        }
    }
}

impl fmt::Display for ThrottleReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { subject, controller, state, reason, .. } = self;
        let full = rate(self.full_bps, self.full_pps).map(print::rate).unwrap_or_default();
        write!(out, "{subject}: {} of {full} ({controller}, {state})", print::percent(self.share))?;
        if reason.is_empty() { Ok(()) } else { write!(out, "; {reason}") }
    }
}

impl fmt::Display for BanList {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.bans.is_empty() {
            return out.write_str("no key is banned");
        }
        let width = self.bans.iter().map(|ban| ban.key.len()).max().unwrap_or(0);
        self.bans.iter().try_for_each(|BanReport { rule, key, ends_in_ms }| {
            writeln!(out, "{key:<width$}  {:>7} left  rule {}", print::span(ends_in_ms.div_ceil(1000)), printable(rule))
        })
    }
}
