//! Decides which counters and buckets each rule of a new policy gets. No I/O.

use std::collections::{BTreeMap, HashSet};

use sluis_core::tables::{RULE_IDS, Rule};

use super::record::Placement;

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
pub fn place<'n>(
    running: &BTreeMap<String, Placement>,
    rules: impl IntoIterator<Item = (&'n str, &'n mut Rule)>,
) -> Vec<Inheritance> {
    let free_ids = |held: fn(&Placement) -> u32| {
        let held: HashSet<u32> = running.values().map(held).collect();
        let mut free = (0..RULE_IDS).filter(move |id| !held.contains(id));
        move || free.next().expect("there are ids for two whole policies")
    };
    let mut new_counters_id = free_ids(|placement| placement.counters_id);
    let mut new_buckets_id = free_ids(|placement| placement.buckets_id);

    let place_one = |(name, rule): (&str, &mut Rule)| {
        let Some(&old) = running.get(name) else {
            (rule.counters_id, rule.buckets_id) = (new_counters_id(), new_buckets_id());
            return Inheritance::Nothing;
        };
        let same_keys = old.keying.masks == rule.keying.masks && (old.keying.slots == 0) == (rule.keying.slots == 0);
        let inheritance = match old.profiles.is_some() && old.unit == rule.unit && same_keys {
            true if old.keying == rule.keying => Inheritance::Everything(old),
            true => Inheritance::CopiedBuckets(old),
            false => Inheritance::Counters,
        };
        rule.counters_id = old.counters_id;
        rule.buckets_id = if inheritance == Inheritance::Everything(old) { old.buckets_id } else { new_buckets_id() };
        inheritance
    };
    rules.into_iter().map(place_one).collect()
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
        let Rule { counters_id, buckets_id, unit, keying, profiles, .. } = *rule;
        Self { counters_id, buckets_id, unit, keying, profiles: Some(profiles) }
    }
}
