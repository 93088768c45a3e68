//! The keys of a rule that [watches](sluis_core::flows::Watch) them: their usage, their debits and their bans.

use anyhow::Result;
use sluis_core::{
    flows::{Fingerprint, FoundSlot, Search, Watch},
    hash::{KeyWords, Seeds},
    maps::rule::Rule,
    meter::bucket::MAX_BURST_TOKENS,
    word::Word,
};

use super::Snapshot;
use crate::{sys::state_maps::MappedFlowTable, units::Rate};

pub struct WatchedKeys {
    rule: Rule,
    seeds: Seeds,
    table: MappedFlowTable,
}

/// One count of each slot, as of the last look.
#[derive(Default)]
pub struct Readings {
    /// The id and the clock epoch of the table.
    table: (u32, u64),
    tokens: Vec<u64>,
    taken_ns: u64,
}

impl Snapshot {
    /// `None` unless the policy watches the keys of the entry at that index.
    pub fn watched_keys(&self, entry: usize) -> Result<Option<WatchedKeys>> {
        let Some(&rule) = self.rules.get(entry).filter(|rule| rule.keying.is_watched()) else { return Ok(None) };
        Ok(Some(WatchedKeys { rule, seeds: self.seeds, table: self.maps.flow_table(rule.buckets_id, rule.keying)? }))
    }
}

impl WatchedKeys {
    pub fn slots(&self) -> u32 {
        self.rule.keying.slots
    }

    /// The time since `earlier`, and the keys whose `count` has grown in it, with the tokens.
    pub fn growth(
        &self,
        earlier: &mut Readings,
        count: fn(&Watch) -> &Word,
        now_ns: u64,
    ) -> Result<(u64, Vec<(KeyWords, u64)>)> {
        let id = (self.rule.buckets_id, self.rule.clock_epoch);
        let is_first_look = earlier.table != id || earlier.tokens.len() != self.slots() as usize;
        earlier.table = id;
        earlier.tokens.resize(self.slots() as usize, 0);
        let table = self.table.view();
        let mut grown = Vec::new();
        for (index, last) in (0..).zip(&mut earlier.tokens) {
            let tokens = count(table.watch(index)?).get();
            if tokens > *last && !is_first_look {
                grown.push((table.key(index), tokens - *last));
            }
            *last = tokens;
        }
        Ok((now_ns - std::mem::replace(&mut earlier.taken_ns, now_ns), grown))
    }

    /// The key gets a slot if it has none, so that it finds no fresh burst when it comes here. Its
    /// debt grows no longer than `longest_debt_ns`: it would without end where the rate is lower than elsewhere.
    pub fn debit(&self, key: &KeyWords, tokens: u64, longest_debt_ns: u64, now_ns: u64) -> Result<()> {
        let Some(found) = self.find(key, now_ns)? else { return Ok(()) };
        let committed = &self.rule.profiles.committed;
        let rate = Rate { unit: self.rule.unit, tokens_per_s: committed.clock.tokens_per_s() };
        let deepest = rate.tokens_in(longest_debt_ns).min(MAX_BURST_TOKENS);
        let (supply, bucket) = (committed.at(now_ns), found.slot.state.committed());
        supply.charge(bucket, tokens.min(deepest.saturating_add_signed(supply.level(bucket))) as i64);
        Ok(())
    }

    /// Each banned key with the end of its ban, which may have passed.
    pub fn bans(&self) -> Result<Vec<(KeyWords, u64)>> {
        let table = self.table.view();
        let mut bans = Vec::new();
        for (index, slot) in table.used_slots().filter(|(_, slot)| slot.owner().is_held()) {
            // A daemon may have died between taking the hold and starting the ban. That one has just ended.
            bans.push((table.key(index), table.watch(index)?.ban.ends_ns(slot)));
        }
        Ok(bans)
    }

    pub fn ban(&self, key: &KeyWords, ends_ns: u64, now_ns: u64) -> Result<()> {
        if let Some(found) = self.find(key, now_ns)? {
            let fingerprint = Fingerprint::of_hash(self.seeds.hash(key));
            self.table.view().watch(found.index)?.ban.start(found.slot, fingerprint, ends_ns);
        }
        Ok(())
    }

    pub fn lift_ban(&self, key: &KeyWords, now_ns: u64) -> Result<()> {
        if let Some(found) = self.find(key, now_ns)? {
            self.table.view().watch(found.index)?.ban.lift(found.slot);
        }
        Ok(())
    }

    /// `None` if the table has no room for it.
    fn find(&self, key: &KeyWords, now_ns: u64) -> Result<Option<FoundSlot<'_>>> {
        let meter = self.rule.profiles.meter(self.rule.algorithm, now_ns);
        Ok(Search::start(self.table.view(), self.seeds.hash(key), *key)?.finish(&meter)?)
    }
}
