//! Where shaped packets wait, and the qdisc settings that follow from the rules.

use std::collections::BTreeMap;

use sluis_core::{
    case::SHARED_SLOT,
    shape::CLASSES_PER_KEY,
    tables::{self, Direction},
};

use super::runs_on;
use crate::{
    interface::{ETHERNET_HEADER_BYTES, Framing, Interface},
    kernel::qdiscs::{FqLimits, HtbClass, root_major},
    policy::{Backend, Policy, Rule, limit::Limit},
    units::{Rate, scale},
};

/// The keys that a rule shapes apart on HTB, by default and at most. Each takes three classes.
const HTB_DEFAULT_KEYS: u32 = 1024;
const HTB_MAX_KEYS: u32 = 8192;
/// HTB loses the tokens of the time by which its timer is later than this.
const HTB_MIN_BURST_NS: u64 = 1_000_000;
const UNLIMITED_BPS: u64 = 8_000_000_000_000;
/// The lowest rate that HTB takes. A class at this rate lives on what it borrows.
const BORROWING_BPS: u64 = 8;
const MIN_FRAME_BYTES: u64 = 42;
const LARGEST_AGGREGATE_BYTES: u64 = 512 << 10;

/// The device whose root qdisc holds the shaped packets of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub backend: Backend,
    /// The interface itself on egress, an IFB device on ingress.
    pub device_index: u32,
    /// Packets reach the IFB device by a `mirred` action. Before Linux 6.4 it takes no others.
    pub uses_mirred: bool,
}

/// By interface index and direction.
pub type Sites = BTreeMap<(u32, Direction), Site>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Qdisc {
    Fq(FqLimits),
    /// By minor number, which puts each parent before its children.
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

impl Site {
    pub(super) fn queue(self, interface: &Interface) -> tables::Queue {
        let is_ifb = self.device_index != interface.index;
        tables::Queue {
            ifb_index: if is_ifb { self.device_index } else { 0 },
            htb_handle: if self.backend == Backend::Htb { root_major(Backend::Htb, self.device_index) } else { 0 },
            needs_ethernet_header: is_ifb && !self.uses_mirred && interface.framing != Framing::Ethernet,
            padding: 0,
        }
    }
}

/// The interfaces on which `rule` holds packets, each with its site.
pub fn sites_of<'a>(
    rule: &'a Rule,
    interfaces: &'a [Interface],
    sites: &'a Sites,
) -> impl Iterator<Item = (&'a Interface, Site)> {
    let links =
        interfaces.iter().filter(|interface| rule.holds_packets() && runs_on(rule, (interface, rule.direction)));
    links.filter_map(|interface| Some((interface, *sites.get(&(interface.index, rule.direction))?)))
}

/// How many of a rule's `slots` it keeps on HTB.
pub(super) fn htb_slots(limit: &Limit, slots: u32) -> u32 {
    slots.min(if limit.per.as_ref().is_some_and(|per| per.max_flows.is_some()) {
        HTB_MAX_KEYS
    } else {
        HTB_DEFAULT_KEYS
    })
}

pub fn class_count(rule: &tables::Rule) -> u32 {
    1 + CLASSES_PER_KEY * (1 + rule.keying.slots)
}

/// The qdisc that each device needs, by its index. `compiled` has its classes placed.
pub fn qdiscs(
    policy: &Policy,
    compiled: &[tables::Rule],
    interfaces: &[Interface],
    sites: &Sites,
) -> BTreeMap<u32, Qdisc> {
    let mut qdiscs = BTreeMap::new();
    for (rule, compiled) in policy.rules.iter().zip(compiled) {
        let Some(limit) = rule.limit() else { continue };
        let devices: BTreeMap<_, _> =
            sites_of(rule, interfaces, sites).map(|(interface, site)| (site.device_index, (interface, site))).collect();
        for (device_index, (interface, site)) in devices {
            let blank = || match site.backend {
                Backend::Fq => Qdisc::Fq(FqLimits { packets: 10_000, packets_per_flow: 100, horizon_us: 10_000_000 }),
                Backend::Htb => Qdisc::Htb(BTreeMap::new()),
            };
            match qdiscs.entry(device_index).or_insert_with(blank) {
                Qdisc::Fq(limits) => widen(limits, limit, compiled),
                Qdisc::Htb(classes) => classes.extend(htb_classes(limit, compiled, interface, site)),
            }
        }
    }
    qdiscs
}

