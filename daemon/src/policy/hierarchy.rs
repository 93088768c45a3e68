//! The trees of groups, with every default resolved.

use std::collections::{HashMap, HashSet};

use sluis_core::{maps::class::MAX_DEPTH, packet::Direction};

use super::{
    GroupId, Policy,
    entries::{Entry, Group, Share},
    limit::{Bursts, DEFAULT_BURST_NS, Limit},
    subscribers::ClassKey,
};
use crate::{
    problem::Problem,
    units::{Rate, print, scale},
};

/// Room for the thresholds by which a group decides, and little enough for the buffers downstream.
const SHAPING_GROUP_BURST_NS: u64 = 20_000_000;
const MIN_GROUP_BURST_FRAMES: u64 = 16;
/// A virtual time would overflow at a smaller one.
const MIN_WEIGHT_BPS: u64 = 1000;

#[derive(Clone)]
pub struct Hierarchy {
    /// One for each of the policy's entries, and then one for each of `classes`.
    pub nodes: Vec<Node>,
    /// For each class of subscribers, ingress and then egress.
    pub classes: Vec<(ClassKey, Direction)>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The entry whose rates and counters it uses.
    pub entry: usize,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub guarantee_bps: u64,
    pub ceil_bps: u64,
    /// Of each member.
    pub weight_bps: u64,
    pub priority: u8,
    /// More than one only in a class of subscribers.
    pub subscriber_count: u32,
    /// Whether it or anything under it does.
    pub shapes: bool,
    /// The levels of groups from it down.
    pub height: u8,
}

/// Finds the group that a child in some direction draws on.
struct Parents<'p>(HashMap<(&'p str, Direction), usize>);

impl<'p> Parents<'p> {
    fn new(policy: &'p Policy) -> Self {
        let first = policy.index_of_group(GroupId(0));
        Self(policy.groups.iter().map(|group| (group.name.as_str(), group.direction)).zip(first..).collect())
    }

    fn find(&self, name: &str, direction: Direction) -> Option<usize> {
        self.0.get(&(name, direction)).or(self.0.get(&(name, Direction::Egress))).copied()
    }

    fn of(&self, child: Entry) -> Option<usize> {
        self.find(child.parent()?, child.direction())
    }
}

/// With `per`, the rule as a whole is the child.
fn own_bps(entry: Entry) -> u64 {
    entry.limit().map_or(0, |limit| limit.total().unwrap_or(limit.cir).tokens_per_s)
}

impl Hierarchy {
    /// The policy has passed its checks, so its groups hold no cycle.
    pub fn new(policy: &Policy) -> Self {
        let parents = Parents::new(policy);
        let node = |(index, entry): (usize, Entry)| Node {
            entry: index,
            parent: parents.of(entry),
            guarantee_bps: if matches!(entry, Entry::Plan(..)) { 0 } else { own_bps(entry) },
            ceil_bps: match entry.share() {
                Some(Share { ceil: Some(ceil), .. }) => ceil.tokens_per_s,
                Some(Share { parent: Some(_), .. }) => u64::MAX,
                _ => own_bps(entry),
            },
            weight_bps: own_bps(entry).max(MIN_WEIGHT_BPS),
            priority: entry.priority(),
            subscriber_count: 1,
            shapes: entry.holds_packets(),
            height: matches!(entry, Entry::Group(_)).into(),
            children: Vec::new(),
        };
        let mut hierarchy = Self { nodes: policy.entries().enumerate().map(node).collect(), classes: Vec::new() };
        for (key, subscriber_count) in policy.census() {
            for direction in [Direction::Ingress, Direction::Egress] {
                let plan = &hierarchy.nodes[policy.index_of_plan(key.plan, direction)];
                let parent = key.group.and_then(|group| parents.find(&policy.group(group).name, direction));
                hierarchy.nodes.push(Node { parent, subscriber_count, ..plan.clone() });
                hierarchy.classes.push((key, direction));
            }
        }
        for index in 0..hierarchy.nodes.len() {
            let ancestors: Vec<_> = hierarchy.ancestors(index).collect();
            let nodes = &mut hierarchy.nodes;
            ancestors.first().into_iter().for_each(|&parent| nodes[parent].children.push(index));
            let (shapes, is_group) = (nodes[index].shapes, nodes[index].height > 0);
            for (distance, ancestor) in (1..).zip(ancestors) {
                nodes[index].ceil_bps = nodes[index].ceil_bps.min(nodes[ancestor].ceil_bps);
                nodes[ancestor].shapes |= shapes;
                nodes[ancestor].height = nodes[ancestor].height.max(distance + u8::from(is_group));
            }
        }
        hierarchy
    }

