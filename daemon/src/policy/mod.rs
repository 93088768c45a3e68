//! The policy: what the files say, validated, with nothing of the kernel in it yet.

pub mod controls;
pub mod diagnostics;
pub mod difference;
mod edit;
mod entries;
pub mod hierarchy;
pub mod limit;
mod lint;
pub mod matching;
pub mod names;
pub mod overrides;
mod pattern;
pub mod ranges;
mod read;
pub mod subscribers;
pub mod throttle;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use ipnet::IpNet;
use sluis_core::{
    maps::{RULE_IDS, roots::MAX_RULES},
    packet::Direction,
};

use self::{
    controls::{Breaker, Cluster, Signal},
    subscribers::Subscribers,
};
pub use self::{
    entries::{Entry, EntryId, Group, Plan, Rule, Share, Treatment},
    pattern::NamePattern,
    read::{
        Environment, Loaded, Sources, load, parse, parse_interface, parse_number, parse_prefix, read_sources, schema,
    },
};
use crate::{
    interface::{Backend, Interface},
    problem::{Problem, closest},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub rules: Vec<Rule>,
    pub plans: Vec<Plan>,
    /// Each as egress; then, as ingress, those that have a second budget for that direction.
    pub groups: Vec<Group>,
    pub subscribers: Arc<Subscribers>,
    /// By subscriber: the plan that an override has made for it alone.
    pub own_plans: BTreeMap<u32, PlanId>,
    pub interfaces: Vec<(NamePattern, InterfaceOptions)>,
    pub metrics: Option<SocketAddr>,
    pub breakers: Vec<Breaker>,
    pub cluster: Option<Cluster>,
    /// These come from overrides only.
    pub acl: Arc<[AclEntry]>,
}

/// A place among a policy's `plans`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PlanId(pub u32);

/// A place among a policy's `groups`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId(pub u32);

/// Addresses that are blocked, or else allowed, ahead of every rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AclEntry {
    pub prefix: IpNet,
    pub blocks: bool,
    /// On the data path's clock.
    pub ends_ns: u64,
}

/// Fewer than there are ids, so that there is room for what a reload adds.
pub const MAX_ENTRIES: usize = RULE_IDS as usize * 7 / 8;

impl Policy {
    /// In the order in which the data path holds them. An entry's place here is its *index*.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> + Clone {
        self.traffic_entries().chain(self.groups.iter().map(Entry::Group))
    }

    /// Those that take packets.
    pub fn traffic_entries(&self) -> impl Iterator<Item = Entry<'_>> + Clone {
        self.rules.iter().map(Entry::Rule).chain(self.plans.iter().flat_map(Plan::entries))
    }

    pub fn entry_count(&self) -> usize {
        self.index_of_group(GroupId(self.groups.len() as u32))
    }

    pub fn entry(&self, index: usize) -> Entry<'_> {
        let Some(after_rules) = index.checked_sub(self.rules.len()) else { return Entry::Rule(&self.rules[index]) };
        match after_rules.checked_sub(2 * self.plans.len()) {
            None => self.plans[after_rules / 2].entries()[after_rules % 2],
            Some(after_plans) => Entry::Group(&self.groups[after_plans]),
        }
    }

    pub fn index_of_plan(&self, plan: PlanId, direction: Direction) -> usize {
        self.rules.len() + 2 * plan.0 as usize + direction as usize
    }

    pub fn index_of_group(&self, group: GroupId) -> usize {
        self.rules.len() + 2 * self.plans.len() + group.0 as usize
    }

    pub fn plan(&self, id: PlanId) -> &Plan {
        &self.plans[id.0 as usize]
    }

    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id.0 as usize]
    }

    pub fn plan_of(&self, subscriber: u32) -> PlanId {
        self.own_plans.get(&subscriber).copied().unwrap_or(self.subscribers.list[subscriber as usize].plan)
    }

    /// Adds a rule at the end.
    pub fn push_rule(&mut self, rule: Rule) -> Result<(), Problem> {
        if self.rules.iter().any(|other| other.name == rule.name) {
            return Err(Problem::new(format!("the policy has a rule {:?} already", rule.name), "rename that one"));
        }
        if self.rules.len() >= MAX_RULES || self.entry_count() >= MAX_ENTRIES {
            return Err(Problem::new(format!("a policy holds at most {MAX_RULES} rules"), "remove one first"));
        }
        self.rules.push(rule);
        Ok(())
    }

    pub fn position_of(&self, name: &str) -> Result<usize, Problem> {
        self.rules.iter().position(|rule| rule.name == name).ok_or_else(|| {
            let kinds = [
                ("group", self.groups.iter().any(|group| group.name == name)),
                ("plan", self.plans.iter().any(|plan| plan.name == name)),
                ("subscriber", self.subscribers.by_id(name).is_some()),
            ];
            if let Some((kind, _)) = kinds.into_iter().find(|(_, is_one)| *is_one) {
                return Problem::new(format!("{name:?} is a {kind}, which this command does not take"), "name a rule");
            }
            if parse_prefix(name.split_once('/').map_or(name, |(_, key)| key)).is_ok() || parse_prefix(name).is_ok() {
                let fix = "to give one client its own rate, add it to the rule's `keys` and run `sluis apply`";
                return Problem::new(format!("there is no rule or subscriber {name:?}"), fix);
            }
            if let Some(rule) =
                self.rules.iter().find(|rule| rule.interfaces.iter().any(|interface| interface.as_str() == name))
            {
                return Problem::new(
                    format!("{name:?} is an interface"),
                    format!("name a rule on it, such as {:?}", rule.name),
                );
            }
            let similar = closest(name, self.rules.iter().map(|rule| rule.name.as_str()));
            let fix =
                similar.map_or("`sluis status` lists the rules".to_owned(), |name| format!("did you mean {name:?}?"));
            Problem::new(format!("there is no rule {name:?}"), fix)
        })
    }

    /// The interface names and globs of the enabled rules, each once.
    pub fn interface_patterns(&self) -> Vec<&NamePattern> {
        let mut patterns: Vec<_> =
            self.traffic_entries().filter(|entry| entry.is_enabled()).flat_map(Entry::interfaces).collect();
        patterns.sort_by_key(|pattern| pattern.as_str());
        patterns.dedup();
        patterns
    }

    /// Those that its adaptive rates follow.
    pub fn signals(&self) -> BTreeSet<Signal> {
        let enabled = self.entries().filter(|entry| entry.is_enabled());
        enabled.filter_map(|entry| Some(entry.controls()?.adaptive?.signal)).collect()
    }

    pub fn options_for(&self, interface: &str) -> InterfaceOptions {
        self.options_where(|pattern| pattern.matches(interface))
    }

    pub fn options_of(&self, interface: &Interface) -> InterfaceOptions {
        self.options_where(|pattern| pattern.names(interface))
    }

    /// A table that gives the exact name wins over one with a glob.
    fn options_where(&self, names_it: impl Fn(&NamePattern) -> bool) -> InterfaceOptions {
        let matching = self.interfaces.iter().filter(|(pattern, _)| names_it(pattern));
        matching.min_by_key(|(pattern, _)| pattern.is_glob()).map(|(_, options)| *options).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InterfaceOptions {
    pub ingress_hook: IngressHook,
    /// `None`: fq if the kernel has it.
    pub shaper: Option<Backend>,
    pub replace_qdisc: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IngressHook {
    #[default]
    Tc,
    Xdp,
    XdpGeneric,
}
