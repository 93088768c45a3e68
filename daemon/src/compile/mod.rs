//! From a policy and the interfaces to the tables that the data path reads, and to qdisc trees. No I/O.

mod acl;
mod class_params;
mod classifier;
mod hooks;
mod htb;
pub mod queues;
mod rows;
mod rule;
mod subscribers;
mod tree;

use std::sync::Arc;

use bytemuck::Zeroable;
use sluis_core::{
    hash::Seeds,
    maps::{
        features::Features,
        hook::{HookParams, NO_RULE, Stacking},
        roots::{NO_HOOK, Roots, WordTable},
        rule::{ActionKind, Rule, RuleKind},
        subscriber::SubscriberClass,
    },
    meter::Algorithm,
    packet::Direction,
};

use self::{
    acl::AclIndex, classifier::ClassifierIndex, queues::QdiscLocations, rows::Rows, subscribers::SubscriberIndex,
};
pub use self::{
    htb::{HtbClassRange, htb_class_ranges},
    subscribers::BLANK_CLASSES,
};
use crate::{
    interface::{Backend, Interface, Kind},
    policy::{Entry, IngressHook, Plan, Policy, hierarchy::Hierarchy},
    sys::programs::TableSet,
};

/// A program has room for an ACL this deep, so that a block needs no new one.
const LEAST_ACL_STEPS: u32 = 16;

/// The large tables. Each takes long to build, so the next policy keeps those that it can.
#[derive(Clone)]
pub struct Indexes {
    classifier: ClassifierIndex,
    subscribers: SubscriberIndex,
    acl: AclIndex,
}

impl Indexes {
    /// `earlier` is another policy with its indexes. With the same subscribers, it had the same accounts.
    pub fn new(policy: &Policy, account_indexes: &[u32], earlier: Option<(&Policy, &Self)>) -> Self {
        let classifier = match earlier {
            Some((old, kept)) if ClassifierIndex::serves_both(&old.rules, &policy.rules) => kept.classifier.clone(),
            _ => ClassifierIndex::new(&policy.rules),
        };
        let subscribers = match earlier {
            Some((old, kept)) if Arc::ptr_eq(&old.subscribers, &policy.subscribers) => kept.subscribers.clone(),
            _ => subscribers::index(&policy.subscribers, account_indexes),
        };
        let acl = match earlier {
            Some((old, kept)) if old.acl == policy.acl => kept.acl.clone(),
            _ => acl::build(&policy.acl),
        };
        Self { classifier, subscribers, acl }
    }
}

pub struct Compiled {
    pub features: Features,
    pub roots: Roots,
    /// By [`WordTable`].
    pub words: [Arc<[u64]>; WordTable::COUNT],
    pub hooks: Vec<HookParams>,
    /// One for each of the policy's entries, disabled ones too.
    pub rules: Vec<Rule>,
    pub classes: Vec<SubscriberClass>,
    pub hierarchy: Hierarchy,
}

impl Compiled {
    pub fn tables(&self) -> TableSet<'_> {
        let Self { features, roots, words, hooks, rules, classes, .. } = self;
        TableSet { features: *features, roots, words, hooks, rules, classes }
    }

    /// Makes each ingress ignore the packets that come from the other of TC and XDP.
    pub fn assign_ingresses(&mut self, is_at_xdp: impl Fn(u32) -> bool) {
        for hook in self.hooks.iter_mut().filter(|hook| hook.direction == Direction::Ingress) {
            hook.skips_tc = is_at_xdp(hook.ifindex);
            hook.skips_xdp = !hook.skips_tc;
        }
        [self.roots.first_hook, self.roots.second_hook] = first_two(&self.hooks);
    }
}

/// All that a compiled policy depends on, besides the policy.
pub struct Machine<'a> {
    pub interfaces: &'a [Interface],
    pub locations: &'a QdiscLocations,
    pub seeds: Seeds,
    /// For each subscriber, the index of its account.
    pub account_indexes: &'a [u32],
    /// When the token clocks start.
    pub now_ns: u64,
    pub has_ipsec: bool,
}

impl Machine<'_> {
    pub fn is_on_htb(&self, entry: Entry) -> bool {
        queues::locations_of(entry, self.interfaces, self.locations)
            .any(|(_, location)| location.backend == Backend::Htb)
    }
}

/// Each direction of each interface that has an enabled rule. While any address is blocked, the
/// other direction of such an interface too.
pub fn used_hooks<'i>(policy: &Policy, interfaces: &'i [Interface]) -> Vec<(&'i Interface, Direction)> {
    let blocks = policy.acl.iter().any(|listed| listed.blocks);
    let is_used = |&(interface, direction): &(&Interface, Direction)| {
        policy
            .traffic_entries()
            .any(|entry| entry.runs_on((interface, if blocks { entry.direction() } else { direction })))
    };
    let all = interfaces.iter().flat_map(|interface| [(interface, Direction::Ingress), (interface, Direction::Egress)]);
    let mut used: Vec<_> = all.filter(is_used).collect();
    used.sort_by_key(|(interface, direction)| direction.hook_key(interface.index));
    used
}

