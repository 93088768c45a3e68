//! Checks that look at more than one key, or at more than one rule.

use std::collections::HashSet;

use sluis_core::{
    meter::Unit,
    packet::{Direction, protocol},
};

use super::{
    IngressHook, MAX_ENTRIES, Policy, Rule,
    diagnostics::{Diagnostics, Place},
    entries::{Entry, Group},
    hierarchy::{broken_ancestry, overbookings},
    limit::{Action, DEFAULT_BURST_NS, Limit, Marker},
    ranges::Ranges,
};
use crate::{interface::STANDARD_FRAME_BYTES, problem::Problem, units::print};

const MIN_RETRANSMISSION_TIMEOUT_NS: u64 = 200_000_000;
/// 4 GiB of kernel memory, with address keys.
const MAX_FLOWS_IN_ALL: u64 = 1 << 26;

#[derive(Clone)]
pub struct RulePlaces {
    pub name: Place,
    pub bc: Option<Place>,
    pub parent: Option<Place>,
}

pub fn find_errors(policy: &Policy, places: &[RulePlaces], errors: &mut Diagnostics) {
    if let Some(first_too_many) = places.get(MAX_ENTRIES) {
        let cause =
            format!("a policy holds at most {MAX_ENTRIES} rules, groups and plans; plans and their groups count twice");
        return errors.push(Some(first_too_many.name.clone()), Problem::new(cause, "merge some of them"));
    }
    // A group that could not be read would seem to be missing.
    if errors.count() == 0 {
        find_errors_in_groups(policy, places, errors);
    }
    let mut flows = 0;
    for (rule, places) in policy.traffic_entries().zip(places) {
        let flows_before = flows;
        flows += rule.limit().and_then(|limit| limit.per.as_ref()).map_or(0, |per| u64::from(per.slots()));
        if flows_before <= MAX_FLOWS_IN_ALL && flows > MAX_FLOWS_IN_ALL {
            let cause = format!("with this rule the policy holds more than {MAX_FLOWS_IN_ALL} buckets");
            errors.push(Some(places.name.clone()), Problem::new(cause, "lower `max-flows` in the rules with `per`"));
        }
        if let Some((obstacle, interface)) = rule.obstacle_at_xdp().zip(xdp_interface(policy, rule)) {
            let cause = format!("this rule cannot run on the XDP hook of {interface}: {obstacle}");
            errors.push(Some(places.name.clone()), Problem::new(cause, r#"set hook = "tc" for that interface"#));
        }
    }
}

fn find_errors_in_groups(policy: &Policy, places: &[RulePlaces], errors: &mut Diagnostics) {
    let groups = policy.groups.iter().map(|group| (group.name.as_str(), group)).collect();
    let is_second_budget = |entry: &Entry| matches!(entry, Entry::Group(Group { direction: Direction::Ingress, .. }));
    for (child, places) in policy.entries().zip(places).filter(|(entry, _)| !is_second_budget(entry)) {
        if let Some(problem) = broken_ancestry(&groups, child) {
            errors.push(places.parent.clone(), problem);
        }
    }
    let mut seen = HashSet::new();
    for (entry, problem) in overbookings(policy).into_iter().filter(|(_, problem)| seen.insert(problem.cause.clone())) {
        errors.push(Some(places[entry].name.clone()), problem);
    }
}

/// One of the rule's interfaces that the policy puts on XDP.
fn xdp_interface<'a>(policy: &'a Policy, rule: Entry<'a>) -> Option<&'a str> {
    let configured = policy.interfaces.iter().map(|(pattern, _)| pattern);
    let mut names = rule.interfaces().iter().chain(configured).map(|pattern| pattern.as_str());
    names.find(|name| rule.covers_name(name) && policy.options_for(name).ingress_hook != IngressHook::Tc)
}

pub fn find_warnings(policy: &Policy, places: &[RulePlaces]) -> Diagnostics {
    let mut warnings = Diagnostics::warnings();
    for (index, (rule, places)) in policy.rules.iter().zip(places).enumerate().filter(|(_, (rule, _))| rule.enabled) {
        if let Some(earlier) = policy.rules[..index].iter().find(|earlier| earlier.hides(rule)) {
            let cause = format!("this rule never takes a packet: {:?} comes first and matches them all", earlier.name);
            warnings.push(Some(places.name.clone()), Problem::new(cause, "put the narrower rule first"));
        }
        let sets = rule.matcher.src.iter().chain(&rule.matcher.dst).flatten();
        for name in sets.filter(|set| set.ranges.iter().all(Ranges::is_empty)).filter_map(|set| set.list_name.as_ref())
        {
            warnings.push(
                Some(places.name.clone()),
                Problem::new(format!("the list @{name} is empty"), "if it should not be, check its file"),
            );
        }
        if let Some(problem) = rule.limit().and_then(|limit| small_burst(rule, limit)).filter(|_| rule.key_of.is_none())
        {
            warnings.push(places.bc.clone(), problem);
        }
    }
    warnings
}

fn small_burst(rule: &Rule, limit: &Limit) -> Option<Problem> {
    let bc = limit.bc.filter(|_| !limit.shapes())?.tokens_at(limit.cir);
    let frame_tokens = limit.frame_tokens(STANDARD_FRAME_BYTES);
    // Only RFC 2697 may have no Bc, and then nothing is meant to conform.
    if bc == 0 && limit.bursts(STANDARD_FRAME_BYTES).be >= frame_tokens {
        return None;
    }
    if bc < frame_tokens {
        let cause = match limit.cir.unit {
            Unit::Bits => format!("Bc is {} bytes, so a larger frame never conforms", bc / 8),
            Unit::Packets => "Bc is less than one packet, so none ever conforms".to_owned(),
        };
        return Some(Problem::new(cause, format!("a full frame needs {}", print::burst(limit.cir.unit, frame_tokens))));
    }
    let carries_tcp = rule.matcher.protocol.as_ref().is_none_or(|protocols| protocols.contains(protocol::TCP))
        && rule.matcher.syn != Some(Ranges::single(true));
    let drops = matches!(limit.exceed, Action::Drop | Action::Ecn) && limit.marker == Marker::TwoColor;
    let tc_ns = limit.cir.duration_ns(bc);
    (carries_tcp && drops && tc_ns < MIN_RETRANSMISSION_TIMEOUT_NS).then(|| {
        Problem::new(
            format!("Bc lasts only {}, so TCP will stay well under CIR", print::time(tc_ns)),
            format!(
                "remove `bc` to get {}, which outlasts a retransmission timeout, or set exceed = \"shape\"",
                print::time(DEFAULT_BURST_NS)
            ),
        )
    })
}
