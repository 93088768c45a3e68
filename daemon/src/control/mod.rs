//! The controllers: cluster leases, adaptive rates, breakers and bans. Packets never wait for any of them.
//!
//! They do no I/O. Each takes [samples] and a time, and returns [`KeyAction`]s or the share of a rate that it
//! allows. Here the shares are merged: none can raise a rate above what the files and overrides say, and the
//! lowest wins.

mod adaptive;
pub mod bans;
mod breaker;
pub mod cluster;
mod memory;
mod report;
pub mod samples;
mod signals;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use sluis_core::{hash::KeyWords, maps::context::SURCHARGE_PARTS};

use self::{
    adaptive::Governor,
    bans::Bans,
    breaker::Circuit,
    cluster::{Membership, lease::Scope, protocol::Request},
    samples::{BanSample, ClusterSample, HostSample},
    signals::Signals,
};
use crate::{
    interface::Interface,
    policy::{
        AclEntry, Entry, EntryId, Policy,
        controls::{Breaker, Cluster, Controls, Fallback, Signal},
        hierarchy::Hierarchy,
        limit::Limit,
        names,
        throttle::{Parts, Throttle, Throttles, WHOLE},
    },
    store::formats::SavedControllers,
    units::{
        Rate,
        print::{self, printable},
    },
};

pub struct Controllers {
    config: Config,
    signals: Signals,
    governors: BTreeMap<EntryId, Governor>,
    /// By the name of their breaker.
    circuits: BTreeMap<String, Circuit>,
    pub bans: Bans,
    pub membership: Membership,
}

/// Something to do to the keys of the entry at an index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyAction {
    Ban {
        entry: usize,
        key: KeyWords,
        ends_ns: u64,
    },
    LiftBan {
        entry: usize,
        key: KeyWords,
    },
    /// Charge it what it has passed on other nodes, up to a debt that lasts this long.
    Debit {
        entry: usize,
        key: KeyWords,
        tokens: u64,
        longest_debt_ns: u64,
    },
}

impl KeyAction {
    pub fn entry(&self) -> usize {
        let (Self::Ban { entry, .. } | Self::LiftBan { entry, .. } | Self::Debit { entry, .. }) = self;
        *entry
    }
}

/// What one policy asks of the controllers, and what they allow it.
#[derive(Default)]
pub struct Config {
    entries: Arc<[Controlled]>,
    pub peers: Peers,
    throttles: Throttles,
}

/// Whom the daemon talks to for the controllers.
#[derive(Clone, Default, PartialEq)]
pub struct Peers {
    pub breakers: Vec<Breaker>,
    pub cluster: Option<Cluster>,
}

/// A rule or a group that follows a controller, as the files and overrides have it.
pub struct Controlled {
    /// Among the policy's entries.
    pub index: usize,
    pub id: EntryId,
    name: String,
    limit: Limit,
    controls: Controls,
    /// Such as `rule web`.
    title: String,
    /// With `per`, the rate of each key.
    key_rate: Option<Rate>,
    overall_rate: Option<Rate>,
    /// The entries whose packets draw on its overall rate.
    pub drawers: Vec<usize>,
}

impl Controlled {
    fn all(policy: &Policy) -> Vec<Self> {
        let is_controlled = |entry: Entry| {
            entry.is_enabled() && entry.controls().is_some_and(|controls| *controls != Controls::default())
        };
        if !policy.entries().any(is_controlled) {
            return Vec::new();
        }
        let hierarchy = Hierarchy::new(policy);
        let controlled = policy.entries().enumerate().filter(|(_, entry)| is_controlled(*entry));
        controlled.filter_map(|(index, _)| Self::new(policy, &hierarchy, index)).collect()
    }

