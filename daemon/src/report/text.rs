//! A [`Report`] for people, after a router's `show policy-map`.

use std::fmt::{self, Display, Formatter};

use super::{changes::summarised, rate, tokens};
use crate::{
    api::{
        controls::ControlsReport,
        counters::{RuleCounters, Tally},
        status::{AwaitedReport, HookReport, LimitReport, LiveReport, OverrideReport, Report, RuleReport, ShareReport},
    },
    policy::names,
    units::{
        Rate,
        print::{self, printable},
    },
};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.rules.is_empty() && self.plans.is_empty() {
            writeln!(out, "no rules\n")?;
        }
        for rule in self.traffic_entries() {
            writeln!(out, "{rule}")?;
        }
        if !self.groups.is_empty() {
            self.write_tree(out)?;
        }
        if let Some(totals) = self.totals {
            writeln!(out, "{:<11}{}", "unmatched", counted(totals.unmatched))?;
            writeln!(out, "{:<11}{}", "unparsable", counted(totals.unparsable))?;
            let unjudged = self.lookup_failed.unwrap_or_default();
            for (label, tally) in [("blocked", totals.blocked), ("allowed", totals.allowed), ("unjudged", unjudged)] {
                if tally.packets > 0 {
                    writeln!(out, "{label:<11}{}", counted(tally))?;
                }
            }
        }
        for (name, tally) in self.errors.iter().filter(|(_, tally)| tally.packets > 0) {
            writeln!(out, "{:<11}{}  {}", "error", counted(*tally), printable(name))?;
        }
        let notices = self.notices();
        if !notices.is_empty() {
            writeln!(out)?;
        }
        notices.iter().try_for_each(|(label, text)| writeln!(out, "{label:<11}{}", printable(text)))
    }
}

impl Report {
    /// What holds beside the rules, each with a label; the most pressing first.
    pub fn notices(&self) -> Vec<(&'static str, String)> {
        let rollback = self
            .rollback_in_ms
            .map(|ms| ("rollback", format!("in {} unless `sluis confirm` follows", print::span(ms.div_ceil(1000)))));
        let faults = self.faults.iter().map(|fault| ("fault", fault.clone()));
        let awaited = self.awaited.iter().map(|awaited| ("interface", awaited.to_string()));
        let controls = self.controls.iter().flat_map(ControlsReport::notices);
        let (listed, summary) = summarised(&self.overrides, |one| &one.entry.setting);
        let summary = summary.map(|summary| ("override", format!("{summary}; `sluis status --json` lists them")));
        let overrides = listed.into_iter().map(|OverrideReport { entry, idle_reason }| match idle_reason {
            Some(reason) => ("override", format!("{entry} (no effect: {reason})")),
            None => ("override", entry.to_string()),
        });
        rollback.into_iter().chain(faults).chain(awaited).chain(controls).chain(overrides).chain(summary).collect()
    }
}

impl Display for AwaitedReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{} is not there, and has been awaited for {}", self.interface, print::span(self.for_ms / 1000))?;
        self.hint.as_ref().map_or(Ok(()), |hint| write!(out, "; {hint}"))
    }
}

impl Display for RuleReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let state = match (self.enabled, self.observe) {
            (false, _) => "  [disabled]",
            (true, true) => "  [observing: changes nothing]",
            (true, false) => "",
        };
        writeln!(out, "{}{state}", printable(&self.title()))?;
        line(out, "on", format!("{} {}", self.places(), names::of(names::DIRECTIONS, self.direction.into())))?;
        line(
            out,
            "match",
            self.subscribers.map_or(self.matches.clone(), |count| print::counted(count as usize, "subscriber")),
        )?;
        if let Some(limit) = &self.limit {
            line(out, limit.verb(), limit.parameters())?;
            if let Some(per) = limit.keys(self.live.as_ref()) {
                line(out, "per", per)?;
            }
        }
        if let Some(ShareReport { parent, ceil_bps, priority }) = &self.share {
            line(out, "parent", format!("{parent}, ceil {}, priority {priority}", print::rate(Rate::bits(*ceil_bps))))?;
        }
        self.controls.iter().try_for_each(|(label, text)| line(out, label, text))?;
        if let Some(live) = &self.live {
            let flow =
                |bps, pps| format!("{} ({})", print::rounded(bps as f64, "bit/s"), print::rounded(pps as f64, "pps"));
            let (offered, passed) = (flow(live.offered_bps, live.offered_pps), flow(live.passed_bps, live.passed_pps));
            line(out, "rate", format!("offered {offered}, passed {passed}"))?;
        }
        match &self.counters {
            Some(counters) => self.write_counters(out, counters),
            None => {
                let actions = self.actions().into_iter().map(|(color, action)| format!("{color}: {action}"));
                line(out, "action", self.action.clone().unwrap_or_else(|| actions.collect::<Vec<_>>().join(", ")))
            }
        }
    }
}

