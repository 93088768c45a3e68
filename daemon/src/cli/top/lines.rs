//! What `sluis top` knows of each rule, plan, group or direction of a subscriber.

use crate::{
    api::{
        flows::FlowsRequest,
        status::{GroupReport, LimitReport, Report, RuleReport},
        subscribers::{DirectionReport, SubscriberReport},
    },
    policy::names,
    report::groups::TreeRow,
    units::print,
};

const FLOWS_ASKED: usize = 50;

#[derive(Default)]
pub struct Sample {
    pub lines: Vec<Line>,
    /// Each with a label.
    pub notices: Vec<(&'static str, String)>,
}

#[derive(Default)]
pub struct Line {
    /// Unique.
    pub title: String,
    /// What leads to it in its tree.
    pub indent: String,
    pub name: String,
    /// Its CIR, or what it does instead.
    pub setting: String,
    pub unit: &'static str,
    /// In `unit`. A group knows only what has passed.
    pub offered: Option<f64>,
    pub passed: f64,
    pub borrowed_bps: Option<u64>,
    pub dropped_pps: Option<u64>,
    pub delay_ns: Option<u64>,
    pub flows: Option<FlowsRequest>,
    pub has_keys: bool,
}

impl From<Report> for Sample {
    fn from(report: Report) -> Self {
        let in_tree = report.tree().into_iter().map(|(indent, branch)| match branch {
            TreeRow::Group(group) => Line { indent, ..Line::of_group(group) },
            TreeRow::Rule(rule) => Line { indent, ..Line::of_rule(rule) },
        });
        let alone = report.rules.iter().filter(|rule| rule.share.is_none()).map(Line::of_rule);
        let plans = report.plans.iter().filter(|plan| plan.subscribers != Some(0)).map(Line::of_rule);
        Self { lines: alone.chain(in_tree).chain(plans).collect(), notices: report.notices() }
    }
}

impl From<SubscriberReport> for Sample {
    fn from(report: SubscriberReport) -> Self {
        let line = |(way, of_direction): (&str, &DirectionReport)| Line {
            title: format!("subscriber {} {way}", report.identity.id),
            name: format!("{} {way}", report.identity.id),
            setting: of_direction.limit.as_ref().map_or("none".to_owned(), cir),
            unit: "bit/s",
            offered: Some(of_direction.offered_bps as f64),
            passed: of_direction.passed_bps as f64,
            dropped_pps: Some(of_direction.dropped_pps),
            ..Line::default()
        };
        let lines = [("down", &report.down), ("up", &report.up)].map(line).into();
        Self { lines, notices: report.identity.plan.iter().map(|plan| ("plan", plan.clone())).collect() }
    }
}

impl Line {
    fn of_rule(rule: &RuleReport) -> Self {
        let live = rule.live.clone().unwrap_or_default();
        let way = rule.subscribers.map(|_| names::of(names::WAYS, rule.direction.into()).to_owned());
        let (unit, offered, passed) = match rule.limit.as_ref().and_then(|limit| limit.cir_pps) {
            Some(_) => ("pps", live.offered_pps, live.passed_pps),
            None => ("bit/s", live.offered_bps, live.passed_bps),
        };
        Self {
            title: format!(
                "{} on {} {}",
                rule.title(),
                rule.interfaces.join(", "),
                names::of(names::DIRECTIONS, rule.direction.into())
            ),
            indent: String::new(),
            name: way.as_ref().map_or(rule.name.clone(), |way| format!("{} {way}", rule.name)),
            setting: match &rule.limit {
                _ if !rule.enabled => "disabled".to_owned(),
                _ if live.hooks.is_empty() => "awaited".to_owned(),
                Some(limit) => cir(limit),
                None => rule.action.clone().unwrap_or_default(),
            },
            unit,
            offered: Some(offered as f64),
            passed: passed as f64,
            borrowed_bps: live.borrowed_bps,
            dropped_pps: Some(live.offered_pps.saturating_sub(live.passed_pps)),
            delay_ns: live.queue_delay_ns,
            has_keys: way.is_some() || live.active_flows.is_some(),
            flows: Some(FlowsRequest { rule: rule.name.clone(), direction: way, count: Some(FLOWS_ASKED) }),
        }
    }

    fn of_group(group: &GroupReport) -> Self {
        let load = group.load.unwrap_or_default();
        Self {
            title: format!("group {}", group.label()),
            name: group.label(),
            setting: print::rounded(group.cir_bps as f64, "bit/s"),
            unit: "bit/s",
            passed: load.passed_bps as f64,
            borrowed_bps: group.share.as_ref().map(|_| load.borrowed_bps),
            ..Self::default()
        }
    }
}

fn cir(limit: &LimitReport) -> String {
    limit
        .cir_pps
        .map_or_else(|| print::rounded(limit.cir_bps.unwrap_or(0) as f64, "bit/s"), |pps| print::rounded(pps, "pps"))
}
