//! Keeps a shaper's buckets in step with the packets that really wait.

use std::collections::HashMap;

use anyhow::Result;
use sluis_core::{
    bucket::refund,
    case::SHARED_SLOT,
    shape::wait_for,
    tables::{Rule, RuleKind},
    word::Word,
};

use super::{Engine, Running, record::Placement};
use crate::{compile::queues::Qdisc, kernel::system::now_ns, policy::Backend, units::scale};

impl Engine {
    /// An HTB class that was served late has lost tokens that its bucket still counts. The queue
    /// is then longer than the program thinks, and stays so. This charges the bucket the difference.
    pub fn charge_htb_lateness(&self, is_busy: impl Fn(&str) -> bool) -> Result<()> {
        let running = self.running()?;
        let rules = running.policy.rules.iter().zip(&running.rules);
        let busy: Vec<_> =
            rules.filter(|(rule, compiled)| compiled.shaping.first_class != 0 && is_busy(&rule.name)).collect();
        if busy.is_empty() {
            return Ok(());
        }
        let before_ns = now_ns();
        let mut backlog_bits: HashMap<u32, i64> = HashMap::new();
        for (&ifindex, _) in running.qdiscs.iter().filter(|(_, qdisc)| qdisc.backend() == Backend::Htb) {
            for (minor, statistics) in self.root(ifindex, Backend::Htb).classes()? {
                *backlog_bits.entry(minor.into()).or_default() += 8 * i64::from(statistics.backlog_bytes);
            }
        }
        for (_, rule) in busy {
            // The level as of before the dump, less what has been charged since: it can only be too low.
            let supply = rule.profiles.committed.at(before_ns);
            for_each_bucket(running, rule, |slot, bucket| {
                let waiting = backlog_bits.get(&rule.shaping.lane_class(slot, false)).copied().unwrap_or(0);
                let uncharged = waiting + supply.level(bucket);
                if waiting > 0 && uncharged > 0 {
                    supply.charge(bucket, uncharged);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// A debt is a wait at the rate of its time: at a hundredth of that rate it would stall the
    /// rule. fq keeps the departure times that it has, so the debt is scaled to match them. HTB
    /// sends its backlog at the new rate, so a backlog that would wait too long is dropped.
    pub(super) fn settle_debts(&self, running: &Running, old: &Placement, rule: &Rule) -> Result<()> {
        let new_rate = rule.profiles.committed.clock.tokens_per_s();
        let old_rate = old.profiles.map_or(new_rate, |profiles| profiles.committed.clock.tokens_per_s());
        if rule.kind != RuleKind::Shape || old_rate == new_rate {
            return Ok(());
        }
        for_each_bucket(running, rule, |slot, bucket| {
            let level = rule.profiles.committed.at(now_ns()).level(bucket).min(0);
            if rule.shaping.first_class == 0 {
                let wait_ns = wait_for(level, old_rate).min(rule.shaping.max_delay_ns);
                refund(bucket, -level - scale(wait_ns, new_rate, sluis_core::clock::NS_PER_S) as i64);
            } else if wait_for(level, new_rate) > rule.shaping.max_delay_ns {
                let minor = rule.shaping.lane_class(slot, false) as u16;
                for (&ifindex, qdisc) in &running.qdiscs {
                    if let Qdisc::Htb(classes) = qdisc
                        && let Some(class) = classes.get(&minor)
                    {
                        self.root(ifindex, Backend::Htb).flush_class(minor, class)?;
                    }
                }
                refund(bucket, -rule.profiles.committed.at(now_ns()).level(bucket).min(0));
            }
            Ok(())
        })
    }
}

/// Visits the committed bucket of each key in use, and the shared one.
fn for_each_bucket(running: &Running, rule: &Rule, mut visit: impl FnMut(u32, &Word) -> Result<()>) -> Result<()> {
    visit(SHARED_SLOT, &running.datapath.rule_states()?[rule.buckets_id as usize].shared.committed)?;
    if rule.keying.slots == 0 {
        return Ok(());
    }
    let cells = running.datapath.flow_table(rule.buckets_id)?;
    let mut used = (0..rule.keying.slots).zip(cells.iter()).filter(|(_, cell)| cell.tag.get() != 0);
    used.try_for_each(|(slot, cell)| visit(slot, &cell.buckets.committed))
}