    fn new(policy: &Policy, hierarchy: &Hierarchy, index: usize) -> Option<Self> {
        let entry = policy.entry(index);
        let (name, limit) = (entry.name(), entry.limit()?);
        let is_named_key = |index: usize| policy.rules.get(index).is_some_and(|rule| rule.key_of.is_some());
        let (title, drawers) = if let Entry::Group(group) = entry {
            let is_duplex = policy.groups.iter().filter(|other| other.name == name).count() > 1;
            let way = names::of(names::WAYS, group.direction);
            let under =
                (0..hierarchy.nodes.len()).filter(|&node| hierarchy.ancestors(node).any(|above| above == index));
            let title = if is_duplex { format!("group {name} {way}") } else { format!("group {name}") };
            (title, under.map(|node| hierarchy.nodes[node].entry).collect())
        } else {
            let named_keys = (0..index).rev().take_while(|&other| is_named_key(other));
            (format!("rule {name}"), named_keys.chain([index]).collect())
        };
        Some(Self {
            index,
            id: entry.id(),
            name: name.to_owned(),
            limit: limit.clone(),
            controls: entry.controls()?.clone(),
            title,
            key_rate: limit.per.as_ref().map(|_| limit.cir),
            // A named key draws on the total of its rule.
            overall_rate: entry.overall_rate(&hierarchy.nodes[index]).filter(|_| !is_named_key(index)),
            drawers,
        })
    }

    pub fn can_ban(&self) -> bool {
        self.controls.ban.is_some()
    }

    /// What a floor or a fallback is a portion of.
    fn full_rate(&self) -> Rate {
        self.key_rate.or(self.overall_rate).unwrap_or(Rate::bits(1))
    }

    /// The rates that it holds across the cluster.
    pub fn scopes(&self) -> impl Iterator<Item = (Scope, Rate)> {
        let rates = [(Scope::Overall, self.overall_rate), (Scope::EachKey, self.key_rate)];
        rates.into_iter().filter_map(|(scope, rate)| Some((scope, rate.filter(|_| self.controls.is_cluster_wide)?)))
    }
}

impl Controllers {
    pub fn new(saved: SavedControllers, membership: Membership, now_ns: u64) -> Self {
        let mut controllers = Self {
            config: Config::default(),
            signals: Signals::default(),
            governors: BTreeMap::new(),
            circuits: BTreeMap::new(),
            bans: Bans::default(),
            membership,
        };
        controllers.restore(saved, now_ns);
        controllers
    }

    /// Those of the policy in force.
    pub fn entries(&self) -> Arc<[Controlled]> {
        self.config.entries.clone()
    }

    /// Lowers the rates of `policy`. Nothing here changes until [`Controllers::commit`].
    pub fn prepare(&self, policy: &mut Policy, interfaces: &[Interface], now_ns: u64) -> Config {
        let peers = Peers { breakers: policy.breakers.clone(), cluster: policy.cluster.clone() };
        let mut config = Config { entries: Controlled::all(policy).into(), peers, throttles: Throttles::new() };
        config.throttles = self.throttles(&config, now_ns);
        policy.throttle(&config.throttles, interfaces);
        config
    }

    /// Its policy is in force.
    pub fn commit(&mut self, config: Config, now_ns: u64) {
        let adapts =
            |key: &EntryId| config.entries.iter().any(|entry| entry.id == *key && entry.controls.adaptive.is_some());
        self.governors.retain(|key, _| adapts(key));
        self.circuits.retain(|name, _| config.peers.breakers.iter().any(|breaker| breaker.name == *name));
        self.membership.follow(&config, now_ns);
        self.config = config;
    }

    pub fn peers(&self) -> &Peers {
        &self.config.peers
    }

    /// Whether the controllers now allow something else than is in force.
    pub fn have_moved(&mut self, now_ns: u64) -> bool {
        for breaker in &self.config.peers.breakers {
            let change = self.circuits.get_mut(&breaker.name).and_then(|circuit| circuit.advance(breaker, now_ns));
            log_change(&format!("breaker {}", breaker.name), change);
        }
        self.membership.note_lapse(now_ns);
        self.throttles(&self.config, now_ns) != self.config.throttles
    }

    pub fn note_probe(&mut self, breaker: &Breaker, outcome: Result<(), String>, now_ns: u64) {
        if self.config.peers.breakers.contains(breaker) {
            let change = self.circuits.entry(breaker.name.clone()).or_default().note_probe(breaker, outcome, now_ns);
            log_change(&format!("breaker {}", breaker.name), change);
        }
    }

    /// Once a second. `samples` are of the entries that watch their keys.
    pub fn review_bans(
        &mut self,
        samples: BTreeMap<EntryId, BanSample>,
        acl: &[AclEntry],
        now_ns: u64,
    ) -> Vec<KeyAction> {
        self.bans.review(&self.config.entries, samples, acl, now_ns)
    }

