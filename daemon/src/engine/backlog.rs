//! Keeps a shaper's buckets in step with the packets that really wait.

use std::collections::HashMap;

use anyhow::Result;
use sluis_core::{
    bucket::refund,
    case::SHARED_SLOT,
    clock::NS_PER_S,
    shape::{key_class, lane_class, wait_for},
    subscriber::lane_account,
    tables::{Rule, RuleKind},
    word::Word,
};

use super::{Engine, Running, record::Placement};
use crate::{
    compile::{ClassBlock, queues::Qdisc},
    kernel::system::now_ns,
    policy::{self, Backend, Role},
    units::scale,
};

impl Engine {
    /// An HTB class that was served late has lost tokens that its bucket still counts. The queue
    /// is then longer than the program thinks, and stays so. This charges the bucket the difference.
    pub fn charge_htb_lateness(&self, is_busy: impl Fn(&policy::Rule) -> bool) -> Result<()> {
        let running = self.running()?;
        // In a group, a queue is not a debt in the rule's own bucket; and a group's burst covers lateness.
        let is_alone =
            |block: &&ClassBlock| block.keys.is_some() && running.hierarchy.nodes[block.node].parent.is_none();
        let entry_of = |block: &ClassBlock| running.hierarchy.nodes[block.node].entry;
        let busy: Vec<_> = running
            .blocks
            .iter()
            .filter(is_alone)
            .filter(|block| is_busy(running.policy.entry(entry_of(block))))
            .collect();
        if busy.is_empty() {
            return Ok(());
        }
        let before_ns = now_ns();
        let mut backlog_bits: HashMap<u32, i64> = HashMap::new();
        for (&ifindex, _) in running.qdiscs.iter().filter(|(_, qdisc)| qdisc.backend() == Backend::Htb) {
            for (minor, (_, statistics)) in self.root(ifindex, Backend::Htb).classes()? {
                *backlog_bits.entry(minor.into()).or_default() += 8 * i64::from(statistics.backlog_bytes);
            }
        }
        for block in busy {
            let rule = &running.rules[entry_of(block)];
            // The level as of before the dump, less what has been charged since: it can only be too low.
            let supply = rule.profiles.committed.at(before_ns);
            self.for_each_queue(running, block, |slot, bucket| {
                let waiting = backlog_bits.get(&lane_class(block.first, slot, false)).copied().unwrap_or(0);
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
    pub(super) fn settle_debts(&self, running: &Running, old: &Placement, entry: usize) -> Result<()> {
        let rule = &running.rules[entry];
        let new_rate = rule.profiles.committed.clock.tokens_per_s();
        let old_rate = old.profiles.map_or(new_rate, |profiles| profiles.committed.clock.tokens_per_s());
        if rule.kind != RuleKind::Shape || old_rate == new_rate {
            return Ok(());
        }
        let level = |bucket: &Word| rule.profiles.committed.at(now_ns()).level(bucket).min(0);
        let blocks: Vec<_> =
            running.blocks.iter().filter(|block| running.hierarchy.nodes[block.node].entry == entry).collect();
        for block in &blocks {
            self.for_each_queue(running, block, |slot, bucket| {
                if wait_for(level(bucket), new_rate) > rule.shaping.max_delay_ns {
                    self.flush(running, lane_class(block.first, slot, false) as u16)?;
                    refund(bucket, -level(bucket));
                }
                Ok(())
            })?;
        }
        let rescale = |bucket: &Word| {
            let level = level(bucket);
            let wait_ns = wait_for(level, old_rate).min(rule.shaping.max_delay_ns);
            refund(bucket, -level - scale(wait_ns, new_rate, NS_PER_S) as i64);
        };
        match running.policy.entry(entry) {
            _ if !blocks.is_empty() => {}
            plan if plan.role == Role::Plan => {
                let sides =
                    running.accounts.iter().map(|&index| &self.ledger.account(index).sides[plan.direction as usize]);
                sides
                    .filter(|side| side.lineage.get() == rule.lineage)
                    .for_each(|side| rescale(&side.buckets.committed));
            }
            _ => for_each_bucket(running, rule, |_, bucket| {
                rescale(bucket);
                Ok(())
            })?,
        }
        Ok(())
    }

    fn flush(&self, running: &Running, minor: u16) -> Result<()> {
        for (&ifindex, qdisc) in &running.qdiscs {
            if let Qdisc::Htb(classes) = qdisc
                && let Some(class) = classes.get(&minor)
            {
                self.root(ifindex, Backend::Htb).flush_class(minor, class)?;
            }
        }
        Ok(())
    }

    /// Visits each key of the block that is in use, with its committed bucket.
    fn for_each_queue(
        &self,
        running: &Running,
        block: &ClassBlock,
        mut visit: impl FnMut(u32, &Word) -> Result<()>,
    ) -> Result<()> {
        let entry = running.hierarchy.nodes[block.node].entry;
        let (plan, rule) = (running.policy.entry(entry), &running.rules[entry]);
        if plan.role != Role::Plan {
            return for_each_bucket(running, rule, visit);
        }
        let lanes = running.datapath.lanes()?;
        for lane in 0..block.keys.unwrap_or(0) {
            let Some(account) = lane_account(&lanes[key_class(block.first, lane) as usize]) else { continue };
            let side = &self.ledger.account(account).sides[plan.direction as usize];
            if side.lineage.get() == rule.lineage {
                visit(lane, &side.buckets.committed)?;
            }
        }
        Ok(())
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
