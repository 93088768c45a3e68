//! Reads the running policy's counters and buckets into a [`Report`].

use std::collections::HashMap;

use anyhow::Result;
use sluis_core::{clock::NS_PER_S, counters::RuleCounters, tables::Rule};

use crate::{
    compile::runs_on,
    engine::Running,
    kernel::system::now_ns,
    report::{HookReport, LiveReport, Report, offered},
    units::scale,
};

/// A key stays active for this long after its bucket has filled up.
const ACTIVE_FOR_S: u64 = 5;

/// The counters of all rules at one moment, by name.
#[derive(Default)]
struct Sample {
    taken_ns: u64,
    counters: HashMap<String, RuleCounters>,
}

/// The last two samples, from which the rates come.
#[derive(Default)]
pub struct Rates {
    earlier: Sample,
    later: Sample,
}

impl Rates {
    pub fn sample(&mut self, running: &Running) -> Result<()> {
        let names = running.policy.rules.iter().map(|rule| rule.name.clone());
        let read = |(name, rule): (String, &Rule)| Ok((name, running.datapath.counters(rule.counters_id)?));
        let sample =
            Sample { taken_ns: now_ns(), counters: names.zip(&running.rules).map(read).collect::<Result<_>>()? };
        self.earlier = std::mem::replace(&mut self.later, sample);
        Ok(())
    }

    fn per_second(&self, name: &str, count: impl Fn(&RuleCounters) -> u64) -> u64 {
        let Some((earlier, later)) = self.earlier.counters.get(name).zip(self.later.counters.get(name)) else {
            return 0;
        };
        scale(
            count(later).saturating_sub(count(earlier)),
            NS_PER_S,
            (self.later.taken_ns - self.earlier.taken_ns).max(1),
        )
    }
}

pub fn report(running: &Running, rates: &Rates) -> Result<Report> {
    let mut report = Report::of_policy(&running.policy, &running.interfaces);
    report.totals = Some(running.datapath.totals()?);
    let interfaces: HashMap<_, _> = running.interfaces.iter().map(|interface| (interface.index, interface)).collect();
    for ((entry, rule), compiled) in report.rules.iter_mut().zip(&running.policy.rules).zip(&running.rules) {
        let hooks = running.hooks.iter().filter(|(hook, _)| runs_on(rule, (interfaces[&hook.ifindex], hook.direction)));
        entry.counters = Some(running.datapath.counters(compiled.counters_id)?);
        entry.live = Some(LiveReport {
            hooks: hooks
                .map(|(hook, interface)| HookReport { interface: interface.clone(), hook: hook.kind })
                .collect(),
            offered_bps: 8 * rates.per_second(&rule.name, |counters| offered(counters).bytes),
            offered_pps: rates.per_second(&rule.name, |counters| offered(counters).packets),
            passed_bps: 8 * rates
                .per_second(&rule.name, |counters| offered(counters).bytes.saturating_sub(counters.dropped.bytes)),
            passed_pps: rates
                .per_second(&rule.name, |counters| offered(counters).packets.saturating_sub(counters.dropped.packets)),
            active_flows: (compiled.keying.slots > 0).then(|| count_active_flows(running, compiled)).transpose()?,
        });
    }
    Ok(report)
}

fn count_active_flows(running: &Running, rule: &Rule) -> Result<u64> {
    let cells = running.datapath.flow_table(rule.buckets_id)?;
    let meter = rule.profiles.meter(rule.algorithm, now_ns());
    let active_tokens = (ACTIVE_FOR_S * rule.profiles.committed.clock.tokens_per_s()) as i64;
    let slots = cells.iter().take(rule.keying.slots as usize);
    Ok(slots.filter(|cell| cell.tag.get() != 0 && meter.idle_tokens(&cell.buckets) < active_tokens).count() as u64)
}
