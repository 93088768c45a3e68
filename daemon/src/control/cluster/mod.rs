//! Rates that hold across nodes. Each node reports its demand to Redis, and takes leases.

pub mod demand;
mod heavy;
mod history;
pub mod lease;
pub mod protocol;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};

use self::{
    demand::{Demand, Gauge},
    heavy::HeavyKeys,
    history::History,
    lease::{Lease, Leases, Scope},
    protocol::{Reply, Request},
};
use super::{Config, Controlled, KeyAction, samples::ClusterSample};
use crate::{
    interface::STANDARD_FRAME_BYTES,
    policy::{EntryId, throttle::Parts},
    store::formats::SavedMembership,
    units::Rate,
};

/// Up to this size, `status` shows what each member holds.
const MAX_MEMBERS_WITH_HOLDINGS: usize = 32;
const HOLDINGS_INTERVAL_NS: u64 = 500_000_000;

pub struct Exchange {
    pub sent_ns: u64,
    pub outcome: Result<Reply, String>,
}

pub struct Membership {
    /// Of the cluster that `leases` are from.
    cluster_name: String,
    pub leases: Leases,
    /// Both by the name of their lease.
    demands: BTreeMap<String, (Gauge, Demand)>,
    heavy_keys: BTreeMap<String, HeavyKeys>,
    history: History,
    holdings_due_ns: u64,
    to_forget: Vec<String>,
}

impl Membership {
    /// `new_id` serves if nothing was saved.
    pub fn new(saved: Option<SavedMembership>, new_id: String, now_ns: u64) -> Self {
        let (cluster_name, leases) = match saved {
            Some(saved) => (saved.cluster_name, Leases::resumed(saved.leases, now_ns)),
            None => (String::new(), Leases::new(new_id, now_ns)),
        };
        Self {
            cluster_name,
            leases,
            demands: BTreeMap::new(),
            heavy_keys: BTreeMap::new(),
            history: History::default(),
            holdings_due_ns: 0,
            to_forget: Vec::new(),
        }
    }

    /// `None` outside a cluster.
    pub fn saved(&self) -> Option<SavedMembership> {
        let cluster_name = self.cluster_name.clone();
        (!cluster_name.is_empty()).then(|| SavedMembership { cluster_name, leases: self.leases.saved() })
    }

    /// Its policy is in force.
    pub(super) fn follow(&mut self, config: &Config, now_ns: u64) {
        let name = config.peers.cluster.as_ref().map_or("", |cluster| &cluster.name);
        if name != self.cluster_name {
            (self.cluster_name, self.leases, self.history) =
                (name.to_owned(), Leases::new(self.leases.id.clone(), now_ns), History::default());
        }
    }

    /// The others will keep no more for this node than for one that has yet to join.
    pub fn give_up_leases(&mut self, now_ns: u64) {
        self.leases = Leases::new(self.leases.id.clone(), now_ns);
    }

    pub(super) fn lease(&self, config: &Config, entry: &Controlled, scope: Scope, now_ns: u64) -> Lease {
        let (name, nodes) = config.peers.cluster.as_ref().map_or(("", 0), |cluster| (&cluster.name, cluster.nodes));
        let stranger = (name != self.cluster_name).then(|| Leases::new(String::new(), now_ns));
        stranger.as_ref().unwrap_or(&self.leases).lease(&lease_name(entry, scope), scope, nodes, now_ns)
    }

    /// `caps` are what this node's other controllers allow each entry.
    pub(super) fn request(
        &mut self,
        config: &Config,
        caps: &[Parts],
        mut samples: BTreeMap<EntryId, ClusterSample>,
        now_ns: u64,
    ) -> Option<Request> {
        let cluster = config.peers.cluster.as_ref()?;
        let mut request = Request {
            name: cluster.node.clone(),
            expected_nodes: cluster.nodes,
            forget_after_ms: cluster.forget_after.as_millis() as u64,
            forget: self.to_forget.clone(),
            wants_holdings: now_ns >= self.holdings_due_ns && self.leases.roster.len() <= MAX_MEMBERS_WITH_HOLDINGS,
            ..self.leases.request()
        };
        for (entry, &cap) in config.entries.iter().zip(caps) {
            let in_force = config.throttles.get(&entry.id).copied().unwrap_or_default();
            let ClusterSample { load, mut passed } = samples.remove(&entry.id).unwrap_or_default();
            for (scope, rate) in entry.scopes() {
                let (name, lease) = (lease_name(entry, scope), self.lease(config, entry, scope, now_ns));
                let (demand, held) = if scope == Scope::Overall {
                    let (gauge, demand) = self.demands.entry(name.clone()).or_default();
                    let usage = gauge.usage(load);
                    (Some(demand.update(usage, rate.tokens_per_s, now_ns).min(cap)), in_force.all)
                } else {
                    let members = self.leases.grants.get(&name).map_or(1, |grant| grant.members.max(1));
                    let even_tokens = rate.tokens_in(passed.elapsed_ns) / u64::from(members);
                    let heavy = self.heavy_keys.entry(name.clone()).or_default();
                    request.usage.insert(name.clone(), heavy.report(std::mem::take(&mut passed.tokens), even_tokens));
                    (None, in_force.each_key)
                };
                // Another controller may let go at any moment, and the rate then rises to the lease.
                request
                    .claims
                    .insert(name, self.leases.claim(lease, terms_digest(entry, rate), demand, held.max(lease.share)));
            }
        }
        self.demands.retain(|name, _| request.claims.contains_key(name));
        self.heavy_keys.retain(|name, _| request.claims.contains_key(name));
        Some(request)
    }

