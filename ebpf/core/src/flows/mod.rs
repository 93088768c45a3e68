//! The flow table: the buckets of a rule with `per`, one for each key.
//!
//! It is open-addressed in a plain array. A key may live in any of 16 slots: four sets of four,
//! placed by its hash, which also stands for the key. A full bucket equals no bucket, so a new key
//! may take its slot at no loss. A bucket that is not full is never evicted.

mod search;

use bytemuck::{Pod, Zeroable};

pub use self::search::{Search, Slot};
use crate::{
    hash::KEY_WORDS,
    meter::Buckets,
    packet::{Packet, Wide},
    size::{Size, Unit},
    tables::checked,
    word::Word,
};

/// Slots in a set. A table's slot count is a multiple of it.
pub const SET_SLOTS: u32 = 4;

/// The element of a table of `n` slots. Cells `0..n` are the slots. The keys are kept apart, for
/// display only: cell `n + slot` has the addresses and, in a wide table, `2n + slot` the rest.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Cell {
    /// The key's hash; 0 in a slot that was never used.
    pub tag: Word,
    pub buckets: Buckets,
    /// Since the key took the slot: bytes, or packets if the rule counts those.
    pub offered: Word,
}

impl Cell {
    /// This only ranks the keys for display, so a count lost in a race is cheaper than a lock.
    #[inline(always)]
    pub fn note_offered(&self, size: Size, unit: Unit) {
        self.offered.set(self.offered.get() + u64::from(if unit == Unit::Bits { size.bytes } else { size.frames }));
    }

    /// BPF has no prefetch, and reading the clock waits for every load before it. It waits for no store, so this
    /// stores a byte that is 0 anyway until `offered` reaches 2^56.
    #[inline(always)]
    fn start_fetching(&self) {
        self.offered.clear_top_byte();
    }

    #[inline(always)]
    pub fn words(&self) -> [&Word; 4] {
        [&self.tag, &self.buckets.committed, &self.buckets.second, &self.offered]
    }
}

pub type Set = [Cell; SET_SLOTS as usize];

pub trait Cells<'t> {
    /// Cells come in fours, since a look-up costs more than a probe.
    fn set(&self, index: u32) -> Option<&'t Set>;

    #[inline(always)]
    fn cell(&self, index: u32) -> Option<&'t Cell> {
        checked(self.set(index / SET_SLOTS))?.get((index % SET_SLOTS) as usize)
    }
}

impl<'t> Cells<'t> for &'t [Cell] {
    fn set(&self, index: u32) -> Option<&'t Set> {
        self.as_chunks().0.get(index as usize)
    }
}

/// Everything that `per` can name. As a mask, it says which bits a rule's keys keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Key {
    pub src: Wide,
    pub dst: Wide,
    pub src_port: u16,
    pub dst_port: u16,
    /// The protocol, the VLAN id and the inner VLAN id: 8, 12 and 12 bits.
    pub protocol_and_vlans: u32,
    pub ifindex: u32,
    pub mark: u32,
}

impl Key {
    #[inline(always)]
    pub fn of(packet: &Packet, ifindex: u32) -> Self {
        Self {
            src: packet.src,
            dst: packet.dst,
            src_port: packet.src_port as u16,
            dst_port: packet.dst_port as u16,
            protocol_and_vlans: Self::pack(packet.protocol, packet.vlan as u16, packet.inner_vlan as u16),
            ifindex,
            mark: packet.mark,
        }
    }

    #[inline(always)]
    pub fn pack(protocol: u8, vlan: u16, inner_vlan: u16) -> u32 {
        u32::from(protocol) << 24 | u32::from(vlan & 0xfff) << 12 | u32::from(inner_vlan & 0xfff)
    }

    /// The protocol, the VLAN id and the inner VLAN id.
    pub fn unpack(&self) -> (u8, u16, u16) {
        let packed = self.protocol_and_vlans;
        ((packed >> 24) as u8, (packed >> 12 & 0xfff) as u16, (packed & 0xfff) as u16)
    }
}

/// How a rule keys its buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Keying {
    /// 0 for a rule without `per`.
    pub slots: u32,
    /// 2, or 3 in a wide table, or 4 in a [watched](crate::watch) one.
    pub cells_per_slot: u32,
    /// For IPv4 and for IPv6.
    pub masks: [Key; 2],
}

impl Keying {
    pub fn cell_count(&self) -> u32 {
        self.slots * self.cells_per_slot
    }

    /// The bit set of the words that its keys use.
    pub fn used_words(&self) -> u8 {
        let [ipv4, ipv6]: [[u64; KEY_WORDS]; 2] = bytemuck::cast(self.masks);
        (0..KEY_WORDS).map(|position| u8::from(ipv4[position] | ipv6[position] != 0) << position).sum()
    }

    /// `words` includes [`Keying::used_words`].
    #[inline(always)]
    pub fn key(&self, packet: &Packet, ifindex: u32, words: u8) -> [u64; KEY_WORDS] {
        let mask: &[u64; KEY_WORDS] = bytemuck::cast_ref(if packet.is_ipv6 { &self.masks[1] } else { &self.masks[0] });
        let word = |position: usize| match words >> position & 1 {
            0 => 0,
            _ => bytemuck::cast::<_, [u64; KEY_WORDS]>(Key::of(packet, ifindex))[position] & mask[position],
        };
        [word(0), word(1), word(2), word(3), word(4), word(5)]
    }

    /// The key that last took a slot.
    pub fn stored_key(&self, cells: &[Cell], index: u32) -> [u64; KEY_WORDS] {
        let parts = [self.slots + index, 2 * self.slots + index];
        let mut words = parts.into_iter().filter_map(|index| cells.cell(index)).flat_map(Cell::words);
        core::array::from_fn(|_| words.next().map_or(0, Word::get))
    }
}
