//! Decides which counters and buckets each rule of a new policy gets. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};

use sluis_core::tables::{RULE_IDS, Rule};

use super::record::Placement;
use crate::{
    compile::{Machine, queues::class_count},
    policy::Policy,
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
pub fn place(running: &BTreeMap<String, Placement>, policy: &Policy, rules: &mut [Rule]) -> Vec<Inheritance> {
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
    policy.rules.iter().map(|rule| rule.name.as_str()).zip(rules).map(place_one).collect()
}

/// Gives each rule that shapes on HTB its class numbers. A rule that keeps its buckets keeps its
/// classes, and the packets in them.
pub fn place_classes(
    running: &BTreeMap<String, Placement>,
    policy: &Policy,
    rules: &mut [Rule],
    inheritances: &[Inheritance],
    machine: &Machine,
) -> Result<()> {
    const END_OF_CLASSES: u32 = 0xffff;
    let mut taken: BTreeSet<(u32, u32)> = running.values().map(|placement| placement.classes).collect();
    taken.extend([(0, 1), (END_OF_CLASSES, END_OF_CLASSES)]);
    for ((rule, compiled), inheritance) in
        policy.rules.iter().zip(rules).zip(inheritances).filter(|((rule, _), _)| machine.shapes_on_htb(rule))
    {
        let count = class_count(compiled);
        compiled.shaping.first_class = match inheritance {
            Inheritance::Everything(Placement { classes: (first @ 1.., _), .. }) => *first,
            _ => {
                let mut gaps = taken.iter().zip(taken.iter().skip(1));
                let (&(_, first), _) = gaps.find(|(one, next)| one.1 + count <= next.0).with_context(|| {
                    format!(
                        "HTB has no classes left for rule {:?}; lower `max-flows` in the rules that shape",
                        rule.name
                    )
                })?;
                taken.insert((first, first + count));
                first
            }
        };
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
        let Rule { counters_id, buckets_id, unit, keying, profiles, .. } = *rule;
        let classes = match rule.shaping.first_class {
            0 => (0, 0),
            first => (first, first + class_count(rule)),
        };
        Self { counters_id, buckets_id, unit, keying, classes, profiles: Some(profiles) }
    }
}
