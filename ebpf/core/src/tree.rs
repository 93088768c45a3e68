//! Finds the range that holds a value, in a step count that the data's spread sets and its size does not.
//!
//! One structure serves ports, marks, interfaces and million-prefix lists. A node cuts the span
//! between its first and last range boundary into equal slots, a power of two wide, and indexes
//! them. It is stored as a run of words: the first boundary, the child for everything below it,
//! then one child a slot. The last child also takes everything above.

use bytemuck::{Pod, Zeroable};

use crate::{packet::Wide, tables::Tables};

/// A leaf with its value, or a reference to a node with all that is needed to index it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Branch(pub u64);

impl Branch {
    const IS_NODE: u64 = 1 << 63;
    const ON_HIGH_HALF: u64 = 1 << 62;
    pub const MAX_SLOTS: u64 = (1 << 24) - 1;

    /// `value` is under 2^63.
    pub fn leaf(value: u64) -> Self {
        Self(value)
    }

    pub fn node(offset: u32, slots: u32, slot_width_log2: u32, on_high_half: bool) -> Self {
        let half = if on_high_half { Self::ON_HIGH_HALF } else { 0 };
        Self(Self::IS_NODE | half | u64::from(slot_width_log2) << 56 | u64::from(slots) << 32 | u64::from(offset))
    }
}

/// One tree for each family, so that an IPv6 packet can never pose as an IPv4 address.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct AddressRoots {
    pub ipv4: Branch,
    pub ipv6: Branch,
}

impl AddressRoots {
    #[inline(always)]
    pub fn of(&self, is_ipv6: bool) -> Branch {
        if is_ipv6 { self.ipv6 } else { self.ipv4 }
    }
}

/// The value of the leaf for `key`. `height` bounds the walk for the verifier.
#[inline(always)]
pub fn find(tables: &impl Tables, root: Branch, height: u32, key: Wide) -> Option<u64> {
    let mut branch = root.0;
    for _ in 0..height {
        if branch & Branch::IS_NODE == 0 {
            break;
        }
        let (offset, slots, slot_width_log2) = (branch as u32, branch >> 32 & Branch::MAX_SLOTS, branch >> 56 & 63);
        let half = if branch & Branch::ON_HIGH_HALF == 0 { key.low } else { key.high };
        let child = match half.checked_sub(tables.word(offset)?) {
            Some(distance) => (distance >> slot_width_log2).min(slots.wrapping_sub(1)) as u32 + 1,
            None => 0,
        };
        branch = tables.word(offset + 1 + child)?;
    }
    Some(branch)
}
