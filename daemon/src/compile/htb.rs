//! HTB classes that do what the buckets decide.
//!
//! A rule or a class of subscribers has a top class, under that one class for each key, and under each key a
//! bulk band that borrows the key's rate and a sparse band that sends at once but is charged to it.
//! Groups are the classes above. In a group, the bands of most rules hang directly under it.

use std::collections::{BTreeSet, HashMap};

use sluis_core::{
    flows::{Key, Keying},
    hash::Seeds,
    hierarchy::backlog::HTB_BURST_DIVISOR,
    maps::{class::PRIORITIES, context::SHARED_SLOT},
    meter::bucket::Profile,
    shape::htb::{CLASSES_PER_KEY, band_minor, key_minor},
};

use super::{
    Compiled, Machine,
    queues::{QdiscLocation, backlog_bytes},
};
use crate::{
    interface::{ETHERNET_HEADER_BYTES, Interface, STANDARD_FRAME_BYTES},
    policy::{
        Entry, Policy,
        hierarchy::{Hierarchy, Node},
    },
    sys::qdiscs::HtbClass,
    units::Rate,
};

/// HTB loses the tokens of the time by which its timer is later than this.
const MIN_BURST_NS: u64 = 1_000_000;
/// About as long as the children of a group take for one turn each.
const ROUND_NS: u64 = 10_000_000;
const UNLIMITED_BPS: u64 = 8_000_000_000_000;
/// The lowest rate that HTB takes. A class at this rate lives on what it borrows.
const BORROWING_BPS: u64 = 8;
const LARGEST_AGGREGATE_BYTES: u64 = 512 << 10;
/// How many subscribers can wait at once, over all their classes. Each slot takes the kernel half a millisecond to make.
const HTB_SLOTS_IN_ALL: u32 = 2048;
/// A class of subscribers gets this many while there are enough to go round.
const USUAL_HTB_SLOTS: u32 = 64;
/// The lightest child of a tree sends a frame in each turn, or what the tree sends in this time.
const SHORTEST_TURN_NS: u64 = 100_000;
/// Tags and tunnel headers may come on top of the MTU.
const HEADROOM_BYTES: u32 = 128;
const MAX_QUANTUM_BYTES: f64 = 1e7;

/// The run of class numbers that one node of the hierarchy needs.
pub struct HtbClassRange {
    pub node: usize,
    /// It keeps its classes, and the packets in them, while this and its size stay the same.
    pub name: String,
    /// `None` for a group.
    pub keys: Option<u32>,
    pub first: u32,
}

impl HtbClassRange {
    pub fn count(&self) -> u32 {
        1 + self.keys.map_or(0, |keys| CLASSES_PER_KEY * (1 + keys))
    }
}

/// Not placed yet.
pub fn htb_class_ranges(policy: &Policy, compiled: &Compiled, machine: &Machine) -> Vec<HtbClassRange> {
    let Compiled { hierarchy, rules, .. } = compiled;
    let on_htb: Vec<bool> = policy.entries().map(|entry| machine.is_on_htb(entry)).collect();
    let is_shaped_tree = |node| hierarchy.ancestors(node).last().is_some_and(|root| hierarchy.nodes[root].shapes);
    let classes = hierarchy.class_nodes().map(|(index, _)| index);
    let leaves: Vec<_> = ((0..policy.rules.len()).chain(classes))
        .filter(|&node| on_htb[hierarchy.nodes[node].entry] && (hierarchy.nodes[node].shapes || is_shaped_tree(node)))
        .collect();
    let groups: BTreeSet<_> = leaves.iter().flat_map(|&leaf| hierarchy.ancestors(leaf)).collect();

    // In powers of two, so that one more subscriber seldom changes them.
    let shares_slots =
        |node: &Node| node.shapes && matches!(policy.entry(node.entry), Entry::Plan(plan, _) if !plan.is_own());
    let shaped_classes = leaves.iter().filter(|&&leaf| shares_slots(&hierarchy.nodes[leaf])).count();
    let most_htb_slots = (HTB_SLOTS_IN_ALL / (shaped_classes as u32).next_power_of_two()).max(1);
    let range = |index: usize| {
        let node = &hierarchy.nodes[index];
        let keys = match policy.entry(node.entry) {
            Entry::Group(_) => None,
            _ if !node.shapes => Some(0),
            Entry::Rule(_) => Some(rules[node.entry].keying.slots),
            Entry::Plan(plan, _) if plan.is_own() => Some(1),
            Entry::Plan(..) => {
                Some((2 * node.subscriber_count).next_power_of_two().max(USUAL_HTB_SLOTS).min(most_htb_slots))
            }
        };
        // HTB cannot move a class to another parent.
        let path: Vec<_> = [node.entry]
            .into_iter()
            .chain(hierarchy.ancestors(index))
            .map(|entry| policy.entry(entry).id().encode())
            .collect();
        HtbClassRange { node: index, name: path.join("\n"), keys, first: 0 }
    };
    groups.into_iter().chain(leaves).map(range).collect()
}

