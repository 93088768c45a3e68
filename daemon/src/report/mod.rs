//! Fills in the [API](crate::api)'s types from a policy, and renders them as text and as metrics.

pub mod changes;
mod controls;
mod explain;
mod flows;
pub mod groups;
pub mod prometheus;
mod subscribers;
mod text;

use std::collections::BTreeMap;

use sluis_core::meter::{TOKENS_PER_PACKET, Unit};

use crate::{
    api::status::{GroupReport, LimitReport, Report, RuleReport, ShareReport},
    interface::Interface,
    policy::{
        Entry, Policy,
        controls::Controls,
        hierarchy::{Hierarchy, Node},
        limit::{Limit, Marker, Refill},
        matching::Match,
        names,
    },
    units::{Rate, print},
};

impl Report {
    /// The rules as resolved for `interfaces`, without counters.
    pub fn of_policy(policy: &Policy, interfaces: &[Interface]) -> Self {
        let hierarchy = Hierarchy::new(policy);
        let mut subscriber_counts = vec![0; policy.entry_count()];
        hierarchy.class_nodes().for_each(|(_, class)| subscriber_counts[class.entry] += class.subscriber_count);
        let report = |((entry, node), subscriber_count): ((Entry, &Node), u32)| RuleReport {
            subscribers: matches!(entry, Entry::Plan(..)).then_some(subscriber_count),
            share: ShareReport::new(entry, node),
            ..RuleReport::new(entry, interfaces)
        };
        let mut rules: Vec<_> =
            policy.traffic_entries().zip(&hierarchy.nodes).zip(subscriber_counts).map(report).collect();
        let plans = rules.split_off(policy.rules.len());
        Self { rules, plans, groups: GroupReport::all(policy, &hierarchy), ..Self::default() }
    }
}

impl RuleReport {
    /// `rule web`, or `plan home down`.
    pub fn title(&self) -> String {
        match self.subscribers {
            Some(_) => format!("plan {} {}", self.name, names::of(names::WAYS, self.direction.into())),
            None => format!("rule {}", self.name),
        }
    }

    pub fn new(entry: Entry, interfaces: &[Interface]) -> Self {
        let action = if entry.denies() { "drop" } else { "pass" };
        Self {
            name: entry.name().to_owned(),
            interfaces: entry.interfaces().iter().map(|pattern| pattern.as_str().to_owned()).collect(),
            direction: entry.direction().into(),
            matches: entry.as_rule().map_or(&Match::default(), |rule| &rule.matcher).to_string(),
            enabled: entry.is_enabled(),
            observe: entry.observes(),
            action: entry.limit().is_none().then(|| action.to_owned()),
            limit: entry.limit().map(|limit| LimitReport::new(limit, entry.full_frame_bytes(interfaces))),
            subscribers: matches!(entry, Entry::Plan(..)).then_some(0),
            controls: describe_controls(entry),
            share: None,
            counters: None,
            live: None,
        }
    }
}

impl LimitReport {
    pub fn new(limit: &Limit, full_frame_bytes: u32) -> Self {
        let bursts = limit.bursts(full_frame_bytes);
        let bits = |tokens: Option<u64>| tokens.filter(|_| limit.cir.unit == Unit::Bits);
        let packets = |tokens: Option<u64>| tokens.filter(|_| limit.cir.unit == Unit::Packets).map(print::packets);
        let (meter, pir, eir) = match limit.marker {
            Marker::TwoColor => ("two-color", None, None),
            Marker::Rfc2697 => ("rfc2697", None, None),
            Marker::Rfc2698 { pir } => ("rfc2698", Some(pir), None),
            Marker::Rfc4115 { eir } => ("rfc4115", None, Some(eir)),
        };
        let [cir, pir, eir, total] = [Some(limit.cir), pir, eir, limit.total()].map(|rate| Some(rate?.tokens_per_s));
        let (bc, be) = (Some(bursts.bc), limit.be_rate().map(|_| bursts.be));
        Self {
            meter: meter.to_owned(),
            cir_bps: bits(cir),
            bc_bits: bits(bc),
            cir_pps: packets(cir),
            bc_packets: packets(bc),
            tc_ns: limit.cir.duration_ns(bursts.bc),
            pir_bps: bits(pir),
            eir_bps: bits(eir),
            be_bits: bits(be),
            total_bps: bits(total),
            pir_pps: packets(pir),
            eir_pps: packets(eir),
            be_packets: packets(be),
            total_pps: packets(total),
            refill: if limit.refill == Refill::Interval { "interval" } else { "continuous" }.to_owned(),
            color_aware: limit.color_aware,
            overhead_bytes: limit.overhead_bytes,
            conform_action: limit.conform.to_string(),
            exceed_action: limit.exceed.to_string(),
            violate_action: be.map(|_| limit.violate.to_string()),
            per: limit.per.as_ref().map(ToString::to_string),
            max_delay_ns: limit.shapes().then(|| limit.max_delay_ns(full_frame_bytes)),
            max_flows: limit.per.as_ref().map(|per| per.slots()),
        }
    }
}

fn describe_controls(entry: Entry) -> BTreeMap<String, String> {
    entry.controls().into_iter().flat_map(Controls::description).map(|(label, text)| (label.to_owned(), text)).collect()
}

/// The unit and the tokens of a pair of fields such as `cir_bps` and `cir_pps`.
fn tokens(bits: Option<u64>, packets: Option<f64>) -> Option<(Unit, u64)> {
    let from_packets = |packets: f64| (Unit::Packets, (packets * TOKENS_PER_PACKET as f64).round() as u64);
    bits.map(|bits| (Unit::Bits, bits)).or(packets.map(from_packets))
}

fn rate(bps: Option<u64>, pps: Option<f64>) -> Option<Rate> {
    tokens(bps, pps).map(|(unit, tokens_per_s)| Rate { unit, tokens_per_s })
}
