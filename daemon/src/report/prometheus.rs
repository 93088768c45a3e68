//! A [`Report`] in the text format of Prometheus. No label names a flow, so the series are few.

use std::fmt::Write;

use crate::{
    api::{
        controls::{BREAKER_STATES, ControlsReport},
        counters::{RuleCounters, Tally},
        status::{FaultKind, GroupReport, LimitReport, LiveReport, Report, RuleReport},
    },
    policy::names,
};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels<'a> = Vec<(&'static str, &'a str)>;

/// A name, a help text, and how to get the value.
type Family<From, Value> = (&'static str, &'static str, fn(&From) -> Value);

#[derive(Default)]
struct Exposition(String);

pub fn render(report: &Report) -> String {
    let mut out = Exposition::default();
    let counted = || report.traffic_entries().filter_map(|rule| Some((labels_of(rule), rule.counters?)));
    let by_color = counted().flat_map(|(labels, counters)| {
        let colors = [("conform", counters.conform), ("exceed", counters.exceed), ("violate", counters.violate)];
        colors.map(|(color, tally)| ([labels.clone(), vec![("color", color)]].concat(), tally))
    });
    out.tallies("rule", "that a rule took, by color", by_color);
    let tallies: [Family<RuleCounters, Tally>; _] = [
        ("rule_dropped", "that a rule dropped", |counters| counters.dropped),
        ("rule_spared", "that an observing rule would have dropped", |counters| counters.spared),
        ("rule_overflow", "whose key found no slot in the flow table", |counters| counters.overflow),
        ("rule_ecn_marked", "marked Congestion Experienced", |counters| counters.ecn_marked),
        ("rule_banned", "of banned keys", |counters| counters.banned),
        ("rule_rejected", "answered with a reset while a breaker was open", |counters| counters.rejected),
        ("rule_delayed", "that waited in a shaper", |counters| counters.delayed),
    ];
    for (name, help, tally) in tallies {
        out.tallies(name, help, counted().map(|(labels, counters)| (labels, tally(&counters))));
    }
    for (name, help, tally) in report.totals.iter().flat_map(|totals| {
        [
            ("unmatched", "that no rule took", totals.unmatched),
            ("unparsable", "with a header that could not be read", totals.unparsable),
            ("blocked", "dropped by a block", totals.blocked),
            ("allowed", "let past the rules by an allow", totals.allowed),
            ("lookup_failed", "that passed unjudged, since a look-up failed", report.lookup_failed.unwrap_or_default()),
        ]
    }) {
        out.tallies(name, help, [(vec![], tally)]);
    }

    let errors = report.errors.iter().map(|(name, tally)| (vec![("error", name.as_str())], *tally));
    out.tallies("error", "that met an error in the data path", errors);

    let mut for_rules = |name, help, value: &dyn Fn(&RuleReport) -> Option<f64>| {
        out.family(name, help, report.traffic_entries().filter_map(|rule| Some((labels_of(rule), value(rule)?))));
    };
    let limit = |value: fn(&LimitReport) -> Option<f64>| move |rule: &RuleReport| value(rule.limit.as_ref()?);
    let live =
        |value: fn(&LiveReport) -> Option<u64>| move |rule: &RuleReport| Some(value(rule.live.as_ref()?)? as f64);
    for_rules("rule_enabled", "1 unless the rule is switched off", &|rule| Some(u8::from(rule.enabled).into()));
    for_rules("rule_cir_bytes_per_second", "The committed rate", &limit(|limit| Some(limit.cir_bps? as f64 / 8.0)));
    for_rules("rule_cir_packets_per_second", "The committed packet rate", &limit(|limit| limit.cir_pps));
    for_rules("rule_max_flows", "The slots of the flow table", &limit(|limit| limit.max_flows.map(f64::from)));
    for_rules("rule_active_flows", "Keys that were busy in the last 5 s", &live(|live| live.active_flows));
    for_rules("rule_interfaces", "The interfaces that the rule runs on", &live(|live| Some(live.hooks.len() as u64)));
    for_rules(
        "rule_qdisc_dropped_packets_total",
        "Drops by the qdisc of a shaper",
        &live(|live| live.qdisc_dropped_packets),
    );
    for_rules("rule_delay_seconds_total", "The sum of the waits of delayed packets", &|rule| {
        Some(rule.counters?.delay_ns as f64 / 1e9)
    });

    for_rules("rule_borrowed_bytes_total", "Sent beyond the guarantee of a rule in a group", &|rule| {
        rule.share.as_ref().and(Some(rule.counters?.borrowed_bits as f64 / 8.0))
    });
    for_rules("rule_subscribers", "The subscribers of a plan", &|rule| rule.subscribers.map(f64::from));

    let of_groups: [Family<GroupReport, u64>; _] = [
        ("group_cir_bytes_per_second", "The committed rate", |group| group.cir_bps),
        ("group_passed_bytes_total", "Sent by all its children", |group| group.load.unwrap_or_default().passed_bits),
        ("group_borrowed_bytes_total", "Sent beyond its guarantee", |group| {
            group.load.unwrap_or_default().borrowed_bits
        }),
    ];
    for (name, help, bits) in of_groups {
        let way =
            |group: &GroupReport| group.direction.map_or("both", |direction| names::of(names::WAYS, direction.into()));
        out.family(
            name,
            help,
            report
                .groups
                .iter()
                .map(|group| (vec![("group", &*group.name), ("direction", way(group))], bits(group) / 8)),
        );
    }

    let count_of = |kind| report.fault_kinds.iter().filter(|&&other| other == kind).count();
    let by_kind = FaultKind::NAMES.iter().map(|&(name, kind)| (vec![("kind", name)], count_of(kind)));
    out.family("faults", "Whatever is not as the policy asks, by kind", by_kind);
    for (name, help, count) in [
        ("overrides", "Overrides on top of the policy", report.overrides.len()),
        ("awaited_interfaces", "Interfaces that the policy names and that are not there", report.awaited.len()),
        ("faulty_interfaces", "Interfaces that could not be set up as the policy asks", count_of(FaultKind::Interface)),
    ] {
        out.family(name, help, [(vec![], count)]);
    }
    report.controls.iter().for_each(|controls| out.controls(controls));
    out.family("build_info", "The version of the daemon", [(vec![("version", env!("CARGO_PKG_VERSION"))], 1)]);
    out.0
}

