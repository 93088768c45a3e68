//! Reads from the data path and from the host what the controllers need to know.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use sluis_core::{
    maps::rule::{Rule, RuleKind},
    meter::{TOKENS_PER_PACKET, Unit},
};

use crate::{
    api::counters::{RuleCounters, Tally},
    control::{
        Controlled,
        cluster::lease::Scope,
        samples::{BanSample, ClusterSample, HostSample, KeyUsage, Load},
    },
    dataplane::{Snapshot, keys::Readings},
    policy::{EntryId, controls::Signal, names},
    sys::load,
};

/// The counts of each watched key, as of the last sample.
#[derive(Default)]
pub struct Sampler {
    offered: BTreeMap<EntryId, Readings>,
    passed: BTreeMap<EntryId, Readings>,
}

impl Sampler {
    pub fn of_bans(
        &mut self,
        running: &Snapshot,
        entries: &[Controlled],
        now_ns: u64,
    ) -> Result<BTreeMap<EntryId, BanSample>> {
        let mut earlier = std::mem::take(&mut self.offered);
        let mut samples = BTreeMap::new();
        for entry in entries {
            let Some(keys) = running.watched_keys(entry.index)? else { continue };
            let mut sample = BanSample { slots: keys.slots(), bans: keys.bans()?, offered: KeyUsage::default() };
            if entry.can_ban() {
                let mut readings = earlier.remove(&entry.id).unwrap_or_default();
                let (elapsed_ns, tokens) = keys.growth(&mut readings, |watch| &watch.offered_tokens, now_ns)?;
                sample.offered = KeyUsage { elapsed_ns, tokens };
                self.offered.insert(entry.id.clone(), readings);
            }
            samples.insert(entry.id.clone(), sample);
        }
        Ok(samples)
    }

    pub fn of_cluster(
        &mut self,
        running: &Snapshot,
        entries: &[Controlled],
        now_ns: u64,
    ) -> Result<BTreeMap<EntryId, ClusterSample>> {
        let mut earlier = std::mem::take(&mut self.passed);
        let mut samples = BTreeMap::<_, ClusterSample>::new();
        for entry in entries {
            for (scope, _) in entry.scopes() {
                let sample = samples.entry(entry.id.clone()).or_default();
                if scope == Scope::Overall {
                    sample.load = load_of(running, entry, now_ns)?;
                } else if let Some(keys) = running.watched_keys(entry.index)? {
                    let mut readings = earlier.remove(&entry.id).unwrap_or_default();
                    let (elapsed_ns, tokens) = keys.growth(&mut readings, |watch| &watch.passed_tokens, now_ns)?;
                    sample.passed = KeyUsage { elapsed_ns, tokens };
                    self.passed.insert(entry.id.clone(), readings);
                }
            }
        }
        Ok(samples)
    }
}

pub fn host_sample(signal: Signal, taken_ns: u64) -> Result<HostSample> {
    let pressure = |resource| load::stalled_us(resource).map(|stalled_us| (stalled_us, taken_ns as f64 / 1e3));
    let read = match signal {
        Signal::Cpu => load::cpu_time(),
        Signal::Load => load::load_average().map(|average| (average, 0.0)),
        Signal::CpuPressure => pressure("cpu"),
        Signal::MemoryPressure => pressure("memory"),
        Signal::IoPressure => pressure("io"),
    };
    let (amount, elapsed) = read.with_context(|| format!("cannot follow {}", names::of(names::SIGNALS, signal)))?;
    Ok(HostSample { amount, elapsed, taken_ns })
}

fn load_of(running: &Snapshot, entry: &Controlled, now_ns: u64) -> Result<Load> {
    let mut load = Load::default();
    for rule in entry.drawers.iter().map(|&drawer| &running.rules[drawer]) {
        let counters = RuleCounters::from(running.maps.counters(rule.counters_id)?);
        let (passed, refusals) = passed_and_refused(rule, &counters);
        load.passed_tokens += match rule.unit {
            Unit::Bits => {
                8 * passed.bytes.saturating_add_signed(passed.packets as i64 * i64::from(rule.overhead_bytes))
            }
            Unit::Packets => passed.packets * TOKENS_PER_PACKET,
        };
        load.packets += counters.offered().packets;
        load.refusals += refusals;
        load.delay_ns = load.delay_ns.wrapping_add(counters.delay_ns);
    }

    let own = &running.rules[entry.index];
    let is_group = matches!(entry.id, EntryId::Group(..));
    if is_group {
        load.passed_tokens = running.maps.counters(own.counters_id)?.carried_bits;
    }
    if is_group || own.has_total {
        let state = &running.maps.rule_states()?[own.buckets_id as usize];
        let (profile, bucket) = if is_group {
            (&own.profiles.committed, state.shared.committed())
        } else {
            (&own.profiles.total, &state.total)
        };
        let supply = profile.at(now_ns);
        load.has_spare_tokens = supply.level(bucket) >= supply.burst() / 8 * 7;
    }
    Ok(load)
}

/// What took tokens, and how many packets found none.
fn passed_and_refused(rule: &Rule, counters: &RuleCounters) -> (Tally, u64) {
    let unmetered = counters.banned.packets + counters.rejected.packets;
    if rule.kind != RuleKind::Shape {
        return (counters.conform, (counters.exceed.packets + counters.violate.packets).saturating_sub(unmetered));
    }
    let (all, dropped) = (counters.offered(), if rule.observes { counters.spared } else { counters.dropped });
    let passed =
        Tally { packets: all.packets.saturating_sub(dropped.packets), bytes: all.bytes.saturating_sub(dropped.bytes) };
    (passed, (dropped.packets + counters.ecn_marked.packets).saturating_sub(unmetered))
}
