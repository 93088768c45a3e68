//! Readies the buckets and counters of a policy that is about to take over.

use anyhow::Result;
use sluis_core::{flows::Search, hash::Seeds, tables::Rule};

use super::{placement::Inheritance, record::Placement};
use crate::kernel::{datapath::DataPath, system::now_ns};

/// Touches nothing that the running policy uses.
pub fn prepare(datapath: &mut DataPath, rules: &[Rule], inheritances: &[Inheritance]) -> Result<()> {
    let rules = || rules.iter().zip(inheritances);
    let new_rules = rules().filter(|(_, inheritance)| **inheritance == Inheritance::Nothing);
    datapath.clear_counters(&new_rules.map(|(rule, _)| rule.counters_id).collect::<Vec<_>>())?;

    let states = datapath.rule_states()?;
    for (rule, _) in rules().filter(|(_, inheritance)| !matches!(inheritance, Inheritance::Everything(_))) {
        states[rule.buckets_id as usize].words().for_each(|word| word.set(0));
    }
    let mut new_tables = Vec::new();
    for (rule, inheritance) in rules().filter(|(rule, _)| rule.keying.slots > 0) {
        if !(matches!(inheritance, Inheritance::Everything(_)) && datapath.has_flow_table(rule.buckets_id)?) {
            new_tables.push((rule.buckets_id, rule.keying.cell_count()));
        }
    }
    datapath.create_flow_tables(&new_tables)
}

/// Moves the buckets that are not full to the rule's new table, as late as possible: what the old
/// program charges after this is lost.
pub fn copy(datapath: &DataPath, seeds: &Seeds, old: &Placement, rule: &Rule) -> Result<()> {
    let Some(profiles) = old.profiles else { return Ok(()) };
    let (from, to) = (datapath.flow_table(old.buckets_id)?, datapath.flow_table(rule.buckets_id)?);
    let meter = profiles.meter(rule.algorithm, now_ns());
    for (index, cell) in (0..old.keying.slots).zip(from.iter()).filter(|(_, cell)| meter.idle_tokens(&cell.buckets) < 0)
    {
        let (key, old_watch) = (old.keying.stored_key(&from, index), old.keying.watch(&&*from, index));
        // Its debt only kept its ban in the table.
        if !rule.keying.is_watched() && old_watch.is_some_and(|watch| watch.banned_tag.get() == cell.tag.get()) {
            continue;
        }
        let search = Search::start(&rule.keying, &*to, seeds.hash(&key), key);
        if let Some(slot) = search.and_then(|search| search.finish(&meter)) {
            slot.cell.words().into_iter().zip(cell.words()).for_each(|(new, old)| new.set(old.get()));
            if let Some((new, old)) = rule.keying.watch(&&*to, slot.index).zip(old_watch) {
                new.banned_tag.set(old.banned_tag.get());
                new.ban_ends_ns.set(old.ban_ends_ns.get());
            }
        }
    }
    let states = datapath.rule_states()?;
    let [old_words, new_words] = [old.buckets_id, rule.buckets_id].map(|id| states[id as usize].words());
    new_words.zip(old_words).for_each(|(new, old)| new.set(old.get()));
    Ok(())
}
