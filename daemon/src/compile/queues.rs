//! Where shaped packets wait, and the qdisc settings that follow from the rules.

use std::collections::BTreeMap;

use sluis_core::{
    maps::{hook::Queue, rule::Rule},
    packet::Direction,
};

use super::{Compiled, HtbClassRange, Machine, htb};
use crate::{
    interface::{Backend, Framing, Interface},
    policy::{Entry, Policy, limit::Limit},
    sys::{
        fq::{DEVICE_PACKETS, FqSettings},
        qdiscs::{HtbClass, root_major},
    },
    units::Rate,
};

/// The keys that a rule shapes apart on HTB, by default and at most. Each takes three classes.
const HTB_DEFAULT_KEYS: u32 = 1024;
const HTB_MAX_KEYS: u32 = 8192;
const MIN_FRAME_BYTES: u64 = 42;

/// The device whose root qdisc holds the shaped packets of one hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QdiscLocation {
    pub backend: Backend,
    /// The interface itself on egress, and on ingress the entry end of a veth pair.
    pub device_index: u32,
    pub detour: Option<Detour>,
}

/// The way back from that pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detour {
    pub exit_index: u32,
    pub origin_slot: u16,
}

/// By interface index and direction.
pub type QdiscLocations = BTreeMap<(u32, Direction), QdiscLocation>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Qdisc {
    Fq(FqSettings),
    /// By minor number.
    Htb(BTreeMap<u16, HtbClass>),
}

impl Qdisc {
    pub fn backend(&self) -> Backend {
        match self {
            Self::Fq(_) => Backend::Fq,
            Self::Htb(_) => Backend::Htb,
        }
    }
}

impl QdiscLocation {
    pub(super) fn queue(self, interface: &Interface) -> Queue {
        Queue {
            entry_index: self.detour.map_or(0, |_| self.device_index),
            origin_slot: self.detour.map_or(0, |detour| detour.origin_slot),
            htb_handle: if self.backend == Backend::Htb { root_major(Backend::Htb, self.device_index) } else { 0 },
            needs_ethernet_header: self.detour.is_some() && interface.framing != Framing::Ethernet,
            padding: [0; _],
        }
    }
}

/// The interfaces of `rule` on which any rule holds packets, each with the location of its qdisc.
pub fn locations_of<'a>(
    rule: Entry<'a>,
    interfaces: &'a [Interface],
    locations: &'a QdiscLocations,
) -> impl Iterator<Item = (&'a Interface, QdiscLocation)> {
    let covered = interfaces.iter().filter(move |interface| rule.runs_on((interface, rule.direction())));
    covered.filter_map(move |interface| Some((interface, *locations.get(&(interface.index, rule.direction()))?)))
}

/// How many of a rule's `slots` it keeps on HTB.
pub(super) fn htb_slots(limit: &Limit, slots: u32) -> u32 {
    slots.min(if limit.per.as_ref().is_some_and(|per| per.max_flows.is_some()) {
        HTB_MAX_KEYS
    } else {
        HTB_DEFAULT_KEYS
    })
}

/// The qdisc that each device needs, by its index. `htb_ranges` have their classes placed.
pub fn qdiscs(
    policy: &Policy,
    compiled: &Compiled,
    htb_ranges: &[HtbClassRange],
    machine: &Machine,
) -> BTreeMap<u32, Qdisc> {
    let blank = |location: &QdiscLocation| match location.backend {
        Backend::Fq => Qdisc::Fq(FqSettings {
            packets: 10_000,
            packets_per_flow: 100,
            horizon_us: 10_000_000,
            carries_unshaped: location.detour.is_none(),
        }),
        Backend::Htb => Qdisc::Htb(BTreeMap::new()),
    };
    let mut qdiscs: BTreeMap<_, _> =
        machine.locations.values().map(|location| (location.device_index, blank(location))).collect();
    let builder = htb::Builder::new(policy, compiled, htb_ranges, machine);
    for (index, node) in compiled.hierarchy.nodes.iter().enumerate() {
        let (rule, entry) = (policy.entry(node.entry), &compiled.rules[node.entry]);
        let mut devices = BTreeMap::new();
        for (interface, location) in locations_of(rule, machine.interfaces, machine.locations) {
            devices.entry(location.device_index).or_insert((Vec::new(), location)).0.push(interface);
        }
        for (device_index, (interfaces, location)) in devices {
            match qdiscs.get_mut(&device_index) {
                Some(Qdisc::Fq(settings)) if rule.holds_packets() => {
                    widen(settings, entry, node.subscriber_count + entry.keying.slots)
                }
                Some(Qdisc::Htb(classes)) => classes.extend(builder.classes(index, &interfaces, location)),
                _ => {}
            }
        }
    }
    qdiscs
}

/// The most that one bucket lets wait, with room to spare: the qdisc should never be the one to drop.
pub(super) fn backlog_bytes(rule: &Rule) -> u64 {
    let profile = &rule.profiles.committed;
    (profile.burst_tokens + Rate::bits(profile.clock.tokens_per_s()).tokens_in(2 * rule.shaping.max_delay_ns)) / 8
}

fn widen(settings: &mut FqSettings, rule: &Rule, buckets: u32) {
    let packets = (backlog_bytes(rule) / MIN_FRAME_BYTES + 100).min(DEVICE_PACKETS.into());
    settings.packets_per_flow = settings.packets_per_flow.max(packets as u32);
    settings.packets = (u64::from(settings.packets) + packets * u64::from(buckets)).min(DEVICE_PACKETS.into()) as u32;
    settings.horizon_us = settings.horizon_us.max((2 * rule.shaping.max_delay_ns / 1000) as u32);
}
