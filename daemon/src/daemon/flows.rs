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
const MEASURING_TIME: Duration = Duration::from_millis(400);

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

    /// Ranks the keys by what they offer right now, and then by what they have offered in all.
    pub fn measure(self, count: usize) -> FlowsReport {
        let mut report = FlowsReport {
            rule: self.name.clone(),
            shared: self.level(&self.states[self.rule.buckets_id as usize].shared),
            keys: None,
            flows: Vec::new(),
        };
        let Some((per, cells)) = &self.keyed else { return report };
        let slots = &cells[..self.rule.keying.slots as usize];
        let (start_ns, earlier_bytes) = (now_ns(), slots.iter().map(|cell| cell.bytes.get()).collect::<Vec<_>>());
        thread::sleep(MEASURING_TIME);

        let (elapsed_ns, mut heaviest, mut keys) = (now_ns() - start_ns, BinaryHeap::new(), 0);
        for ((slot, cell), earlier) in (0..).zip(slots).zip(earlier_bytes).filter(|((_, cell), _)| cell.tag.get() != 0)
        {
            let bytes = cell.bytes.get();
            // The count starts again when another key takes the slot.
            let weight = Reverse((bytes.checked_sub(earlier).unwrap_or(bytes), bytes, slot));
            if heaviest.len() < count.min(MAX_SHOWN) {
                heaviest.push(weight);
            } else if let Some(mut lightest) = heaviest.peek_mut().filter(|lightest| weight < **lightest) {
                *lightest = weight;
            }
            keys += 1;
        }
        let flow = |Reverse((new_bytes, bytes, slot)): Reverse<(u64, u64, u32)>| FlowReport {
            key: per.describe_key(&bytemuck::cast(self.rule.keying.stored_key(cells, slot))),
            offered_bps: scale(8 * new_bytes, NS_PER_S, elapsed_ns),
            bytes,
            level: self.level(&slots[slot as usize].buckets),
        };
        (report.keys, report.flows) = (Some(keys), heaviest.into_sorted_vec().into_iter().map(flow).collect());
        report
    }

    fn level(&self, buckets: &Buckets) -> Level {
        let supply = self.rule.profiles.committed.at(now_ns());
        Level::new(self.rule.unit, supply.level(&buckets.committed), supply.burst())
    }
}