    pub(super) fn accept(
        &mut self,
        Exchange { sent_ns, outcome }: Exchange,
        config: &Config,
        now_ns: u64,
    ) -> Vec<KeyAction> {
        let mut reply = match outcome {
            Ok(reply) => reply,
            Err(cause) => {
                self.leases.note_failure();
                self.heavy_keys.values_mut().for_each(HeavyKeys::note_failure);
                self.history.note_failure(cause);
                return Vec::new();
            }
        };
        self.leases.accept(&reply, sent_ns);
        if reply.wants_roster {
            log::warn!("cluster: Redis has lost its state, which the nodes now restore");
            return Vec::new();
        }
        if reply.holdings.is_some() {
            self.holdings_due_ns = now_ns + HOLDINGS_INTERVAL_NS;
        }
        let is_listed =
            |name: &String| self.leases.roster.values().any(|member| member.name == *name && member.is_silent);
        self.to_forget.retain(is_listed);
        // What a key can pass on all nodes before they hear of each other.
        let longest_debt_ns = (3 * self.leases.interval() * self.leases.roster.len() as u32)
            .max(Duration::from_secs(2))
            .as_nanos() as u64;
        self.history.note_reply(&self.leases, reply.holdings.take(), config);
        let mut debits = Vec::new();
        for entry in config.entries.iter() {
            let name = lease_name(entry, Scope::EachKey);
            let Some((heavy, totals)) = self.heavy_keys.get_mut(&name).zip(reply.usage.remove(&name)) else { continue };
            let debit = |(key, tokens)| KeyAction::Debit { entry: entry.index, key, tokens, longest_debt_ns };
            debits.extend(heavy.settle(totals).into_iter().map(debit));
        }
        debits
    }

    /// This node's even part of a `share` that is meant for the whole cluster, as the entry's rate is.
    pub(super) fn own_part(&self, entry: &Controlled, share: Parts) -> Parts {
        let is_total = entry.controls.is_cluster_wide && entry.key_rate.is_none();
        let grant = self.leases.grants.get(&lease_name(entry, Scope::Overall)).filter(|_| is_total);
        (share / grant.map_or(1, |grant| u64::from(grant.members.max(1)))).max(1)
    }

    /// With the next request.
    pub fn forget(&mut self, node: &str) -> Result<()> {
        let named: Vec<_> = self.leases.roster.values().filter(|member| member.name == node).collect();
        ensure!(!named.is_empty(), "the cluster has no member {node:?}; `sluis status` lists them");
        ensure!(
            named.iter().any(|member| member.is_silent),
            "{node:?} is running; it leaves when its daemon is stopped"
        );
        self.to_forget.push(node.to_owned());
        Ok(())
    }
}

fn lease_name(entry: &Controlled, scope: Scope) -> String {
    if scope == Scope::Overall { entry.id.encode() } else { format!("{}\tkeys", entry.id.encode()) }
}

/// Of what must be the same on all nodes for the total to be what each of them thinks. Interfaces
/// and matches may differ. It is small enough for Lua to add up ten thousand exactly.
fn terms_digest(entry: &Controlled, rate: Rate) -> u32 {
    let limit = &entry.limit;
    let per = limit.per.iter().flat_map(|per| per.to_string().into_bytes()).map(u64::from);
    let numbers =
        [rate.tokens_per_s, rate.unit as u64, limit.bursts(STANDARD_FRAME_BYTES).bc, limit.overhead_bytes as u64];
    numbers.into_iter().chain(per).fold(0, |digest, number| sluis_core::hash::mix(digest ^ number).wrapping_add(1))
        as u32
}