pub struct Builder<'a> {
    policy: &'a Policy,
    compiled: &'a Compiled,
    htb_ranges: HashMap<usize, &'a HtbClassRange>,
    /// By leaf: its HTB priority, and its turn as a multiple of the shortest.
    turns: HashMap<usize, (u32, f64)>,
    /// Of any interface that holds packets.
    largest_frame_bytes: u32,
    seeds: Seeds,
}

impl<'a> Builder<'a> {
    pub fn new(policy: &'a Policy, compiled: &'a Compiled, htb_ranges: &'a [HtbClassRange], machine: &Machine) -> Self {
        let has_qdisc = |interface: &&Interface| machine.locations.keys().any(|(index, _)| *index == interface.index);
        let largest_frame_bytes = machine
            .interfaces
            .iter()
            .filter(has_qdisc)
            .map(Interface::full_frame_bytes)
            .max()
            .unwrap_or(0)
            .min(1 << 16);
        let leaves: Vec<_> = htb_ranges.iter().filter(|range| range.keys.is_some()).map(|range| range.node).collect();
        let turns = turns(&compiled.hierarchy, &leaves);
        Self {
            policy,
            compiled,
            htb_ranges: htb_ranges.iter().map(|range| (range.node, range)).collect(),
            turns,
            largest_frame_bytes,
            seeds: machine.seeds,
        }
    }

