//! Decides which counters and buckets each entry of a new policy gets. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};
use sluis_core::maps::{
    RULE_IDS,
    rule::{Profiles, Rule},
};

use crate::{
    compile::{BLANK_CLASSES, Compiled, HtbClassRange},
    policy::{Entry, EntryId, Policy},
    store::{clocks::Clocks, journal::Allocation},
};

/// The running rule whose buckets another takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Predecessor {
    pub allocation: Allocation,
    pub profiles: Profiles,
}

/// What an entry takes over from the running one with the same [`EntryId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inheritance {
    Nothing,
    /// Its buckets count something else now, or are keyed by something else.
    Counters,
    /// Its table has another size or other columns now, so the buckets move to a new one.
    CopiedBuckets(Predecessor),
    Everything(Predecessor),
}

/// Sets the ids in `rules`. A new id is one that no running rule holds.
pub fn of_entries(
    running: &BTreeMap<EntryId, Allocation>,
    clocks: &Clocks,
    policy: &Policy,
    rules: &mut [Rule],
) -> Result<Vec<Inheritance>> {
    let free_ids = |held: fn(&Allocation) -> u32| {
        let held: HashSet<u32> = running.values().map(held).collect();
        let mut free = (0..RULE_IDS).filter(move |id| !held.contains(id));
        move || free.next().context("too many rules, plans and groups are new at once; apply them in two steps")
    };
    let mut new_counters_id = free_ids(|allocation| allocation.counters_id);
    let mut new_buckets_id = free_ids(|allocation| allocation.buckets_id);

    let allocate = |(id, rule): (EntryId, &mut Rule)| {
        let Some(&old) = running.get(&id) else {
            (rule.counters_id, rule.buckets_id) = (new_counters_id()?, new_buckets_id()?);
            return Ok(Inheritance::Nothing);
        };
        rule.counters_id = old.counters_id;
        let same_keys = old.keying.masks == rule.keying.masks && (old.keying.slots == 0) == (rule.keying.slots == 0);
        let Some(&profiles) = clocks.get(&old.clock_epoch).filter(|_| old.unit == rule.unit && same_keys) else {
            rule.buckets_id = new_buckets_id()?;
            return Ok(Inheritance::Counters);
        };
        rule.clock_epoch = old.clock_epoch;
        let predecessor = Predecessor { allocation: old, profiles };
        if old.keying == rule.keying {
            rule.buckets_id = old.buckets_id;
            return Ok(Inheritance::Everything(predecessor));
        }
        rule.buckets_id = new_buckets_id()?;
        Ok(Inheritance::CopiedBuckets(predecessor))
    };
    policy.entries().map(Entry::id).zip(rules).map(allocate).collect()
}

/// Gives each range its HTB class numbers. One that has not changed keeps them.
pub fn of_htb_classes(
    running: &BTreeMap<String, (u32, u32)>,
    htb_ranges: &mut [HtbClassRange],
    compiled: &mut Compiled,
) -> Result<()> {
    const END_OF_CLASSES: u32 = 0xffff;
    let taken: BTreeSet<_> = running.values().copied().chain([(0, 1), (END_OF_CLASSES, END_OF_CLASSES)]).collect();
    let mut gaps: Vec<_> = taken.iter().zip(taken.iter().skip(1)).map(|(one, next)| one.1..next.0).collect();
    gaps.retain(|gap| !gap.is_empty());
    for range in htb_ranges {
        let count = range.count();
        range.first = match running.get(&range.name) {
            Some(&(first, end)) if end - first == count => first,
            _ => {
                let gap = gaps.iter_mut().find(|gap| gap.len() >= count as usize);
                let gap =
                    gap.context("HTB has no classes left; lower `max-flows` in the rules that shape, or use fq")?;
                gap.start += count;
                gap.start - count
            }
        };
        match range.node.checked_sub(compiled.rules.len()) {
            None => compiled.rules[range.node].shaping.first_minor = range.first,
            Some(class) => {
                let class = &mut compiled.classes[BLANK_CLASSES + class];
                (class.first_minor, class.htb_slots) = (range.first, range.keys.unwrap_or(0));
            }
        }
    }
    Ok(())
}

impl Inheritance {
    /// The running rule whose bucket levels carry on.
    pub fn levels_from(&self) -> Option<&Predecessor> {
        match self {
            Self::Nothing | Self::Counters => None,
            Self::CopiedBuckets(old) | Self::Everything(old) => Some(old),
        }
    }
}
