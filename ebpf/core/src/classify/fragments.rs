//! Gives the later fragments of a datagram the protocol and ports of its first.
//!
//! The table is direct-mapped, one word a datagram. A fragment whose first one came later, or was
//! overwritten, stays unreadable, and is classified as any such packet is.

use crate::{
    error::Result,
    maps::Tables,
    packet::{ABSENT, Depth, Fragment, Packet, protocol},
};

pub const FRAGMENT_SLOTS: u32 = 1 << 14;

/// The rest of the word holds the protocol and the two ports.
const FINGERPRINT_MASK: u64 = 0xff_ffff << 40;

#[inline(always)]
pub(crate) fn track(tables: &impl Tables, packet: &mut Packet) -> Result<()> {
    if packet.fragment == Fragment::Whole {
        return Ok(());
    }
    let Packet { src, dst, fragment_id, .. } = *packet;
    let hash = tables.features().seeds.hash(&[src.high, src.low, dst.high, dst.low, fragment_id.into(), 0]);
    let slot = tables.fragment(hash as u32 % FRAGMENT_SLOTS)?;
    // The top bit keeps an empty slot from matching.
    let fingerprint = hash & FINGERPRINT_MASK | 1 << 63;

    if packet.fragment == Fragment::First {
        let ports = u64::from(packet.src_port as u16) << 16 | u64::from(packet.dst_port as u16);
        let is_readable = packet.depth >= Depth::Ports;
        slot.set(if is_readable { fingerprint | u64::from(packet.protocol) << 32 | ports } else { 0 });
        return Ok(());
    }
    let entry = slot.get();
    if entry & FINGERPRINT_MASK != fingerprint {
        return Ok(());
    }
    packet.protocol = (entry >> 32) as u8;
    let port = |bits: u64| if protocol::has_ports(packet.protocol) { u32::from(bits as u16) } else { ABSENT };
    (packet.src_port, packet.dst_port) = (port(entry >> 16), port(entry));
    packet.depth = Depth::Complete;
    Ok(())
}
