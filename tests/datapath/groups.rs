//! Random trees of groups, against a model that pours rates like water.

use proptest::prelude::*;
use sluis::{interface::Interface, offline::simulation::Simulation, policy::Policy, sys::programs::ProgramKind};
use sluis_core::{packet::Direction, pipeline::Verdict};
use sluis_lab::{MBIT, frames::Ip};

use crate::twin::{MS, SECOND, Twin, seeded};

const ROOT_BPS: u64 = 100 * MBIT;
const FRAME_BITS: u64 = 8 * 1514;

/// A group, or a rule if it has no children. Each comes after its parent; the first is the root.
#[derive(Clone, Debug)]
struct Node {
    parent: usize,
    cir: u64,
    ceil: u64,
    priority: u8,
    offered: u64,
    frame_bytes: usize,
}

#[derive(Clone, Debug)]
struct Tree(Vec<Node>);

fn trees() -> impl Strategy<Value = Tree> {
    let percent_of_root = prop_oneof![0..10u64, 10..60u64, 100..200u64];
    let node = (0..12usize, 1..6u64, prop_oneof![Just(100), 10..100u64], 0..3u8, percent_of_root, 600..=1514usize);
    (prop::collection::vec(node, 2..10), 50..=100u64).prop_map(|(drawn, percent_promised)| {
        let mut tree =
            Tree(vec![Node { parent: 0, cir: ROOT_BPS, ceil: ROOT_BPS, priority: 0, offered: 0, frame_bytes: 0 }]);
        for (parent, cir, ceil, priority, offered, frame_bytes) in drawn {
            let parent = Some(parent % tree.0.len()).filter(|&parent| tree.path(parent).count() <= 4).unwrap_or(0);
            tree.0.push(Node { parent, cir, ceil, priority, offered: offered * ROOT_BPS / 100, frame_bytes });
        }
        for parent in 0..tree.0.len() {
            let (children, Node { cir, ceil, .. }) = (tree.children(parent), tree.0[parent].clone());
            let parts: u64 = children.iter().map(|&child| tree.0[child].cir).sum();
            for child in children {
                let node = &mut tree.0[child];
                node.cir = cir * percent_promised / 100 * node.cir / parts;
                node.ceil = node.cir.max(ceil * node.ceil / 100);
            }
        }
        tree
    })
}

impl Tree {
    fn children(&self, parent: usize) -> Vec<usize> {
        (1..self.0.len()).filter(|&child| self.0[child].parent == parent).collect()
    }

    fn leaves(&self) -> Vec<usize> {
        (1..self.0.len()).filter(|&node| self.children(node).is_empty()).collect()
    }

