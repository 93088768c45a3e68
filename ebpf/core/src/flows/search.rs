//! Finds a key's slot, in two steps, so that the caller can read the clock while the memory answers.

use super::{Blocks, Fingerprint, FlowTable, Keying, Owner, SET_SLOTS, Slot};
use crate::{
    error::Result,
    hash::{KEY_WORDS, reduce},
    meter::Meter,
};

const SEARCHED_SETS: u32 = 4;
/// The distances between a key's sets. Short ones keep them in one page of memory.
const STRIDES: u32 = 4;

pub struct Search<'t, B> {
    table: FlowTable<'t, B>,
    key: [u64; KEY_WORDS],
    fingerprint: Fingerprint,
    /// The index of `first_set`.
    first: u32,
    first_set: &'t [Slot; SET_SLOTS as usize],
}

#[derive(Clone, Copy)]
pub struct FoundSlot<'t> {
    pub index: u32,
    pub slot: &'t Slot,
}

enum Candidate<'t> {
    Own(FoundSlot<'t>),
    Vacant { index: u32, owner: Owner },
    AllBusy,
}

impl Keying {
    /// Each slot that a key with this hash may take. In a small table, some come twice.
    pub fn slots_open_to(&self, hash: u64) -> impl Iterator<Item = u32> {
        let fingerprint = Fingerprint::of_hash(hash);
        let sets =
            core::iter::successors(Some(self.first_set(hash)), move |&set| Some(self.next_set(fingerprint, set)));
        sets.take(SEARCHED_SETS as usize).flat_map(|set| set * SET_SLOTS..(set + 1) * SET_SLOTS)
    }

    #[inline(always)]
    fn first_set(&self, hash: u64) -> u32 {
        reduce((hash >> 32) as u32, self.slots / SET_SLOTS)
    }

    #[inline(always)]
    fn next_set(&self, fingerprint: Fingerprint, set: u32) -> u32 {
        let sets = self.slots / SET_SLOTS;
        let next = set + reduce(fingerprint.0 as u32, (sets / 2).min(STRIDES)) * 2 + 1;
        next - if next >= sets { sets } else { 0 }
    }
}

impl<'t, B: Blocks<'t>> Search<'t, B> {
    #[inline(always)]
    pub fn start(table: FlowTable<'t, B>, hash: u64, key: [u64; KEY_WORDS]) -> Result<Self> {
        let fingerprint = Fingerprint::of_hash(hash);
        let first = table.keying.first_set(hash);
        let first_set = table.set(first)?;
        first_set[0].start_fetching();
        Ok(Self { table, key, fingerprint, first, first_set })
    }

    /// The key's slot, which it takes now if it has none. `None` if all that it may use are busy.
    #[inline(always)]
    pub fn finish(self, meter: &Meter) -> Result<Option<FoundSlot<'t>>> {
        // Nearly every packet ends here.
        for (index, slot) in (self.first * SET_SLOTS..).zip(self.first_set) {
            if slot.owner().fingerprint() == self.fingerprint {
                return Ok(Some(FoundSlot { index, slot }));
            }
        }
        // Losing a slot to another key on another CPU is no reason to overflow: look once more.
        for _ in 0..2 {
            let (index, seen) = match self.best_candidate(meter)? {
                Candidate::Own(found) => return Ok(Some(found)),
                Candidate::Vacant { index, owner } => (index, owner),
                Candidate::AllBusy => break,
            };
            let slot = self.table.slot(index)?;
            let owner = slot.claim(seen, self.fingerprint);
            if owner == seen {
                slot.offered.set(0);
                self.table.store_key(index, &self.key)?;
            } else if owner.fingerprint() != self.fingerprint {
                continue;
            }
            return Ok(Some(FoundSlot { index, slot }));
        }
        Ok(None)
    }

    /// The key's own slot, else an unused one, else the one idle for longest.
    /// The choice does not depend on the time, so CPUs that race for one new key meet in one slot.
    #[inline(always)]
    fn best_candidate(&self, meter: &Meter) -> Result<Candidate<'t>> {
        let mut set = self.first;
        let (mut idlest_index, mut idlest_owner, mut idlest_tokens) = (0, Owner::NOBODY, -1);
        for step in 0..SEARCHED_SETS {
            let slots = if step == 0 { self.first_set } else { self.table.set(set)? };
            for (index, slot) in (set * SET_SLOTS..).zip(slots) {
                // Buckets before owner: whoever sees the charge of a slot's new owner sees the owner too.
                let idle_tokens = meter.idle_tokens(slot.state.of_meter());
                let owner = slot.owner();
                if owner.fingerprint() == self.fingerprint {
                    return Ok(Candidate::Own(FoundSlot { index, slot }));
                }
                // Slots fill in the order of the search and never empty, so the key cannot lie past an unused one.
                if owner.is_nobody() {
                    return Ok(Candidate::Vacant { index, owner });
                }
                if !owner.is_held() && idle_tokens > idlest_tokens {
                    (idlest_index, idlest_owner, idlest_tokens) = (index, owner, idle_tokens);
                }
            }
            set = self.table.keying.next_set(self.fingerprint, set);
        }
        if idlest_tokens < 0 {
            return Ok(Candidate::AllBusy);
        }
        Ok(Candidate::Vacant { index: idlest_index, owner: idlest_owner })
    }
}