/// The interfaces on which the driver runs the hook's XDP program, if those are others than its own.
pub fn xdp_members<'i>(policy: &Policy, (interface, direction): (&'i Interface, Direction)) -> &'i [u32] {
    let is_native_xdp =
        direction == Direction::Ingress && policy.options_of(interface).ingress_hook == IngressHook::Xdp;
    if is_native_xdp && interface.kind != Kind::Bridge { &interface.members } else { &[] }
}

/// `indexes` are those of this policy.
pub fn compile(policy: &Policy, indexes: &Indexes, machine: &Machine) -> Compiled {
    let Indexes { classifier, subscribers, acl } = indexes;
    let mut general = Rows::new(policy.rules.len());

    let hooks = hooks::build(policy, &mut general, machine);
    let hook_indexes = hooks.indexes.iter().map(|(&key, &index)| (key, index as u64));
    let hook_tree = tree::of_points(&mut general.words, hook_indexes, NO_HOOK);

    let hierarchy = Hierarchy::new(policy);
    let params = class_params::of_nodes(policy, &hierarchy);
    let nodes = policy.entries().zip(&hierarchy.nodes).zip(&params);
    let mut rules: Vec<_> = nodes.map(|((entry, node), &params)| rule::compile(entry, node, params, machine)).collect();
    // The rules for named keys stand right before their own.
    for index in (0..policy.rules.len()).rev().filter(|&index| policy.rules[index].key_of.is_some()) {
        rules[index].total_holder = rules[index + 1].total_holder;
    }

    let [first_hook, second_hook] = first_two(&hooks.all);
    let roots = Roots {
        first_hook_keys: [0, 1].map(|position| hooks.keys.get(position).copied().unwrap_or(0)),
        first_hook,
        second_hook,
        hook_tree: hook_tree.root,
        has_acl: !policy.acl.is_empty(),
        acl: acl.roots,
        subscribers: subscribers.roots,
        own_classes: subscribers::own_classes(&mut general.words, policy, &hierarchy, machine.account_indexes),
        classifier: classifier.classifier,
        ..Roots::zeroed()
    };
    let plan_entries = || policy.plans.iter().flat_map(Plan::entries);
    let features = Features {
        seeds: machine.seeds,
        field_heights: classifier.field_heights,
        classifier_steps: classifier.field_heights.iter().sum(),
        row_words: general.row_words,
        // The same with no interface as with a few, so that one that appears needs no new program.
        hook_height: hook_tree.height.max(2),
        acl_height: acl.height.max(LEAST_ACL_STEPS).next_power_of_two(),
        acl_chain_length: acl.chain_length.max(LEAST_ACL_STEPS).next_power_of_two(),
        subscriber_height: subscribers.height,
        key_words: rules.iter().fold(0, |words, rule| words | rule.keying.used_words()),
        has_three_color_rules: rules.iter().any(|rule| rule.algorithm != Algorithm::TwoColor),
        has_totals: rules.iter().any(|rule| rule.has_total),
        has_shaped_rules: rules.iter().any(|rule| rule.kind == RuleKind::Shape),
        has_virtual_clock: false,
        has_subscribers: !policy.subscribers.list.is_empty(),
        has_htb_slots: plan_entries().any(|plan| plan.holds_packets() && machine.is_on_htb(plan)),
        group_depth: hierarchy.nodes.iter().map(|node| node.height).max().unwrap_or(0),
        has_own_flows: policy.cluster.is_some() || !policy.breakers.is_empty(),
        has_stacked_devices: hooks.all.iter().any(|hook| hook.stacking != Stacking::default()),
        has_ipsec: machine.has_ipsec,
        has_leases: policy.cluster.is_some(),
        has_watched_keys: rules.iter().any(|rule| rule.keying.is_watched()),
        can_reject: policy.rules.iter().any(|rule| rule.controls.can_reject()),
        can_remark: rules.iter().any(can_remark),
        padding: [0; _],
    };
    let words = [general.words.into(), classifier.words.clone(), subscribers.words.clone(), acl.words.clone()];
    let classes = subscribers::classes(&hierarchy, &params);
    Compiled { features, roots, words, hooks: hooks.all, rules, classes, hierarchy }
}

fn first_two(hooks: &[HookParams]) -> [HookParams; 2] {
    [0, 1].map(|index| hooks.get(index).copied().unwrap_or(HookParams { catch_all: NO_RULE, ..HookParams::zeroed() }))
}

/// A shaper marks with ECN.
fn can_remark(rule: &Rule) -> bool {
    let remarks = |kind| !matches!(kind, ActionKind::Pass | ActionKind::Drop);
    rule.kind == RuleKind::Shape || [rule.conform, rule.exceed, rule.violate].iter().any(|action| remarks(action.kind))
}
