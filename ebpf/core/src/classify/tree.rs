//! Finds the range that holds a value, in a step count that the data's spread sets and its size does not.
//!
//! One structure serves ports, marks, interfaces and million-prefix lists. A node cuts the span
//! between its first and last range boundary into equal slots, a power of two wide, and indexes
//! them. It is stored as a run of words: the first boundary, the child for everything below it,
//! then one child a slot. The last child also takes everything above.

use crate::{
    error::Result,
    maps::{
        Tables,
        roots::{Branch, WordTable},
    },
    packet::Value128,
};

/// The value of the leaf for `key`. `height` bounds the walk for the verifier.
#[inline(always)]
pub fn find(tables: &impl Tables, table: WordTable, root: Branch, height: u32, key: Value128) -> Result<u64> {
    let mut branch = root.0;
    for _ in 0..height {
        if branch & Branch::IS_NODE == 0 {
            break;
        }
        let (offset, slots, slot_width_log2) = (branch as u32, branch >> 32 & Branch::MAX_SLOTS, branch >> 56 & 63);
        let half = if branch & Branch::ON_HIGH_HALF == 0 { key.low } else { key.high };
        let child = match half.checked_sub(tables.word(table, offset)?) {
            Some(distance) => (distance >> slot_width_log2).min(slots.wrapping_sub(1)) as u32 + 1,
            None => 0,
        };
        branch = tables.word(table, offset + 1 + child)?;
    }
    Ok(branch)
}
