//! What tells the keys of a rule apart.

use bytemuck::{NoUninit, Pod, Zeroable};

use super::SET_SLOTS;
use crate::{
    hash::KEY_WORDS,
    packet::{Packet, Value128},
};

/// Everything that `per` can name. As a mask, it says which bits a rule's keys keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    pub src: Value128,
    pub dst: Value128,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Keying {
    /// 0 for a rule without `per`.
    pub slots: u32,
    pub columns: Columns,
    /// For IPv4 and for IPv6.
    pub masks: [Key; 2],
}

impl Keying {
    /// The size of its table.
    pub fn blocks(&self) -> u32 {
        self.slots / SET_SLOTS * self.columns as u32
    }

    /// Whether its slots have a [`Watch`](super::Watch).
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.columns == Columns::Watch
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
}

/// What a table holds for each slot, besides the slot. Each includes those before it, and its number is how many
/// columns the table has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, NoUninit, Zeroable)]
#[repr(u32)]
pub enum Columns {
    /// For a rule without `per`, which has no table.
    #[default]
    None = 0,
    Addresses = 2,
    WholeKey = 3,
    Watch = 4,
}