    /// From the node up to the root.
    fn path(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| (node != 0).then(|| self.0[node].parent))
    }

    fn policy(&self, exceed: &str) -> Policy {
        let keys = |index: usize| {
            let Node { parent, cir, ceil, priority, .. } = self.0[index];
            let share = format!("parent = \"g{parent}\"\nceil = \"{ceil}bit\"\npriority = {priority}\n");
            format!("cir = \"{cir}bit\"\n{}", if index == 0 { "" } else { &share })
        };
        let leaves = self.leaves();
        let groups = (0..self.0.len()).filter(|node| !leaves.contains(node));
        let groups: String = groups.map(|group| format!("[[group]]\nname = \"g{group}\"\n{}", keys(group))).collect();
        let rule = |&leaf: &usize| format!("match = {{ dst-port = {leaf} }}\nexceed = {exceed:?}\n{}", keys(leaf));
        Twin::policy(ProgramKind::TcEgress, &groups, &leaves.iter().map(rule).collect::<Vec<_>>())
    }

    fn demand(&self, node: usize) -> f64 {
        let children = self.children(node);
        let asked = if children.is_empty() {
            self.0[node].offered as f64
        } else {
            children.iter().map(|&child| self.demand(child)).sum()
        };
        asked.min(self.0[node].ceil as f64)
    }

    /// Each node's rate: guarantees first, then the rest by priority and in proportion to CIR.
    fn fair_rates(&self) -> Vec<f64> {
        let mut rates = vec![self.demand(0); self.0.len()];
        for parent in 0..self.0.len() {
            let mut children = self.children(parent);
            children.iter().for_each(|&child| rates[child] = self.demand(child).min(self.0[child].cir as f64));
            let mut spare = rates[parent] - children.iter().map(|&child| rates[child]).sum::<f64>();
            let appetite = |child: usize| (self.0[child].priority, self.demand(child) / self.0[child].cir as f64);
            children.sort_by(|&one, &other| appetite(one).partial_cmp(&appetite(other)).unwrap());
            for (position, &child) in children.iter().enumerate() {
                let rivals =
                    children[position..].iter().filter(|&&other| self.0[other].priority == self.0[child].priority);
                let weights: u64 = rivals.map(|&other| self.0[other].cir).sum();
                let extra = (spare * self.0[child].cir as f64 / weights as f64).min(self.demand(child) - rates[child]);
                (rates[child], spare) = (rates[child] + extra, spare - extra);
            }
        }
        rates
    }

    /// The time and the leaf of each packet. A leaf sends while `is_on`, with uneven gaps.
    fn arrivals(&self, end_ns: u64, is_on: impl Fn(usize, u64) -> bool) -> Vec<(u64, usize)> {
        let of_leaf = |leaf: usize| {
            let Node { offered, frame_bytes, .. } = self.0[leaf];
            let gap_ns = 8 * frame_bytes as u64 * SECOND / offered.max(1);
            (0..end_ns / gap_ns)
                .map(move |step| (step * gap_ns + sluis_core::hash::mix(step << 8 | leaf as u64) % gap_ns, leaf))
        };
        let mut all: Vec<_> =
            self.leaves().into_iter().flat_map(of_leaf).filter(|&(time_ns, leaf)| is_on(leaf, time_ns)).collect();
        all.sort_unstable();
        all
    }

    fn frames(&self) -> Vec<Vec<u8>> {
        (0..)
            .zip(&self.0)
            .map(|(port, node)| Ip::udp("10.0.0.1", "10.0.0.2", 9, port, node.frame_bytes.max(60)).frame())
            .collect()
    }

    /// For each node, when each packet under it leaves, and its bits; in order of time.
    fn run(&self, simulation: &Simulation, arrivals: &[(u64, usize)]) -> Vec<Vec<(u64, u64)>> {
        let (mut frames, mut departures) =
            (self.frames().into_iter().map(Twin::frame).collect::<Vec<_>>(), vec![Vec::new(); self.0.len()]);
        for &(time_ns, leaf) in arrivals {
            let leaves_ns = match simulation.decide(&mut frames[leaf], Direction::Egress, time_ns) {
                Verdict::Drop => continue,
                Verdict::Pass => time_ns,
                Verdict::Enqueue { departure_ns, .. } => departure_ns,
            };
            self.path(leaf).for_each(|node| departures[node].push((leaves_ns, 8 * self.0[leaf].frame_bytes as u64)));
        }
        departures.iter_mut().for_each(|of_node| of_node.sort_unstable());
        departures
    }
}

fn simulation(policy: &Policy) -> Simulation {
    Simulation::new(policy, &[Interface::ethernet(1, "lo")])
}

/// The most by which any window holds more than the rate gives.
fn largest_burst_bits(departures: &[(u64, u64)], bps: u64) -> f64 {
    let (mut excess, mut largest, mut last_ns) = (0f64, 0f64, 0);
    for &(time_ns, bits) in departures {
        excess = (excess - (time_ns - last_ns) as f64 * bps as f64 / 1e9).max(0.0) + bits as f64;
        (largest, last_ns) = (largest.max(excess), time_ns);
    }
    largest
}

/// An emulated CPU only checks that its kernel agrees with the host.
fn host_only(cases: u32) -> ProptestConfig {
    ProptestConfig { max_shrink_iters: 0, ..seeded(if sluis_lab::is_emulated() { 1 } else { cases }) }
}