    /// Nearest first.
    pub fn ancestors(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.nodes[node].parent, |&ancestor| self.nodes[ancestor].parent)
    }

    /// Each with its place among the nodes.
    pub fn class_nodes(&self) -> impl Iterator<Item = (usize, &Node)> {
        self.nodes.iter().enumerate().skip(self.nodes.len() - self.classes.len())
    }
}

impl Node {
    /// The bursts of its guarantee and of its ceiling, in bits.
    pub fn bursts(&self, limit: &Limit, full_frame_bytes: u32) -> (u64, u64) {
        let [guarantee, ceil] =
            [self.guarantee_bps, self.ceil_bps].map(|tokens_per_s| Rate { tokens_per_s, ..limit.cir });
        let own = if self.height == 0 {
            let Bursts { bc, total, .. } = limit.bursts(full_frame_bytes);
            bc.max(total)
        } else {
            let default = |rate: Rate| {
                let lasting_ns = if self.shapes { SHAPING_GROUP_BURST_NS } else { DEFAULT_BURST_NS };
                rate.tokens_in(lasting_ns).max(MIN_GROUP_BURST_FRAMES * limit.frame_tokens(full_frame_bytes))
            };
            match limit.bc {
                Some(_) => limit.bursts(full_frame_bytes).bc,
                None => return (default(guarantee), default(ceil)),
            }
        };
        // The ceiling bursts for as long as the guarantee does, within the default.
        let ceil_bits =
            scale(own, self.ceil_bps, self.guarantee_bps.max(1)).min(ceil.tokens_in(DEFAULT_BURST_NS)).max(own);
        // A shaper's guarantee must not spill between two flights of TCP. Its ceiling keeps the pace even.
        let between_flights = guarantee.tokens_in(SHAPING_GROUP_BURST_NS) + 4 * limit.frame_tokens(full_frame_bytes);
        (if self.shapes { own.max(between_flights) } else { own }, ceil_bits)
    }
}

/// The groups whose children are guaranteed more than they have, by entry.
pub fn overbookings(policy: &Policy) -> Vec<(usize, Problem)> {
    let (parents, mut promised_bps) = (Parents::new(policy), vec![0; policy.entry_count()]);
    for (parent, child) in policy.entries().filter_map(|child| Some((parents.of(child)?, child))) {
        promised_bps[parent] += own_bps(child);
    }
    let overbooked = policy.entries().zip(promised_bps).enumerate().filter(|(_, (group, bps))| *bps > own_bps(*group));
    let problem = |group: Entry, promised_bps| {
        let [promised, own] = [promised_bps, own_bps(group)].map(|bps| print::rate(Rate::bits(bps)));
        let cause = format!(
            "the children of group {:?} are guaranteed {promised} in all, but its `cir` is {own}",
            group.name()
        );
        Problem::new(cause, "lower their `cir`: they can still borrow up to their `ceil`")
    };
    overbooked.map(|(entry, (group, promised_bps))| (entry, problem(group, promised_bps))).collect()
}

/// What is wrong with the way from `child` up to its root.
pub fn broken_ancestry(groups: &HashMap<&str, &Group>, child: Entry) -> Option<Problem> {
    let parent = child.parent()?;
    if !groups.contains_key(parent) {
        let similar = crate::problem::closest(parent, groups.keys().copied());
        let fix = similar.map_or("add a [[group]] of that name".to_owned(), |name| format!("did you mean {name:?}?"));
        return Some(Problem::new(format!("there is no group {parent:?}"), fix));
    }
    let upwards = std::iter::successors(Some(parent), |name| groups.get(name)?.share.parent.as_deref());
    let path: Vec<_> = upwards.take(if matches!(child, Entry::Group(_)) { groups.len() } else { 0 }).collect();
    match path.iter().position(|name| *name == child.name()) {
        Some(end) => Some(Problem::new(
            format!("the groups form a cycle: {} > {}", child.name(), path[..=end].join(" > ")),
            "remove one `parent`",
        )),
        None => (path.len() >= MAX_DEPTH).then(|| {
            Problem::new(format!("groups nest at most {MAX_DEPTH} levels deep"), "give this one a parent higher up")
        }),
    }
}

/// The groups of each tree that holds a subscriber. Such a tree stands for a link, with its rates
/// once for each direction.
pub fn duplex_groups(policy: &Policy) -> Vec<usize> {
    let numbers: HashMap<&str, usize> = policy.groups.iter().map(|group| group.name.as_str()).zip(0..).collect();
    let parent = |&number: &usize| numbers.get(policy.groups[number].share.parent.as_deref()?).copied();
    let roots: Vec<_> = (0..policy.groups.len())
        .map(|number| std::iter::successors(Some(number), parent).take(MAX_DEPTH).last())
        .collect();
    let peopled: HashSet<_> = policy.subscribers.census.keys().filter_map(|one| roots[one.group?.0 as usize]).collect();
    (0..roots.len()).filter(|&number| roots[number].is_some_and(|root| peopled.contains(&root))).collect()
}
