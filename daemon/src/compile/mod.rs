//! From a policy and the interfaces to the tables that the data path reads. No I/O.

mod classifier;
mod rule;
mod tree;

pub use classifier::Index;
use sluis_core::{
    hash::Seeds,
    meter::Algorithm,
    tables::{Direction, Layout, Link, Rule},
};

use self::tree::KeyWidth;
use crate::{
    interface::{Framing, Interface, full_frame_bytes},
    policy::{self, Policy, matching::Family},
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

/// Each direction of each interface that has an enabled rule.
pub fn used_links<'i>(policy: &Policy, interfaces: &'i [Interface]) -> Vec<(&'i Interface, Direction)> {
    let all = interfaces.iter().flat_map(|interface| [(interface, Direction::Ingress), (interface, Direction::Egress)]);
    let mut used: Vec<_> = all.filter(|&link| policy.rules.iter().any(|rule| runs_on(rule, link))).collect();
    used.sort_by_key(|(interface, direction)| direction.link_key(interface.index));
    used
}

pub fn runs_on(rule: &policy::Rule, (interface, direction): (&Interface, Direction)) -> bool {
    rule.enabled && rule.direction == direction && interface.is_covered_by(rule)
}

/// `index` is that of the policy's rules. The token clocks start at `start_ns`.
pub fn compile(policy: &Policy, mut index: Index, interfaces: &[Interface], seeds: Seeds, start_ns: u64) -> Compiled {
    let mut links = Vec::new();
    let mut link_steps = vec![(0, NO_LINK)];
    for link @ (interface, direction) in used_links(policy, interfaces) {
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
        links.push(Link { rows, mtu_bytes: interface.mtu_bytes, has_ethernet_header, padding: [0; 7] });
    }
    let link_tree = tree::build(&mut index.words, &link_steps, KeyWidth::Narrow);

    let compile_rule =
        |(position, rule)| rule::compile_rule(rule, position, full_frame_bytes(rule, interfaces), start_ns);
    let rules: Vec<_> = (0..).zip(&policy.rules).map(compile_rule).collect();
    let layout = Layout {
        seeds,
        classifier: index.classifier,
        link_root: link_tree.root,
        link_height: link_tree.height,
        has_keyed_rules: rules.iter().any(|rule| rule.keying.slots > 0),
        has_three_color_rules: rules.iter().any(|rule| rule.algorithm != Algorithm::TwoColor),
        has_totals: rules.iter().any(|rule| rule.has_total),
        has_virtual_clock: false,
    };
    Compiled { layout, words: index.words, links, rules }
}
