//! Keeps a shaper's buckets in step with the packets that really wait.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use sluis_core::{
    maps::{
        class::ClassState,
        context::SHARED_SLOT,
        rule::{Rule, RuleKind},
    },
    meter::{
        bucket::{refund, wait_for},
        clock::NS_PER_S,
    },
    shape::htb::{band_minor, key_minor, slot_account},
    word::Word,
};

use super::{DataPlane, Running, id_allocation::Predecessor};
use crate::{
    compile::{HtbClassRange, queues::Qdisc},
    interface::Backend,
    policy::{Entry, subscribers::OWN_PLAN_PREFIX},
    sys::system::now_ns,
    units::scale,
};

impl DataPlane {
    /// HTB keeps its own count of tokens. It loses some when its timer is late, and a group loses
    /// some when no packet comes to draw them. A queue is then longer or shorter than the program
    /// thinks, and stays so for as long as it lasts. This brings the program's count back in step.
    pub fn follow_htb(&self, is_busy: impl Fn(Entry) -> bool) -> Result<()> {
        let running = self.running()?;
        let (hierarchy, leaves) =
            (&running.hierarchy, || running.htb_ranges.iter().filter(|range| range.keys.is_some()));
        let busy: Vec<_> =
            leaves().filter(|range| is_busy(running.policy.entry(hierarchy.nodes[range.node].entry))).collect();
        if busy.is_empty() {
            return Ok(());
        }
        let (before_ns, backlog_bits) = (now_ns(), self.backlog_bits(running)?);
        let waiting =
            |range: &HtbClassRange, slot| backlog_bits.get(&band_minor(range.first, slot, false)).copied().unwrap_or(0);
        let mut busy_roots = BTreeSet::new();
        for range in busy {
            if let Some(root) = hierarchy.ancestors(range.node).last() {
                busy_roots.insert(root);
                continue;
            }
            // The level as of before the dump, less what has been charged since: it can only be too low.
            let supply = running.rules[hierarchy.nodes[range.node].entry].profiles.committed.at(before_ns);
            self.for_each_queue(running, range, |slot, bucket, _| {
                let uncharged = waiting(range, slot) + supply.level(bucket);
                if waiting(range, slot) > 0 && uncharged > 0 {
                    supply.charge(bucket, uncharged);
                }
                Ok(())
            })?;
        }
        for root in busy_roots.into_iter().filter(|&root| is_in_one_qdisc(running, root)) {
            let htb_ranges: Vec<_> =
                leaves().filter(|range| hierarchy.ancestors(range.node).last() == Some(root)).collect();
            self.follow_tree(running, &htb_ranges, waiting)?;
        }
        Ok(())
    }

    /// What waits in each HTB class, over all devices.
    pub(super) fn backlog_bits(&self, running: &Running) -> Result<HashMap<u32, i64>> {
        let mut backlog_bits = HashMap::new();
        for (&ifindex, _) in running.qdiscs.iter().filter(|(_, qdisc)| qdisc.backend() == Backend::Htb) {
            for (minor, (_, statistics)) in self.root(ifindex, Backend::Htb).classes()? {
                *backlog_bits.entry(minor.into()).or_default() += 8 * i64::from(statistics.backlog_bytes);
            }
        }
        Ok(backlog_bits)
    }

    /// Only the sum is corrected: what one child owes more than another is how the program keeps them to their shares.
    fn follow_tree(
        &self,
        running: &Running,
        htb_ranges: &[&HtbClassRange],
        waiting: impl Fn(&HtbClassRange, u32) -> i64,
    ) -> Result<()> {
        let for_each_gap = |visit: &mut dyn FnMut(&ClassState, i64)| {
            htb_ranges.iter().try_for_each(|range| {
                self.for_each_queue(running, range, |slot, _, class| {
                    let unsettled = class.map_or(0, |class| class.backlog.unsettled.get() as i64);
                    visit(class.unwrap_or(&ClassState::default()), unsettled - waiting(range, slot));
                    Ok(())
                })
            })
        };
        let (mut too_high, mut too_low) = (0, 0);
        for_each_gap(&mut |_, gap| (too_high, too_low) = (too_high + gap.max(0), too_low + gap.min(0)))?;
        let total_gap = too_high + too_low;
        let of_that_sign = if total_gap > 0 { too_high } else { too_low };
        for_each_gap(&mut |class, gap| {
            let part = scale(
                (gap * total_gap.signum()).max(0) as u64,
                total_gap.unsigned_abs(),
                of_that_sign.unsigned_abs().max(1),
            );
            let forgiven = part as i64 * total_gap.signum();
            refund(&class.guarantee, forgiven);
            class.backlog.unsettled.add(-forgiven);
        })
    }

