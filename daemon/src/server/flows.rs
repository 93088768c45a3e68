//! `sluis flows`: a rule's heaviest keys, read straight from its flow table.

use std::{cmp::Reverse, collections::BinaryHeap, thread, time::Duration};

use anyhow::Result;
use sluis_core::{flows::LimitState, meter::clock::NS_PER_S, packet::Direction};

use super::subscribers;
use crate::{
    api::flows::{FlowReport, FlowsReport, FlowsRequest, Level},
    dataplane::Snapshot,
    policy::names,
    problem::Problem,
    sys::system::now_ns,
    units::scale,
};

pub const MAX_SHOWN: usize = 100_000;
pub const MEASURING_TIME: Duration = Duration::from_millis(400);

const DEFAULT_COUNT: usize = 20;

/// Of a rule, or else of a plan.
pub fn report(running: &Snapshot, FlowsRequest { rule: name, direction, count }: FlowsRequest) -> Result<FlowsReport> {
    let count = count.unwrap_or(DEFAULT_COUNT);
    let way = direction.as_deref().map(names::direction).transpose()?;
    let rule = running.policy.rules.iter().find(|rule| rule.name == name);
    let is_plan = way.is_some() || rule.is_none_or(|rule| rule.limit().is_none());
    if is_plan && let Some(report) = subscribers::heaviest(running, &name, way.unwrap_or(Direction::Egress), count) {
        return Ok(report);
    }
    of_rule(running, name, count)
}

fn of_rule(running: &Snapshot, name: String, count: usize) -> Result<FlowsReport> {
    let position = running.policy.position_of(&name)?;
    let rule = &running.rules[position];
    let limit = running.policy.rules[position].limit().ok_or_else(|| {
        Problem::new(format!("rule {name:?} has an action and no buckets"), "`sluis status` shows its counters")
    })?;
    let level = |state: &LimitState| {
        let supply = rule.profiles.committed.at(now_ns());
        Level::new(rule.unit, supply.level(state.committed()), supply.burst())
    };
    let shared = Some(level(&running.maps.rule_states()?[rule.buckets_id as usize].shared));
    let mut report = FlowsReport { rule: name, shared, keys: None, flows: Vec::new() };
    let Some(per) = &limit.per else { return Ok(report) };

    let table = running.maps.flow_table(rule.buckets_id, rule.keying)?;
    let table = table.view();
    let amount_of =
        |index| table.slot(index).ok().filter(|slot| !slot.owner().is_nobody()).map(|slot| slot.offered.get());
    let heaviest = Heaviest::measure(0..rule.keying.slots, amount_of, count);
    report.keys = Some(heaviest.key_count);
    for (index, per_second, in_all) in heaviest.ranking {
        let slot = table.slot(index)?;
        let key = per.describe_key(&bytemuck::cast(table.key(index)));
        let ban_ends_ns = if rule.keying.is_watched() { table.watch(index)?.ban.ends_ns(slot) } else { 0 };
        report.flows.push(FlowReport {
            banned_for_ms: ban_ends_ns.checked_sub(now_ns()).map(|left_ns| left_ns / 1_000_000),
            ..FlowReport::new(key, rule.unit, (per_second, in_all), level(&slot.state))
        });
    }
    Ok(report)
}

pub struct Heaviest {
    /// Heaviest first: the key, what it offers in a second, and what it has offered in all.
    pub ranking: Vec<(u32, u64, u64)>,
    pub key_count: u64,
}

impl Heaviest {
    /// Ranks `keys` by what they offer right now, and then by what they have offered in all.
    /// `amount_of` gives `None` for one that is not in use.
    pub fn measure(
        keys: impl Iterator<Item = u32> + Clone,
        amount_of: impl Fn(u32) -> Option<u64>,
        count: usize,
    ) -> Self {
        let (start_ns, earlier_amounts) =
            (now_ns(), keys.clone().map(|key| amount_of(key).unwrap_or(0)).collect::<Vec<_>>());
        thread::sleep(MEASURING_TIME);

        let (elapsed_ns, mut heaviest, mut key_count) = (now_ns() - start_ns, BinaryHeap::new(), 0);
        for (key, earlier) in keys.zip(earlier_amounts) {
            let Some(amount) = amount_of(key) else { continue };
            // A slot's count starts again when another key takes it.
            let weight = Reverse((amount.checked_sub(earlier).unwrap_or(amount), amount, key));
            if heaviest.len() < count.min(MAX_SHOWN) {
                heaviest.push(weight);
            } else if let Some(mut lightest) = heaviest.peek_mut().filter(|lightest| weight < **lightest) {
                *lightest = weight;
            }
            key_count += 1;
        }
        let rank = |Reverse((growth, amount, key))| (key, scale(growth, NS_PER_S, elapsed_ns), amount);
        Self { ranking: heaviest.into_sorted_vec().into_iter().map(rank).collect(), key_count }
    }
}
