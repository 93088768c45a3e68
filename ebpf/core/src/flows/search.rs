//! Finds a key's slot, in two steps, so that the caller can read the clock while the memory answers.

use super::{Cell, Cells, Keying, SET_SLOTS, Set};
use crate::{
    hash::{KEY_WORDS, reduce},
    meter::Meter,
};

const PROBED_SETS: u32 = 4;
/// The distances between a key's sets. Short ones keep them in one page of memory.
const STRIDES: u32 = 4;

pub struct Search<'t, C> {
    keying: &'t Keying,
    cells: C,
    key: [u64; KEY_WORDS],
    tag: u64,
    /// The index of `first_set`.
    first: u32,
    first_set: &'t Set,
}

#[derive(Clone, Copy)]
pub struct Slot<'t> {
    pub index: u32,
    pub cell: &'t Cell,
}

enum Found<'t> {
    Own(Slot<'t>),
    /// With the tag that it had.
    Vacant {
        index: u32,
        tag: u64,
    },
}

impl<'t, C: Cells<'t>> Search<'t, C> {
    #[inline(always)]
    pub fn start(keying: &'t Keying, cells: C, hash: u64, key: [u64; KEY_WORDS]) -> Option<Self> {
        let tag = hash | 1;
        let first = reduce((tag >> 32) as u32, keying.slots / SET_SLOTS);
        let first_set = cells.set(first)?;
        first_set[0].start_fetching();
        Some(Self { keying, cells, key, tag, first, first_set })
    }

    /// The key's slot, which it takes now if it has none. `None` if all that it may use are busy.
    #[inline(always)]
    pub fn finish(self, meter: &Meter) -> Option<Slot<'t>> {
        let Self { ref cells, tag, first, first_set, .. } = self;
        // Nearly every packet ends here.
        if let Some((index, cell)) = (first * SET_SLOTS..).zip(first_set).find(|(_, cell)| cell.tag.get() == tag) {
            return Some(Slot { index, cell });
        }
        // Losing a slot to another key on another CPU is no reason to overflow: look once more.
        for _ in 0..2 {
            let (index, seen_tag) = match self.probe(meter)? {
                Found::Own(slot) => return Some(slot),
                Found::Vacant { index, tag } => (index, tag),
            };
            let cell = cells.cell(index)?;
            let found_tag = cell.tag.compare_and_swap(seen_tag, tag);
            if found_tag == seen_tag {
                cell.offered.set(0);
                self.store_key(index);
            } else if found_tag != tag {
                continue;
            }
            return Some(Slot { index, cell });
        }
        None
    }

    /// The slot that holds `tag`, else an unused one, else the one idle for longest.
    /// The choice does not depend on the time, so CPUs that race for one new key meet in one slot.
    #[inline(always)]
    fn probe(&self, meter: &Meter) -> Option<Found<'t>> {
        let Self { ref cells, tag, first: mut set, first_set, .. } = *self;
        let sets = self.keying.slots / SET_SLOTS;
        let (mut idlest, mut idlest_tokens) = ((0, 0), -1);
        for probe in 0..PROBED_SETS {
            for (index, cell) in (set * SET_SLOTS..).zip(if probe == 0 { first_set } else { cells.set(set)? }) {
                // Buckets before tag: whoever sees the charge of a slot's new owner sees the owner too.
                let idle_tokens = meter.idle_tokens(&cell.buckets);
                match cell.tag.get() {
                    seen if seen == tag => return Some(Found::Own(Slot { index, cell })),
                    // Slots fill in probe order and never empty, so the key cannot lie past an unused one.
                    0 => return Some(Found::Vacant { index, tag: 0 }),
                    seen if idle_tokens > idlest_tokens => (idlest, idlest_tokens) = ((index, seen), idle_tokens),
                    _ => {}
                }
            }
            set += reduce(tag as u32, (sets / 2).min(STRIDES)) * 2 + 1;
            set -= if set >= sets { sets } else { 0 };
        }
        (idlest_tokens >= 0).then_some(Found::Vacant { index: idlest.0, tag: idlest.1 })
    }

    #[inline(always)]
    fn store_key(&self, index: u32) -> Option<()> {
        let Self { keying, cells, key, .. } = self;
        for (word, value) in cells.cell(keying.slots + index)?.words().into_iter().zip(key) {
            word.set(*value);
        }
        (keying.cells_per_slot > 2).then_some(())?;
        let [ports_and_vlans, interface_and_mark, ..] = cells.cell(2 * keying.slots + index)?.words();
        ports_and_vlans.set(key[4]);
        interface_and_mark.set(key[5]);
        Some(())
    }
}
