//! Readies the buckets and counters of a policy that is about to take over.

use anyhow::Result;
use sluis_core::{flows::Search, hash::Seeds, maps::rule::Rule, word::Words};

use super::id_allocation::{Inheritance, Predecessor};
use crate::sys::{state_maps::StateMaps, system::now_ns};

/// Touches nothing that the running policy uses.
pub fn prepare(maps: &StateMaps, rules: &[Rule], inheritances: &[Inheritance]) -> Result<()> {
    let mut new_counters = Vec::new();
    let mut new_tables = Vec::new();
    let states = maps.rule_states()?;
    for (rule, inheritance) in rules.iter().zip(inheritances) {
        let keeps_buckets = matches!(inheritance, Inheritance::Everything(_));
        if *inheritance == Inheritance::Nothing {
            new_counters.push(rule.counters_id);
        }
        if !keeps_buckets {
            states[rule.buckets_id as usize].clear();
        }
        if rule.keying.slots > 0 && !(keeps_buckets && maps.has_flow_table(rule.buckets_id)?) {
            new_tables.push((rule.buckets_id, rule.keying.blocks()));
        }
    }
    maps.clear_counters(&new_counters)?;
    maps.create_flow_tables(&new_tables)
}

/// Moves the slots that hold anything to the rule's new table, as late as possible: what packets charge to the
/// old one after this is lost.
pub fn copy(maps: &StateMaps, seeds: &Seeds, old: &Predecessor, rule: &Rule) -> Result<()> {
    let from = maps.flow_table(old.allocation.buckets_id, old.allocation.keying)?;
    let to = maps.flow_table(rule.buckets_id, rule.keying)?;
    let (from, to) = (from.view(), to.view());
    let meter = old.profiles.meter(rule.algorithm, now_ns());
    for (index, slot) in from.used_slots() {
        let ban = from.watch(index).ok().filter(|_| rule.keying.is_watched());
        let ban_ends_ns = ban.map_or(0, |watch| watch.ban.ends_ns(slot));
        if ban_ends_ns == 0 && meter.idle_tokens(slot.state.of_meter()) >= 0 {
            continue;
        }
        let key = from.key(index);
        let Some(new) = Search::start(to, seeds.hash(&key), key)?.finish(&meter)? else { continue };
        new.slot.state.copy_from(&slot.state);
        new.slot.offered.set(slot.offered.get());
        if ban_ends_ns != 0 {
            to.watch(new.index)?.ban.start(new.slot, slot.owner().fingerprint(), ban_ends_ns);
        }
    }
    let states = maps.rule_states()?;
    states[rule.buckets_id as usize].copy_from(&states[old.allocation.buckets_id as usize]);
    Ok(())
}

/// sluis 0.1 kept a banned key in its slot by a debt as long as the ban. This gives each a hold instead.
pub fn hold_banned_slots(maps: &StateMaps, rules: &[Rule]) -> Result<()> {
    for rule in rules.iter().filter(|rule| rule.keying.is_watched()) {
        let table = maps.flow_table(rule.buckets_id, rule.keying)?;
        let table = table.view();
        for (index, slot) in table.used_slots().filter(|(_, slot)| !slot.owner().is_held()) {
            if table.watch(index)?.ban.ends_ns(slot) != 0 && slot.hold(slot.owner().fingerprint()) {
                slot.state.clear();
            }
        }
    }
    Ok(())
}
