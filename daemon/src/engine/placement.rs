//! Decides which counters and buckets each rule of a new policy gets. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};

use sluis_core::tables::{RULE_IDS, Rule};

use super::record::Placement;
use crate::{
    compile::{BLANK_COHORTS, ClassBlock, Compiled},
    policy::{self, Policy},
};

/// What a rule takes over from the running rule of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inheritance {
    Nothing,
    /// Its buckets count something else now, or are keyed by something else.
    Counters,
    /// Only `max-flows` changed, so the buckets move to a table of the new size.
    CopiedBuckets(Placement),
    Everything(Placement),
}

/// Sets the ids in `rules`. A new id is one that no running rule holds.
pub fn place(running: &BTreeMap<String, Placement>, policy: &Policy, rules: &mut [Rule]) -> Result<Vec<Inheritance>> {
    let free_ids = |held: fn(&Placement) -> u32| {
        let held: HashSet<u32> = running.values().map(held).collect();
        let mut free = (0..RULE_IDS).filter(move |id| !held.contains(id));
        move || free.next().context("too many rules, plans and groups are new at once; apply them in two steps")
    };
    let mut new_counters_id = free_ids(|placement| placement.counters_id);
    let mut new_buckets_id = free_ids(|placement| placement.buckets_id);

    let place_one = |(key, rule): (String, &mut Rule)| {
        let Some(&old) = running.get(&key) else {
            (rule.counters_id, rule.buckets_id) = (new_counters_id()?, new_buckets_id()?);
            return Ok(Inheritance::Nothing);
        };
        let same_keys = old.keying.masks == rule.keying.masks && (old.keying.slots == 0) == (rule.keying.slots == 0);
        let inheritance = match old.profiles.is_some() && old.unit == rule.unit && same_keys {
            true if old.keying == rule.keying => Inheritance::Everything(old),
            true => Inheritance::CopiedBuckets(old),
            false => Inheritance::Counters,
        };
        rule.counters_id = old.counters_id;
        rule.buckets_id = if inheritance == Inheritance::Everything(old) { old.buckets_id } else { new_buckets_id()? };
        rule.lineage = inheritance.levels_from().map_or(rule.lineage, |old| old.lineage);
        Ok(inheritance)
    };
    policy.entries().map(policy::Rule::key).zip(rules).map(place_one).collect()
}

/// Gives each block its HTB class numbers. One that has not changed keeps them.
pub fn place_classes(
    running: &BTreeMap<String, (u32, u32)>,
    blocks: &mut [ClassBlock],
    compiled: &mut Compiled,
) -> Result<()> {
    const END_OF_CLASSES: u32 = 0xffff;
    let taken: BTreeSet<_> = running.values().copied().chain([(0, 1), (END_OF_CLASSES, END_OF_CLASSES)]).collect();
    let mut gaps: Vec<_> = taken.iter().zip(taken.iter().skip(1)).map(|(one, next)| one.1..next.0).collect();
    gaps.retain(|gap| !gap.is_empty());
    for block in blocks {
        let count = block.count();
        block.first = match running.get(&block.name) {
            Some(&(first, end)) if end - first == count => first,
            _ => {
                let gap = gaps.iter_mut().find(|gap| gap.len() >= count as usize);
                let gap =
                    gap.context("HTB has no classes left; lower `max-flows` in the rules that shape, or use fq")?;
                gap.start += count;
                gap.start - count
            }
        };
        match block.node.checked_sub(compiled.rules.len()) {
            None => compiled.rules[block.node].shaping.first_class = block.first,
            Some(cohort) => {
                let cohort = &mut compiled.cohorts[BLANK_COHORTS + cohort];
                (cohort.first_class, cohort.lanes) = (block.first, block.keys.unwrap_or(0));
            }
        }
    }
    Ok(())
}

impl Inheritance {
    /// The running rule whose bucket levels carry on.
    pub fn levels_from(&self) -> Option<&Placement> {
        match self {
            Self::Nothing | Self::Counters => None,
            Self::CopiedBuckets(old) | Self::Everything(old) => Some(old),
        }
    }
}

impl Placement {
    pub fn of(rule: &Rule) -> Self {
        let Rule { counters_id, buckets_id, unit, keying, lineage, profiles, .. } = *rule;
        Self { counters_id, buckets_id, unit, keying, lineage, profiles: Some(profiles) }
    }
}