    /// Those of a rule or a class of subscribers, with those of its ancestors.
    /// `interfaces` are those of the rule whose packets wait at `location`.
    pub fn classes(&self, leaf: usize, interfaces: &[&Interface], location: QdiscLocation) -> Vec<(u16, HtbClass)> {
        let Some(interface) = interfaces.last() else { return Vec::new() };
        let Compiled { hierarchy, rules, .. } = self.compiled;
        let (Some(range), node) = (self.htb_ranges.get(&leaf), &hierarchy.nodes[leaf]) else { return Vec::new() };
        let (entry, rule) = (self.policy.entry(node.entry), &rules[node.entry]);
        let parent_of = |node: usize| hierarchy.nodes[node].parent.map_or(0, |parent| self.htb_ranges[&parent].first);
        let group = |index: usize| {
            let profiles = &rules[index].profiles;
            let class = shared(&profiles.guarantee, &profiles.committed, parent_of(index), 1.0);
            let [rate_burst_ns, ceil_burst_ns] =
                [class.rate_burst_ns, class.ceil_burst_ns].map(|ns| ns / HTB_BURST_DIVISOR);
            let class = HtbClass { rate_burst_ns, ceil_burst_ns, ..class };
            (self.htb_ranges[&index].first, self.with_steady_ceiling(class, index))
        };

        // HTB knows nothing of `overhead`, so its rates are scaled to agree on full frames.
        let frame_bytes = interface.full_frame_bytes();
        let queued_bytes =
            frame_bytes + if location.queue(interface).needs_ethernet_header { ETHERNET_HEADER_BYTES } else { 0 };
        let factor =
            entry.limit().map_or(1.0, |limit| f64::from(8 * queued_bytes) / limit.frame_tokens(frame_bytes) as f64);
        let (profiles, top) = (&rule.profiles, range.first);
        let ceil = if rule.has_total { &profiles.total } else { &profiles.committed };
        let own_rate = shared(&profiles.committed, &profiles.committed, top, factor);
        let (priority, quanta) = self.turns[&leaf];
        // A turn is at least one packet, so a child whose aggregates outgrow its quantum would get too much.
        let root_bps = hierarchy.ancestors(leaf).last().map_or(0, |root| hierarchy.nodes[root].ceil_bps);
        let least_bytes = (Rate::bits(root_bps).tokens_in(SHORTEST_TURN_NS) / 8)
            .clamp(u64::from(self.largest_frame_bytes + HEADROOM_BYTES), LARGEST_AGGREGATE_BYTES);
        let quantum_bytes = (least_bytes as f64 * quanta).min(MAX_QUANTUM_BYTES) as u32;
        let largest_packet_bytes = node.parent.map(|_| least_bytes as u32);
        let queue_bytes = Some((backlog_bytes(rule) + 2 * LARGEST_AGGREGATE_BYTES).try_into().unwrap_or(u32::MAX));
        let bulk = |class| HtbClass { queue_bytes, largest_packet_bytes, priority, quantum_bytes, ..class };
        let in_group = self.with_steady_ceiling(shared(&profiles.guarantee, ceil, parent_of(leaf), factor), leaf);
        let in_group = if node.parent.is_some_and(|parent| needs_no_guarantee(hierarchy, leaf, parent)) {
            borrowing(in_group)
        } else {
            in_group
        };
        let slots = self.reachable_slots(range, &rule.keying, interfaces).into_iter().chain([SHARED_SLOT]);
        let own: Vec<_> = if node.parent.is_some() && !rule.has_total {
            // HTB skips turns of a leaf that has classes between it and its siblings.
            let bands = |slot| {
                [
                    (band_minor(top, slot, false), bulk(in_group)),
                    (band_minor(top, slot, true), unlimited(parent_of(leaf))),
                ]
            };
            slots.flat_map(bands).collect()
        } else {
            let (top_class, key) = match (rule.has_total, node.parent) {
                (true, Some(_)) => (in_group, borrowing(own_rate)),
                (true, None) => (shared(ceil, ceil, 0, factor), borrowing(own_rate)),
                (false, _) => (unlimited(0), own_rate),
            };
            let of_key = |slot| {
                let parent = key_minor(top, slot);
                [
                    (parent, key),
                    (band_minor(top, slot, false), bulk(borrowing(unlimited(parent)))),
                    (band_minor(top, slot, true), unlimited(parent)),
                ]
            };
            slots.flat_map(of_key).chain([(top, top_class)]).collect()
        };
        let all = hierarchy.ancestors(leaf).map(group).chain(own);
        all.map(|(minor, class)| (minor as u16, class)).collect()
    }

    /// The slots that packets of `interfaces` can have. Only those get classes, since the kernel walks all
    /// classes to add or delete one.
    fn reachable_slots(&self, range: &HtbClassRange, keying: &Keying, interfaces: &[&Interface]) -> Vec<u32> {
        let key_of = |ifindex| Key { ifindex, ..Key::default() };
        let slot_count = range.keys.unwrap_or(0);
        let is_keyed_by_interface_alone = keying.masks == [key_of(u32::MAX); 2];
        if slot_count == 0 || !is_keyed_by_interface_alone {
            return (0..slot_count).collect();
        }
        let mut slots = BTreeSet::new();
        for interface in interfaces {
            slots.extend(keying.slots_open_to(self.seeds.hash(&bytemuck::cast(key_of(interface.index)))));
        }
        slots.into_iter().collect()
    }

    /// A class that hits its ceiling loses the rest of its turn. So one that its parent enforces
    /// anyway is left out, and its bursts last through the turns of the siblings.
    fn with_steady_ceiling(&self, class: HtbClass, node: usize) -> HtbClass {
        let nodes = &self.compiled.hierarchy.nodes;
        let Some(parent) = nodes[node].parent else { return class };
        let [rate_burst_ns, ceil_burst_ns] = [class.rate_burst_ns, class.ceil_burst_ns].map(|ns| ns.max(ROUND_NS));
        let ceil_bps = if nodes[node].ceil_bps >= nodes[parent].ceil_bps { UNLIMITED_BPS } else { class.ceil_bps };
        HtbClass { ceil_bps, rate_burst_ns, ceil_burst_ns, ..class }
    }
}

