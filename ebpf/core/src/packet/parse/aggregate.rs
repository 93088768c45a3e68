//! The headers that only matter when an aggregate is cut into frames: those inside a tunnel, and that of BIG TCP.

use super::{field, ip, transport};
use crate::packet::{
    Packet,
    frame::{Anywhere, Frame},
    protocol,
};

/// Enough for GRE with all its fields, ERSPAN, and Ethernet with two tags.
const TUNNEL_HEADER_BYTES: u32 = 64;
/// The first byte of Geneve or GUE counts the words of its options.
const MAX_OPTION_WORDS: u8 = 0x3f;
const JUMBO_HEADER_BYTES: u32 = 8;

/// Where the headers of the packet inside a tunnel end. `start` is behind the outer IP or UDP header.
#[inline(always)]
pub(crate) fn inner_header_end(frame: &impl Frame, start: u32) -> Option<u32> {
    let ip_offset = frame.find_inner_ip(start).or_else(|| {
        let [first] = frame.read(start)?;
        let has_options = (1..=MAX_OPTION_WORDS).contains(&first);
        if has_options { frame.find_inner_ip(start + 4 * u32::from(first)) } else { None }
    })?;
    let (bytes, mut inner) = (&Anywhere(frame), Packet { ip_offset, ..Packet::default() });
    let [first] = frame.read(ip_offset)?;
    let payload = if first >> 4 == 6 { ip::read_ipv6(bytes, &mut inner) } else { ip::read_ipv4(bytes, &mut inner) };
    transport::read_transport(bytes, payload.ok()?, &mut inner).ok()?;
    protocol::has_ports(inner.protocol).then_some(inner.header_bytes)
}

/// A tunnel may use any port, so it is not known by its own header. The inner packet is known by
/// an IP header whose length reaches exactly to the end of the aggregate.
#[inline(always)]
pub fn find_inner_ip(frame: &impl Frame, start: u32) -> Option<u32> {
    let length_bytes = frame.length_bytes();
    // All tunnel headers have an even length.
    for step in 0..TUNNEL_HEADER_BYTES / 2 {
        let offset = start + 2 * step;
        if starts_ip_packet(frame.read(offset)?, length_bytes.wrapping_sub(offset)) {
            return Some(offset);
        }
    }
    None
}

#[inline(always)]
fn starts_ip_packet(header: [u8; 6], packet_bytes: u32) -> bool {
    let (stated, expected) = match header[0] {
        0x45..=0x4f => (field(&header, 2), packet_bytes),
        0x60..=0x6f => (field(&header, 4), packet_bytes.wrapping_sub(40)),
        _ => return false,
    };
    // A length that does not fit is written as 0.
    u16::from_be_bytes(stated) == u16::try_from(expected).unwrap_or(0)
}

/// An IPv6 TCP aggregate over 64 kB has its length in a hop-by-hop header (RFC 2675), which is in
/// none of its frames. The kernel removes it on these same conditions.
#[inline(always)]
pub(crate) fn jumbo_header_bytes(frame: &impl Frame, packet: &Packet) -> u32 {
    const JUMBO_OPTION: u8 = 0xc2;
    // No payload length, and a hop-by-hop header next.
    let has_one = packet.is_ipv6
        && matches!(frame.read(packet.ip_offset + 4), Some([0, 0, 0]))
        && matches!(frame.read(packet.ip_offset + 40), Some([protocol::TCP, 0, JUMBO_OPTION]));
    if has_one { JUMBO_HEADER_BYTES } else { 0 }
}
