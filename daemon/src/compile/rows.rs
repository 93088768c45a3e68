//! Rows: sets of rules, as [`sluis_core::classify::rules`] reads them.

use std::collections::HashMap;

use crate::policy::Rule;

/// One bit for each rule, in the policy's order.
pub type RuleSet = Vec<u64>;

/// A table of words that is being built, and that holds rows among other things.
pub struct Rows {
    pub words: Vec<u64>,
    /// The words in a row, after its summary.
    pub row_words: u32,
    /// Equal rows are stored once.
    offsets: HashMap<RuleSet, u32>,
}

impl Rows {
    pub fn new(rule_count: usize) -> Self {
        // No row is at 0, so that can stand for none.
        Self { words: vec![0], row_words: rule_count.div_ceil(64).max(1) as u32, offsets: HashMap::new() }
    }

    /// The offset of the row of the rules that `belongs` picks.
    pub fn row(&mut self, rules: &[Rule], belongs: impl Fn(&Rule) -> bool) -> u32 {
        self.store(self.rule_set(rules, belongs))
    }

    pub fn rule_set(&self, rules: &[Rule], belongs: impl Fn(&Rule) -> bool) -> RuleSet {
        let mut set = vec![0; self.row_words as usize];
        for (position, _) in rules.iter().enumerate().filter(|(_, rule)| belongs(rule)) {
            insert(&mut set, position);
        }
        set
    }

    pub fn store(&mut self, set: RuleSet) -> u32 {
        *self.offsets.entry(set).or_insert_with_key(|set| {
            let offset = self.words.len() as u32;
            self.words.push(set.iter().enumerate().map(|(position, word)| u64::from(*word != 0) << position).sum());
            self.words.extend(set);
            offset
        })
    }
}

pub fn insert(set: &mut RuleSet, position: usize) {
    set[position / 64] |= 1 << (position % 64);
}