impl RuleReport {
    /// The interfaces that the rule runs on, with their hooks; else those that it names.
    fn places(&self) -> String {
        const MAX_SHOWN: usize = 6;
        let hooks = self.live.iter().flat_map(|live| &live.hooks);
        let mut places: Vec<_> = hooks
            .map(|HookReport { interface, hook, shaper }| match shaper {
                Some(backend) => format!("{interface} ({hook}, {backend})"),
                None => format!("{interface} ({hook})"),
            })
            .collect();
        if places.len() > MAX_SHOWN {
            let rest = places.drain(MAX_SHOWN..).count();
            places.push(format!("and {rest} more"));
        }
        match places.is_empty() {
            true if self.live.is_some() && self.enabled => format!("{} (awaited)", self.interfaces.join(", ")),
            true => self.interfaces.join(", "),
            false => places.join(", "),
        }
    }

    /// Each colour that the rule can give, with its action.
    fn actions(&self) -> Vec<(&'static str, &str)> {
        match (&self.limit, self.action.as_deref()) {
            (Some(limit), _) => {
                let violate = limit.violate_action.as_deref().map(|action| ("violate", action));
                [("conform", limit.conform_action.as_str()), ("exceed", &limit.exceed_action)]
                    .into_iter()
                    .chain(violate)
                    .collect()
            }
            (None, Some("drop")) => vec![("exceed", "drop")],
            (None, _) => vec![("conform", "pass")],
        }
    }

    fn write_counters(&self, out: &mut Formatter, counters: &RuleCounters) -> fmt::Result {
        for (color, action) in self.actions() {
            let tally = match color {
                "conform" => counters.conform,
                "exceed" => counters.exceed,
                _ => counters.violate,
            };
            line(out, color, format!("{}  {action}", counted(tally)))?;
        }
        line(out, "dropped", counted(counters.dropped))?;
        if let Some(LiveReport { queue_delay_ns: Some(delay_ns), qdisc_dropped_packets: Some(drops), .. }) = self.live {
            line(out, "delayed", format!("{}  now by {}", counted(counters.delayed), print::time(delay_ns)))?;
            line(out, "marked", format!("{}  ECN", counted(counters.ecn_marked)))?;
            line(out, "qdisc", format!("{drops:>10} packets dropped"))?;
        } else if counters.ecn_marked.packets > 0 {
            line(out, "marked", format!("{}  ECN", counted(counters.ecn_marked)))?;
        }
        let rare = [
            ("spared", counters.spared, "would have been dropped"),
            ("banned", counters.banned, "of banned keys"),
            ("rejected", counters.rejected, "new connections, reset"),
            ("overflow", counters.overflow, "shared one bucket: raise max-flows"),
        ];
        let mut seen = rare.into_iter().filter(|(_, tally, _)| tally.packets > 0);
        seen.try_for_each(|(label, tally, note)| line(out, label, format!("{}  {note}", counted(tally))))
    }
}

impl LimitReport {
    pub(super) fn verb(&self) -> &'static str {
        if self.max_delay_ns.is_some() { "shape" } else { "police" }
    }

    pub(super) fn parameters(&self) -> String {
        let rate = |label, bps, pps| rate(bps, pps).map(|rate| format!("{label} {}", print::rate(rate)));
        let burst = |label, bits, packets| {
            tokens(bits, packets).map(|(unit, size)| format!("{label} {}", print::burst(unit, size)))
        };
        let parts = [
            rate("CIR", self.cir_bps, self.cir_pps),
            burst("Bc", self.bc_bits, self.bc_packets),
            Some(format!("Tc {}", print::time(self.tc_ns))),
            self.max_delay_ns.map(|ns| format!("max delay {}", print::time(ns))),
            rate("PIR", self.pir_bps, self.pir_pps),
            rate("EIR", self.eir_bps, self.eir_pps),
            burst("Be", self.be_bits, self.be_packets),
            self.meter.strip_prefix("rfc").map(|number| format!("RFC {number}")),
            self.color_aware.then(|| "color-aware".to_owned()),
            (self.refill == "interval").then(|| "refilled once every Tc".to_owned()),
            (self.overhead_bytes != 0).then(|| format!("overhead {} B", self.overhead_bytes)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn keys(&self, live: Option<&LiveReport>) -> Option<String> {
        let flows = match live.and_then(|live| live.active_flows) {
            Some(active) => format!("{active} active flows of {}", self.max_flows?),
            None => format!("up to {} flows", self.max_flows?),
        };
        let total = rate(self.total_bps, self.total_pps).map(|total| format!(", total {}", print::rate(total)));
        Some(format!("{}, {flows}{}", self.per.as_ref()?, total.unwrap_or_default()))
    }
}

pub(super) fn line(out: &mut Formatter, label: &str, text: impl AsRef<str>) -> fmt::Result {
    writeln!(out, "  {label:<9}{}", printable(text.as_ref()))
}

pub(super) fn counted(tally: Tally) -> String {
    format!("{:>10} packets {:>14} bytes", tally.packets, tally.bytes)
}