/// A class loses the rest of its turn whenever its own rate has tokens again, which skews the shares.
/// Among rules of the best priority, turns in proportion to CIR keep the guarantees by themselves.
fn needs_no_guarantee(hierarchy: &Hierarchy, leaf: usize, parent: usize) -> bool {
    let priority = hierarchy.nodes[leaf].priority;
    let mut siblings = hierarchy.nodes[parent].children.iter().map(|&child| &hierarchy.nodes[child]);
    siblings.all(|other| {
        other.priority > priority
            || (other.priority == priority && other.height == 0 && other.shapes && other.guarantee_bps > 0)
    })
}

fn shared(guarantee: &Profile, ceil: &Profile, parent: u32, factor: f64) -> HtbClass {
    let [(rate_bps, rate_burst_ns), (ceil_bps, ceil_burst_ns)] = [guarantee, ceil].map(|profile| {
        let rate = Rate::bits(profile.clock.tokens_per_s());
        (
            (rate.tokens_per_s as f64 * factor) as u64,
            Rate::bits(rate.tokens_per_s.max(1)).duration_ns(profile.burst_tokens).max(MIN_BURST_NS),
        )
    });
    let class = HtbClass { rate_bps, ceil_bps: ceil_bps.max(1), rate_burst_ns, ceil_burst_ns, ..unlimited(parent) };
    if rate_bps == 0 { borrowing(class) } else { class }
}

fn unlimited(parent: u32) -> HtbClass {
    HtbClass {
        parent: parent as u16,
        rate_bps: UNLIMITED_BPS,
        ceil_bps: UNLIMITED_BPS,
        rate_burst_ns: MIN_BURST_NS,
        ceil_burst_ns: MIN_BURST_NS,
        priority: 0,
        quantum_bytes: STANDARD_FRAME_BYTES,
        queue_bytes: None,
        largest_packet_bytes: None,
    }
}

fn borrowing(class: HtbClass) -> HtbClass {
    HtbClass { rate_bps: BORROWING_BPS, rate_burst_ns: 0, ..class }
}

/// HTB takes turns among the leaves of a whole tree, whatever lies between. So a leaf gets the rank
/// of the priorities on its path, and a quantum for the share that it has while all are busy.
fn turns(hierarchy: &Hierarchy, leaves: &[usize]) -> HashMap<usize, (u32, f64)> {
    let nodes = &hierarchy.nodes;
    let standing = |leaf: usize| {
        let (mut priorities, mut weight, mut root) = (Vec::new(), nodes[leaf].weight_bps as f64, leaf);
        for ancestor in hierarchy.ancestors(leaf) {
            priorities.insert(0, nodes[root].priority);
            // Subscribers come and go, so only the weights of rules and groups are scaled.
            let promised_bps: u64 = nodes[ancestor].children.iter().map(|&child| nodes[child].guarantee_bps).sum();
            if promised_bps > 0 {
                weight *= nodes[ancestor].weight_bps as f64 / promised_bps as f64;
            }
            root = ancestor;
        }
        while priorities.pop_if(|priority| *priority == 0).is_some() {}
        (root, priorities, weight)
    };
    let standings: Vec<_> = leaves.iter().map(|&leaf| standing(leaf)).collect();
    let mut trees: HashMap<usize, (BTreeSet<&[u8]>, f64)> = HashMap::new();
    for (root, priorities, weight) in &standings {
        let (ranks, lightest) = trees.entry(*root).or_insert((BTreeSet::new(), f64::MAX));
        ranks.insert(priorities);
        *lightest = lightest.min(*weight);
    }
    let turn = |(root, priorities, weight): &(usize, Vec<u8>, f64)| {
        let (ranks, lightest) = &trees[root];
        let rank = ranks.iter().take(PRIORITIES - 1).take_while(|other| **other < &priorities[..]).count();
        (rank as u32, weight / lightest)
    };
    leaves.iter().copied().zip(standings.iter().map(turn)).collect()
}