    /// Those that [`Controllers::adapt`] needs a new sample of.
    pub fn wanted_signals(&mut self, now_ns: u64) -> BTreeSet<Signal> {
        let followed = self.config.entries.iter().filter_map(|entry| Some(entry.controls.adaptive?.signal));
        self.signals.due(followed.collect(), now_ns)
    }

    /// Once a second.
    pub fn adapt(&mut self, samples: BTreeMap<Signal, HostSample>) {
        let readings = self.signals.note(samples);
        for entry in self.config.entries.iter() {
            let Some(adaptive) = entry.controls.adaptive else { continue };
            let Some(&reading) = readings.get(&adaptive.signal) else { continue };
            let floor = self.membership.own_part(entry, adaptive.floor.of(entry.full_rate()));
            let governor = self.governors.entry(entry.id.clone()).or_default();
            log_change(&entry.title, governor.step(&adaptive, floor, reading));
        }
    }

    /// What to tell the cluster now. `samples` are of the entries whose scope is the cluster.
    pub fn request(&mut self, samples: BTreeMap<EntryId, ClusterSample>, now_ns: u64) -> Option<Request> {
        let peers = &self.config.peers;
        let caps: Vec<_> = self.config.entries.iter().map(|entry| self.local_share(entry, peers, now_ns)).collect();
        self.membership.request(&self.config, &caps, samples, now_ns)
    }

    pub fn accept(&mut self, exchange: cluster::Exchange, now_ns: u64) -> Vec<KeyAction> {
        self.membership.accept(exchange, &self.config, now_ns)
    }

    fn throttles(&self, config: &Config, now_ns: u64) -> Throttles {
        let throttle = |entry: &Controlled| {
            let local = self.local_share(entry, &config.peers, now_ns);
            let rejects = entry.controls.can_reject()
                && self.circuit_of(entry, &config.peers).is_some_and(|(_, circuit)| circuit.is_open());
            let mut throttle = Throttle { all: local, each_key: local, rejects, lapse_surcharge: 0 };
            for (scope, _) in entry.scopes() {
                let lease = self.membership.lease(config, entry, scope, now_ns);
                let share = if scope == Scope::Overall { &mut throttle.all } else { &mut throttle.each_key };
                *share = lease.share.min(local);
                let surcharge =
                    (*share * SURCHARGE_PARTS).div_ceil(lease.fallback.max(1)).saturating_sub(SURCHARGE_PARTS);
                throttle.lapse_surcharge = throttle.lapse_surcharge.max(surcharge.min(1 << 24) as u32);
            }
            (entry.id.clone(), throttle)
        };
        config.entries.iter().map(throttle).filter(|(_, throttle)| *throttle != Throttle::default()).collect()
    }

    /// What this node's own controllers allow.
    fn local_share(&self, entry: &Controlled, peers: &Peers, now_ns: u64) -> Parts {
        self.adaptive_share(entry).min(self.breaker_share(entry, peers, now_ns))
    }

    fn adaptive_share(&self, entry: &Controlled) -> Parts {
        let adapting = entry.controls.adaptive.zip(self.governors.get(&entry.id));
        adapting.map_or(WHOLE, |(adaptive, governor)| {
            governor.share.max(self.membership.own_part(entry, adaptive.floor.of(entry.full_rate())))
        })
    }

    fn breaker_share(&self, entry: &Controlled, peers: &Peers, now_ns: u64) -> Parts {
        let fallback = match entry.controls.breaker {
            Some((_, Fallback::Slow(portion))) => Some(self.membership.own_part(entry, portion.of(entry.full_rate()))),
            _ => None,
        };
        self.circuit_of(entry, peers).map_or(WHOLE, |(breaker, circuit)| {
            circuit.share(breaker, fallback, self.membership.own_part(entry, breaker.trickle), now_ns)
        })
    }

    fn circuit_of<'a>(&'a self, entry: &Controlled, peers: &'a Peers) -> Option<(&'a Breaker, &'a Circuit)> {
        let (name, _) = entry.controls.breaker.as_ref()?;
        peers.breakers.iter().find(|breaker| breaker.name == *name).zip(self.circuits.get(name))
    }
}

fn log_change(subject: &str, change: Option<String>) {
    if let Some(change) = change {
        log::info!("{}", printable(&format!("{subject}: {change}")));
    }
}

fn describe_share(share: Parts) -> String {
    print::percent(share as f64 / WHOLE as f64)
}
