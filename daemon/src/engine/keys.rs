//! The keys of a rule that [watches](sluis_core::watch) them: their usage, their debits and their bans.

use anyhow::Result;
use sluis_core::{
    bucket::{MAX_BURST_TOKENS, refund},
    flows::{Cell, Search},
    hash::{KEY_WORDS, Seeds},
    tables::Rule,
    watch::Watch,
    word::Word,
};

use super::Engine;
use crate::{kernel::mapped::Mapped, units::Rate};

pub type KeyWords = [u64; KEY_WORDS];

pub struct WatchedKeys {
    rule: Rule,
    seeds: Seeds,
    cells: Mapped<Cell>,
}

/// One count of each slot, as of the last look.
#[derive(Default)]
pub struct Readings {
    /// The id and the lineage of the table.
    table: (u32, u64),
    tokens: Vec<u64>,
    taken_ns: u64,
}

impl Engine {
    /// `None` unless the running policy watches the keys of that entry.
    pub fn watched_keys(&self, entry: usize) -> Result<Option<WatchedKeys>> {
        let running = self.running()?;
        let open = |&rule: &Rule| {
            Ok(WatchedKeys { rule, seeds: self.seeds(), cells: running.datapath.flow_table(rule.buckets_id)? })
        };
        running.rules.get(entry).filter(|rule| rule.keying.is_watched()).map(open).transpose()
    }
}

impl WatchedKeys {
    pub fn slots(&self) -> u32 {
        self.rule.keying.slots
    }

    pub fn key(&self, slot: u32) -> KeyWords {
        self.rule.keying.stored_key(&self.cells, slot)
    }

    /// The time since `earlier`, and the slots whose `count` has grown in it, with the tokens.
    pub fn growth(&self, earlier: &mut Readings, count: fn(Watch) -> &Word, now_ns: u64) -> (u64, Vec<(u32, u64)>) {
        let table = (self.rule.buckets_id, self.rule.lineage);
        let is_first_look = earlier.table != table || earlier.tokens.len() != self.slots() as usize;
        earlier.table = table;
        earlier.tokens.resize(self.slots() as usize, 0);
        let grown = self.watches().zip(&mut earlier.tokens).filter_map(|((slot, watch), last)| {
            let tokens = count(watch).get();
            Some((slot, tokens.saturating_sub(std::mem::replace(last, tokens))))
                .filter(|(_, new)| *new > 0 && !is_first_look)
        });
        let grown = grown.collect();
        (now_ns - std::mem::replace(&mut earlier.taken_ns, now_ns), grown)
    }

    /// The key gets a slot if it has none, so that it finds no fresh burst when it comes here. Its
    /// debt grows no longer than `longest_debt_ns`: it would without end where the rate is lower than elsewhere.
    pub fn debit(&self, key: &KeyWords, tokens: u64, longest_debt_ns: u64, now_ns: u64) {
        let meter = self.rule.profiles.meter(self.rule.algorithm, now_ns);
        let search = Search::start(&self.rule.keying, &*self.cells, self.seeds.hash(key), *key);
        if let Some(slot) = search.and_then(|search| search.finish(&meter)) {
            let (bucket, deepest) =
                (&slot.cell.buckets.committed, self.rate().tokens_in(longest_debt_ns).min(MAX_BURST_TOKENS));
            meter
                .committed
                .charge(bucket, tokens.min(deepest.saturating_add_signed(meter.committed.level(bucket))) as i64);
        }
    }

    /// Each banned slot with the end of its ban, which may have passed.
    pub fn bans(&self) -> impl Iterator<Item = (u32, u64)> {
        let holds = |(slot, watch): &(u32, Watch)| {
            watch.ban_ends_ns.get() != 0 && watch.banned_tag.get() == self.cells[*slot as usize].tag.get()
        };
        self.watches().filter(holds).map(|(slot, watch)| (slot, watch.ban_ends_ns.get()))
    }

    /// Also gives the bucket a debt that lasts as long, since only a full one can lose its slot.
    pub fn ban(&self, slot: u32, ends_ns: u64, now_ns: u64) {
        self.set(slot, ends_ns, self.rate().tokens_in(ends_ns - now_ns).clamp(1, MAX_BURST_TOKENS), now_ns);
    }

    pub fn lift_ban(&self, slot: u32, now_ns: u64) {
        self.set(slot, 0, 0, now_ns);
    }

    fn set(&self, slot: u32, ban_ends_ns: u64, missing_tokens: u64, now_ns: u64) {
        let (cell, supply) = (&self.cells[slot as usize], self.rule.profiles.committed.at(now_ns));
        let Some(watch) = self.rule.keying.watch(&&*self.cells, slot) else { return };
        let level = supply.charge(&cell.buckets.committed, 0);
        refund(&cell.buckets.committed, supply.burst() - missing_tokens as i64 - level);
        watch.ban_ends_ns.set(ban_ends_ns);
        watch.banned_tag.set(if ban_ends_ns == 0 { 0 } else { cell.tag.get() });
    }

    fn rate(&self) -> Rate {
        Rate { unit: self.rule.unit, tokens_per_s: self.rule.profiles.committed.clock.tokens_per_s() }
    }

    fn watches(&self) -> impl Iterator<Item = (u32, Watch<'_>)> {
        (0..self.slots()).filter_map(|slot| Some((slot, self.rule.keying.watch(&&*self.cells, slot)?)))
    }
}