/// The most that one bucket lets wait, with room to spare: the qdisc should never be the one to drop.
fn backlog_bytes(limit: &Limit, compiled: &tables::Rule) -> u64 {
    (compiled.profiles.committed.burst_tokens + limit.cir.tokens_in(2 * compiled.shaping.max_delay_ns)) / 8
}

fn widen(limits: &mut FqLimits, limit: &Limit, compiled: &tables::Rule) {
    const MAX_PACKETS: u64 = 1 << 22;
    let packets = backlog_bytes(limit, compiled) / MIN_FRAME_BYTES + 100;
    let in_all = packets * u64::from(1 + compiled.keying.slots);
    limits.packets_per_flow = limits.packets_per_flow.max(packets.min(MAX_PACKETS) as u32);
    limits.packets = (u64::from(limits.packets) + in_all).min(MAX_PACKETS) as u32;
    limits.horizon_us = limits.horizon_us.max((2 * compiled.shaping.max_delay_ns / 1000) as u32);
}

/// Classes that do what the buckets decide: a key's bulk lane borrows from the key's rate, and its
/// sparse lane sends at once but is charged to that rate all the same.
fn htb_classes(limit: &Limit, compiled: &tables::Rule, interface: &Interface, site: Site) -> Vec<(u16, HtbClass)> {
    // HTB knows nothing of `overhead`, so its rate is scaled to agree on full frames.
    let frame_bytes = interface.full_frame_bytes();
    let queued_bytes =
        frame_bytes + if site.queue(interface).needs_ethernet_header { ETHERNET_HEADER_BYTES } else { 0 };
    let at_rate = |rate: Rate, burst_tokens: u64, parent: u32| {
        let bps = scale(rate.tokens_per_s, 8 * u64::from(queued_bytes), limit.frame_tokens(frame_bytes));
        let burst_ns = rate.duration_ns(burst_tokens).max(HTB_MIN_BURST_NS);
        HtbClass {
            parent: parent as u16,
            rate_bps: bps,
            ceil_bps: bps,
            rate_burst_ns: burst_ns,
            ceil_burst_ns: burst_ns,
            queue_bytes: None,
        }
    };
    let unlimited =
        |parent: u32| HtbClass { rate_bps: UNLIMITED_BPS, ceil_bps: UNLIMITED_BPS, ..at_rate(limit.cir, 0, parent) };
    let borrowing = |class| HtbClass { rate_bps: BORROWING_BPS, rate_burst_ns: 0, ..class };

    let (shaping, profiles) = (&compiled.shaping, &compiled.profiles);
    let top = shaping.first_class;
    let key = at_rate(limit.cir, profiles.committed.burst_tokens, top);
    let (total, key) = match limit.total() {
        Some(total) => (at_rate(total, profiles.total.burst_tokens, 0), borrowing(key)),
        None => (unlimited(0), key),
    };
    let queue_bytes = (backlog_bytes(limit, compiled) + 2 * LARGEST_AGGREGATE_BYTES).try_into().unwrap_or(u32::MAX);
    let of_key = |slot| {
        let parent = shaping.key_class(slot);
        let bulk = HtbClass { queue_bytes: Some(queue_bytes), ..borrowing(unlimited(parent)) };
        [(parent, key), (shaping.lane_class(slot, false), bulk), (shaping.lane_class(slot, true), unlimited(parent))]
    };
    let keys = (0..compiled.keying.slots).chain([SHARED_SLOT]).flat_map(of_key);
    keys.chain([(top, total)]).map(|(minor, class)| (minor as u16, class)).collect()
}
