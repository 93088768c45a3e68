//! What has become of the cluster, for the log and for `status`.

use std::collections::BTreeSet;

use super::{
    Membership,
    lease::{Leases, Scope},
    lease_name,
    protocol::{Holdings, Roster},
    terms_digest,
};
use crate::{
    api::controls::{ClusterReport, MemberReport},
    control::{Config, Controlled, describe_share},
    policy::{controls::Cluster, throttle::WHOLE},
    units::print::printable,
};

/// As last logged.
#[derive(Default)]
pub struct History {
    failure: Option<String>,
    is_connected: bool,
    has_lapsed: bool,
    roster: Roster,
    holdings: Holdings,
    disputes: BTreeSet<String>,
}

impl History {
    pub fn note_failure(&mut self, cause: String) {
        if self.failure.is_none() {
            log::warn!("cluster: cannot reach Redis: {}", printable(&cause));
        }
        (self.failure, self.is_connected) = (Some(cause), false);
    }

    pub(in crate::control) fn note_reply(&mut self, leases: &Leases, holdings: Option<Holdings>, config: &Config) {
        if !self.is_connected || self.has_lapsed {
            log::info!("cluster: Redis answers, and the rates follow its leases");
        }
        (self.failure, self.is_connected, self.has_lapsed) = (None, true, false);
        if self.roster != leases.roster {
            self.log_members(leases);
            (self.roster, self.holdings) = (leases.roster.clone(), Holdings::new());
        }
        if let Some(holdings) = holdings {
            self.holdings = holdings;
        }
        let disputed = |entry: &&Controlled| {
            entry
                .scopes()
                .any(|(scope, _)| leases.grants.get(&lease_name(entry, scope)).is_some_and(|grant| grant.is_disputed))
        };
        let disputes: BTreeSet<_> = config.entries.iter().filter(disputed).map(|entry| entry.title.clone()).collect();
        for title in disputes.difference(&self.disputes) {
            log::warn!(
                "cluster: the nodes disagree about {}: its rate, burst, overhead or keys differ",
                printable(title)
            );
        }
        self.disputes
            .difference(&disputes)
            .for_each(|title| log::info!("cluster: the nodes agree about {} again", printable(title)));
        self.disputes = disputes;
    }

    fn log_members(&self, leases: &Leases) {
        for (id, member) in
            leases.roster.iter().filter(|(id, member)| **id != leases.id && self.roster.get(*id) != Some(member))
        {
            let change = match (member.is_silent, self.roster.contains_key(id)) {
                (true, _) => "is silent, and a share is kept for it",
                (false, true) => "is back",
                (false, false) => "has joined",
            };
            log::info!("cluster: {} {change}", printable(&member.name));
        }
        for (_, member) in self.roster.iter().filter(|(id, _)| !leases.roster.contains_key(*id)) {
            log::info!("cluster: {} has left", printable(&member.name));
        }
    }
}

impl Membership {
    /// Why the last request to Redis failed, if it did.
    pub fn failure(&self) -> Option<&str> {
        self.history.failure.as_deref()
    }

    pub(in crate::control) fn note_lapse(&mut self, now_ns: u64) {
        if self.leases.renewed_ns.is_some()
            && now_ns >= self.leases.ends_ns()
            && !std::mem::replace(&mut self.history.has_lapsed, true)
        {
            log::warn!("cluster: the leases have run out, so this node falls back to its even share");
        }
    }

    pub(in crate::control) fn describe_shares(&self, entry: &Controlled, scope: Scope) -> String {
        let name = lease_name(entry, scope);
        let holdings =
            self.history.holdings.get(&name).filter(|_| scope == Scope::Overall && self.history.is_connected);
        let others = holdings.into_iter().flatten().filter(|(id, _)| **id != self.leases.id);
        let mut shares: Vec<_> = others
            .filter_map(|(id, (_, share))| {
                Some(format!("{} has {}", self.leases.roster.get(id)?.name, describe_share(*share)))
            })
            .collect();
        shares.sort();
        match self.leases.grants.get(&name) {
            Some(grant) if shares.is_empty() => format!("on {} of {} nodes", grant.members, self.leases.roster.len()),
            _ => shares.join(", "),
        }
    }

    pub(in crate::control) fn report(&self, cluster: &Cluster, config: &Config, now_ns: u64) -> ClusterReport {
        let holding = |entry: &Controlled, scope, id: &str| {
            self.history.holdings.get(&lease_name(entry, scope))?.get(id).copied()
        };
        let members = self.leases.roster.iter().map(|(id, member)| {
            let share = |entry: &Controlled| {
                Some((entry.title.clone(), holding(entry, Scope::Overall, id)?.1 as f64 / WHOLE as f64))
            };
            MemberReport {
                name: member.name.clone(),
                silent: member.is_silent,
                shares: config.entries.iter().filter_map(share).collect(),
            }
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by(|one, other| one.name.cmp(&other.name));
        let dispute = |entry: &Controlled| {
            let differs = |id: &str| {
                entry.scopes().any(|(scope, rate)| {
                    holding(entry, scope, id).is_some_and(|(terms, _)| terms != terms_digest(entry, rate))
                })
            };
            let names: Vec<_> = self
                .leases
                .roster
                .iter()
                .filter(|(id, _)| differs(id))
                .map(|(_, member)| member.name.as_str())
                .collect();
            format!(
                "{} has other terms on {}",
                entry.title,
                if names.is_empty() { "another node".to_owned() } else { names.join(", ") }
            )
        };
        let disputes = config.entries.iter().filter(|entry| self.history.disputes.contains(&entry.title)).map(dispute);
        let twins = members.chunk_by(|one, other| one.name == other.name).filter(|same| same.len() > 1);
        ClusterReport {
            name: cluster.name.clone(),
            node: cluster.node.clone(),
            redis: cluster.urls.iter().map(ToString::to_string).collect(),
            connected: self.history.is_connected,
            failure: self.history.failure.clone(),
            lease_age_ms: self.leases.renewed_ns.map(|renewed_ns| now_ns.saturating_sub(renewed_ns) / 1_000_000),
            disagreements: disputes
                .chain(twins.map(|same| format!("{} nodes are named {}", same.len(), same[0].name)))
                .collect(),
            members,
        }
    }
}