    /// A debt is a wait at the rate of its time: at a hundredth of that rate it would stall the
    /// rule. So the debt is scaled to last as long as the queue does. fq keeps the departure times
    /// that it has, and HTB keeps its old rate [for a queue that would be too long](super::slowdown).
    pub(super) fn settle_debts(&self, running: &Running, old: &Predecessor, entry: usize) -> Result<()> {
        let rule = &running.rules[entry];
        let new_rate = rule.profiles.committed.clock.tokens_per_s();
        let old_rate = old.profiles.committed.clock.tokens_per_s();
        if rule.kind != RuleKind::Shape || old_rate == new_rate {
            return Ok(());
        }
        let level = |bucket: &Word| rule.profiles.committed.at(now_ns()).level(bucket).min(0);
        let htb_ranges: Vec<_> =
            running.htb_ranges.iter().filter(|range| running.hierarchy.nodes[range.node].entry == entry).collect();
        let rescale = |bucket: &Word| {
            let level = level(bucket);
            let wait_ns = wait_for(level, old_rate).min(rule.shaping.max_delay_ns);
            refund(bucket, -level - scale(wait_ns, new_rate, NS_PER_S) as i64);
        };
        for range in &htb_ranges {
            self.for_each_queue(running, range, |_, bucket, _| {
                if wait_for(level(bucket), new_rate) > rule.shaping.max_delay_ns {
                    rescale(bucket);
                }
                Ok(())
            })?;
        }
        match running.policy.entry(entry) {
            _ if !htb_ranges.is_empty() => {}
            Entry::Plan(plan, direction) => {
                // A plan of its own has one subscriber, who may be among a million.
                let policy = &running.policy;
                let owner = plan.name.strip_prefix(OWN_PLAN_PREFIX).and_then(|id| policy.subscribers.by_id(id));
                let indexes = match owner {
                    Some(number) => &running.account_indexes[number as usize..][..1],
                    None => &running.account_indexes[..],
                };
                for &index in indexes {
                    let state = &self.accounts.account(index).directions[direction as usize];
                    if state.clock_epoch.get() == rule.clock_epoch {
                        rescale(state.state.committed());
                    }
                }
            }
            _ => for_each_bucket(running, rule, |_, bucket| {
                rescale(bucket);
                Ok(())
            })?,
        }
        Ok(())
    }

    /// Visits each key of the range that is in use, with its committed bucket. A rule
    /// is one class in its group, which comes with its shared key.
    pub(super) fn for_each_queue(
        &self,
        running: &Running,
        range: &HtbClassRange,
        mut visit: impl FnMut(u32, &Word, Option<&ClassState>) -> Result<()>,
    ) -> Result<()> {
        let entry = running.hierarchy.nodes[range.node].entry;
        let (plan, rule) = (running.policy.entry(entry), &running.rules[entry]);
        if !matches!(plan, Entry::Plan(..)) {
            let states = running.maps.rule_states()?;
            let class = &states[rule.buckets_id as usize].class_state;
            return for_each_bucket(running, rule, |slot, bucket| {
                visit(slot, bucket, (slot == SHARED_SLOT).then_some(class))
            });
        }
        let htb_slots = running.maps.htb_slots()?;
        for htb_slot in 0..range.keys.unwrap_or(0) {
            let Some(account) = slot_account(&htb_slots[key_minor(range.first, htb_slot) as usize]) else { continue };
            let subscriber = &self.accounts.account(account).directions[plan.direction() as usize];
            if subscriber.clock_epoch.get() == rule.clock_epoch {
                visit(htb_slot, subscriber.state.committed(), Some(&subscriber.class_state))?;
            }
        }
        Ok(())
    }
}

/// Whether one HTB qdisc sees all the traffic of the tree, so that its queues tell the whole truth.
fn is_in_one_qdisc(running: &Running, root: usize) -> bool {
    let Running { policy, hierarchy, interfaces, locations, qdiscs, .. } = running;
    let leaves = (0..hierarchy.nodes.len()).filter(|&node| hierarchy.ancestors(node).last() == Some(root));
    let entries: BTreeSet<_> = leaves.map(|leaf| hierarchy.nodes[leaf].entry).collect();
    let hooks = entries.into_iter().map(|entry| policy.entry(entry)).flat_map(|rule| {
        let own = interfaces.iter().filter(move |interface| rule.runs_on((interface, rule.direction())));
        own.map(move |interface| (interface.index, rule.direction()))
    });
    let devices: BTreeSet<_> = hooks.map(|hook| locations.get(&hook).map(|location| location.device_index)).collect();
    matches!(Vec::from_iter(devices)[..], [Some(device)] if matches!(qdiscs.get(&device), Some(Qdisc::Htb(_))))
}

/// Visits the committed bucket of each key in use, and the shared one.
fn for_each_bucket(running: &Running, rule: &Rule, mut visit: impl FnMut(u32, &Word) -> Result<()>) -> Result<()> {
    visit(SHARED_SLOT, running.maps.rule_states()?[rule.buckets_id as usize].shared.committed())?;
    if rule.keying.slots == 0 {
        return Ok(());
    }
    let table = running.maps.flow_table(rule.buckets_id, rule.keying)?;
    table.view().used_slots().try_for_each(|(index, slot)| visit(index, slot.state.committed()))
}
