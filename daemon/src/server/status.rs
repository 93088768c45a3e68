//! Reads the running policy's counters and buckets into a [`Report`].

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use sluis_core::{
    error::Error,
    flows::Slot,
    maps::{
        counters,
        rule::{Rule, RuleKind},
    },
    meter::clock::NS_PER_S,
};

use super::{reload::time_left_ms, view::View};
use crate::{
    api::{
        counters::{RuleCounters, Tally},
        status::{GroupLoad, HookReport, LiveReport, OverrideReport, Report},
    },
    compile::queues::locations_of,
    convert::error_name,
    dataplane::Snapshot,
    interface::Interface,
    policy::{Entry, EntryId, GroupId},
    sys::{netlink::Netlink, qdiscs, system::now_ns},
    units::scale,
};

/// A key stays active for this long after its bucket has filled up.
const ACTIVE_FOR_S: u64 = 5;

/// The counters of all entries at one moment.
#[derive(Default)]
struct Sample {
    taken_ns: u64,
    counters: HashMap<EntryId, counters::RuleCounters>,
}

/// The last two samples, from which the rates come.
#[derive(Clone, Default)]
pub struct Rates {
    earlier: Arc<Sample>,
    later: Arc<Sample>,
}

impl Rates {
    pub fn sample(&mut self, running: &Snapshot) -> Result<()> {
        let read = |(entry, rule): (Entry, &Rule)| Ok((entry.id(), running.maps.counters(rule.counters_id)?));
        let taken_ns = now_ns();
        let counters = running.policy.entries().zip(&running.rules).map(read).collect::<Result<_>>()?;
        self.earlier = std::mem::replace(&mut self.later, Arc::new(Sample { taken_ns, counters }));
        Ok(())
    }

    pub fn per_second(&self, entry: Entry, count: impl Fn(&counters::RuleCounters) -> u64) -> u64 {
        let id = entry.id();
        let Some((earlier, later)) = self.earlier.counters.get(&id).zip(self.later.counters.get(&id)) else {
            return 0;
        };
        // A sum may wrap round, and an entry that was removed and made again counts from zero.
        let growth = (count(later).wrapping_sub(count(earlier)) as i64).max(0) as u64;
        scale(growth, NS_PER_S, (self.later.taken_ns - self.earlier.taken_ns).max(1))
    }
}

impl View {
    pub fn status(&self) -> Result<Report> {
        let running = &self.running;
        let (fault_kinds, faults) = self.faults().into_iter().unzip();
        let overrides = self
            .overrides()
            .map(|(entry, reason)| OverrideReport { entry: entry.clone(), idle_reason: reason.map(str::to_owned) });
        let mut report = Report {
            faults,
            fault_kinds,
            policy: self.origin.path.as_ref().map(|path| path.display().to_string()),
            overrides: overrides.collect(),
            awaited: self.awaited.report(),
            rollback_in_ms: self.rollback_deadline.map(time_left_ms),
            totals: Some(running.maps.totals()?.into()),
            lookup_failed: Some(running.failed_lookups()?.into()),
            errors: errors(running)?,
            ..Report::of_policy(&running.policy, &running.interfaces)
        };
        report.controls = Some(self.controllers.lock().report(now_ns()));

        let qdisc_drops = qdisc_drops(running)?;
        let interfaces = running.interfaces.iter().map(|interface| (interface.index, interface)).collect();
        let entries = running.policy.traffic_entries().zip(&running.rules);
        for (report, (entry, rule)) in report.traffic_entries_mut().zip(entries) {
            if let Some(limit) = &mut report.limit {
                // HTB may hold fewer keys than the policy asks for.
                limit.max_flows = limit.max_flows.map(|_| rule.keying.slots);
            }
            report.counters = Some(running.maps.counters(rule.counters_id)?.into());
            report.live = Some(LiveReport {
                hooks: hooks_of(running, entry, &interfaces),
                ..self.live_report(entry, rule, &qdisc_drops)
            });
        }

        let rules = &running.rules[running.policy.index_of_group(GroupId(0))..];
        for (report, (group, rule)) in report.groups.iter_mut().zip(running.policy.groups.iter().zip(rules)) {
            let counters = running.maps.counters(rule.counters_id)?;
            report.load = Some(GroupLoad {
                passed_bits: counters.carried_bits,
                borrowed_bits: counters.borrowed_bits,
                passed_bps: self.rates.per_second(Entry::Group(group), |counters| counters.carried_bits),
                borrowed_bps: self.rates.per_second(Entry::Group(group), |counters| counters.borrowed_bits),
            });
        }
        Ok(report)
    }

