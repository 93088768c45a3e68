//! Builds the rows and trees of [`sluis_core::classify`] from the rules' `match` tables.

use std::{collections::HashMap, ptr};

use sluis_core::{
    classify::{Classifier, Field},
    packet::Depth,
    tables::RESERVED_WORDS,
    tree::AddressRoots,
};

use super::tree::{self, KeyWidth, Tree};
use crate::policy::{Rule, matching::Family, ranges::Ranges};

/// One bit for each rule, in the policy's order.
type RuleSet = Vec<u64>;

/// The part of a compiled policy that does not depend on the interfaces.
#[derive(Clone)]
pub struct Index {
    pub words: Vec<u64>,
    pub classifier: Classifier,
    pub field_heights: [u32; Field::ALL.len()],
    pub row_words: u32,
    /// Equal rows are stored once.
    row_offsets: HashMap<RuleSet, u32>,
}

impl Index {
    pub fn new(rules: &[Rule]) -> Self {
        let row_words = rules.len().div_ceil(64).max(1) as u32;
        let mut index = Self {
            words: vec![0; RESERVED_WORDS as usize],
            classifier: Classifier::default(),
            field_heights: [0; _],
            row_words,
            row_offsets: HashMap::new(),
        };
        for field in Field::ALL.into_iter().filter(|&field| rules.iter().any(|rule| rule.matcher.names(field))) {
            index.index_field(rules, field);
        }
        for depth in [Depth::Link, Depth::IpVersion, Depth::Addresses, Depth::Protocol, Depth::Ports] {
            let is_decidable = |rule: &Rule| {
                let is_readable = |field: Field| field.depth() <= depth || !rule.matcher.names(field);
                Field::ALL.into_iter().all(is_readable) && (depth >= Depth::IpVersion || rule.matcher.family.is_none())
            };
            index.classifier.decidable_rows[depth as usize] = index.row(rules, is_decidable);
        }
        index
    }

    /// Whether the index of `rules` is also that of `others`.
    pub fn serves_both(rules: &[Rule], others: &[Rule]) -> bool {
        let is_alike =
            |(one, other): (&Rule, &Rule)| one.matcher == other.matcher && one.restricts() == other.restricts();
        rules.len() == others.len() && rules.iter().zip(others).all(is_alike)
    }

    /// The offset of the row of the rules that `belongs` picks.
    pub fn row(&mut self, rules: &[Rule], belongs: impl Fn(&Rule) -> bool) -> u32 {
        self.store_row(self.rule_set(rules, belongs))
    }

    fn rule_set(&self, rules: &[Rule], belongs: impl Fn(&Rule) -> bool) -> RuleSet {
        let mut set = vec![0; self.row_words as usize];
        for (position, _) in rules.iter().enumerate().filter(|(_, rule)| belongs(rule)) {
            insert(&mut set, position);
        }
        set
    }

    fn store_row(&mut self, set: RuleSet) -> u32 {
        *self.row_offsets.entry(set).or_insert_with_key(|set| {
            let offset = self.words.len() as u32;
            self.words.push(set.iter().enumerate().map(|(position, word)| u64::from(*word != 0) << position).sum());
            self.words.extend(set);
            offset
        })
    }

    fn index_field(&mut self, rules: &[Rule], field: Field) {
        let first = self.build_tree(rules, field, Family::Ipv4, KeyWidth::Narrow);
        let is_address = matches!(field, Field::Src | Field::Dst);
        let second = if is_address { self.build_tree(rules, field, Family::Ipv6, KeyWidth::Wide) } else { first };
        self.classifier.roots[field as usize] = AddressRoots { ipv4: first.root, ipv6: second.root };
        self.field_heights[field as usize] = first.height.max(second.height).max(1);
        self.classifier.unreadable_rows[field as usize] =
            self.row(rules, |rule| rule.restricts() || !rule.matcher.names(field));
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

        let indifferent = self.rule_set(rules, |rule| !rule.matcher.names(field));
        let mut steps = vec![(0, self.store_row(indifferent.clone()).into())];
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
                *rows_by_open_sets.entry(open_sets.clone()).or_insert(self.store_row(accepting))
            });
            steps.push((at_one_value[0].0, row.into()));
        }
        tree::build(&mut self.words, &steps, key_width)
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
                        sets.push((ranges, vec![0; self.row_words as usize]));
                        sets.len() - 1
                    })
                });
                insert(&mut sets[set].1, position);
            }
        }
        sets
    }
}

fn insert(set: &mut RuleSet, position: usize) {
    set[position / 64] |= 1 << (position % 64);
}
