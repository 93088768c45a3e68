//! From a policy and the interfaces to the tables that the data path reads. No I/O.

mod classifier;
pub mod queues;
mod rule;
mod screen;
mod tree;

pub use classifier::Index;
use sluis_core::{
    hash::Seeds,
    meter::Algorithm,
    tables::{Direction, Layout, Link, Rule, RuleKind},
};

use self::{queues::Sites, tree::KeyWidth};
use crate::{
    interface::{Framing, Interface},
    policy::{self, Backend, Policy, matching::Family},
};

/// The value of the link tree for an interface without rules.
const NO_LINK: u32 = u32::MAX;

pub struct Compiled {
    pub layout: Layout,
    pub words: Vec<u64>,
    pub links: Vec<Link>,
    /// In the policy's order, disabled ones too.
    pub rules: Vec<Rule>,
}

/// Each direction of each interface that has an enabled rule. While any address is blocked, the
/// other direction of such an interface too.
pub fn used_links<'i>(policy: &Policy, interfaces: &'i [Interface]) -> Vec<(&'i Interface, Direction)> {
    let blocks = policy.screened.iter().any(|screened| screened.blocks);
    let is_used = |&(interface, direction): &(&Interface, Direction)| {
        policy.rules.iter().any(|rule| runs_on(rule, (interface, if blocks { rule.direction } else { direction })))
    };
    let all = interfaces.iter().flat_map(|interface| [(interface, Direction::Ingress), (interface, Direction::Egress)]);
    let mut used: Vec<_> = all.filter(is_used).collect();
    used.sort_by_key(|(interface, direction)| direction.link_key(interface.index));
    used
}

pub fn runs_on(rule: &policy::Rule, (interface, direction): (&Interface, Direction)) -> bool {
    rule.enabled && rule.direction == direction && interface.is_covered_by(rule)
}

/// All that a compiled policy depends on, besides the policy.
pub struct Machine<'a> {
    pub interfaces: &'a [Interface],
    pub sites: &'a Sites,
    pub seeds: Seeds,
    /// When the token clocks start.
    pub now_ns: u64,
}

impl Machine<'_> {
    pub fn shapes_on_htb(&self, rule: &policy::Rule) -> bool {
        queues::sites_of(rule, self.interfaces, self.sites).any(|(_, site)| site.backend == Backend::Htb)
    }
}

/// `index` is that of the policy's rules.
pub fn compile(policy: &Policy, mut index: Index, machine: &Machine) -> Compiled {
    let mut links = Vec::new();
    let mut link_steps = vec![(0, NO_LINK)];
    for link @ (interface, direction) in used_links(policy, machine.interfaces) {
        let mut row = |accepts: &dyn Fn(&policy::Rule) -> bool| {
            index.row(&policy.rules, |rule| runs_on(rule, link) && accepts(rule))
        };
        let rows = [
            row(&|rule| rule.matcher.accepts_family(Family::Ipv4)),
            row(&|rule| rule.matcher.accepts_family(Family::Ipv6)),
            row(&|rule| rule.restricts() || rule.matcher.family.is_none()),
        ];
        let key = u128::from(direction.link_key(interface.index));
        link_steps.extend([(key, links.len() as u32), (key + 1, NO_LINK)]);
        let has_ethernet_header = interface.framing == Framing::Ethernet;
        let queue =
            machine.sites.get(&(interface.index, direction)).map(|site| site.queue(interface)).unwrap_or_default();
        links.push(Link { rows, queue, mtu_bytes: interface.mtu_bytes, has_ethernet_header, padding: [0; 7] });
    }
    let link_tree = tree::build(&mut index.words, &link_steps, KeyWidth::Narrow);

    let compile_rule = |(position, rule)| rule::compile_rule(rule, position, machine);
    let rules: Vec<_> = (0..).zip(&policy.rules).map(compile_rule).collect();
    let layout = Layout {
        seeds: machine.seeds,
        has_shaped_rules: rules.iter().any(|rule| rule.kind == RuleKind::Shape),
        padding: [0; 7],
        classifier: index.classifier,
        screen: screen::build(&mut index.words, &policy.screened),
        link_root: link_tree.root,
        link_height: link_tree.height,
        has_keyed_rules: rules.iter().any(|rule| rule.keying.slots > 0),
        has_three_color_rules: rules.iter().any(|rule| rule.algorithm != Algorithm::TwoColor),
        has_totals: rules.iter().any(|rule| rule.has_total),
        has_virtual_clock: false,
    };
    Compiled { layout, words: index.words, links, rules }
}
