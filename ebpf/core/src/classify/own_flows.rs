//! The daemon's own TCP connections, to Redis and for its probes. They meet no rule: a limit that
//! starved them would keep itself low for good. The daemon enters each one before it connects.

use crate::{
    error::Result,
    hash::Seeds,
    maps::Tables,
    packet::{Depth, Packet, Value128, protocol},
};

pub const OWN_FLOW_SLOTS: u32 = 1 << 13;

#[derive(Clone, Copy)]
pub struct End {
    pub address: Value128,
    pub port: u16,
}

/// This and [`fingerprint`] are the same for both directions.
#[inline(always)]
pub fn slot([one, other]: [End; 2]) -> u32 {
    u32::from(one.port ^ other.port) % OWN_FLOW_SLOTS
}

/// Never 0, which marks a free slot.
#[inline(always)]
pub fn fingerprint(seeds: &Seeds, [one, other]: [End; 2]) -> u64 {
    let hash = |End { address, port }| seeds.hash_words(&[address.high, address.low, port.into(), 0, 0, 0], 0b111);
    hash(one).wrapping_add(hash(other)) | 1
}

#[inline(always)]
pub fn contains(tables: &impl Tables, packet: &Packet) -> Result<bool> {
    if packet.protocol != protocol::TCP || packet.depth < Depth::Ports {
        return Ok(false);
    }
    let ends = [
        End { address: packet.src, port: packet.src_port as u16 },
        End { address: packet.dst, port: packet.dst_port as u16 },
    ];
    let found = tables.own_flow(slot(ends))?.get();
    Ok(found != 0 && found == fingerprint(&tables.features().seeds, ends))
}