fn labels_of(rule: &RuleReport) -> Labels<'_> {
    match rule.subscribers {
        Some(_) => vec![("plan", &rule.name), ("direction", names::of(names::WAYS, rule.direction.into()))],
        None => vec![("rule", &rule.name)],
    }
}

impl Exposition {
    fn controls(&mut self, ControlsReport { throttles, breakers, cluster, bans }: &ControlsReport) {
        let shares =
            throttles.iter().map(|one| (vec![("subject", &*one.subject), ("controller", &*one.controller)], one.share));
        self.family("controller_share_ratio", "The part of a rate that a controller allows", shares);
        let states = breakers.iter().flat_map(|breaker| {
            BREAKER_STATES
                .map(|state| (vec![("breaker", &*breaker.name), ("state", state)], u8::from(state == breaker.state)))
        });
        self.family("breaker_state", "1 for the state that a breaker is in", states);
        self.family(
            "rule_banned_keys",
            "Keys that are banned now",
            bans.iter().map(|(rule, count)| (vec![("rule", &**rule)], count)),
        );
        let Some(cluster) = cluster else { return };
        let count = |silent| cluster.members.iter().filter(|member| member.silent == silent).count();
        self.family(
            "cluster_members",
            "Nodes, by state",
            [(vec![("state", "live")], count(false)), (vec![("state", "silent")], count(true))],
        );
        self.family(
            "cluster_connected",
            "1 if the last request to Redis was answered",
            [(vec![], u8::from(cluster.connected))],
        );
        self.family(
            "cluster_lease_age_seconds",
            "Since the last answer",
            cluster.lease_age_ms.map(|ms| (vec![], ms as f64 / 1e3)),
        );
        self.family(
            "cluster_disagreements",
            "Rules that differ between nodes, and names in use twice",
            [(vec![], cluster.disagreements.len())],
        );
    }

    fn tallies<'a>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels<'a>, Tally)>) {
        let samples: Vec<_> = samples.into_iter().collect();
        let each = |count: fn(&Tally) -> u64| samples.iter().map(move |(labels, tally)| (labels.clone(), count(tally)));
        self.family(&format!("{name}_packets_total"), &format!("Packets {help}"), each(|tally| tally.packets));
        self.family(&format!("{name}_bytes_total"), &format!("Bytes of the packets {help}"), each(|tally| tally.bytes));
    }

    /// A name that ends in `_total` makes a counter, and any other a gauge.
    fn family<'a>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels<'a>, impl ToString)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP sluis_{name} {help}.\n# TYPE sluis_{name} {kind}");
        for (labels, value) in samples {
            let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let pairs: Vec<_> = labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escaped(text))).collect();
            let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            let _ = writeln!(self.0, "sluis_{name}{labels} {}", value.to_string());
        }
    }
}
