//! The flow table: the state of a rule with `per`, one slot for each key.
//!
//! It is open-addressed in a plain array. A key may live in any of 16 slots: four sets of four,
//! placed by its hash. A full bucket equals no bucket, so a new key may take its slot at no loss.
//! A slot is never evicted while its bucket is not full, nor while it is [held](Slot::hold).

mod key;
mod search;
mod slot;

pub use self::{
    key::{Columns, Key, Keying},
    search::{FoundSlot, Search},
    slot::{Ban, Fingerprint, LimitState, Owner, PolicerState, ShaperState, Slot, Watch},
};
use crate::{
    error::{Error, Result},
    hash::KEY_WORDS,
    verifier::checked,
    word::{Word, Words},
};

/// Slots in a set. A table's slot count is a multiple of it.
pub const SET_SLOTS: u32 = 4;

/// One column of one set. A table comes in blocks, since a look-up costs more than a comparison.
pub type Block = [[Word; 4]; SET_SLOTS as usize];

pub trait Blocks<'t> {
    fn block(&self, index: u32) -> Option<&'t Block>;
}

impl<'t> Blocks<'t> for &'t [Block] {
    fn block(&self, index: u32) -> Option<&'t Block> {
        self.get(index as usize)
    }
}

/// The columns lie one after the other, so the slots, which every packet needs, lie close together.
#[derive(Clone, Copy)]
enum Column {
    Slot,
    /// The key itself is kept for the daemon only.
    Addresses,
    RestOfKey,
    Watch,
}

#[derive(Clone, Copy)]
pub struct FlowTable<'t, B> {
    pub keying: &'t Keying,
    blocks: B,
}

impl<'t, B: Blocks<'t>> FlowTable<'t, B> {
    #[inline(always)]
    pub fn new(keying: &'t Keying, blocks: B) -> Self {
        Self { keying, blocks }
    }

    #[inline(always)]
    pub fn slot(&self, index: u32) -> Result<&'t Slot> {
        Ok(self.cell(Column::Slot, index)?.view())
    }

    /// Only in a table that [is watched](Keying::is_watched).
    #[inline(always)]
    pub fn watch(&self, index: u32) -> Result<&'t Watch> {
        Ok(self.cell(Column::Watch, index)?.view())
    }

    /// The key that last took a slot.
    pub fn key(&self, index: u32) -> [u64; KEY_WORDS] {
        let cells = [Column::Addresses, Column::RestOfKey].into_iter().flat_map(|column| self.cell(column, index));
        let mut words = cells.flatten();
        core::array::from_fn(|_| words.next().map_or(0, Word::get))
    }

    /// Each slot that a key has ever taken, with its index.
    pub fn used_slots(&self) -> impl Iterator<Item = (u32, &'t Slot)> {
        let slots = (0..self.keying.slots / SET_SLOTS).flat_map(|set| self.set(set)).flatten();
        (0..).zip(slots).filter(|(_, slot)| !slot.owner().is_nobody())
    }

    #[inline(always)]
    fn store_key(&self, index: u32, key: &[u64; KEY_WORDS]) -> Result<()> {
        for (word, value) in self.cell(Column::Addresses, index)?.iter().zip(key) {
            word.set(*value);
        }
        if self.keying.columns >= Columns::WholeKey {
            let [ports_and_vlans, interface_and_mark, ..] = self.cell(Column::RestOfKey, index)?;
            ports_and_vlans.set(key[4]);
            interface_and_mark.set(key[5]);
        }
        Ok(())
    }

    #[inline(always)]
    fn set(&self, index: u32) -> Result<&'t [Slot; SET_SLOTS as usize]> {
        Ok(self.blocks.block(index).ok_or(Error::MissingFlowTable)?.view())
    }

    #[inline(always)]
    fn cell(&self, column: Column, index: u32) -> Result<&'t [Word; 4]> {
        let position = column as u32 * self.keying.slots + index;
        let block = self.blocks.block(position / SET_SLOTS).ok_or(Error::MissingFlowTable)?;
        Ok(&checked(block)[(position % SET_SLOTS) as usize])
    }
}