proptest! {
    #![proptest_config(host_only(200))]

    #[test]
    fn spare_rate_goes_by_priority_and_then_by_cir(tree in trees(), exceed in prop::sample::select(vec!["drop", "shape"])) {
        let departures = tree.run(&simulation(&tree.policy(exceed)), &tree.arrivals(6 * SECOND, |_, _| true));
        let steady = |of_node: &Vec<(u64, u64)>| {
            of_node.iter().filter(|(time_ns, _)| (3 * SECOND..6 * SECOND).contains(time_ns)).map(|(_, bits)| *bits as f64 / 3.0).sum::<f64>()
        };
        let (rates, fair) = (departures.iter().map(steady).collect::<Vec<_>>(), tree.fair_rates());
        // Tokens that a group has saved up can still be on their way out.
        let slack_bps = 0.01 * ROOT_BPS as f64;
        for (rate, fair_rate) in rates.iter().zip(&fair) {
            prop_assert!((rate - fair_rate).abs() <= 0.03 * fair_rate + slack_bps, "{rates:.0?} against {fair:.0?}");
        }
    }

    #[test]
    fn no_bound_is_broken_whoever_starts_and_stops(
        tree in trees(),
        exceed in prop::sample::select(vec!["drop", "shape"]),
        period_ms in prop::collection::vec(3..900u64, 10),
    ) {
        let (simulation, leaves) = (simulation(&tree.policy(exceed)), tree.leaves());
        let is_on = |leaf: usize, time_ns: u64| leaf == leaves[0] || (time_ns / MS / period_ms[leaf]).is_multiple_of(2);
        let departures = tree.run(&simulation, &tree.arrivals(3 * SECOND, is_on));
        let groups = (0..tree.0.len()).filter(|node| !leaves.contains(node));
        let compiled: std::collections::HashMap<_, _> = leaves.iter().copied().chain(groups).zip(&simulation.compiled.rules).collect();
        for (index, node) in tree.0.iter().enumerate() {
            // A guarantee is kept even when borrowers have emptied the ancestors, and a shaper's
            // packets keep the times that they were given.
            let under = (0..tree.0.len()).filter(|&other| other != index && tree.path(other).any(|above| above == index));
            let leeway = |other: usize| {
                let rule = compiled[&other];
                rule.profiles.guarantee.burst_tokens + FRAME_BITS + rule.shaping.max_delay_ns * (tree.0[other].ceil / 1000) / MS
            };
            // A flow that starts counts as light for a moment, and goes ahead of the queue.
let own = compiled[&index].profiles.committed.burst_tokens + compiled[&index].shaping.window_tokens / 4;
let bound = own + 2 * FRAME_BITS + under.map(leeway).sum::<u64>();
            let burst = largest_burst_bits(&departures[index], node.ceil);
            prop_assert!(burst <= bound as f64, "node {index} passed {burst} over its ceiling; the bound is {bound}");
        }
        // One leaf never stops, and gets its guarantee in every second.
        let steady = &tree.0[leaves[0]];
        for start_ns in (0..=8).map(|quarter| quarter * SECOND / 4) {
            let window = departures[leaves[0]].iter().filter(|(time_ns, _)| (start_ns..start_ns + SECOND).contains(time_ns));
            let (bits, owed) = (window.map(|(_, bits)| bits).sum::<u64>(), steady.cir.min(steady.offered));
            prop_assert!(bits + 3 * FRAME_BITS >= owed * if exceed == "shape" { 75 } else { 100 } / 100, "{bits} of {owed} from {start_ns} ns");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(24) })]

    #[test]
    fn the_kernel_agrees_with_the_host_on_any_tree(tree in trees(), exceed in prop::sample::select(vec!["drop", "shape"])) {
        let (mut twin, frames) = (Twin::of_policy(ProgramKind::TcEgress, &tree.policy(exceed)), tree.frames());
        for (time_ns, leaf) in tree.arrivals(600 * MS, |_, _| true).into_iter().take(12_000) {
            twin.now_ns = SECOND + time_ns;
            twin.passes(&frames[leaf]);
        }
        (0..tree.0.len()).for_each(|entry| _ = twin.counters(entry));
    }
}
