//! Ethernet and what may stand between it and IP: VLAN tags, PPPoE, MPLS.

use super::{Stop, read};
use crate::packet::{
    ABSENT, Depth, Packet,
    frame::{Anywhere, Frame},
};

pub const MAX_TAGS: usize = 4;
pub const MAX_LABELS: usize = 8;

const ETHERTYPE_OFFSET: u32 = 12;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const PPPOE_SESSION: u16 = 0x8864;
const MPLS_UNICAST: u16 = 0x8847;
const MPLS_MULTICAST: u16 = 0x8848;

/// Sets the packet's VLAN ids, IP version and IP offset.
#[inline(always)]
pub(super) fn find_ip(frame: &impl Frame, has_ethernet_header: bool, packet: &mut Packet) -> Result<(), Stop> {
    let mut offset;
    packet.is_ipv6 = if has_ethernet_header {
        offset = ETHERTYPE_OFFSET;
        match skip_tags(frame, &mut offset, packet)? {
            IPV4 => false,
            IPV6 => true,
            PPPOE_SESSION => skip_pppoe(frame, &mut offset)?,
            MPLS_UNICAST | MPLS_MULTICAST => skip_labels(frame, &mut offset)?,
            _ => return Err(Stop::NotIp),
        }
    } else {
        offset = frame.raw_ip_offset();
        is_ipv6_by_first_byte(frame, offset)?
    };
    packet.ip_offset = offset;
    packet.depth = Depth::IpVersion;
    Ok(())
}

/// Returns the EtherType behind the tags, and leaves `offset` after it.
#[inline(always)]
fn skip_tags(frame: &impl Frame, offset: &mut u32, packet: &mut Packet) -> Result<u16, Stop> {
    if let Some(tag) = frame.offloaded_tag() {
        note_tag(packet, tag);
    }
    for _ in 0..=MAX_TAGS {
        let ethertype = u16::from_be_bytes(read(&Anywhere(frame), *offset)?);
        *offset += 2;
        // 802.1Q, 802.1ad, and the type that QinQ used before 802.1ad.
        if !matches!(ethertype, 0x8100 | 0x88a8 | 0x9100) {
            return Ok(ethertype);
        }
        note_tag(packet, u16::from_be_bytes(read(&Anywhere(frame), *offset)?));
        *offset += 2;
    }
    Err(Stop::Unreadable)
}

#[inline(always)]
pub(super) fn note_tag(packet: &mut Packet, tag: u16) {
    // Id 0 only carries a priority. Linux strips it and looks at the next tag, so we must too.
    match u32::from(tag & 0x0fff) {
        0 => {}
        id if packet.vlan == ABSENT => packet.vlan = id,
        id if packet.inner_vlan == ABSENT => packet.inner_vlan = id,
        _ => {}
    }
}

/// Tells whether the session carries IPv6.
#[inline(always)]
fn skip_pppoe(frame: &impl Frame, offset: &mut u32) -> Result<bool, Stop> {
    *offset += 6;
    let [first, second] = read(&Anywhere(frame), *offset)?;
    // An odd first byte is the whole protocol field, compressed (RFC 1661, section 6.5).
    let compressed = first & 1 == 1;
    *offset += if compressed { 1 } else { 2 };
    match if compressed { [0, first] } else { [first, second] } {
        [0x00, 0x21] => Ok(false),
        [0x00, 0x57] => Ok(true),
        _ => Err(Stop::NotIp),
    }
}

/// Tells whether the label stack carries IPv6.
#[inline(always)]
fn skip_labels(frame: &impl Frame, offset: &mut u32) -> Result<bool, Stop> {
    const BOTTOM_OF_STACK: u32 = 0x100;
    for _ in 0..MAX_LABELS {
        let label = u32::from_be_bytes(read(&Anywhere(frame), *offset)?);
        *offset += 4;
        if label & BOTTOM_OF_STACK != 0 {
            return is_ipv6_by_first_byte(frame, *offset);
        }
    }
    Err(Stop::Unreadable)
}

#[inline(always)]
fn is_ipv6_by_first_byte(frame: &impl Frame, offset: u32) -> Result<bool, Stop> {
    let [first] = read(&Anywhere(frame), offset)?;
    match first >> 4 {
        4 => Ok(false),
        6 => Ok(true),
        _ => Err(Stop::NotIp),
    }
}
