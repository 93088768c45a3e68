//! Holds each key of a rule to one rate across nodes, by charging its bucket here with what it passes elsewhere.
//!
//! A key that is over its rate in all has more than its even part on some node. That node names it
//! as heavy, and from then on every node reports it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use sluis_core::hash::KeyWords;

/// Both as in `exchange.lua`.
const MAX_HEAVY_KEYS: usize = 1024;
const TOKEN_WRAP: u64 = 1 << 46;

#[derive(Debug, Default)]
pub struct HeavyKeys {
    /// As Redis last told them. `None` after a gap, in which this node kept to its fallback.
    totals: Option<BTreeMap<String, (u64, u64)>>,
    reported: BTreeMap<String, (u64, bool)>,
}

impl HeavyKeys {
    /// `passed` is since the last report, in which time a key's even part was `even_tokens`.
    pub fn report(&mut self, mut passed: Vec<(KeyWords, u64)>, even_tokens: u64) -> BTreeMap<String, (u64, bool)> {
        passed.sort_unstable_by_key(|&(_, tokens)| Reverse(tokens));
        let known: HashSet<_> = self.totals.iter().flat_map(BTreeMap::keys).filter_map(|name| key_of(name)).collect();
        let entry = |(rank, (key, tokens)): (usize, (KeyWords, u64))| {
            let is_heavy = rank < MAX_HEAVY_KEYS && tokens > even_tokens / 2;
            (is_heavy || known.contains(&key)).then(|| (name_of(&key), (tokens % TOKEN_WRAP, is_heavy)))
        };
        self.reported = passed.into_iter().enumerate().filter_map(entry).collect();
        self.reported.clone()
    }

    /// Takes the answer to the last report. Returns what each key has passed on the other nodes meanwhile.
    pub fn settle(&mut self, totals: BTreeMap<String, (u64, u64)>) -> Vec<(KeyWords, u64)> {
        let elsewhere = |(name, &(since, total)): (&String, &(u64, u64))| {
            let earlier =
                self.totals.as_ref()?.get(name).filter(|earlier| earlier.0 == since).map_or(0, |earlier| earlier.1);
            let growth = total.wrapping_sub(earlier) % TOKEN_WRAP;
            // A replica that takes over may be behind.
            let tokens = growth
                .checked_sub(self.reported.get(name).map_or(0, |own| own.0))
                .filter(|_| growth < TOKEN_WRAP / 2)?;
            Some((key_of(name)?, tokens)).filter(|_| tokens > 0)
        };
        let debits = totals.iter().filter_map(elsewhere).collect();
        self.totals = Some(totals);
        debits
    }

    pub fn note_failure(&mut self) {
        self.totals = None;
    }
}

fn name_of(key: &KeyWords) -> String {
    key.map(|word| format!("{word:x}")).join(".")
}

fn key_of(name: &str) -> Option<KeyWords> {
    name.split('.').map(|word| u64::from_str_radix(word, 16).ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_heavy_keys_are_reported_and_only_the_others_usage_is_charged() {
        let (mut keys, [heavy, light, far]) = (HeavyKeys::default(), [[1; 6], [2; 6], [3; 6]]);
        let totals = |of_heavy, of_far| BTreeMap::from([(name_of(&heavy), of_heavy), (name_of(&far), of_far)]);
        assert_eq!(keys.report(vec![(heavy, 600), (light, 400), (far, 10)], 1000).len(), 1);
        assert_eq!(keys.settle(totals((5, 9000), (5, TOKEN_WRAP - 50))), []);

        let report = keys.report(vec![(heavy, 600), (light, 400), (far, 10)], 1000);
        assert_eq!(Vec::from_iter(report.into_values()), [(600, true), (10, false)]);
        assert_eq!(keys.settle(totals((5, 9900), (5, 60))), [(heavy, 300), (far, 100)]);

        // One was counted anew, and the other has gone back.
        keys.report(Vec::new(), 1000);
        assert_eq!(keys.settle(totals((7, 40), (5, 20))), [(heavy, 40)]);
    }
}
