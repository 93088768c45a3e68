//! The data path's [`HookParams`]: one for each direction of each interface that has rules.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use sluis_core::{
    maps::hook::{HookParams, NO_RULE, Stacking},
    packet::{Direction, field::Field},
};

use super::{Machine, rows::Rows, used_hooks, xdp_members};
use crate::{
    interface::{Framing, Interface, Kind},
    policy::{
        Entry, Plan, Policy, Rule,
        limit::KeyPart,
        matching::{Family, Match},
    },
};

pub struct Hooks {
    /// Those of the interfaces, and then those that stand for lower devices.
    pub all: Vec<HookParams>,
    /// The keys of the former, in their order.
    pub keys: Vec<u32>,
    /// By the key under which a hook presents a packet.
    pub indexes: BTreeMap<u32, usize>,
}

pub fn build(policy: &Policy, rows: &mut Rows, machine: &Machine) -> Hooks {
    let used = used_hooks(policy, machine.interfaces);
    let (mut hooks, mut of_lower_devices) =
        (Hooks { all: Vec::new(), keys: Vec::new(), indexes: BTreeMap::new() }, Vec::new());
    for &hook @ (interface, direction) in &used {
        let lower_devices = all_lower_devices(interface, machine.interfaces);
        let on_lower_devices = |rule: &Rule| lower_devices.iter().any(|lower| rule.entry().runs_on((lower, direction)));
        let mut stacking = stacking(policy, rows, hook, machine.interfaces, &on_lower_devices);
        if stacking.rules_row != 0 || stacking.leaves_subscribers {
            stacking.lower_devices = (used.len() + of_lower_devices.len()) as u32;
            of_lower_devices.push(with_rules(policy, rows, &on_lower_devices));
        }
        let key = direction.hook_key(interface.index);
        hooks.indexes.insert(key, hooks.all.len());
        for &member in xdp_members(policy, hook) {
            hooks.indexes.entry(direction.hook_key(member)).or_insert(hooks.all.len());
        }
        hooks.keys.push(key);
        hooks.all.push(HookParams {
            stacking,
            direction,
            ifindex: interface.index,
            mtu_bytes: interface.mtu_bytes,
            queue: machine
                .locations
                .get(&(interface.index, direction))
                .map(|location| location.queue(interface))
                .unwrap_or_default(),
            has_ethernet_header: interface.framing == Framing::Ethernet,
            faces_subscribers: policy.plans.first().is_some_and(|plan| plan.entries()[0].covers(interface)),
            ..with_rules(policy, rows, &|rule| rule.entry().runs_on(hook))
        });
    }
    hooks.all.extend(of_lower_devices);
    hooks
}

/// A hook with only what the classifier needs.
fn with_rules(policy: &Policy, rows: &mut Rows, has: &dyn Fn(&Rule) -> bool) -> HookParams {
    let offsets = [
        rows.row(&policy.rules, |rule| has(rule) && rule.matcher.accepts_family(Family::Ipv4)),
        rows.row(&policy.rules, |rule| has(rule) && rule.matcher.accepts_family(Family::Ipv6)),
        rows.row(&policy.rules, |rule| has(rule) && (rule.entry().restricts() || rule.matcher.family.is_none())),
    ];
    let first_rule = policy.rules.iter().zip(0..).find(|(rule, _)| has(rule));
    HookParams {
        first_row_words: [offsets[0], offsets[1]].map(|row| rows.words[row as usize + 1]),
        rows: offsets,
        catch_all: first_rule
            .filter(|(rule, _)| rule.matcher == Match::default())
            .map_or(NO_RULE, |(_, position)| position),
        ..HookParams::zeroed()
    }
}

/// But for its `lower_devices`.
fn stacking(
    policy: &Policy,
    rows: &mut Rows,
    hook @ (interface, direction): (&Interface, Direction),
    interfaces: &[Interface],
    on_lower_devices: &dyn Fn(&Rule) -> bool,
) -> Stacking {
    let is_shared = |rule: Entry| {
        let has_one_bucket = rule
            .limit()
            .is_some_and(|limit| limit.per.as_ref().is_none_or(|per| !per.parts.contains(&KeyPart::Interface)));
        rule.runs_on(hook) && has_one_bucket && covers_lower_devices(rule, interface, interfaces)
    };
    if !policy.traffic_entries().any(is_shared) {
        return Stacking::default();
    }
    if (interface.kind, direction) == (Kind::Macvlan, Direction::Egress) {
        return Stacking { stamps: true, ..Stacking::default() };
    }
    // The parent of a VLAN device sees another tag. From the first rule that looks at tags, there is no telling what it does.
    let looks_at_tags = |rule: &Rule| rule.matcher.names(Field::Vlan) || rule.matcher.names(Field::InnerVlan);
    let is_unclear = |rule: &Rule| interface.kind == Kind::Vlan && looks_at_tags(rule) && on_lower_devices(rule);
    let first_unclear = policy.rules.iter().position(is_unclear);
    Stacking {
        rules_row: rows
            .row(&policy.rules[..first_unclear.unwrap_or(policy.rules.len())], |rule| is_shared(rule.entry())),
        leaves_subscribers: first_unclear.is_none() && policy.plans.iter().flat_map(Plan::entries).any(is_shared),
        ..Stacking::default()
    }
}

/// Whether each packet of `interface` also crosses another that `rule` covers.
fn covers_lower_devices(rule: Entry, interface: &Interface, interfaces: &[Interface]) -> bool {
    let is_covered = |lower: &Interface| rule.covers(lower) || covers_lower_devices(rule, lower, interfaces);
    !interface.lower_devices.is_empty()
        && interface.lower_devices.iter().all(|&index| find(interfaces, index).is_some_and(is_covered))
}

fn all_lower_devices<'i>(interface: &Interface, interfaces: &'i [Interface]) -> Vec<&'i Interface> {
    let direct = interface.lower_devices.iter().filter_map(|&index| find(interfaces, index));
    direct.flat_map(|lower| all_lower_devices(lower, interfaces).into_iter().chain([lower])).collect()
}

fn find(interfaces: &[Interface], index: u32) -> Option<&Interface> {
    interfaces.iter().find(|interface| interface.index == index)
}