    /// But for its hooks.
    fn live_report(&self, entry: Entry, rule: &Rule, qdisc_drops: &HashMap<u32, u64>) -> LiveReport {
        let running = &self.running;
        let per_second =
            |count: fn(RuleCounters) -> u64| self.rates.per_second(entry, |counters| count((*counters).into()));
        let mut live = LiveReport {
            offered_bps: 8 * per_second(|counters| counters.offered().bytes),
            offered_pps: per_second(|counters| counters.offered().packets),
            passed_bps: 8 * per_second(|counters| counters.offered().bytes.saturating_sub(counters.dropped.bytes)),
            passed_pps: per_second(|counters| counters.offered().packets.saturating_sub(counters.dropped.packets)),
            borrowed_bps: entry.parent().map(|_| per_second(|counters| counters.borrowed_bits)),
            active_flows: count_active_flows(running, rule),
            ..LiveReport::default()
        };
        if rule.kind == RuleKind::Shape {
            let locations = locations_of(entry, &running.interfaces, &running.locations);
            let devices: BTreeSet<_> = locations.map(|(_, location)| location.device_index).collect();
            let delayed_pps = per_second(|counters| counters.delayed.packets);
            live.queue_delay_ns = Some(per_second(|counters| counters.delay_ns) / delayed_pps.max(1));
            live.qdisc_dropped_packets = Some(devices.iter().filter_map(|device| qdisc_drops.get(device)).sum());
        }
        live
    }
}

fn errors(running: &Snapshot) -> Result<BTreeMap<String, Tally>> {
    Error::all().map(|error| Ok((error_name(error).to_owned(), running.maps.errors(error)?.into()))).collect()
}

/// By device: the packets that our qdisc has dropped by itself.
fn qdisc_drops(running: &Snapshot) -> Result<HashMap<u32, u64>> {
    let devices = running.locations.values().map(|location| (location.device_index, location.backend));
    Ok(qdiscs::dropped_packets(&Netlink::connect()?, devices)?)
}

fn hooks_of(running: &Snapshot, entry: Entry, interfaces: &HashMap<u32, &Interface>) -> Vec<HookReport> {
    let mut reports = Vec::new();
    for (hook, attachment) in &running.hooks {
        if interfaces.get(&hook.ifindex).is_some_and(|interface| entry.runs_on((interface, hook.direction))) {
            let location = running.locations.get(&(hook.ifindex, hook.direction)).filter(|_| entry.holds_packets());
            reports.push(HookReport {
                interface: attachment.interface.clone(),
                hook: hook.kind.to_string(),
                shaper: location.map(|location| location.backend.to_string()),
            });
        }
    }
    reports
}

/// `None` without `per`, and if a change has just removed the table.
fn count_active_flows(running: &Snapshot, rule: &Rule) -> Option<u64> {
    if rule.keying.slots == 0 {
        return None;
    }
    let table = running.maps.flow_table(rule.buckets_id, rule.keying).ok()?;
    let meter = rule.profiles.meter(rule.algorithm, now_ns());
    let active_tokens = (ACTIVE_FOR_S * rule.profiles.committed.clock.tokens_per_s()) as i64;
    let is_active = |slot: &Slot| slot.owner().is_held() || meter.idle_tokens(slot.state.of_meter()) < active_tokens;
    Some(table.view().used_slots().filter(|(_, slot)| is_active(slot)).count() as u64)
}
