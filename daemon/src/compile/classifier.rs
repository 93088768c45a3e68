//! Builds the rows and trees of [`sluis_core::classify::rules`] from the rules' `match` tables.

use std::{collections::HashMap, ptr, sync::Arc};

use sluis_core::{
    maps::roots::{AddressRoots, Classifier},
    packet::{Depth, field::Field},
};

use super::{
    rows::{Rows, RuleSet, insert},
    tree::{self, KeyWidth, Tree},
};
use crate::policy::{Rule, matching::Family, ranges::Ranges};

/// The part of a compiled policy that depends only on its rules' matches.
#[derive(Clone)]
pub struct ClassifierIndex {
    pub words: Arc<[u64]>,
    pub classifier: Classifier,
    pub field_heights: [u32; Field::ALL.len()],
}

impl ClassifierIndex {
    pub fn new(rules: &[Rule]) -> Self {
        let mut builder =
            Builder { rows: Rows::new(rules.len()), classifier: Classifier::default(), field_heights: [0; _] };
        for field in Field::ALL.into_iter().filter(|&field| rules.iter().any(|rule| rule.matcher.names(field))) {
            builder.index_field(rules, field);
        }
        let Builder { mut rows, mut classifier, field_heights } = builder;
        for depth in [Depth::Link, Depth::IpVersion, Depth::Addresses, Depth::Protocol, Depth::Ports] {
            let is_decidable = |rule: &Rule| {
                let is_readable = |field: Field| field.depth() <= depth || !rule.matcher.names(field);
                Field::ALL.into_iter().all(is_readable) && (depth >= Depth::IpVersion || rule.matcher.family.is_none())
            };
            classifier.decidable_rows[depth as usize] = rows.row(rules, is_decidable);
        }
        Self { words: rows.words.into(), classifier, field_heights }
    }

    /// Whether the index of `rules` is also that of `others`.
    pub fn serves_both(rules: &[Rule], others: &[Rule]) -> bool {
        let is_alike = |(one, other): (&Rule, &Rule)| {
            one.matcher == other.matcher && one.entry().restricts() == other.entry().restricts()
        };
        rules.len() == others.len() && rules.iter().zip(others).all(is_alike)
    }
}

struct Builder {
    rows: Rows,
    classifier: Classifier,
    field_heights: [u32; Field::ALL.len()],
}

impl Builder {
    fn index_field(&mut self, rules: &[Rule], field: Field) {
        let first = self.build_tree(rules, field, Family::Ipv4, KeyWidth::Narrow);
        let is_address = matches!(field, Field::Src | Field::Dst);
        let second = if is_address { self.build_tree(rules, field, Family::Ipv6, KeyWidth::Value128) } else { first };
        self.classifier.roots[field as usize] = AddressRoots { ipv4: first.root, ipv6: second.root };
        self.field_heights[field as usize] = first.height.max(second.height).max(1);
        self.classifier.unreadable_rows[field as usize] =
            self.rows.row(rules, |rule| rule.entry().restricts() || !rule.matcher.names(field));
    }

    /// Sweeps over the values of `field`, noting at each boundary which rules accept what follows.
    fn build_tree(&mut self, rules: &[Rule], field: Field, family: Family, key_width: KeyWidth) -> Tree {
        let sets = self.distinct_sets(rules, field, family);
        let mut boundaries: Vec<(u128, u32)> = Vec::new();
        for (set, (ranges, _)) in (0..).zip(&sets) {
            let ends = ranges.as_slice().iter().flat_map(|&(first, last)| [Some(first), last.checked_add(1)]);
            boundaries.extend(ends.flatten().map(|value| (value, set)));
        }
        boundaries.sort_unstable();

        let indifferent = self.rows.rule_set(rules, |rule| !rule.matcher.names(field));
        let mut steps = vec![(0, self.rows.store(indifferent.clone()).into())];
        // A list of a million prefixes enters and leaves the same few sets over and over.
        let mut rows_by_open_sets: HashMap<Vec<u32>, u32> = HashMap::new();
        let mut open_sets: Vec<u32> = Vec::new();
        for at_one_value in boundaries.chunk_by(|one, other| one.0 == other.0) {
            for (_, set) in at_one_value {
                match open_sets.binary_search(set) {
                    Ok(position) => drop(open_sets.remove(position)),
                    Err(position) => open_sets.insert(position, *set),
                }
            }
            let row = rows_by_open_sets.get(&open_sets).copied().unwrap_or_else(|| {
                let mut accepting = indifferent.clone();
                for &set in &open_sets {
                    accepting.iter_mut().zip(&sets[set as usize].1).for_each(|(word, users)| *word |= users);
                }
                *rows_by_open_sets.entry(open_sets.clone()).or_insert(self.rows.store(accepting))
            });
            steps.push((at_one_value[0].0, row.into()));
        }
        tree::build(&mut self.rows.words, &steps, key_width)
    }

    /// Each set of values once, with the rules that use it.
    fn distinct_sets<'r>(&self, rules: &'r [Rule], field: Field, family: Family) -> Vec<(&'r Ranges, RuleSet)> {
        let mut sets: Vec<(&Ranges, RuleSet)> = Vec::new();
        let (mut by_address, mut by_content) = (HashMap::new(), HashMap::new());
        for (position, rule) in rules.iter().enumerate() {
            for ranges in rule.matcher.sets(field, family) {
                // By address first, so that a long list is hashed once however many rules name it.
                let set = *by_address.entry(ptr::from_ref(ranges)).or_insert_with(|| {
                    *by_content.entry(ranges).or_insert_with(|| {
                        sets.push((ranges, vec![0; self.rows.row_words as usize]));
                        sets.len() - 1
                    })
                });
                insert(&mut sets[set].1, position);
            }
        }
        sets
    }
}
