//! `sluis flows`: a rule's heaviest keys, read straight from its flow table.

use std::{cmp::Reverse, collections::BinaryHeap, thread, time::Duration};

use anyhow::Result;
use sluis_core::{
    clock::NS_PER_S,
    flows::Cell,
    meter::Buckets,
    tables::{Rule, RuleState},
};

use crate::{
    engine::Running,
    kernel::{mapped::Mapped, system::now_ns},
    policy::limit::Per,
    problem::Problem,
    report::flows::{FlowReport, FlowsReport, Level},
    units::scale,
};

pub const MAX_SHOWN: usize = 100_000;
pub const MEASURING_TIME: Duration = Duration::from_millis(400);

/// A rule's buckets. Reading them needs nothing else of the daemon, so it holds nothing else up.
pub struct Probe {
    name: String,
    rule: Rule,
    states: Mapped<RuleState>,
    keyed: Option<(Per, Mapped<Cell>)>,
}

impl Probe {
    pub fn new(running: &Running, name: &str) -> Result<Self> {
        let position = running.policy.position_of(name)?;
        let rule = running.rules[position];
        let limit = running.policy.rules[position].limit().ok_or_else(|| {
            Problem::new(format!("rule {name:?} has an action and no buckets"), "`sluis status` shows its counters")
        })?;
        let table = |per: &Per| running.datapath.flow_table(rule.buckets_id).map(|table| (per.clone(), table));
        let keyed = limit.per.as_ref().map(table).transpose()?;
        Ok(Self { name: name.to_owned(), rule, states: running.datapath.rule_states()?, keyed })
    }

    pub fn measure(self, count: usize) -> FlowsReport {
        let shared = Some(self.level(&self.states[self.rule.buckets_id as usize].shared));
        let mut report = FlowsReport { rule: self.name.clone(), shared, keys: None, flows: Vec::new() };
        let Some((per, cells)) = &self.keyed else { return report };
        let amount_of =
            |slot: u32| Some(&cells[slot as usize]).filter(|cell| cell.tag.get() != 0).map(|cell| cell.offered.get());
        let heaviest = Heaviest::measure(0..self.rule.keying.slots, amount_of, count);
        let flow = |(slot, per_second, in_all): (u32, u64, u64)| {
            let (cell, now_ns) = (&cells[slot as usize], now_ns());
            let key = per.describe_key(&bytemuck::cast(self.rule.keying.stored_key(cells, slot)));
            let ban = self.rule.keying.watch(&&**cells, slot).filter(|watch| watch.bans(cell, now_ns));
            let banned_for_ms = ban.map(|watch| watch.ban_ends_ns.get().saturating_sub(now_ns) / 1_000_000);
            FlowReport {
                banned_for_ms,
                ..FlowReport::new(key, self.rule.unit, (per_second, in_all), self.level(&cell.buckets))
            }
        };
        (report.keys, report.flows) = (Some(heaviest.key_count), heaviest.ranking.into_iter().map(flow).collect());
        report
    }

    fn level(&self, buckets: &Buckets) -> Level {
        let supply = self.rule.profiles.committed.at(now_ns());
        Level::new(self.rule.unit, supply.level(&buckets.committed), supply.burst())
    }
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
